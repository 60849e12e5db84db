"""Writes predictions as a table, as JSON lines or for reading, to a file or to standard output."""

from __future__ import annotations

import csv
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TextIO

from minibert import filesystem
from minibert.artifacts import is_artifact
from minibert.data.file_names import COMPRESSION_SUFFIXES, get_suffix
from minibert.data.readers import TABLE_SUFFIXES
from minibert.data.rows import fold_name
from minibert.data.sources import resolve_sources
from minibert.errors import UserError
from minibert.layout import list_model_files
from minibert.settings.schema import DATA_SETTINGS, OutputSettings, PredictSettings

# A spreadsheet would run a cell that starts like this as a formula, unless it is a number.
FORMULA = re.compile(r"(?![+-]?\d*[.,]?\d+$)(?:\s*[=+\-@]|[\t\r])")
# What XML cannot hold, and an underscore that would be read as the start of such an escape.
XLSX_ESCAPED = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
UNREADABLE = "[no known word]"
MAX_XLSX_ROWS = 1_048_576
MAX_XLSX_CELL_LENGTH = 32_767
MAX_XLSX_INTEGER = 10**15 - 1  # Excel keeps 15 digits


@dataclass(frozen=True)
class PredictionRecord:
    record: dict[str, Any]  # for JSON
    cells: dict[str, Any]  # for a table
    text: str | None  # for a person; None writes no line

    def with_input_row(self, row: dict[str, Any]) -> PredictionRecord:
        """Return the record after the columns of its input row. None of those is overwritten."""
        taken_names = set(map(fold_name, row))

        def append_to_row(predicted: dict[str, Any]) -> dict[str, Any]:
            result = dict(row)
            for name, value in predicted.items():
                while fold_name(name) in taken_names:
                    name += "_predicted"
                result[name] = value
            return result

        return replace(self, record=append_to_row(self.record), cells=append_to_row(self.cells))


def to_scalar(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else value


def escape_cell(value: Any) -> Any:
    """Return the value for a CSV file, in which a spreadsheet must not find a formula."""
    return "'" + value if isinstance(value, str) and FORMULA.match(value) else to_scalar(value)


def resolve_output_format(settings: PredictSettings) -> str:
    """Return the suffix of the format to write: that of `--out`. On standard output, a table stays a table."""
    suffix = Path(settings.out).suffix.lower() if settings.out else ""
    if suffix in (*COMPRESSION_SUFFIXES, ".zip", ".xls"):
        raise UserError(f"minibert does not write {suffix} files; end --out in .csv, .tsv, .jsonl, .xlsx or .parquet")
    if suffix in BINARY_WRITERS:
        package = BINARY_WRITERS[suffix][0]
        if not find_spec(package):
            raise UserError(f"writing {settings.out} needs {package}; run: pip install {package}")
    if suffix in (".csv", ".tsv", *BINARY_WRITERS):
        return suffix
    if settings.json or suffix in (".jsonl", ".json", ".ndjson"):
        return ".jsonl"
    input_suffix = (
        get_suffix(settings.data[0]) if settings.data and not settings.out and not settings.submission else ""
    )
    return ".jsonl" if "json" in input_suffix else ".csv" if input_suffix in TABLE_SUFFIXES else ".txt"


@contextmanager
def reserve_output(model: str, settings: OutputSettings) -> Iterator[Path | None]:
    """Lock `--out` for the block and yield it. `--overwrite` replaces that one file, but no input or model file."""
    addresses = [address for name in DATA_SETTINGS for address in getattr(settings, name, None) or ()]
    input_paths = [source.path for source in resolve_sources(addresses, False, settings, report=False)]
    if not settings.out:
        yield None
        return
    path = Path(settings.out).expanduser()
    input_paths += [Path(settings.fasttext).expanduser()] if settings.fasttext else []
    if (model_directory := Path(model).expanduser()).is_dir():
        input_paths += [model_directory / name for name in list_model_files(model_directory)]
    with filesystem.lock_destination(path, f"another command is writing {path}; choose another --out"):
        if path.exists() and any(input_path.exists() and path.samefile(input_path) for input_path in input_paths):
            raise UserError(f"--out would replace the input {settings.out}; choose another file")
        if path.exists() and (not path.is_file() or is_artifact(path)):
            raise UserError(f"{path} is a directory, a device, or part of a model or run; choose another --out")
        if os.path.lexists(path) and not settings.overwrite:
            raise UserError(f"{path} exists; choose another --out, or pass --overwrite")
        yield path


@contextmanager
def write_output(out: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path that becomes the reserved `out` if the block succeeds."""
    with filesystem.atomic_write(out) as path:
        yield path
        if os.path.lexists(out) and not overwrite:
            raise UserError(f"another program created {out} during prediction; choose another --out")


def write_predictions(
    records: Iterable[PredictionRecord], output_format: str, out: Path | None, overwrite: bool
) -> None:
    """Write to `out` atomically, or to standard output if it is None."""
    if out is None:
        write_text(sys.stdout, records, output_format)
        return
    with write_output(out, overwrite) as path:
        if output_format in BINARY_WRITERS:
            BINARY_WRITERS[output_format][1](path, iter_table(records))
        else:
            # Excel reads a table as UTF-8 only if it starts with a byte-order mark.
            encoding = "utf-8-sig" if output_format in (".csv", ".tsv") else "utf-8"
            with path.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
                write_text(file, records, output_format)


def iter_table(records: Iterable[PredictionRecord]) -> Iterator[list[Any]]:
    """Yield the header, which is the first record's columns, then the rows."""
    header: list[str] = []
    for record in records:
        if not header:
            header = list(record.cells)
            yield header
        cells = dict(record.cells)
        for name in [name for name in cells if name not in header]:
            column = next((c for c in header if c not in cells and fold_name(c) == fold_name(name)), None)
            if column is None:
                raise UserError(f"the column {name} is not in the first row, so a table would lose it; write .jsonl")
            cells[column] = cells[name]
        yield [cells.get(name) for name in header]


def write_text(file: TextIO, records: Iterable[PredictionRecord], output_format: str) -> None:
    if output_format == ".jsonl":
        file.writelines(json.dumps(record.record, ensure_ascii=False, default=str) + "\n" for record in records)
    elif output_format == ".txt":
        file.writelines(record.text + "\n" for record in records if record.text is not None)
    else:
        writer = csv.writer(file, "excel-tab" if output_format == ".tsv" else "excel")
        writer.writerows(map(escape_cell, row) for row in iter_table(records))


def has_xlsx_type(value: Any) -> bool:
    """Return whether a sheet can hold `value` as a number or a date without changing it."""
    if isinstance(value, int):
        return abs(value) <= MAX_XLSX_INTEGER
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, date) and not getattr(value, "tzinfo", None)


def write_xlsx(path: Path, rows: Iterator[list[Any]]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("predictions")

    def make_cell(value: Any, row_number: int) -> Any:
        if value is None or has_xlsx_type(value):
            return value
        text = str(to_scalar(value))
        if len(text) > MAX_XLSX_CELL_LENGTH:
            raise UserError(f"row {row_number:,} has a cell of over {MAX_XLSX_CELL_LENGTH:,} characters; write .csv")
        cell = WriteOnlyCell(sheet, XLSX_ESCAPED.sub(lambda match: f"_x{ord(match[0]):04X}_", text))
        cell.data_type = "s"  # never a formula or an error value
        return cell

    try:
        for row_number, row in enumerate(rows, 1):
            if row_number > MAX_XLSX_ROWS:
                raise UserError(f"a sheet holds only {MAX_XLSX_ROWS:,} rows; write .csv or .parquet")
            sheet.append([make_cell(value, row_number) for value in row])
    finally:
        workbook.save(path)  # this also deletes openpyxl's temporary file


def write_parquet(path: Path, rows: Iterator[list[Any]]) -> None:
    """A column's type depends on all its values, so the table is built in memory."""
    import pyarrow
    import pyarrow.parquet

    def make_column(values: list[Any]) -> Any:
        try:
            return pyarrow.array(values)
        except (pyarrow.ArrowException, OverflowError, UnicodeError):  # mixed types, as a spreadsheet's column can have
            return pyarrow.array(
                value if value is None else str(to_scalar(value)).encode(errors="replace").decode() for value in values
            )

    columns = {}
    for name, *values in zip(*rows):
        errors = [UNREADABLE if value == UNREADABLE else None for value in values]
        # As in JSON, the mark has its own column, so that it does not turn numbers or lists into text.
        columns[name] = make_column([None if error else value for value, error in zip(values, errors)])
        if any(errors):
            columns[f"{name}_error"] = make_column(errors)
    pyarrow.parquet.write_table(pyarrow.table(columns), path)


BINARY_WRITERS = {".xlsx": ("openpyxl", write_xlsx), ".parquet": ("pyarrow", write_parquet)}  # with their packages
