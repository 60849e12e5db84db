"""Parsers for the values of settings. Each takes a flag's text or a Python value, and returns the typed value.

A parser's `ValueError` describes the values that it accepts.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

Parser = Callable[[Any], Any]
DURATION = re.compile(r"(?:(\d+\.?\d*)h)? ?(?:(\d+\.?\d*)m)? ?(?:(\d+\.?\d*)s)?")


def make_number_parser(number_type: type, low: float, high: float = math.inf, exclusive: bool = False) -> Parser:
    """Return a parser for numbers in [low, high), or in (low, high) if `exclusive`."""

    def parse_number(value: Any) -> Any:
        with suppress(ValueError, TypeError, OverflowError):
            number = number_type(value)
            in_range = (low < number if exclusive else low <= number) and number < high
            if in_range and number == float(value) and not isinstance(value, bool):
                return number
        limits = f"{'above' if exclusive else 'from'} {low}" + (f" and below {high}" if high < math.inf else "")
        raise ValueError(f"{'an integer' if number_type is int else 'a number'} {limits}")

    return parse_number


def make_choice_parser(*choices: str) -> Parser:
    """Return a parser for one of `choices`. Its name, which `--help` shows, lists them."""

    def parse_choice(value: Any) -> str:
        if value not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return value

    parse_choice.__name__ = "|".join(choices)
    return parse_choice


parse_count = make_number_parser(int, 1)
parse_natural = make_number_parser(int, 0)
parse_fraction = make_number_parser(float, 0, 1)
parse_positive = make_number_parser(float, 0, exclusive=True)
parse_non_negative = make_number_parser(float, 0)


def parse_bool(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def parse_text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("text")
    return os.fspath(value)


def parse_paths(value: Any) -> list[str]:
    return [parse_text(item) for item in (value if isinstance(value, list | tuple) and value else [value])]


def parse_word_list(value: Any) -> list[str]:
    """Split a string, or each string of a list, at its commas."""
    items = value if isinstance(value, list | tuple) else [value]
    words = [word.strip() for item in items for word in str(item).split(",")]
    if not words or not all(words):
        raise ValueError("words with commas between them")
    return words


def parse_name_list(value: Any) -> list[str]:
    """Like `parse_word_list`, for names that must differ in more than case."""
    with suppress(ValueError):
        names = parse_word_list(value)
        if len({name.casefold() for name in names}) == len(names):
            return names
    raise ValueError("different names with commas between them")


def parse_text_columns(value: Any) -> list[str]:
    columns = parse_name_list(value)
    if len(columns) > 2:
        raise ValueError("one name, or two for pairs")
    return columns


def parse_device_count(value: Any) -> int | str:
    with suppress(ValueError):
        return value if value == "auto" else parse_count(value)
    raise ValueError("auto, or an integer from 1")


def parse_seeds(value: Any) -> list[int]:
    seeds = list(map(parse_natural, parse_word_list(value)))
    if len(set(seeds)) < len(seeds):
        raise ValueError("different numbers with commas between them")
    return seeds


def parse_cleaning_rules(value: Any) -> list[Any]:
    from minibert.tokenizer.cleaning import Cleaner

    return Cleaner(value if isinstance(value, list | tuple) else parse_text(value)).rules


def parse_duration(value: Any) -> float:
    """Return the seconds in a duration such as `11h30m`."""
    match = DURATION.fullmatch(str(value))
    seconds = sum(float(part or 0) * unit for part, unit in zip(match.groups(), (3600, 60, 1))) if match else 0
    if not seconds:
        raise ValueError("a time with its unit, such as 11h30m, 45m or 90s")
    return seconds


def parse_class_names(value: Any) -> dict[str, list[str]]:
    """Return each task's class names, from a mapping or from items such as `TASK=NAME,NAME`."""
    if not isinstance(value, Mapping):
        items = [item.partition("=") for item in parse_paths(value)]
        if not all(task and separator for task, separator, _ in items):
            raise ValueError("TASK=NAME,NAME,...")
        value = {task.strip(): names for task, _, names in items}
    return {task: parse_name_list(names) for task, names in value.items()}


def parse_label_sets(value: Any) -> dict[str, list[str]]:
    """Like `parse_class_names`, but an item may also be `TASK` or `TASK,TASK`. Such a task gets no names."""
    if isinstance(value, Mapping):
        return {parse_text(task): parse_name_list(names) if names else [] for task, names in value.items()}
    tasks: dict[str, list[str]] = {}
    for item in parse_paths(value):
        tasks |= parse_class_names(item) if "=" in item else {task: [] for task in parse_name_list(item)}
    return tasks


def parse_tag_names(value: Any) -> dict[str, list[str]]:
    """Return a tagger's class names in the form of `parse_class_names`. `COLUMN=` in front of them is optional."""
    if isinstance(value, str):
        value = re.sub(r"^\w+=", "", value)
    if isinstance(value, Mapping):
        if len(value) != 1:
            raise ValueError("NAME,NAME,...")
        (value,) = value.values()
    return {"tags": parse_name_list(value)}


def parse_column(value: Any) -> str:
    return str(value) if type(value) is int else parse_text(value)


# Their flags take several arguments.
MULTI_VALUE_PARSERS = (parse_paths, parse_class_names, parse_text_columns, parse_label_sets)
