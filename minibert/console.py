"""Progress and notices, which go to standard error."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

NOTICES_ENABLED = ContextVar("notices_enabled", default=True)


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def format_count(count: int, noun: str) -> str:
    """Return a count with a noun whose plural ends in s, such as `1 row` or `1,200 rows`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


@contextmanager
def suppress_notices() -> Iterator[None]:
    """Drop this thread's notices, for work that repeats what has been reported."""
    token = NOTICES_ENABLED.set(False)
    try:
        yield
    finally:
        NOTICES_ENABLED.reset(token)


def print_notice(text: str) -> None:
    """Write a line to standard error without breaking a progress bar. Under torchrun, only rank 0 writes."""
    from tqdm import tqdm  # importing it takes a quarter of the time of `--help`

    if is_main_process() and NOTICES_ENABLED.get():
        tqdm.write(text, file=sys.stderr)
