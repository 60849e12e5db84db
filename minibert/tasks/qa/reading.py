"""Questions from SQuAD's nested JSON, and from tables with one question in each row."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import regex

from minibert.data.labels import parse_list_literal
from minibert.data.readers import is_table, read_rows
from minibert.data.rows import Row, is_blank, replace_surrogates
from minibert.data.sources import Source
from minibert.errors import UserError

DEFAULT_COLUMNS = ["question", "context"]
ANSWER_COLUMNS = ("answers", "answer", "answer_text")
START_COLUMNS = ("answer_start", "answer start", "answerstart")
INSIDE_WORD = regex.compile(r"(?<=\w)\w")
ANSWER_FORMAT = 'write "answers": [{"text": "...", "answer_start": 0}], or [] for an unanswerable question'


@dataclass(frozen=True)
class Question:
    text: str
    context: str
    answers: list[str]  # every accepted answer; none if the question is unanswerable
    span: tuple[int, int] | None  # the offsets of the first answer that the context contains
    location: str


def resolve_columns(text_column: Sequence[str] | None) -> list[str]:
    """Return the columns of the question and the context. A model without such columns stores the default, `text`."""
    if not text_column or list(text_column) == ["text"]:
        return DEFAULT_COLUMNS
    if len(text_column) != 2:
        raise UserError(f"--text-column {text_column[0]} is one name; give the question's column and the context's")
    return list(text_column)


def read_question_rows(source: Source, columns: Sequence[str], keep_blank: bool = False) -> Iterator[Row]:
    """Yield a row for each question. One from a nested file also has the keys of its paragraph and its article."""
    if not is_table(source):
        raise UserError(f"{source.name} is not a table; give SQuAD's JSON, or rows with {' and '.join(columns)}")

    def flatten_row(row: Row) -> Iterator[Row]:
        key = next((key for key in ("paragraphs", "qas") if key in row.cells), None)
        if key is None:
            yield row
            return
        children = row.cells[key]
        if not isinstance(children, list) or not all(isinstance(child, dict) for child in children):
            raise UserError(f"{row.location}: {key} must be a list of objects, as in SQuAD; correct the file")
        cells = {name: value for name, value in row.cells.items() if name != key}
        for index, child in enumerate(children):
            if "is_impossible" in child:  # SQuAD 2.0 has this key only where that is true, and a table needs it in all
                child.setdefault("plausible_answers", [])
            yield from flatten_row(replace(row, cells=cells | child, location=f"{row.location}, {key}[{index}]"))

    for row in read_rows(source, columns, keep_blank):
        yield from flatten_row(row)


def parse_printed_answers(text: str) -> Any:
    """Return what JSON, Python or numpy printed into a table's cell, or else `text`."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return parse_list_literal(re.sub(r"array\((\[.*?\])(?:,\s*dtype=[\w'<]+)?\)", r"\1", text, flags=re.DOTALL))


def format_answer(value: Any) -> str:
    """pandas makes floats of a column of years that has an empty cell."""
    return replace_surrogates(str(int(value) if isinstance(value, float) and value.is_integer() else value)).strip()


def read_answers(row: Row) -> list[tuple[str, int | None]]:
    """Return the text and the stated offset, or None, of each answer."""
    column = next(filter(row.has_column, ANSWER_COLUMNS), None)
    if str(row.get("is_impossible")).casefold() in ("true", "1"):
        return []
    if column is None:
        raise UserError(f"{row.location}: the question has no answers; {ANSWER_FORMAT}")
    cell: Any = row.get(column)
    row_start = row.get(next(filter(row.has_column, START_COLUMNS), START_COLUMNS[0]))
    if column == "answers" and isinstance(cell, str) and cell.lstrip().startswith(("{", "[")):
        cell = parse_printed_answers(cell)
    try:
        if isinstance(cell, dict) and isinstance(cell["text"], list):  # the Hub's form: a list for each key
            pairs = list(zip(cell["text"], cell.get("answer_start") or [None] * len(cell["text"]), strict=True))
        else:
            items = cell if isinstance(cell, list) else [cell]
            items = [i if isinstance(i, dict) else {"text": i, "answer_start": row_start} for i in items]
            pairs = [(item["text"], item.get("answer_start")) for item in items]
        return [
            (format_answer(text), None if is_blank(start) else int(float(start or 0)))
            for text, start in pairs
            if not is_blank(text)
        ]
    except (KeyError, TypeError, ValueError, OverflowError):
        raise UserError(f"{row.location}: {column} is malformed, or its answer_start; {ANSWER_FORMAT}") from None


def locate_answer(context: str, text: str, stated_start: int | None) -> tuple[int, int] | None:
    """Return the offsets of the occurrence of `text` that is nearest to `stated_start`, which is often inexact.

    Without `stated_start`, it is the first that is not part of a longer word, if there is one. Case and Unicode
    normalization are ignored only if `text` does not occur as it is written.
    """
    if stated_start is not None and stated_start >= 0 and context.startswith(text, stated_start):
        return stated_start, stated_start + len(text)
    forms = [text] if text in context else [unicodedata.normalize(form, text) for form in ("NFC", "NFD")]
    pattern = regex.compile("|".join(map(regex.escape, forms)), 0 if text in context else regex.IGNORECASE)
    spans = (match.span() for match in pattern.finditer(context, overlapped=True))
    if stated_start is not None:
        return min(spans, key=lambda span: abs(span[0] - stated_start), default=None)
    return min(spans, key=lambda span: sum(bool(INSIDE_WORD.match(context, edge)) for edge in span), default=None)


def read_questions(sources: Sequence[Source], columns: Sequence[str]) -> list[Question]:
    questions: list[Question] = []
    for source in sources:
        previous_count = len(questions)
        for row in read_question_rows(source, columns):
            text, context = map(row.get_text, columns)
            if not (text.strip() and context.strip()):
                raise UserError(f"{row.location}: {' or '.join(columns)} is empty; fill it in, or delete the row")
            answers = read_answers(row)
            span = next(filter(None, (locate_answer(context, *answer) for answer in answers)), None)
            questions.append(Question(text, context, [answer for answer, _ in answers], span, row.location))
        if len(questions) == previous_count:
            raise UserError(f"{source.name} has no questions; check the file")
    return questions
