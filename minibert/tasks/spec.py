"""What the rest of minibert knows about a task. It is importable without torch, so `--help` starts at once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from minibert.metadata import ModelMetadata
from minibert.settings.schema import TrainingSettings


@dataclass(frozen=True)
class TaskSpec:
    settings_class: type[TrainingSettings]
    task_class: str  # "module:Class" of its `Task`, imported on first use
    predictor_class: str  # the same for its `Predictor`
    methods: tuple[str, ...]  # the predictor's public methods
    title: str  # for the model card, as are the next three fields
    usage: str  # a call of the predictor
    pipeline_tag: str
    library_name: str | None = None  # another library than transformers that loads the model with its head
    architecture: str | None = None  # transformers' class suffix; such a checkpoint from elsewhere loads as this task
    marker_file: str | None = None  # a checkpoint from elsewhere with this file and no task's head does too
    needs_head: bool = True  # otherwise any model can be a baseline
    # Code for transformers that defines `predict` from `MODEL` and `clean`, for models with that architecture.
    render_snippet: Callable[[ModelMetadata], str] | None = None
