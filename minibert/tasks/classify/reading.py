"""Reads the labels of every kind of head, and describes a new head from its training rows."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from minibert.console import print_notice
from minibert.data.labels import (
    MAX_CLASSES,
    LabelDecoder,
    LabelEncoder,
    LabelledRow,
    choose_names,
    count_spellings,
    fold_label,
    normalize_label,
    parse_list_literal,
    parse_number,
    read_label_cell,
    read_labelled_rows,
)
from minibert.data.readers import detect_format, read_rows
from minibert.data.rows import Row, get_by_name, is_blank
from minibert.data.sources import Source
from minibert.errors import UserError
from minibert.tasks.classify.targets import MULTI_LABEL, REGRESSION, SINGLE_LABEL, HeadMetadata

FLAG_VALUES = {"1": True, "true": True, "yes": True, "x": True, "0": False, "false": False, "no": False}
SEPARATOR = re.compile("[;|]")
NUMBER_LIST = re.compile(r"\s*\[[\d\s.,]*\]\s*")
THOUSANDS_OR_DECIMAL = re.compile(r"\s*[+-]?[1-9]\d{0,2},\d{3}\s*")
MAX_VALUE = 1e30  # its square, in units of the scale, and the head's weights must fit float32


class LabelSetReader:
    """Reads one source's labels for a multi-label task: from a 0/1 column per label, a list, or a separated cell."""

    def __init__(self, source: Source, text_columns: Sequence[str], task: str, names: Sequence[str]) -> None:
        """`names` are the labels that a flag or a trained model fixes, or empty."""
        self.iter_rows: Callable[[], Iterator[Row]] = partial(read_rows, source, text_columns)
        self.task = task
        self.names = names
        self.folded_names = set(map(fold_label, names))
        self.source = source
        self.decoder: LabelDecoder | None = None

    @cached_property
    def has_explicit_zeros(self) -> bool:
        """Whether the source writes a label's absence as 0. Otherwise an empty cell stands for it."""
        cells = (normalize_label(row.get(name)) or "" for row in self.iter_rows() for name in self.names)
        return any(FLAG_VALUES.get(cell.casefold()) is False for cell in cells)

    @cached_property
    def is_null_unlabelled(self) -> bool:
        """Otherwise null stands for an empty cell, as in a sheet, or in a column of texts that pandas read from one."""
        if detect_format(self.source) in ("csv", "tsv", "xlsx"):
            return False
        cells = [cell for row in self.iter_rows() if (cell := read_label_cell(row, self.task)) is not None]
        if not cells or any(isinstance(cell, list) or is_blank(cell) for cell in cells):
            return True
        print_notice(
            f"{self.source.name}: a missing value in {self.task} is read as an empty set of labels; "
            "write -100 in a row that is unlabelled."
        )
        return False

    @cached_property
    def separator(self) -> re.Pattern[str]:
        """Commas separate labels only in a source that never uses ; or |."""
        cells = (row.get(self.task) for row in self.iter_rows())
        has_separator = any(isinstance(cell, str) and SEPARATOR.search(cell) for cell in cells)
        return SEPARATOR if has_separator else re.compile(",")

    def __call__(self, row: Row) -> list[str] | None:
        """Return the row's labels, or None if it is not labelled for the task."""
        missing = next((name for name in self.names if not row.has_column(name)), None)
        if self.names and missing is None and (len(self.names) > 1 or not row.has_column(self.task)):
            return self.read_columns(row)
        if row.has_column(self.task):
            return self.read_cell(row)
        if sum(map(row.has_column, self.names)) > len(self.names) / 2:
            raise UserError(f"{row.location} has no column {missing}, a label of {self.task}; check --multi-label")
        return None

    def read_columns(self, row: Row) -> list[str] | None:
        cells = {name: normalize_label(row.get(name)) for name in self.names}
        if not any(cells.values()) and self.has_explicit_zeros:
            return None
        for name, cell in cells.items():
            is_valid = cell.casefold() in FLAG_VALUES if cell else not self.has_explicit_zeros
            if not is_valid:
                raise UserError(f"{row.location}: {name} is {repr(cell)[:60] if cell else 'empty'}; write 0 or 1")
        return [name for name, cell in cells.items() if cell and FLAG_VALUES[cell.casefold()]]

    def read_cell(self, row: Row) -> list[str] | None:
        cell = read_label_cell(row, self.task)
        if isinstance(cell, str) and NUMBER_LIST.fullmatch(cell):
            cell = parse_list_literal(cell)
        if is_blank(cell):
            return None if cell is None and self.is_null_unlabelled else []
        if isinstance(cell, list):
            items = self.expand_multi_hot(cell, row)
        elif normalize_label(cell) is None:
            return None
        elif isinstance(cell, str) and fold_label(cell) not in self.folded_names:
            items = self.separator.split(cell.strip(" []"))
        else:
            items = [cell]
        self.decoder = self.decoder or LabelDecoder(get_by_name(row.class_names, self.task), self.names, False)
        return [label for label in map(self.decoder.decode, items) if label is not None]

    def expand_multi_hot(self, items: list[Any], row: Row) -> list[Any]:
        """Return the names that a list such as [0, 1, 1] marks, and any other list unchanged."""
        if not all(item in (0, 1) for item in items) or len(set(items)) == len(items):
            return items
        if len(items) != len(self.names) or len(items) == 2:  # [0, 1] could be two label indices
            raise UserError(
                f"{row.location}: {self.task} is a list of {len(items)} zeros and ones; name three or more positions "
                f"with --multi-label {self.task}=NAME,NAME,..., or write the labels' names"
            )
        return [name for name, item in zip(self.names, items) if item]


def read_value(task: str, row: Row) -> float | None:
    """Return the row's number for a regression task, or None for an empty cell. -100 is a number here."""
    cell = row.get(task)
    if is_blank(cell) or cell != cell:  # NaN differs from itself
        return None
    if isinstance(cell, str) and THOUSANDS_OR_DECIMAL.fullmatch(cell):
        raise UserError(f"{row.location}: the comma in {cell!r} is ambiguous; write a decimal point, or no separator")
    value = cell if isinstance(cell, int | float) else parse_number(str(cell).strip().casefold().replace("\u2212", "-"))
    if value is None or not abs(value) < MAX_VALUE:
        raise UserError(f"{row.location}: {task} is {cell!r:.60}; give a number below {MAX_VALUE:g}, or leave it empty")
    return float(value)


def read_task_rows(
    sources: Sequence[Source],
    columns: Sequence[str],
    problem_types: Mapping[str, str],
    known_names: Mapping[str, list[str]],
) -> list[LabelledRow]:
    """Read labelled rows. By its task's problem type, a label is a class name, a list of names or a number."""
    rows = []
    for source in sources:
        readers: dict[str, Callable[[Row], Any]] = {}
        for task, problem_type in problem_types.items():
            if problem_type == MULTI_LABEL:
                readers[task] = LabelSetReader(source, columns, task, get_by_name(known_names, task) or [])
            elif problem_type == REGRESSION:
                readers[task] = partial(read_value, task)
        rows += read_labelled_rows([source], columns, list(problem_types), known_names, readers)
    return rows


def describe_head(
    task: str, problem_type: str, rows: Sequence[LabelledRow], given: Mapping[str, list[str]], rejects_ambiguous: bool
) -> HeadMetadata:
    """Return a new head for the training `rows`. `given` has the names that flags list, by task."""
    if problem_type == SINGLE_LABEL:
        classes = LabelEncoder.from_rows(task, rows, given, rejects_ambiguous)
        return HeadMetadata(task, classes.names, classes.numbered)
    rows = [row for row in rows if task in row.labels]
    if problem_type == REGRESSION:
        values = np.array([row.labels[task] for row in rows])
        if len(set(values)) < 2:
            raise UserError(f"the data has {len(set(values))} different numbers for {task}; check --regression")
        scale = 2.0 ** round(math.log2(max(values.std(), 1 / MAX_VALUE)))
        return HeadMetadata(task, [task], False, REGRESSION, mean=float(np.float32(values.mean())), scale=scale)
    spellings = count_spellings(label for row in rows for label in row.labels[task])
    if not 1 <= len(spellings) <= MAX_CLASSES:
        raise UserError(
            f"the data has {len(spellings):,} labels for {task}, not 1 to {MAX_CLASSES:,}; check --multi-label"
        )
    names = get_by_name(given, task) or get_by_name(rows[0].class_names, task)
    return HeadMetadata(task, names or choose_names(spellings), bool(names), MULTI_LABEL)
