"""What the trainer needs from a task: a model, its batches, its loss and its validation metrics."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minibert.data.batch import IGNORE_INDEX, Batch
from minibert.task_model import TaskModel
from minibert.training.distributed import World


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]  # for the log; `loss` is required
    score: float  # the model with the highest is kept
    details: dict[str, float] = field(default_factory=dict)  # by "task metric"; logged, but not printed or plotted
    warnings: list[str] = field(default_factory=list)  # signs that training failed

    @classmethod
    def from_metric(cls, metrics: dict[str, float], name: str) -> Evaluation:
        """Select by the metric `name`, and break ties by the loss."""
        return cls(metrics, metrics[name] - 1e-9 * metrics["loss"])


class Objective(ABC):
    """The loss has one or more terms. Each is summed over a step, and divided by its number of targets in that step."""

    model: TaskModel
    example_count: int
    mean_length: float  # tokens per example
    has_validation_set: bool

    @abstractmethod
    def build_batch(self, indices: np.ndarray, epoch: int) -> Batch:
        """Return these training examples on the device. The result depends on the arguments alone."""

    @abstractmethod
    def compute_loss(self, batch: Batch) -> Tensor:
        """Run the model, and return the sum of each loss term [terms]. It must not make the host wait for a GPU."""

    @abstractmethod
    def evaluate(self, step: int) -> Evaluation:
        """Score the model, which is in evaluation mode, on the validation set."""

    def count_targets(self, batch: Batch) -> Tensor:
        """Return the number of targets of each loss term [terms]."""
        return torch.stack([(labels != IGNORE_INDEX).sum() for labels in batch.labels.values()])

    def prepare_batches(self, batches: list[Batch], world: World) -> list[Batch]:
        """Return this rank's micro-batches, completed with anything that depends on the whole step.

        It runs after the dropout seed is set. `pad_outputs` must return None for a batch that it changed.
        """
        return batches

    def pad_outputs(self, batch: Batch, output_count: int) -> Batch | None:
        """Return the batch with `output_count` outputs and the same loss, for a CUDA graph; or None for no graph."""
        padding = 0, output_count - len(batch.output_indices)
        labels = {name: F.pad(labels, padding, value=IGNORE_INDEX) for name, labels in batch.labels.items()}
        return replace(batch.pad_output_indices(output_count), labels=labels)

    def list_token_ids(self) -> np.ndarray:
        """Return every token id that training can see, apart from special tokens. Duplicates are allowed."""
        chunks = np.array_split(np.arange(self.example_count), -(-self.example_count // 1024))
        return torch.cat([self.build_batch(chunk, 0).sequences.ids.unique() for chunk in chunks]).cpu().numpy()

    def map_token_ids(self, batch: Batch, row_by_token: Tensor) -> Batch:
        """Return the batch for a compact vocabulary, in which a token's id is `row_by_token[id]`."""
        return replace(batch, sequences=replace(batch.sequences, ids=row_by_token[batch.sequences.ids]))

    def calibrate_frozen_tokens(self, is_trained: Tensor) -> None:  # noqa: B027
        """Adjust the expanded model for the tokens that a compact vocabulary left out. `is_trained` is [vocabulary]."""
