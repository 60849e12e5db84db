"""The table of tasks."""

from __future__ import annotations

from pathlib import Path

from minibert.tasks.classify.spec import CLASSIFY
from minibert.tasks.embed.spec import EMBED
from minibert.tasks.mlm.spec import MLM
from minibert.tasks.parse.spec import PARSE
from minibert.tasks.qa.spec import QA
from minibert.tasks.segment.spec import SEGMENT
from minibert.tasks.spec import TaskSpec
from minibert.tasks.tag.spec import TAG

TASKS: dict[str, TaskSpec] = {
    "mlm": MLM,
    "classify": CLASSIFY,
    "tag": TAG,
    "segment": SEGMENT,
    "qa": QA,
    "parse": PARSE,
    "embed": EMBED,
}
DEFAULT_TASK = "mlm"  # for a checkpoint with no other task's head


def find_task(stored_task: str, architectures: str, directory: Path) -> str:
    """Return the task of a model, from its metadata, the `architectures` of its config.json, or its files."""
    if stored_task in TASKS:
        return stored_task
    matches = [name for name, spec in TASKS.items() if spec.architecture and spec.architecture in architectures]
    if "For" not in architectures:  # the encoder alone
        matches = [name for name, spec in TASKS.items() if spec.marker_file and (directory / spec.marker_file).exists()]
    return matches[0] if matches else DEFAULT_TASK
