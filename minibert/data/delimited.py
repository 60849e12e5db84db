"""CSV and TSV files: finding the delimiter and the header, and deciding whether quotes are syntax or text."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

from minibert.data.lines import MAX_LINE_LENGTH, read_lines
from minibert.data.rows import MAX_HEADER_ROW, Record, Row, build_rows, create_missing_column_error, is_header
from minibert.data.sources import Source
from minibert.errors import UserError

NO_DELIMITER = "\ud800"  # for a table of one column: `read_lines` never yields a surrogate
SEPARATOR_LINE = re.compile(r'"?sep=([^"\n ])"?[,;\s]*', re.IGNORECASE)


class SplitLine(NamedTuple):
    line_index: int
    delimiter: str
    cells: list[str]

    @property
    def name_count(self) -> int:
        return len(set(self.cells) - {""})


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    header: list[str]
    first_row_index: int  # of the line after the header
    is_header_quoted: bool
    is_padded: bool  # spaces follow the delimiters, and are not part of the cells


def split_line(line_index: int, line: str, delimiter: str) -> SplitLine:
    return SplitLine(line_index, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))


def find_header(source: Source, top_lines: list[str], delimiters: str, expected_columns: Sequence[str]) -> SplitLine:
    """Return the line with an expected name that splits into the most cells. A title above it splits into fewer."""
    candidates = [
        split_line(index, line, delimiter)
        for index, line in enumerate(top_lines)
        if not line.isspace() and not SEPARATOR_LINE.fullmatch(line)
        for delimiter in delimiters
    ]
    headers = [candidate for candidate in candidates if is_header(candidate.cells, expected_columns)]
    if not headers:
        widest = max(candidates[: 5 * len(delimiters)], key=lambda candidate: candidate.name_count, default=None)
        raise create_missing_column_error(
            source.name, expected_columns, widest.cells if widest else [], may_lack_header=True
        )
    widest = max(headers, key=lambda header: header.name_count)
    header = next(
        header
        for header in headers
        if header.delimiter == widest.delimiter and (header is widest or header.name_count > 1)
    )
    if len(headers[0].cells) == 1 and headers[0].line_index < header.line_index:
        # Either a title equals a column's name, or a text under a header of one column contains that name.
        rows = [candidate for candidate in candidates if candidate.delimiter == header.delimiter]
        is_title = rows.index(header) <= 3 and {len(row.cells) for row in rows[rows.index(header) + 1 :][:3]} == {
            len(header.cells)
        }
        return header if is_title else headers[0]
    return header


def find_delimiter(source: Source, top_lines: list[str], delimiters: str, column_count: int) -> str:
    """Return the delimiter that splits the most lines of a table without a header into `column_count` cells."""
    if column_count == 1:
        return delimiters[0]
    match_counts = {
        delimiter: sum(
            column_count in (line.count(delimiter) + 1, len(split_line(0, line, delimiter).cells)) for line in top_lines
        )
        for delimiter in delimiters
    }
    if not any(match_counts.values()):
        raise UserError(f"{source.name}: --columns names {column_count} columns, and no line has that many; check it")
    return max(match_counts, key=match_counts.__getitem__)


def detect_dialect(source: Source, top_lines: list[str], is_tsv: bool, expected_columns: Sequence[str]) -> Dialect:
    declared = SEPARATOR_LINE.fullmatch(top_lines[0])
    delimiters = declared[1] if declared else "\t,;|" if is_tsv else ",;\t|"
    if names := source.options.columns:
        if not is_header(names, expected_columns):
            raise create_missing_column_error(f"--columns for {source.name}", expected_columns, names)
        start = int(bool(declared))
        header = SplitLine(start - 1, find_delimiter(source, top_lines[start:], delimiters, len(names)), names)
        # --columns also applies to the run's other files, and those may have the header.
        first = split_line(start, "".join(top_lines[start : start + 1]), header.delimiter)
        if len(names) > 1 and len(first.cells) == len(names) and all(is_header(first.cells, [name]) for name in names):
            header = first
        header_line = top_lines[start] if header is first else ""
    else:
        header = find_header(source, top_lines, delimiters, expected_columns)
        header_line = top_lines[header.line_index]
    delimiter = header.delimiter if len(header.cells) > 1 else "\t" if is_tsv else NO_DELIMITER
    escaped = re.escape(delimiter)
    padded_quote = re.compile(f'{escaped} +"(?!["\n{escaped}]|$)')
    is_padded = f"{delimiter} " in header_line or (delimiter != "\t" and any(map(padded_quote.search, top_lines)))
    is_padded |= source.options.legacy_reading
    return Dialect(delimiter, header.cells, header.line_index + 1, header_line.startswith('"'), is_padded)


def read_quoted_records(source: Source, lines: Iterable[str], line_index: int, dialect: Dialect) -> Iterator[Record]:
    """Yield the records of `lines`, which start at `line_index`, with quotes as in RFC 4180."""
    reader = csv.reader(lines, delimiter=dialect.delimiter, skipinitialspace=dialect.is_padded, strict=True)
    line_number = line_index + 1
    try:
        for cells in reader:
            yield f"{source.name}, line {line_number}", cells
            line_number = line_index + reader.line_num + 1
    except csv.Error:
        raise UserError(
            f"{source.name}, line {line_number}: a quote opens here and does not close at the end of its cell; "
            'close it, and write a quote inside a quoted cell twice (""), or pass --quotes text if no cell is quoted'
        ) from None


def read_records(source: Source, lines: Iterator[str], dialect: Dialect) -> Iterator[Record]:
    """Yield the records of the `lines` below the header. A TSV's quoting is decided at the first quote."""
    quotes = source.options.quotes or (
        None if dialect.delimiter == "\t" and not source.options.legacy_reading else "csv"
    )
    for line_index, line in enumerate(lines, dialect.first_row_index):
        if quotes is None and '"' in line:
            quotes = detect_tsv_quoting(source, dialect)
        if quotes == "csv":
            yield from read_quoted_records(source, chain([line], lines), line_index, dialect)
            return
        cells = line.removesuffix("\n").split(dialect.delimiter) if line != "\n" else []
        yield (
            f"{source.name}, line {line_index + 1}",
            [cell.lstrip(" ") for cell in cells] if dialect.is_padded else cells,
        )


@dataclass
class QuotingEvidence:
    """What a TSV's lines show when quotes are read as syntax. Each number is that of the first such line, or 0."""

    invalid_line: int = 0  # malformed, or with too many cells
    quoted_only_line: int = 0  # with the wrong number of cells unless quotes are syntax
    multiline_line: int = 0
    has_doubled_quote: bool = False
    has_bare_quote: bool = False  # in an unquoted cell, where a CSV writer never leaves one
    has_needless_quotes: bool = False  # around a cell that a spreadsheet would not quote
    has_unquoted_row: bool = False

    def add_record(self, line_number: int, lines: list[str], cells: list[str], column_count: int) -> None:
        if len(lines) == 1 and '"' not in lines[0]:
            self.has_unquoted_row |= bool(cells)
            return
        if any(cells[column_count:]) or (len(lines) > 1 and len(cells) < column_count):
            self.invalid_line = line_number
        elif len(lines) > 1:
            self.multiline_line = self.multiline_line or line_number
            if any(line.count("\t") + 1 != column_count for line in lines if line != "\n"):
                self.quoted_only_line = self.quoted_only_line or line_number
        elif lines[0].count("\t") >= max(len(cells), column_count):
            self.quoted_only_line = self.quoted_only_line or line_number
        if self.has_doubled_quote:
            return
        raw = "\t" + "".join(lines).removesuffix("\n") + "\t"
        for cell in cells:
            is_quoted = '\t"' + cell.replace('"', '""') + '"\t' in raw
            self.has_doubled_quote |= is_quoted and '"' in cell
            self.has_bare_quote |= not is_quoted and '"' in cell
            needs_quotes = "," in cell or ";" in cell or cells == [""]
            self.has_needless_quotes |= is_quoted and not needs_quotes


def collect_quoting_evidence(source: Source, dialect: Dialect) -> QuotingEvidence:
    evidence = QuotingEvidence()
    record_lines: list[str] = []

    def remember_lines() -> Iterator[str]:
        for line in islice(read_lines(source), dialect.first_row_index, None):
            record_lines.append(line)
            yield line

    line_number = dialect.first_row_index + 1
    try:
        for cells in csv.reader(remember_lines(), delimiter="\t", skipinitialspace=dialect.is_padded, strict=True):
            evidence.add_record(line_number, record_lines, cells, len(dialect.header))
            if evidence.invalid_line:
                break
            line_number += len(record_lines)
            record_lines.clear()
    except csv.Error:
        evidence.invalid_line = line_number
    return evidence


def detect_tsv_quoting(source: Source, dialect: Dialect) -> str:
    """Return "csv" if a spreadsheet or CSV writer quoted the file, and "text" if its cells were joined with tabs."""
    evidence = collect_quoting_evidence(source, dialect)
    if evidence.invalid_line:
        lines = islice(read_lines(source), dialect.first_row_index, None)
        if not dialect.is_header_quoted and not any(
            '"' in line and line.count("\t") + 1 < len(dialect.header) for line in lines
        ):
            return "text"
        ambiguous_line = evidence.invalid_line
    elif evidence.quoted_only_line or dialect.is_header_quoted:
        return "csv"
    elif evidence.multiline_line:  # each line of that cell could be a row
        has_one_column = len(dialect.header) == 1
        if evidence.has_doubled_quote and has_one_column:
            return "csv"
        if evidence.has_bare_quote or not (evidence.has_doubled_quote or has_one_column):
            return "text"
        ambiguous_line = evidence.multiline_line
    else:
        is_text = evidence.has_bare_quote or (evidence.has_needless_quotes and evidence.has_unquoted_row)
        return "text" if is_text and not evidence.has_doubled_quote else "csv"
    raise UserError(
        f"{source.name}, line {ambiguous_line}: a quote here may be text or may open a quoted cell; pass --quotes text "
        "if every line is a row, or --quotes csv if a spreadsheet saved the file"
    )


def read_delimited_rows(
    source: Source, expected_columns: Sequence[str], is_tsv: bool, keep_blank: bool
) -> Iterator[Row]:
    """Yield the rows under the header that has one of `expected_columns`, or under the names of --columns."""
    lines = read_lines(source)
    top_lines = list(islice(lines, MAX_HEADER_ROW))
    if not top_lines:
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    dialect = detect_dialect(source, top_lines, is_tsv, expected_columns)
    records = read_records(source, chain(top_lines[dialect.first_row_index :], lines), dialect)
    header = f"{source.name}, line {dialect.first_row_index}", dialect.header
    yield from build_rows(header, records, expected_columns, keep_blank)
