"""`log.jsonl`, which has a line for each step and for each evaluation."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from minibert.layout import LOG_FILE


def read_log(directory: Path) -> list[dict[str, Any]]:
    """Return the entries of a run or a stage, without any line that a kill cut short."""
    path = Path(directory, LOG_FILE)
    entries = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            entry = json.loads(line)
            if isinstance(entry, dict) and isinstance(entry.get("step"), int):
                entries.append(entry)
    return entries


def read_evaluations(directory: Path) -> dict[int, dict[str, Any]]:
    """Return the entries of the evaluations by step."""
    return {entry["step"]: entry for entry in read_log(directory) if "eval_loss" in entry}
