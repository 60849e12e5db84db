"""How a setting is declared, and how flags, keywords and recipe keys are parsed against the declarations."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from dataclasses import field, fields
from enum import StrEnum
from typing import Any

from minibert.errors import UserError
from minibert.settings.parsers import Parser


class Group(StrEnum):
    """The sections of `--help`, in order."""

    MAIN = "main options"
    TASK = "task options"
    DATA = "data"
    VOCABULARY = "vocabulary"
    OPTIMIZATION = "optimization"
    VALIDATION = "validation"
    RUN = "saving and resuming"
    HARDWARE = "hardware"


def define_option(
    default: Any,
    parse: Parser,
    help: str,
    group: Group = Group.TASK,
    mutable_on_resume: bool = False,
    **metadata: Any,
) -> Any:
    """Return the dataclass field of a setting.

    Args:
        mutable_on_resume: a resume may change the setting, because the result does not depend on it.
        metadata: `negatable=True` adds a `--no-` flag. `internal=True` hides the setting from users.
            `format_1_value` is its value in runs and models of format 1, which were stored without it.
    """
    metadata |= {"parse": parse, "help": help, "group": group, "mutable_on_resume": mutable_on_resume}
    return field(default=default, metadata=metadata)


def override_default(settings_class: Any, name: str, default: Any, help: str | None = None, **changes: Any) -> Any:
    """Return the field `name` of `settings_class` with another default, for a subclass."""
    metadata = settings_class.__dataclass_fields__[name].metadata
    return field(default=default, metadata={**metadata, "help": help or metadata["help"], **changes})


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_settings(settings_class: Any, values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the `values` that are not None, parsed. An error message starts with `prefix`."""
    options = {option.name: option for option in fields(settings_class)}
    parsed = {}
    for key, value in values.items():
        name = key.replace("-", "_")
        if name not in options:
            matches = difflib.get_close_matches(name, options, 1)
            remedy = f"did you mean {matches[0]}?" if matches else "see --help"
            raise UserError(f"{prefix}unknown setting {name}; {remedy}")
        try:
            if value is not None:
                parsed[name] = options[name].metadata["parse"](value)
        except UserError as error:
            raise UserError(f"{prefix}{error}") from None
        except ValueError as error:
            raise UserError(f"{prefix}{format_flag(name)} cannot be {value!r:.60}; give {error}") from None
    return parsed


def build_settings[T](settings_class: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    return settings_class(**parse_settings(settings_class, values, prefix))
