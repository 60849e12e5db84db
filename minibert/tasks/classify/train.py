"""Training a classifier."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minibert.console import print_notice
from minibert.data.batch import Batch
from minibert.data.labels import LabelledRow
from minibert.data.rows import fold_name
from minibert.data.sources import Source
from minibert.data.word_vectors import WordVectors, is_hub_name
from minibert.errors import UserError
from minibert.hashing import stable_hash
from minibert.model import to_device
from minibert.pretrained import Pretrained
from minibert.tasks.base import Selection, Stage
from minibert.tasks.classify.encoding import EncodedRow, RowEncoder, pool_rows
from minibert.tasks.classify.model import CascadeClassifier, ClassifierMetadata, WordVectorInfo
from minibert.tasks.classify.reading import describe_head, read_task_rows
from minibert.tasks.classify.spec import DEFAULT_TASK_NAME, ClassifySettings
from minibert.tasks.classify.targets import (
    MULTI_LABEL,
    REGRESSION,
    SINGLE_LABEL,
    HeadMetadata,
    MultiLabelTarget,
    RegressionTarget,
    compute_scores,
)
from minibert.tasks.classify.thresholds import choose_thresholds
from minibert.tasks.supervised import SupervisedTask
from minibert.tasks.validation_arrays import read_arrays, write_arrays
from minibert.training.objective import Evaluation, Objective
from minibert.training.trainer import TrainingContext

# Keys of `eval --json` and metrics.json.
RESERVED_NAMES = ("mean_macro_f1", "baseline", "intervals", "p_value", "p_value_metric", "seeds", "folds")
ARRAY_NAME = "arr_{}"  # of the stored logits and labels of each multi-label task
MAX_ROW_TOKENS = 16384  # in one training step, because a row cannot be split over micro-batches


class ClassifyObjective(Objective):
    model: CascadeClassifier

    def __init__(self, model: CascadeClassifier, encoder: RowEncoder, stage: Stage, context: TrainingContext) -> None:
        self.model = model
        self.encoder = encoder
        self.stage = stage
        self.artifacts = context.run.artifacts
        self.targets = model.targets
        self.multi_label_targets = [target for target in self.targets if isinstance(target, MultiLabelTarget)]
        split = stage.split
        self.labels = {}
        self.validation_labels = {}
        self.loss_weights = {}
        for target in self.targets:
            target.encode_labels(split.validation)  # a wrong label is an error also outside the sample
            self.labels[target.task] = target.encode_labels(split.train)
            self.validation_labels[target.task] = target.encode_labels(split.validation_sample)
            weights = target.compute_loss_weights(self.labels[target.task], stage.settings.balance)
            self.loss_weights[target.task] = None if weights is None else weights.to(encoder.device)
        self.rows = encoder.encode([row.texts for row in split.train])
        self.validation_rows = encoder.encode([row.texts for row in split.validation_sample])
        self.example_count = len(self.rows)
        self.has_validation_set = bool(self.validation_rows)
        self.max_window_count = max(MAX_ROW_TOKENS // encoder.max_length, 1)
        lengths = [sum(len(window.ids) for window in row[: self.max_window_count]) for row in self.rows]
        self.mean_length = float(np.mean(lengths))
        if sampled_count := sum(len(row) > self.max_window_count for row in self.rows):
            print_notice(
                f"{sampled_count:,} rows have over {self.max_window_count} windows; each epoch trains on another "
                f"{self.max_window_count} of them."
            )

    def select_windows(self, index: int, epoch: int) -> EncodedRow:
        """Return a row's windows. Successive epochs go through those of a very long row, in a shuffled order."""
        row = self.rows[index]
        count = self.max_window_count
        if len(row) <= count:
            return row
        order = np.random.default_rng(stable_hash("windows", self.stage.settings.seed, index)).permutation(len(row))
        return [row[position] for position in order.take(np.arange(count) + epoch * count, mode="wrap")]

    def build_batch(self, indices: np.ndarray, epoch: int) -> Batch:
        rows = [self.select_windows(index, epoch) for index in indices.tolist()]
        batch = self.encoder.collate([window for row in rows for window in row])
        labels = {
            task: to_device(labels[indices.tolist()], self.encoder.device) for task, labels in self.labels.items()
        }
        return replace(batch, labels=labels, window_counts=list(map(len, rows)))

    def count_targets(self, batch: Batch) -> Tensor:
        return torch.stack([target.is_labelled(batch.labels[target.task]).sum() for target in self.targets])

    def compute_loss(self, batch: Any) -> Tensor:
        outputs = self.model(batch)
        losses = []
        for target in self.targets:
            logits = pool_rows(target, outputs[target.task], batch.window_counts)
            losses.append(target.compute_loss(logits, batch.labels[target.task], self.loss_weights[target.task]))
        return torch.stack(losses)

    def pad_outputs(self, batch: Any, output_count: int) -> Batch | None:
        """One output per row is a fixed shape already. A graph would not see other window counts or word vectors."""
        return None if self.encoder.vectors or max(batch.window_counts) > 1 else batch

    def list_token_ids(self) -> np.ndarray:
        return np.concatenate([window.ids for row in self.rows for window in row])

    def evaluate(self, step: int) -> Evaluation:
        """Also chooses the thresholds. The score is the mean over tasks of macro F1, or of the explained variance."""
        logits = self.encoder.compute_logits(self.model, self.targets, self.validation_rows)
        self.tune_thresholds(logits, step)
        result = compute_scores(self.targets, self.validation_labels, logits)
        metrics = result.metrics
        losses = []
        scores = []
        for target in (target for target in self.targets if target.task in metrics):
            labels = self.validation_labels[target.task]
            losses.append(float(target.compute_loss(logits[target.task], labels) / target.is_labelled(labels).sum()))
            scores.append(1 - losses[-1] if isinstance(target, RegressionTarget) else metrics[target.task]["macro_f1"])
        logged = {"loss": sum(losses)} | {name: metrics[name] for name in ("mean_macro_f1",) if name in metrics}
        if correlations := [
            task["pearson"] for task in metrics.values() if isinstance(task, dict) and "pearson" in task
        ]:
            logged["pearson"] = fmean(correlations)
        details = {
            f"{target.task} {name}": value
            for target in self.targets
            for name, value in metrics.get(target.task, {}).items()
            if isinstance(value, float) and not self.stage.keep_best
        }
        return Evaluation(logged, fmean(scores) - 1e-9 * logged["loss"], details, result.warnings)

    def tune_thresholds(self, logits: Mapping[str, Tensor], step: int) -> None:
        """Fit the multi-label thresholds to the validation rows. A fold keeps no model, so it stores its logits."""
        arrays = {}
        for index, target in enumerate(self.multi_label_targets):
            labels = self.validation_labels[target.task]
            logits_and_labels = torch.stack([logits[target.task], labels])[:, target.is_labelled(labels)].numpy()
            arrays[ARRAY_NAME.format(index)] = logits_and_labels
            if logits_and_labels.size:
                target.set_thresholds(choose_thresholds(*logits_and_labels))
        if arrays and not self.stage.keep_best:
            write_arrays(self.artifacts, self.stage.directory, step, arrays)


class ClassifyTask(SupervisedTask[LabelledRow]):
    model_class = CascadeClassifier
    min_validation_count = 0
    heads: list[HeadMetadata]

    def __init__(self, settings: ClassifySettings, sources: Mapping[str, Sequence[Source]]) -> None:
        super().__init__(settings, sources)
        self.problem_types = resolve_problem_types(settings)
        self.columns = settings.text_column or ["text"]
        for name in self.problem_types:
            if fold_name(name) in (*RESERVED_NAMES, *map(fold_name, self.columns)):
                raise UserError(f"a task cannot be called {name}; check --tasks, or rename the column")
        for name in settings.labels or {}:
            if fold_name(name) not in (
                fold_name(task) for task, kind in self.problem_types.items() if kind != REGRESSION
            ):
                raise UserError(f"--labels names {name}, which is not a task with classes; check --tasks")
        listed_names = {task: names for task, names in (settings.multi_label or {}).items() if names}
        self.given_names = listed_names | (settings.labels or {})
        self.vectors = WordVectors(settings.fasttext) if settings.fasttext else None
        self.fold_thresholds: list[list[float]] = []  # of each multi-label task

    def read_examples(self, sources: Sequence[Source], training: bool) -> list[LabelledRow]:
        known_names = self.given_names if training else {head.task: head.names for head in self.heads}
        rows = read_task_rows(sources, self.columns, self.problem_types, known_names)
        if training:
            self.heads = [
                describe_head(task, problem_type, rows, self.given_names, not self.settings.legacy_reading)
                for task, problem_type in self.problem_types.items()
            ]
            label_sets = (item for row in rows for item in row.labels.items() if isinstance(item[1], list))
            self.label_counts = Counter((task, label.casefold()) for task, labels in label_sets for label in labels)
        return rows

    def get_texts(self, example: LabelledRow) -> Sequence[str]:
        return example.texts

    def get_stratum(self, example: LabelledRow) -> tuple[Any, ...]:
        """Each task adds its class or its rarest label. A number adds only that it is there."""
        stratum = []
        for task, label in example.labels.items():
            labels = [label] if isinstance(label, str) else label if isinstance(label, list) else []
            keys = sorted((task, name.casefold()) for name in labels)
            stratum.append(min(keys, key=self.label_counts.__getitem__, default=(task, "")))
        return tuple(stratum)

    def to_row(self, example: LabelledRow) -> dict[str, Any]:
        return dict(zip(self.columns, example.texts)) | example.labels

    def create_model(self, pretrained: Pretrained, stage: Stage) -> CascadeClassifier:
        vector_info = None
        if vectors := self.vectors:
            address = self.settings.fasttext
            name = address if is_hub_name(address) and not Path(address).exists() else vectors.path.name
            vector_info = WordVectorInfo(name, vectors.fingerprint, vectors.dimensions)
        model = CascadeClassifier(pretrained, ClassifierMetadata(self.heads, vector_info))
        for target, head in zip(model.targets, model.heads):
            head.bias.data += target.compute_initial_bias(
                target.encode_labels(stage.split.train), stage.settings.balance
            )
        return model

    def create_objective(
        self, model: CascadeClassifier, pretrained: Pretrained, stage: Stage, context: TrainingContext
    ) -> ClassifyObjective:
        if model.get_vector_fingerprint() != (self.vectors.fingerprint if self.vectors else None):
            raise UserError(
                f"--fasttext {self.settings.fasttext} is not what this run began with; give the same vectors"
            )
        objective = ClassifyObjective(
            model, RowEncoder(pretrained, self.vectors, context.backend.device), stage, context
        )
        for target, thresholds in zip(objective.multi_label_targets, self.fold_thresholds):
            target.set_thresholds(thresholds)
        return objective

    def select_evaluation(self, stages: Sequence[Stage]) -> Selection:
        """Also chooses the final models' thresholds, on the out-of-fold logits of the selected evaluation."""
        selection = super().select_evaluation(stages)
        if task_count := list(self.problem_types.values()).count(MULTI_LABEL):
            names = list(map(ARRAY_NAME.format, range(task_count)))
            folds = [read_arrays(stage.directory, step, names) for stage, step in zip(stages, selection.steps)]
            self.fold_thresholds = [choose_thresholds(*np.concatenate(parts, 1)) for parts in zip(*folds)]
        return selection

    def count_data(self, objective: ClassifyObjective, stage: Stage) -> dict[str, Any]:
        counts = super().count_data(objective, stage)
        for target in objective.targets:
            names = ["values"] if isinstance(target, RegressionTarget) else target.names
            counts[target.task] = dict(zip(names, target.count_labels(objective.labels[target.task]).tolist()))
        return counts


def resolve_problem_types(settings: ClassifySettings) -> dict[str, str]:
    """Return each task's problem type, in the cascade's order: `--tasks`, then those that only another flag names."""
    flagged = [(task, MULTI_LABEL) for task in settings.multi_label or ()]
    flagged += [(task, REGRESSION) for task in settings.regression or ()]
    problem_types = {fold_name(task): (task, SINGLE_LABEL) for task in settings.tasks or ()}
    for task, problem_type in flagged:
        name, previous_type = problem_types.get(fold_name(task), (task, SINGLE_LABEL))
        if previous_type != SINGLE_LABEL:
            raise UserError(f"--multi-label and --regression name {task} twice; name it once")
        problem_types[fold_name(task)] = name, problem_type
    return dict(problem_types.values()) or {DEFAULT_TASK_NAME: SINGLE_LABEL}
