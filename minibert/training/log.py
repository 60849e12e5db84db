"""Appends to `log.jsonl`, and shows progress."""

from __future__ import annotations

import json
import math
import sys
import time
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor

from minibert.artifacts import ArtifactDirectory
from minibert.console import print_notice
from minibert.layout import LOG_FILE
from minibert.runs.log import read_log
from minibert.training.objective import Evaluation

with warnings.catch_warnings(action="ignore"):  # about widgets that a notebook lacks
    from tqdm.auto import tqdm

MAX_PENDING_STEPS = 20  # reading a loss makes the host wait for a GPU, so many are read at a time
PROGRESS_INTERVAL = 30  # seconds between progress lines, if standard error is not a terminal


class TrainingLog:
    """Every rank counts non-finite steps; only the main one writes."""

    def __init__(
        self, artifacts: ArtifactDirectory, directory: Path, start_step: int, step_count: int, is_main: bool
    ) -> None:
        """Drop the entries after `start_step`, which are about to be repeated."""
        self.path = directory / LOG_FILE
        self.is_main = is_main
        self.step_count = step_count
        self.non_finite_count = 0  # the latest steps in a row whose loss or gradient was not finite
        self.pending: list[tuple[dict[str, Any], Tensor]] = []
        self.first_entry: dict[str, Any] | None = None
        self.last_progress_time = time.monotonic()
        if is_main:
            artifacts.write_jsonl(self.path, [e for e in read_log(directory) if start_step and e["step"] <= start_step])
        self.has_bar = is_main and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self.bar = tqdm(
            total=step_count, initial=start_step, unit=" steps", disable=not self.has_bar, dynamic_ncols=True
        )

    def add_step(self, step: int, lr: float, tokens: int, seconds: float, loss_and_norm: Tensor) -> None:
        self.pending.append(({"step": step, "lr": lr, "tokens": tokens, "seconds": seconds}, loss_and_norm))
        if loss_and_norm.is_cpu or len(self.pending) == MAX_PENDING_STEPS:
            self.flush()

    def flush(self) -> None:
        entries = []
        for entry, loss_and_norm in self.pending:
            loss, norm = loss_and_norm.tolist()
            self.non_finite_count = 0 if math.isfinite(loss + norm) else self.non_finite_count + 1
            entries.append({"step": entry["step"], "loss": loss} | entry | {"grad_norm": norm})
            self.show_progress(entries[-1])
        self.pending.clear()
        self.append_entries(entries)

    def add_evaluation(self, step: int, epoch: float, evaluation: Evaluation, data_name: str) -> None:
        metrics = {f"eval_{name}": value for name, value in (evaluation.metrics | evaluation.details).items()}
        self.append_entries([{"step": step} | metrics | {"epoch": epoch, "score": evaluation.score}])
        values = ", ".join(f"{name} {value:.4f}" for name, value in evaluation.metrics.items())
        print_notice(f"Step {step:,}: {data_name} {values}")

    def append_entries(self, entries: list[dict[str, Any]]) -> None:
        if self.is_main:
            with self.path.open("a") as file:
                for entry in entries:
                    print(json.dumps({k: v if math.isfinite(v) else None for k, v in entry.items()}), file=file)

    def show_progress(self, entry: dict[str, Any]) -> None:
        self.first_entry = self.first_entry or entry
        steps, tokens, seconds = (entry[key] - self.first_entry[key] for key in ("step", "tokens", "seconds"))
        status = f"loss {entry['loss']:.3f}" + (f", {tokens / seconds:,.0f} tokens/s" if seconds else "")
        self.bar.set_postfix_str(status, refresh=False)
        self.bar.update()
        if not self.has_bar and steps and time.monotonic() - self.last_progress_time > PROGRESS_INTERVAL:
            remaining = self.bar.format_interval((self.step_count - entry["step"]) * seconds / steps)
            print_notice(f"Step {entry['step']:,} of {self.step_count:,}: {status}, {remaining} left")
            self.last_progress_time = time.monotonic()

    def close(self) -> None:
        self.bar.close()
