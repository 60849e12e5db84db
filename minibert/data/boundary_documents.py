"""Documents with sentence boundaries, from tables, zip files and text with a sentence on each line."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise

from minibert.data import file_names, readers
from minibert.data.documents import (
    LABEL_COLUMNS,
    PARAGRAPH,
    Document,
    collect_documents,
    complete_documents,
    find_label_column,
    parse_token_row,
)
from minibert.data.labels import normalize_label
from minibert.data.sources import Source
from minibert.data.words import TOKEN, is_punctuation
from minibert.errors import UserError

BOUNDARY_LABELS = {"0": 0, "1": 1, "False": 0, "True": 1}
MIN_DOCUMENT_COUNT = 10  # below this, files without document separators are cut
MAX_SENTENCES_PER_CUT = 50


def read_boundary_documents(
    sources: Sequence[Source], labelled: bool = True, cut_undivided: bool = False
) -> list[Document]:
    """Return documents with unique ids, whose labels are 1 where a sentence ends and 0 elsewhere.

    With `cut_undivided`, for training, a few plain files without blank lines are cut into enough documents for a
    validation split.
    """
    documents = collect_documents(sources, partial(read_boundaries, labelled=labelled))
    if cut_undivided and len(documents) == len(sources) < MIN_DOCUMENT_COUNT and not sources[0].options.legacy_reading:
        documents = [part for document in documents for part in cut_document(document)]
    documents = complete_documents(documents, labelled)
    documents_by_id: dict[str, Document] = {}
    for document in (document for document in documents if document.words):
        if (first := documents_by_id.setdefault(document.id, document)) is not document:
            raise UserError(f"{document} has the id of the one at {first.location}; give each its own")
    return documents


def read_boundaries(source: Source, labelled: bool) -> Iterator[Document]:
    """Yield documents whose labels are 1 where a sentence ends."""
    if not readers.is_table(source):
        yield from read_sentence_documents(source)
        return
    for row in readers.read_rows(source, ["tokens"], keep_blank=not labelled):
        document = parse_token_row(row, find_label_column(row, source.options.label_column, LABEL_COLUMNS), labelled)
        if document.labels is not None:
            labels = [label if type(label) is int else normalize_label(label) for label in document.labels]
            document.labels[:] = [BOUNDARY_LABELS.get(label, label) for label in labels]  # type: ignore[arg-type]
            if invalid := [label for label in document.labels if label not in (0, 1)]:
                location = document if document.id else row.location
                raise UserError(
                    f"{location} has the label {invalid[0]}; write 1 where a sentence ends, and 0 elsewhere"
                )
        yield document


def read_sentence_documents(source: Source) -> Iterator[Document]:
    """Yield a document for each run of sentences between blank lines, `# newdoc` comments or -DOCSTART- lines."""
    words: list[str] = []
    labels = []
    first_location = ""
    for text, location in chain(readers.read_text_lines(source), [("", "")]):
        if sentence := TOKEN.findall(text):
            first_location = first_location or location
            words += sentence
            labels += [0] * (len(sentence) - 1) + [1]
        elif words and not text.strip():
            yield Document("", words, labels, first_location, from_text=True)
            words = []
            labels = []
            first_location = ""


def cut_document(document: Document) -> list[Document]:
    """Cut a document of plain sentences into about 20 parts of 2 to MAX_SENTENCES_PER_CUT sentences."""
    if not document.from_text or not document.labels:
        return [document]
    labels = document.labels
    sentence_ends = [index + 1 for index, label in enumerate(labels) if label]
    step = min(max(len(sentence_ends) // 20, 2), MAX_SENTENCES_PER_CUT)
    offsets = [0, *sentence_ends[step - 1 : -1 : step], len(labels)]
    return [
        replace(document, words=document.words[start:end], labels=labels[start:end]) for start, end in pairwise(offsets)
    ]


def strip_punctuation(document: Document) -> Document:
    """Remove the punctuation marks. A sentence that ended on one now ends on the word before it."""
    words: list[str] = []
    labels = []
    last_word_index = None
    for word, label in zip(document.words, document.labels or [0] * len(document.words)):
        if not is_punctuation(word):
            last_word_index = last_word_index if word == PARAGRAPH else len(words)
            words.append(word)
            labels.append(label)
        elif label and last_word_index is not None:
            labels[last_word_index] = label
    return replace(document, words=words, labels=labels if document.labels else None)


def select_zip_member(source: Source, punctuated: bool) -> Source:
    """Return the file of a blind set's zip whose name says that it is `punctuated` or not, or the zip's only file."""
    if source.suffix != ".zip":
        return source
    try:
        with zipfile.ZipFile(source.path) as archive:
            names = sorted(name for name in archive.namelist() if not name.endswith((".parquet", ".arrow", ".xlsx")))
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError):
        raise UserError(f"{source.name} is truncated or corrupt; download it again") from None
    non_data_files = file_names.find_non_data_files(names)
    names = [name for name in names if name not in non_data_files]
    matches = [name for name in names if ("nopnx" in name.lower().rpartition("/")[2]) != punctuated or len(names) == 1]
    if len(matches) != 1:
        raise UserError(
            f"{source.name} has no single file of the required view (it has: {', '.join(names)}); unpack it"
        )
    return replace(source, name=f"{source.name}/{matches[0]}", member=matches[0])
