"""A row of a table, and the pairing of cells with a header that delimited files and workbooks share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from minibert.data.lines import is_encodable
from minibert.errors import UserError
from minibert.tokenizer.characters import SURROGATE

MAX_HEADER_ROW = 50
Record = tuple[str, Sequence[Any]]  # a location and the cells there


@dataclass(slots=True)
class Row:
    """Cells by column name. Lookups ignore the case and outer spaces of a name."""

    cells: dict[str, Any]
    location: str  # the file and line, for messages
    class_names: Mapping[str, list[str]] = field(default_factory=dict)  # of the columns with named integer labels

    def has_column(self, column: str) -> bool:
        return column in self.cells or fold_name(column) in map(fold_name, self.cells)

    def get(self, column: str) -> Any:
        return get_by_name(self.cells, column)

    def get_text(self, column: str) -> str:
        value = self.get(column)
        if value is None and not self.has_column(column):
            raise create_missing_column_error(self.location, [column], self.cells)
        if isinstance(value, list | dict):
            raise UserError(f"{self.location}: {column} holds a {type(value).__name__}, not text; check --text-column")
        return "" if value is None else replace_surrogates(str(value))

    @property
    def is_blank(self) -> bool:
        return all(map(is_blank, self.cells.values()))


@lru_cache(maxsize=4096)
def fold_name(name: str) -> str:
    return name.strip().casefold()


def get_by_name[T](values: Mapping[str, T], name: str) -> T | None:
    """Return the value whose key equals `name` apart from case and outer spaces, or None."""
    if name in values:
        return values[name]
    return next((value for key, value in values.items() if fold_name(key) == fold_name(name)), None)


def replace_surrogates(text: str) -> str:
    """Replace each lone surrogate, such as half an emoji from a truncated JSON string, with U+FFFD."""
    return text if text.isascii() or is_encodable(text) else SURROGATE.sub("\ufffd", text)


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def is_header(cells: Sequence[Any], expected_columns: Sequence[str]) -> bool:
    return any(isinstance(cell, str) and cell.strip().casefold() in map(fold_name, expected_columns) for cell in cells)


def create_missing_column_error(
    location: str, expected_columns: Sequence[str], columns: Iterable[str], may_lack_header: bool = False
) -> UserError:
    listed = ", ".join(filter(None, map(str.strip, columns)))[:200]
    remedy = "rename it, or see --text-column"
    if may_lack_header:
        example = "tokens,labels" if expected_columns[0] == "tokens" else ",".join([*expected_columns, "label"])
        remedy += f"; if the file has no header, name its columns, as in --columns {example}"
    return UserError(f"{location} has no column {' or '.join(expected_columns)} (it has: {listed}); {remedy}")


def name_columns(header: Record, expected_columns: Sequence[str]) -> list[str]:
    """Return a distinct name for each cell of `header`."""
    location, cells = header
    names: dict[str, str] = {}
    for number, cell in enumerate(cells, 1):
        name = f"column {number}" if is_blank(cell) else str(cell).strip()
        if fold_name(name) in names and is_header([name], expected_columns):
            raise UserError(f"{location}: two columns are named {name}; rename one")
        while fold_name(name) in names:
            name = f"{name} ({number})"
        names[fold_name(name)] = name
    return list(names.values())


def build_rows(
    header: Record, records: Iterable[Record], expected_columns: Sequence[str], keep_blank: bool
) -> Iterator[Row]:
    """Yield a Row for each record.

    Blank records and repeats of a header of several columns are dropped, unless `keep_blank`. Records without any
    cell at the end of the table are always dropped.
    """
    names = name_columns(header, expected_columns)
    header_cells = list(header[1]) if len(names) > 1 and not keep_blank else None
    empty_locations = []
    for location, cells in records:
        if not cells:
            if keep_blank:
                empty_locations.append(location)
            continue
        if cells == header_cells or (not keep_blank and is_blank(cells[0]) and all(map(is_blank, cells))):
            continue
        if len(cells) != len(names):
            if not all(map(is_blank, cells[len(names) :])):
                raise UserError(
                    f"{location}: {len(cells)} cells under {len(names)} columns; put quotes around the text"
                )
            cells = [*cells, *[None] * len(names)]
        if empty_locations:
            yield from (Row(dict.fromkeys(names), empty_location) for empty_location in empty_locations)
            empty_locations.clear()
        yield Row(dict(zip(names, cells)), location)
