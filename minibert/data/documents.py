"""A document of labelled words, and what the readers of tags and of sentence boundaries share.

For prediction, `labelled` is False: each document keeps its row in `cells`, and a blank row has no words.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from minibert.data.conllu import MultiwordToken
from minibert.data.labels import parse_list_literal
from minibert.data.rows import Row, fold_name, is_blank, replace_surrogates
from minibert.data.sources import Source
from minibert.errors import UserError
from minibert.hashing import hash_text

PARAGRAPH = "\n"
ID_COLUMNS = ("doc_id", "id", "Document ID")
LABEL_COLUMNS = ("labels", "tags", "ner_tags", "upos", "pos_tags")
PRINTED_LIST_START = re.compile(r"""\s*(\[(\S|\s*['"]|[\d\s.,-]*\]\s*$)|\(['"])""")  # "[ a ] b" is words


@dataclass(frozen=True)
class Document:
    id: str
    words: list[str]
    labels: list[Any] | None  # a label or None for each word
    location: str
    from_text: bool = False  # minibert split it into words
    spaces_after: list[bool] | None = None  # for each word; None if the file does not say
    multiword_tokens: Sequence[MultiwordToken] = ()
    cells: dict[str, Any] = field(default_factory=dict)  # every column of its row, if it was read for prediction

    def __str__(self) -> str:
        return f"{self.location}: document {self.id}"

    @property
    def key(self) -> int:
        return hash_text(" ".join(self.words))

    @property
    def input_cells(self) -> dict[str, Any]:
        """What a prediction is written beside: the id, and every column of the row."""
        return {"doc_id": self.id if self.words else None} | self.cells

    @property
    def other_cells(self) -> dict[str, Any]:
        """The columns of the row that `to_row` does not replace."""
        return {
            name: cell
            for name, cell in self.cells.items()
            if fold_name(name) not in ("doc_id", "document id", "tokens", "labels")
        }

    def to_row(self) -> dict[str, Any]:
        return {"doc_id": self.id, "tokens": self.words, "labels": self.labels}


def collect_documents(sources: Sequence[Source], read: Callable[[Source], Iterable[Document]]) -> list[Document]:
    documents: list[Document] = []
    for source in sources:
        start = len(documents)
        documents += read(source)
        if len(documents) == start:
            raise UserError(f"{source.name} has no documents; fill it, or leave it out")
    return documents


def complete_documents(documents: Sequence[Document], labelled: bool) -> list[Document]:
    """Give each document without an id its number, counted from 1. If `labelled`, reject one without labels."""
    numbered = [d if d.id else replace(d, id=str(number)) for number, d in enumerate(documents, 1)]
    if labelled and (unlabelled := next((document for document in numbered if document.labels is None), None)):
        raise UserError(f"{unlabelled} has no labels; add them, see --label-column, or use `minibert predict`")
    return numbered


def parse_list(cell: Any, location: str, column: str) -> list[Any]:
    """Return a cell's list, which a table stores as JSON, or as Python or numpy prints it."""
    value = cell
    if isinstance(cell, str):
        try:
            value = json.loads(cell)
        except (ValueError, RecursionError):
            value = parse_list_literal(cell)
    if not isinstance(value, list) or ... in value:  # numpy abbreviates a long array with an ellipsis
        raise UserError(f'{location}: its {column} are not a list; write them all, like ["a", "b"]')
    return value


def parse_word_list(cell: Any, location: str, column: str) -> list[Any]:
    """Return a cell's item for each word. Unlike in `parse_list`, they may also be separated by spaces."""
    if isinstance(cell, str) and not PRINTED_LIST_START.match(cell):
        return cell.split()
    return parse_list(cell, location, column)


def get_document_id(row: Row) -> str:
    return next((row.get_text(column).strip() for column in ID_COLUMNS if row.has_column(column)), "")


def find_label_column(row: Row, requested: str | None, defaults: Sequence[str]) -> str | None:
    """Return the column that --label-column names or numbers; without it, the first of `defaults` that `row` has."""
    if requested is None:
        return next(filter(row.has_column, defaults), None)
    if row.has_column(requested):
        return requested
    if column := {str(number): name for number, name in enumerate(row.cells, 1)}.get(requested):
        return column
    raise UserError(
        f"{row.location} has no column {requested} (it has: {', '.join(row.cells)[:200]}); check --label-column"
    )


def parse_token_row(row: Row, label_column: str | None, labelled: bool) -> Document:
    """Return the document of a row with `tokens`. Its labels are the unconverted items of `label_column`."""
    cells = {} if labelled else row.cells
    if not labelled and row.is_blank:
        return Document("", [], None, row.location, cells=cells)
    document_id = get_document_id(row)
    location = f"{row.location}: document {document_id}" if document_id else row.location
    if not row.has_column("tokens"):
        raise UserError(f"{location} has no tokens (it has: {', '.join(row.cells)[:200]}); add that list of words")
    words = parse_word_list(row.get("tokens"), location, "tokens")
    if not set(map(type, words)) <= {str, int, float, bool}:
        raise UserError(f"{location}: one of its tokens is not text; correct the list")
    labels = None
    if label_column and not is_blank(row.get(label_column)):
        labels = parse_word_list(row.get(label_column), location, "labels")
        if len(labels) != len(words):
            raise UserError(
                f"{location} has {len(words):,} tokens and {len(labels):,} labels; give each token one label"
            )
    words = [replace_surrogates(str(word)) for word in words]
    return Document(document_id, words, labels, row.location, cells=cells)
