"""Bootstrap confidence intervals and paired tests, over the examples that a metric was computed on."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from minibert.console import print_notice

RESAMPLE_COUNT = 1000
MAX_CHUNK_SIZE = 4_000_000  # weights in memory at a time
MetricKey = tuple[str, ...]  # the keys that lead to a metric in the nested results


@dataclass(frozen=True)
class Statistic:
    """A metric as a function of how often each example is counted."""

    example_count: int
    compute: Callable[[np.ndarray], np.ndarray]  # weights [resamples, examples] to values [resamples]
    elements_per_resample: int = 0  # of the arrays, if those are more than the examples
    is_proportion: bool = True  # unlike an error or a correlation
    averaged_tasks: frozenset[str] = frozenset()  # if it is a mean over tasks

    @classmethod
    def from_ratio(cls, numerators: Any, denominators: Any = 1.0) -> Statistic:
        """Return the sum of `numerators` over the sum of `denominators`, each [examples]. By default, the mean."""
        table = np.stack(np.broadcast_arrays(numerators, denominators), 1).astype(np.float64)
        return cls(len(table), lambda weights: divide_or_zero(*(weights @ table).T))

    @property
    def value(self) -> float:
        return float(self.compute(np.ones((1, self.example_count)))[0])

    @cached_property
    def resampled_values(self) -> np.ndarray:
        """The metric on each bootstrap resample. Statistics of equally many examples get the same resamples."""
        generator = np.random.default_rng(0)
        count = self.example_count
        chunk_size = max(MAX_CHUNK_SIZE // max(count, self.elements_per_resample), 1)
        values = []
        for start in range(0, RESAMPLE_COUNT, chunk_size):
            size = min(chunk_size, RESAMPLE_COUNT - start)
            draws = (generator.random((size, count)) * count).astype(np.int64) + count * np.arange(size)[:, None]
            weights = np.bincount(draws.ravel(), minlength=size * count).reshape(size, count)
            values.append(self.compute(weights.astype(np.float64)))
        return np.concatenate(values)

    def compute_interval(self) -> list[float]:
        """Return the 95% percentile interval.

        If every example scores 1, or every one 0, so does every resample. A proportion then gets Clopper and Pearson's.
        """
        bound = 0.025 ** (1 / self.example_count)
        if self.is_proportion and np.allclose(self.resampled_values, 1, rtol=0, atol=1e-9):
            return [bound, 1.0]
        if self.is_proportion and not self.resampled_values.any():
            return [0.0, 1 - bound]
        return np.quantile(self.resampled_values, [0.025, 0.975]).tolist()

    def compute_p_value(self, baseline: Statistic) -> float:
        """Return the two-sided p-value of a paired bootstrap test of equality, on the same examples."""
        differences = self.resampled_values - baseline.resampled_values
        tail_count = min((differences <= 0).sum(), (differences >= 0).sum())
        return min(2 * (int(tail_count) + 1) / (RESAMPLE_COUNT + 1), 1.0)


@dataclass(frozen=True)
class Scores:
    """The result of an evaluation."""

    metrics: dict[str, Any]
    statistics: dict[MetricKey, Statistic]  # of the main metrics; the first is the one that a paired test compares
    warnings: list[str] = field(default_factory=list)  # signs that training failed

    def to_dict(self, baseline: Scores | None = None) -> dict[str, Any]:
        """Return what `minibert eval --json` prints."""
        intervals = {key: statistic.compute_interval() for key, statistic in self.statistics.items()}
        result = self.metrics | {"intervals": nest_keys(intervals)}
        if baseline is None:
            return result
        return result | self.run_paired_test(baseline) | {"baseline": baseline.to_dict()}

    def run_paired_test(self, baseline: Scores) -> dict[str, Any]:
        """Return the p-value of the first metric that both models have for the same tasks and examples."""
        for key, statistic in self.statistics.items():
            other = baseline.statistics.get(key)
            if other and other.averaged_tasks != statistic.averaged_tasks:
                print_notice(f"The baseline's {' '.join(key)} is over other tasks; compare each task's own score.")
            elif other and other.example_count == statistic.example_count:
                return {"p_value": statistic.compute_p_value(other), "p_value_metric": " ".join(key)}
        print_notice("There is no p_value, because the two models have no metric on the same examples.")
        return {}


def divide_or_zero(numerator: Any, denominator: Any) -> Any:
    """Divide element by element. A zero denominator gives 0."""
    return numerator / np.where(denominator == 0, np.inf, denominator)


def nest_keys(values: Mapping[MetricKey, Any]) -> dict[str, Any]:
    """Turn `{("a", "b"): value}` into `{"a": {"b": value}}`."""
    nested: dict[str, Any] = {}
    for (*parents, name), value in values.items():
        level = nested
        for parent in parents:
            level = level.setdefault(parent, {})
        level[name] = value
    return nested
