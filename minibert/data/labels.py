"""Labelled rows from tables, with one class for a label however it was typed."""

from __future__ import annotations

import ast
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from minibert.console import format_count, print_notice
from minibert.data.readers import read_rows
from minibert.data.rows import Row, get_by_name, replace_surrogates
from minibert.data.sources import Source
from minibert.errors import UserError

INTEGER = re.compile(r"([+-]?)(\d{1,18})(?:\.0*|,00?)?")
NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)(e[+-]?\d{1,2})?")
INVISIBLE_CHARACTER = re.compile("[\u200b\u200e\u200f\u061c\u202a-\u202e\ufeff]")
SPREADSHEET_ERROR = re.compile(r"#(n/a|name\?|(ref|value|num|null|div/0|spill|calc)!)")
LIST_LITERAL = re.compile(r"""\s*\[\s*(['"].*['"]\s*)?\]\s*""")
LIST_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s'",\[\]]+""")
NUMPY_LIST = re.compile(rf"\[\s*(?:(?>{LIST_ITEM.pattern})(?:\s+|(?=\])))*+\]")  # items without commas
LABEL_SEPARATOR = re.compile("[;|,]")
MAX_CLASSES = 10_000
MAX_SCALE_POINTS = 21  # of a rating scale, such as 0 to 10 in halves
SIGNED_SCALE = frozenset(("-1", "0", "1"))


@dataclass(frozen=True)
class LabelledRow:
    texts: tuple[str, ...]  # one, or a pair
    labels: dict[str, Any]  # of the tasks that the row is labelled for
    location: str
    class_names: Mapping[str, list[str]] = field(default_factory=dict, compare=False)  # as its file declares them


def normalize_label(cell: Any) -> str | None:
    """Return a label without what a spreadsheet adds to it, or None for no label. Leading zeros are kept."""
    return None if cell is None or cell != cell else normalize_label_text(str(cell))  # NaN differs from itself


@lru_cache(maxsize=4096)
def normalize_label_text(text: str) -> str | None:
    label = " ".join(INVISIBLE_CHARACTER.sub("", unicodedata.normalize("NFKC", text)).split()).replace("\u2212", "-")
    if match := INTEGER.fullmatch(label):
        value = int(match[1] + match[2])
        label = "-" * (value < 0) + str(abs(value)).zfill(len(match[2]))
    return None if label in ("", "-100") else replace_surrogates(label)


def fold_label(name: str) -> str:
    return (normalize_label(name) or name).casefold()


def parse_number(label: str) -> float | None:
    return float(label.replace(",", ".")) if NUMBER.fullmatch(label) else None


def sort_labels(labels: Collection[str]) -> list[str]:
    """Return the numbers by value, and then the other labels by their case-folded names."""

    def get_sort_key(label: str) -> tuple[bool, float, str, str]:
        number = parse_number(label)
        return number is None, number or 0, label.casefold(), label

    return sorted(labels, key=get_sort_key)


class LabelDecoder:
    """Turns one column's cells into labels.

    `declared_names` name the column's integers in the file's metadata. `known_names` are the classes that --labels
    or a trained model fixes. `strips_zeros` reads 007 as 7, as minibert 0.1 did.
    """

    def __init__(
        self, declared_names: Sequence[str] | None, known_names: Sequence[str] | None, strips_zeros: bool
    ) -> None:
        self.strips_zeros = strips_zeros
        self.known = set(map(fold_label, known_names or ()))
        self.ignores_minus_one = bool(declared_names or known_names) and "-1" not in self.known
        declared = set(map(fold_label, declared_names or ()))
        indices = set(map(str, range(-1, len(declared))))
        # The known classes may be other names for the integers, or the integers themselves.
        is_renamed = self.known and not declared <= self.known and (self.known <= indices or not declared & self.known)
        self.names = {str(index): normalize_label(name) for index, name in enumerate(declared_names or ())}
        if is_renamed:
            self.names = {}
        self.are_names_labels = not declared.isdisjoint(indices)  # then the text "1" is a name, and only 1 an index
        self.has_minus_one = False

    def decode(self, cell: Any) -> str | None:
        label = normalize_label(cell)
        if label is None:
            return None
        if label == "-1" and self.ignores_minus_one:
            self.has_minus_one = True
            return None
        if label in self.names and not (self.are_names_labels and isinstance(cell, str)):
            return self.names[label]
        if label[0] == "0" and label.isdecimal() and label not in self.known:
            stripped = label.lstrip("0") or "0"
            return stripped if self.strips_zeros or stripped in self.known else label  # the classes of an older model
        return label


def read_label_cell(row: Row, task: str) -> Any:
    """Return the cell of `task`: a single value, or a flat list, which a table may hold in its printed form."""
    cell = row.get(task)
    if isinstance(cell, str) and "[" in cell and LIST_LITERAL.fullmatch(cell):
        cell = parse_list_literal(cell)
    if isinstance(cell, dict) and "choices" in cell:  # Label Studio
        cell = cell["choices"]
    if isinstance(cell, dict) or (isinstance(cell, list) and any(isinstance(item, list | dict) for item in cell)):
        raise UserError(
            f"{row.location}: {task} holds a structure, not a label; check --tasks, or use `train tag` for spans"
        )
    return cell


def parse_list_literal(text: str) -> Any:
    """Return the list that Python or numpy prints as `text`, or `text` if it is none."""
    literal = text.strip()
    if NUMPY_LIST.fullmatch(literal):  # Python would concatenate its strings
        literal = f"[{', '.join(LIST_ITEM.findall(literal))}]"
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(literal)
    return text


def unwrap_label(row: Row, task: str) -> Any:
    """Return the cell of `task`. A list of one label stands for that label, and an empty list for none."""
    cell = read_label_cell(row, task)
    if not isinstance(cell, list):
        return cell
    if len(cell) > 1:
        raise UserError(f"{row.location}: {task} holds several labels; pass --multi-label {task}")
    return cell[0] if cell else None


def read_labelled_rows(
    sources: Sequence[Source],
    columns: Sequence[str],
    tasks: Sequence[str],
    known_names: Mapping[str, list[str]] | None = None,
    label_readers: Mapping[str, Callable[[Row], Any]] | None = None,
) -> list[LabelledRow]:
    """Return the rows that have a text in `columns` and a label for one of `tasks`.

    `known_names` has the classes of a trained model by task, and defaults to --labels. A task in `label_readers` takes
    its label, or None, from that function, and any other task takes one class from its column.
    """
    labelled_rows: list[LabelledRow] = []
    skip_counts = Counter[str]()
    label_readers = label_readers or {}
    for source in sources:
        start = len(labelled_rows)
        source_names = known_names or source.options.labels or {}
        column_names: dict[str, Any] = {}
        decoders: dict[str, LabelDecoder] = {}
        for row in read_rows(source, columns):
            column_names |= row.cells
            decoders = decoders or {
                task: LabelDecoder(
                    get_by_name(row.class_names, task), get_by_name(source_names, task), source.options.legacy_reading
                )
                for task in tasks
            }
            texts = tuple(map(row.get_text, columns))
            labels = {}
            for task, decoder in decoders.items():
                label = label_readers[task](row) if task in label_readers else decoder.decode(unwrap_label(row, task))
                if label is not None:
                    labels[task] = label
            if labels and any(map(str.strip, texts)):
                labelled_rows.append(LabelledRow(texts, labels, row.location, row.class_names))
            else:
                skip_counts["no text" if labels else "no label"] += 1
        if len(labelled_rows) == start:
            contents = f"its columns are {', '.join(column_names)[:200]}" if column_names else "it has no rows"
            raise UserError(
                f"{source.name} has no text with a label for {' or '.join(tasks)} ({contents}); "
                "check the file and --tasks"
            )
        for task, decoder in decoders.items():
            if decoder.has_minus_one and not get_by_name(labelled_rows[start].class_names, task):
                check_signed_scale(source, task, {row.labels.get(task) for row in labelled_rows[start:]}, decoder.known)
    for reason, count in skip_counts.items():
        print_notice(f"Left out {format_count(count, 'row')} with {reason}.")
    return labelled_rows


def check_signed_scale(source: Source, task: str, labels: set[str | None], known: set[str]) -> None:
    """Reject a -1/0/1 or -1/1 scale with as many names as points: the names count from 0, so they would be shifted."""
    points = {label for label in labels if label} | {"-1"}
    if points <= SIGNED_SCALE and len(points) == len(known) and points.isdisjoint(known):
        listed = ",".join(sort_labels(points))
        raise UserError(
            f"{source.name}: {task} has the labels {listed}, but class names stand for 0, 1, ... and -1 for no label; "
            f"pass --labels {task}={listed}, or write the names in the file"
        )


def has_ambiguous_minus_one(labels: Collection[str]) -> bool:
    """Return whether -1 may mean "no label": it is the only negative label, and not part of a -1/0/1 scale."""
    negatives = [label for label in labels if (parse_number(label) or 0) < 0]
    return negatives == ["-1"] and not SIGNED_SCALE.issuperset(labels)


def is_continuous(label_counts: Mapping[str, int]) -> bool:
    """Return whether the labels are measurements rather than classes or the points of a rating scale."""
    if any(parse_number(label) is None or re.match(r"0\d", label) for label in label_counts):
        return False
    is_sparse = 2 * len(label_counts) > sum(label_counts.values())
    if all(map(INTEGER.fullmatch, label_counts)):
        return is_sparse and len(label_counts) > MAX_SCALE_POINTS
    is_half_steps = all((2 * (parse_number(label) or 0.0)).is_integer() for label in label_counts)
    return len(label_counts) > MAX_SCALE_POINTS or (is_sparse and not is_half_steps and len(label_counts) > 4)


def find_label_combination(labels: Collection[str]) -> str | None:
    """Return a label that is a list of others, or None. In a hierarchy, such as a|b and a|c, no name changes level."""
    parts = {
        label: [part.strip(" []") for part in LABEL_SEPARATOR.split(label)]
        for label in labels
        if not re.fullmatch(r"-?\d+,5|0,\d+|[\[(].*\)|\(.*\]", label)  # decimal commas and intervals
    }
    first_parts = {names[0] for names in parts.values()} - {"", "other"}
    return next((label for label, names in parts.items() if not first_parts.isdisjoint(set(names) - {names[0]})), None)


def count_spellings(labels: Iterable[str]) -> dict[str, Counter[str]]:
    """Return how often each spelling occurs, by case-folded label."""
    spellings: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for label in labels:
        spellings[label.casefold()][label] += 1
    return spellings


def choose_names(spellings: Mapping[str, Counter[str]]) -> list[str]:
    """Return each label's most frequent spelling, sorted."""
    return sort_labels([min(counts, key=lambda name: (-counts[name], name)) for counts in spellings.values()])


def check_classes(
    task: str, rows: Sequence[LabelledRow], label_counts: Mapping[str, int], rejects_ambiguous: bool
) -> None:
    """Reject labels that cannot be the classes of `task`."""

    def describe_label(label: str) -> str:
        row = next(row for row in rows if row.labels.get(task, "").casefold() == label)
        return f"{row.location}: {row.labels[task]!r}"

    is_numeric = sum(label.isdecimal() for label in label_counts) > 1
    for label in label_counts:
        has_stray_period = label.endswith(".") and label[:-1] in label_counts
        if has_stray_period or SPREADSHEET_ERROR.fullmatch(label) or (is_numeric and label in ("nan", "n/a")):
            raise UserError(
                f"{describe_label(label)} looks like an error, not a class of {task}; "
                "correct or rename it, or leave it empty"
            )
    if rejects_ambiguous:
        remedy = f"or list its classes with --labels {task}=NAME,NAME,..."
        if is_continuous(label_counts):
            raise UserError(
                f"{describe_label(next(iter(label_counts)))} is one of {len(label_counts):,} different numbers in "
                f"{task}, so it is a score, not a class; pass --regression {task}, {remedy}"
            )
        if combination := find_label_combination(label_counts):
            raise UserError(f"{describe_label(combination)} holds several labels; pass --multi-label {task}, {remedy}")
        if has_ambiguous_minus_one(label_counts):
            listed = ",".join(sort_labels(label_counts.keys() - {"-1"}))[:200]
            raise UserError(
                f"{describe_label('-1')} may be a class of {task} or mean no label; pass --labels {task}={listed} to "
                f"leave those rows out, or --labels {task}=-1,{listed} to keep the class"
            )
    if not 2 <= len(label_counts) <= MAX_CLASSES:
        raise UserError(
            f"the data has {len(label_counts):,} classes for {task}, not 2 to {MAX_CLASSES:,}; check --tasks"
        )


@dataclass(frozen=True)
class LabelEncoder:
    """A task's classes in order. If `numbered`, the labels 0, 1, ... stand for them too, as do False and True."""

    task: str
    names: list[str]
    numbered: bool

    @classmethod
    def from_rows(
        cls, task: str, rows: Sequence[LabelledRow], given: Mapping[str, list[str]], rejects_ambiguous: bool = True
    ) -> LabelEncoder:
        """Take the classes from `given` (--labels), else from the files' metadata, else from the labels themselves.

        With `rejects_ambiguous`, unlisted labels that look like scores, lists or a marker for no label are an error.
        """
        rows = [row for row in rows if task in row.labels]
        spellings = count_spellings(row.labels[task] for row in rows)
        names = get_by_name(given, task)
        if not names and rows and (declared := get_by_name(rows[0].class_names, task)):
            folded = set(map(fold_label, declared))
            names = declared if len(folded) == len(declared) and folded.issuperset(spellings) else None
        check_classes(
            task, rows, {label: counts.total() for label, counts in spellings.items()}, rejects_ambiguous and not names
        )
        return cls(task, names or choose_names(spellings), numbered=bool(names))

    @cached_property
    def indices(self) -> dict[str, int]:
        """The class index of each accepted label, case-folded."""
        by_name = {fold_label(name): index for index, name in enumerate(self.names)}
        if not self.numbered or any(name.lstrip("-").isdecimal() for name in by_name):  # then a number is a name
            return by_name
        booleans = {"false": 0, "true": 1} if len(self.names) == 2 else {}
        return booleans | {str(index): index for index in range(len(self.names))} | by_name

    def encode(self, row: LabelledRow) -> int | None:
        """Return the row's class index, or None if it has no label for the task."""
        if self.task not in row.labels:
            return None
        if (index := self.indices.get(row.labels[self.task].casefold())) is None:
            raise UserError(
                f"{row.location}: {row.labels[self.task]!r} is none of the classes of {self.task} "
                f"({', '.join(self.names)[:200]}); correct the label, or leave it empty"
            )
        return index
