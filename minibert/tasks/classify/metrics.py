"""The metrics of each kind of head, with their statistics for the bootstrap.

In a statistic, `weights` [resamples, n] says how often each of the n rows is counted.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from minibert.inference.statistics import MetricKey, Scores, Statistic, divide_or_zero
from minibert.tasks.metrics import ClassCounts, build_class_statistics, build_confusion_matrix

ORDINAL_CLASS = re.compile(r"-?(0|[1-9]\d*)")  # a leading zero marks a code
UNDERTRAINED_REMEDY = "train with more --steps or more data"


def build_scores(
    task: str, statistics: Mapping[str, Statistic], details: dict[str, Any], warning: str | None = None
) -> Scores:
    """Return one task's scores: the value of each statistic, and `details`."""
    values = {name: statistic.value for name, statistic in statistics.items()}
    by_key: dict[MetricKey, Statistic] = {(task, name): statistic for name, statistic in statistics.items()}
    return Scores({task: values | details}, by_key, [f"{warning}; {UNDERTRAINED_REMEDY}"] if warning else [])


def score_classes(task: str, names: Sequence[str], labels: np.ndarray, predictions: np.ndarray) -> Scores:
    """Score class indices [n]. Three or more integer classes are also scored as a scale."""
    statistics = build_class_statistics(labels, predictions, np.arange(len(labels)), len(labels))
    if len(names) > 2 and all(map(ORDINAL_CLASS.fullmatch, names)):
        values = np.array(list(map(float, names)))[np.stack([labels, predictions])]
        ranks = np.unique(values, return_inverse=True)[1].reshape(values.shape)  # as scikit-learn weights them
        statistics["mae"] = replace(Statistic.from_ratio(np.abs(values[0] - values[1])), is_proportion=False)
        statistics["quadratic_kappa"] = Statistic(
            len(labels), partial(compute_quadratic_kappa, *ranks), is_proportion=False
        )
    details = ClassCounts.from_labels(labels, predictions).summarize(names)
    details["confusion"] = build_confusion_matrix(labels, predictions, names)
    is_constant = np.ptp(predictions) == 0 and np.ptp(labels) > 0
    warning = f"the model predicts {names[predictions[0]]} for every validation row of {task}" if is_constant else None
    return build_scores(task, statistics, details, warning)


def score_label_sets(task: str, names: Sequence[str], labels: np.ndarray, predictions: np.ndarray) -> Scores:
    """Score the presence of each label, from bool [n, C]. A label that never occurs has an F1 of 0."""
    numerators = 2.0 * (labels & predictions)
    denominators = labels.astype(np.float64) + predictions
    statistics = {
        "macro_f1": Statistic(
            len(labels), lambda weights: divide_or_zero(weights @ numerators, weights @ denominators).mean(1)
        ),
        "micro_f1": Statistic.from_ratio(numerators.sum(1), denominators.sum(1)),
    }
    counts = ClassCounts(np.arange(len(names)), (labels & predictions).sum(0), labels.sum(0), predictions.sum(0))
    details = {name: value for name, value in counts.summarize(names).items() if name.endswith("_by_class")}
    is_constant = (predictions == predictions[0]).all() and (labels != labels[0]).any()
    warning = f"the model predicts the same labels for every validation row of {task}" if is_constant else None
    return build_scores(task, statistics, details, warning)


def score_values(task: str, labels: np.ndarray, predictions: np.ndarray) -> Scores:
    """Score numbers [n]. The correlation with a constant is 0."""
    count = len(labels)
    errors = predictions - labels
    squared_error = Statistic.from_ratio(errors**2)

    def compute_spearman(weights: np.ndarray) -> np.ndarray:
        return compute_correlation(compute_ranks(labels, weights), compute_ranks(predictions, weights), weights)

    statistics = {
        "pearson": Statistic(count, partial(compute_correlation, labels - labels[0], predictions - predictions[0])),
        "spearman": Statistic(count, compute_spearman, 4 * count),
        "mae": Statistic.from_ratio(np.abs(errors)),
        "rmse": Statistic(count, lambda weights: np.sqrt(squared_error.compute(weights))),
    }
    return build_scores(task, {name: replace(s, is_proportion=False) for name, s in statistics.items()}, {})


def compute_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean [resamples] of `values`, which is [n] or [resamples, n]."""
    return divide_or_zero((values * weights).sum(1), weights.sum(1))


def compute_correlation(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> np.ndarray:
    first = first - compute_mean(first, weights)[:, None]
    second = second - compute_mean(second, weights)[:, None]
    norm = np.sqrt(compute_mean(first**2, weights)) * np.sqrt(compute_mean(second**2, weights))
    return divide_or_zero(compute_mean(first * second, weights), norm).clip(-1, 1)


def compute_ranks(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the rank [resamples, n] of each of `values` in each resample. Ties get their mean rank."""
    _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
    group_weights = np.add.reduceat(weights[:, np.argsort(groups)], sizes.cumsum() - sizes, 1)
    return (group_weights.cumsum(1) - (group_weights - 1) / 2)[:, groups]


def compute_quadratic_kappa(labels: np.ndarray, predictions: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return Cohen's kappa with quadratic weights, or 0 if labels and predictions are all one class."""
    observed = compute_mean((labels - predictions) ** 2, weights)
    cross_term = 2 * compute_mean(labels, weights) * compute_mean(predictions, weights)
    expected = compute_mean(labels**2 + predictions**2, weights) - cross_term
    return divide_or_zero(expected - observed, expected)


def merge_scores(parts: Sequence[tuple[Scores, np.ndarray]]) -> Scores:
    """Join tasks' scores, each with the mask [n] of the rows that it was computed on, and add `mean_macro_f1`."""

    def expand_statistic(statistic: Statistic, mask: np.ndarray) -> Statistic:
        return replace(statistic, example_count=len(mask), compute=lambda weights: statistic.compute(weights[:, mask]))

    metrics = {task: values for scores, _ in parts for task, values in scores.metrics.items()}
    statistics = {key: expand_statistic(s, mask) for scores, mask in parts for key, s in scores.statistics.items()}
    if f1_statistics := {key[0]: statistic for key, statistic in statistics.items() if key[1] == "macro_f1"}:
        mean_f1 = Statistic(
            len(parts[0][1]),
            lambda weights: np.mean([f1.compute(weights) for f1 in f1_statistics.values()], 0),
            averaged_tasks=frozenset(f1_statistics),
        )
        metrics["mean_macro_f1"] = mean_f1.value
        statistics = {("mean_macro_f1",): mean_f1} | statistics
    return Scores(metrics, statistics, [warning for scores, _ in parts for warning in scores.warnings])
