"""Rows from Parquet, Arrow and xlsx files, through optional libraries."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from minibert.data.features import ClassNames, extract_class_names
from minibert.data.file_names import report_selection
from minibert.data.rows import MAX_HEADER_ROW, Record, Row, build_rows, create_missing_column_error, is_blank, is_header
from minibert.data.sources import Source, import_dependency
from minibert.errors import UserError

# How xlsx stores a control character. A carriage return before a line feed is one line break.
CONTROL_ESCAPE = re.compile(r"_x000D_\n|_x(00[01][0-9A-F])_", re.IGNORECASE)


def read_schema_class_names(schema: Any) -> ClassNames:
    """Return the class names that the `datasets` library stored in an Arrow schema."""
    try:
        return extract_class_names(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (LookupError, TypeError, ValueError, RecursionError):
        return {}


def convert_batch(batch: Any) -> list[dict[str, Any]]:
    batch.validate(full=True)  # pyarrow trusts the offsets in a stream, and corrupt ones crash the process
    return batch.to_pylist()


def read_arrow_rows(source: Source, is_parquet: bool) -> Iterator[Row]:
    """Yield the rows of a Parquet file, or of an Arrow stream as `Dataset.save_to_disk` writes it."""
    pyarrow = import_dependency("pyarrow", source)
    try:
        with pyarrow.OSFile(str(source.path)) as file:
            if is_parquet:
                reader = import_dependency("pyarrow.parquet", source).ParquetFile(file)
                schema = reader.schema_arrow
                batches = reader.iter_batches(1024)
            else:
                batches = pyarrow.ipc.open_stream(file)
                schema = batches.schema
            class_names = {} if source.options.legacy_reading else source.class_names | read_schema_class_names(schema)
            for row_number, cells in enumerate((cells for batch in batches for cells in convert_batch(batch)), 1):
                yield Row(cells, f"{source.name}, row {row_number}", class_names)
    except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError) as error:
        raise UserError(f"{source.name} is truncated or corrupt ({str(error)[:80]!r}); download it again") from None


def unescape_cell(cell: Any) -> Any:
    if isinstance(cell, str) and "_x" in cell:
        return CONTROL_ESCAPE.sub(lambda match: chr(int(match[1], 16)) if match[1] else "\n", cell)
    return cell


def read_sheet_records(source: Source, sheet: Any) -> Iterator[Record]:
    sheet.reset_dimensions()  # some programs state a wrong size, which would drop rows
    for row_number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        is_empty = cells.count(None) == len(cells)
        cells = cells if source.options.legacy_reading else map(unescape_cell, cells)
        yield (
            f"{source.name}, sheet {sheet.title}, row {row_number}",
            [] if is_empty else list(cells),
        )


def read_sheets(
    source: Source, sheets: Iterable[Any], expected_columns: Sequence[str], keep_blank: bool
) -> Iterator[Row]:
    """Yield the rows of each visible sheet with an expected column. At the end, print which sheets those were."""
    selected = []
    skip_reasons = {}
    first_cells: list[str] = []
    for sheet in sheets:
        if sheet.sheet_state != "visible" and not source.options.legacy_reading:
            skip_reasons[sheet.title] = "hidden sheet"
            continue
        records = read_sheet_records(source, sheet)
        header: Record | None = (source.name, source.options.columns) if source.options.columns else None
        for location, cells in islice(records, 0 if header else MAX_HEADER_ROW):
            first_cells = first_cells or [str(cell) for cell in cells if not is_blank(cell)]
            if is_header(cells, expected_columns):
                header = location, cells
                break
        if header:
            selected.append(sheet.title)
            yield from build_rows(header, records, expected_columns, keep_blank)
        else:
            skip_reasons[sheet.title] = f"no column {' or '.join(expected_columns)}"
    if not selected:
        raise create_missing_column_error(source.name, expected_columns, first_cells, may_lack_header=True)
    if len(selected) + len(skip_reasons) > 1:
        report_selection(source.name, [f"sheet {title}" for title in selected], skip_reasons)


def read_excel_rows(source: Source, expected_columns: Sequence[str], keep_blank: bool) -> Iterator[Row]:
    openpyxl = import_dependency("openpyxl", source)
    with source.path.open("rb") as file:
        try:
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            yield from read_sheets(source, workbook.worksheets, expected_columns, keep_blank)
        except (UserError, MemoryError):
            raise
        except Exception:  # openpyxl passes on those of zipfile, zlib, the XML parser and its own descriptors
            raise UserError(f"{source.name} is not a valid xlsx file; save it again as an Excel workbook") from None
