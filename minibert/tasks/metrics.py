"""Classification metrics that several tasks share. A zero denominator gives 0."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minibert.inference.statistics import Statistic, divide_or_zero


@dataclass(frozen=True)
class ClassCounts:
    """Counts for each class that occurs among the labels or the predictions."""

    class_ids: np.ndarray
    true_positives: np.ndarray
    support: np.ndarray
    predicted: np.ndarray

    @classmethod
    def from_labels(cls, labels: np.ndarray, predictions: np.ndarray) -> ClassCounts:
        class_ids, inverse = np.unique(np.concatenate([labels, predictions]), return_inverse=True)
        labels, predictions = np.split(inverse, 2)
        counts = (
            np.bincount(ids, minlength=len(class_ids)) for ids in (labels[labels == predictions], labels, predictions)
        )
        return cls(class_ids, *counts)

    @property
    def precision(self) -> np.ndarray:
        return divide_or_zero(self.true_positives, self.predicted)

    @property
    def recall(self) -> np.ndarray:
        return divide_or_zero(self.true_positives, self.support)

    @property
    def f1(self) -> np.ndarray:
        return divide_or_zero(2 * self.true_positives, self.support + self.predicted)

    def summarize(self, class_names: Sequence[str]) -> dict[str, Any]:
        """Return the accuracy, the macro F1, and each class's F1, precision, recall and support."""
        names = [class_names[class_id] for class_id in self.class_ids]
        by_class = {"f1": self.f1, "precision": self.precision, "recall": self.recall, "support": self.support}
        return {
            "accuracy": float(divide_or_zero(self.true_positives.sum(), self.support.sum())),
            "macro_f1": float(self.f1.mean()),
        } | {f"{metric}_by_class": dict(zip(names, values.tolist())) for metric, values in by_class.items()}


def build_confusion_matrix(
    labels: np.ndarray, predictions: np.ndarray, class_names: Sequence[str]
) -> dict[str, dict[str, int]]:
    """Return the counts that are not zero, by true class and then by predicted class."""
    matrix: dict[str, dict[str, int]] = {class_names[class_id]: {} for class_id in np.union1d(labels, predictions)}
    for (label, prediction), count in sorted(Counter(zip(labels.tolist(), predictions.tolist())).items()):
        matrix[class_names[label]][class_names[prediction]] = count
    return matrix


def build_class_statistics(
    labels: np.ndarray, predictions: np.ndarray, example_indices: np.ndarray, example_count: int
) -> dict[str, Statistic]:
    """Return `macro_f1` and `accuracy` for resampling. `example_indices` gives the example that has each label."""
    # Each distinct pair of a label and a prediction is a cell of the confusion matrix.
    pairs, cell_indices = np.unique(np.stack([labels, predictions], 1), axis=0, return_inverse=True)
    order = np.argsort(cell_indices.ravel(), kind="stable")
    cell_starts = np.searchsorted(cell_indices.ravel()[order], np.arange(len(pairs)))
    class_ids, pairs = np.unique(pairs, return_inverse=True)
    cell_labels, cell_predictions = pairs.reshape(-1, 2).T
    is_correct = cell_labels == cell_predictions

    def compute_macro_f1(weights: np.ndarray) -> np.ndarray:
        cells = np.add.reduceat(weights[:, example_indices[order]], cell_starts, 1).T  # [cells, resamples]
        true_positives = np.zeros((len(class_ids), len(weights)))
        true_positives[cell_labels[is_correct]] = cells[is_correct]
        totals = np.zeros_like(true_positives)
        np.add.at(totals, cell_labels, cells)
        np.add.at(totals, cell_predictions, cells)
        return divide_or_zero(divide_or_zero(2 * true_positives, totals).sum(0), (totals > 0).sum(0))

    correct_counts = np.bincount(example_indices, labels == predictions, example_count)
    return {
        "macro_f1": Statistic(example_count, compute_macro_f1, len(labels)),
        "accuracy": Statistic.from_ratio(correct_counts, np.bincount(example_indices, minlength=example_count)),
    }


def number_distinct(values: Iterable[Hashable]) -> list[int]:
    """Return an id for each value. Equal values share one, and ids count up in order of first occurrence."""
    ids: dict[Hashable, int] = {}
    return [ids.setdefault(value, len(ids)) for value in values]
