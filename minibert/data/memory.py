"""Rows that a Python caller passes in place of paths. They are spooled to a file, which a run keeps for its resume.

The file's first line holds the class names as JSON. Each other line holds one row, or one text.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from minibert.data.features import ClassNames, extract_class_names
from minibert.data.file_names import has_data_name
from minibert.errors import UserError
from minibert.settings.schema import DATA_SETTINGS

SPOOLED_NAME = re.compile(r"(?P<setting>\w+)-[0-9a-f]{16}(?P<texts>\.texts)?\.rows\.jsonl")
PATH_WITHOUT_SUFFIX = re.compile(r"hf://.*|(?!https?:)[!-~]*[/\\*][!-~]*")
ACCEPTED_VALUES = "give paths, a list of dictionaries or of strings, a DataFrame or a datasets.Dataset"


class PathList(list[str]):
    """Strings that are paths whatever they look like, such as those from the command line."""


def is_spooled(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` has the name of a file that `spool_rows` wrote."""
    return bool(SPOOLED_NAME.fullmatch(os.path.basename(path)))


def resembles_path(item: Any) -> bool:
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    return bool(has_data_name(item) or PATH_WITHOUT_SUFFIX.fullmatch(item) or os.path.exists(item))


def holds_rows(value: Any) -> bool:
    """Return whether a data setting's `value` is rows. A list is paths if at least half of its items resemble one."""
    if isinstance(value, str | bytes | os.PathLike | PathList):
        return False
    if not isinstance(value, list | tuple):
        return isinstance(value, Iterable) or hasattr(value, "to_pylist")
    if len(value) == 1 and isinstance(value[0], str):
        return False
    sample = value[:1000]
    return 2 * sum(map(resembles_path, sample)) < len(sample)


def extract_rows(value: Any, setting: str) -> tuple[Iterable[Any], ClassNames]:
    """Return the rows of a table of any supported library, and the names of its integer labels."""
    if isinstance(value, Mapping):
        is_columnar = all(isinstance(column, list | tuple) or hasattr(column, "tolist") for column in value.values())
        if not is_columnar or len({len(column) for column in value.values()}) != 1:
            raise UserError(
                f"{setting}= is a mapping with the keys {', '.join(map(str, value))[:200]}; "
                f'give one split, as in {setting}=splits["train"], or columns that are lists of one length'
            )
        return (dict(zip(value, cells)) for cells in zip(*value.values())), {}
    if hasattr(type(value), "with_format"):  # datasets
        return value.with_format(None), extract_class_names(value.features.to_dict() if value.features else None)
    if hasattr(type(value), "itertuples"):  # pandas
        if len(duplicates := value.columns[value.columns.duplicated()]):
            raise UserError(f"{setting}= has two columns named {duplicates[0]}; rename or drop one")
        return (dict(zip(value.columns, cells)) for cells in value.itertuples(index=False, name=None)), {}
    for method in ("to_dicts", "to_pylist"):  # polars, pyarrow
        if hasattr(type(value), method):
            return getattr(value, method)(), {}
    return value, {}


def convert_cell(value: Any) -> Any:
    """Return the JSON form of a value that `json` cannot write: an array, a set, a missing value or a date."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def is_missing(value: Any) -> bool:
    return value is None or type(value).__name__ == "NAType" or (isinstance(value, float) and value != value)


def spool_rows(value: Any, setting: str, directory: Path) -> Path:
    """Write the rows of `value` into `directory`, and return the path. Its name depends only on the content."""
    rows, class_names = extract_rows(value, setting)
    encoder = json.JSONEncoder(ensure_ascii=False, default=convert_cell)
    digest = hashlib.sha256()
    row_types = set()
    path = directory / setting
    with path.open("wb") as file:
        for index, row in enumerate(chain([class_names], rows), -1):
            if isinstance(row, Mapping):
                row = {str(name): None if is_missing(cell) else cell for name, cell in row.items()}
            elif is_missing(row):
                row = None
            elif not isinstance(row, str):
                raise UserError(f"{setting}[{index}] is of type {type(row).__name__}; {ACCEPTED_VALUES}")
            if index >= 0 and row is not None:
                row_types.add(isinstance(row, str))
            if len(row_types) > 1:
                raise UserError(f"{setting}[{index}]: strings and dictionaries are mixed; give rows of one type")
            try:
                line = encoder.encode(row).encode(errors="backslashreplace") + b"\n"  # a JSON escape for a surrogate
            except (TypeError, ValueError, RecursionError) as error:
                raise UserError(f"{setting}[{index}] cannot be stored as JSON ({error}); drop that column") from None
            digest.update(line)
            file.write(line)
    if not row_types:
        raise UserError(f"{setting}= has no rows; {ACCEPTED_VALUES}")
    kind = ".texts" if True in row_types else ""
    return path.rename(directory / f"{setting}-{digest.hexdigest()[:16]}{kind}.rows.jsonl")


@contextmanager
def spool_data_settings(flags: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield `flags` with the path of a temporary file in place of each data setting that holds rows."""
    flags = dict(flags)
    with ExitStack() as stack:
        for setting in DATA_SETTINGS:
            if isinstance(flags.get(setting), Iterator):  # Path.glob() yields paths, and a generator may yield rows
                flags[setting] = list(flags[setting])
            if holds_rows(flags.get(setting)):
                directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="minibert-"))
                flags[setting] = str(spool_rows(flags[setting], setting, Path(directory)))
        yield flags
