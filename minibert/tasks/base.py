"""The training side of a task: what the pipeline asks it for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, Protocol

from minibert.artifacts import ArtifactDirectory
from minibert.data.sources import Source
from minibert.manifest import write_manifest
from minibert.pretrained import Pretrained
from minibert.runs.log import read_evaluations
from minibert.runs.run import Run
from minibert.settings.schema import TrainingSettings
from minibert.task_model import TaskModel
from minibert.tokenizer.cleaning import Cleaner
from minibert.tokenizer.counting import CorpusStatistics
from minibert.training.objective import Objective
from minibert.training.trainer import TrainingContext

DEFAULT_VIEW = "target"
TYPICAL_MAX_LENGTH = 512


class Split(Protocol):
    """Training data and its validation data."""

    @property
    def validates_on_training_data(self) -> bool: ...

    def collect_statistics(self) -> CorpusStatistics:
        """Return the statistics of the cleaned training text."""


class Dataset(Protocol):
    @property
    def fold_count(self) -> int:
        """The number of splits with validation data: 1 without `--folds`, or 0 if there is no such data."""

    def get_split(self, fold: int | None) -> Split:
        """Return the split that validates on `fold`, or for None the one that trains on everything."""

    def sample_texts(self) -> list[str]:
        """Return the text of a few hundred training examples."""

    def write_validation_set(self, artifacts: ArtifactDirectory) -> None:
        """Store the rows that `minibert eval` scores when it gets no `--data`."""


@dataclass(frozen=True)
class Stage:
    """One training. Most runs have one, in the run's own directory; folds, seeds and views make several."""

    directory: Path
    settings: Any
    split: Any
    view: int = 0
    keep_best: bool = True  # a fold only measures, and keeps no model
    epochs: float | None = None  # the length that the folds selected; it replaces that of `settings`


@dataclass(frozen=True)
class Selection:
    """The evaluation that was best over the folds."""

    steps: list[int]  # in each fold
    epochs: float


class Task(ABC):
    """A task on data in memory subclasses `SupervisedTask` instead."""

    model_class: ClassVar[type[TaskModel]]
    # Whether it fits its decoder to validation predictions. Then `--eval-data` is only scored, and never selects.
    tunes_decoder: ClassVar[bool] = False

    def __init__(self, settings: Any, sources: Mapping[str, Sequence[Source]]) -> None:
        """`sources` has the files of each data setting."""
        self.settings = settings
        self.sources = sources
        self.view_names = [DEFAULT_VIEW]  # the views of the data that get models of their own

    @property
    def seeds(self) -> list[int] | None:
        """The seeds of an ensemble, or None for one model."""
        return None

    @property
    def refits(self) -> bool:
        """Whether the folds only select the length of training, and the final models train on everything."""
        return False

    @property
    def selects_evaluation(self) -> bool:
        """Whether `select_evaluation` runs on the validated stages."""
        return self.tunes_decoder or self.refits

    @abstractmethod
    def load_dataset(self, cleaner: Cleaner, artifacts: ArtifactDirectory) -> Dataset: ...

    @abstractmethod
    def create_model(self, pretrained: Pretrained, stage: Stage) -> TaskModel:
        """Return the encoder of `pretrained` with a new head for the stage's data."""

    @abstractmethod
    def create_objective(self, model: Any, pretrained: Pretrained, stage: Stage, context: TrainingContext) -> Objective:
        """Encode the stage's data. `model` is from `create_model`, or on a resume from a checkpoint."""

    @abstractmethod
    def count_data(self, objective: Any, stage: Stage) -> dict[str, Any]:
        """Return the sizes of the data by name. They are printed, put on the model card, and compared on a resume."""

    def open_base_model(self, address: str) -> Pretrained:
        return Pretrained.open(address)

    def estimate_step_tokens(self, text_length: float) -> float:
        """Return about how many tokens a step has, given the mean tokens in an example's text."""
        return (self.settings.batch_size or 1) * min(text_length, TYPICAL_MAX_LENGTH)

    def choose_settings(self, pretrained: Pretrained, statistics: CorpusStatistics) -> dict[str, Any]:
        """Return values for the settings that the user left open. They are stored, so a resume never chooses again."""
        return {}

    def complete_settings(self, settings: Any, objective: Any) -> TrainingSettings:
        """Return a stage's settings with those that follow from its encoded data."""
        return settings

    def select_evaluation(self, stages: Sequence[Stage]) -> Selection:
        """Return the evaluation with the best mean score over the finished `stages`, which are one view's folds."""
        evaluations = ([entry for step, entry in read_evaluations(s.directory).items() if step] for s in stages)
        best = max(zip(*evaluations), key=lambda entries: fmean(entry["score"] for entry in entries))
        return Selection([entry["step"] for entry in best], fmean(entry["epoch"] for entry in best))

    def write_results(self, run: Run, members: Sequence[Sequence[Path]], selections: Sequence[Any]) -> None:
        """Write what prediction needs besides the final models, which `members` lists by view."""
        if members[0] != [run.directory]:
            write_manifest(run.artifacts, dict(zip(self.view_names, members)))
