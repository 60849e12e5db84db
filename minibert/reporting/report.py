"""Writes what a person reads of a run: the metrics, the plots and the model card."""

from __future__ import annotations

from typing import Any

from minibert.artifacts import ArtifactDirectory
from minibert.console import print_notice
from minibert.layout import METRICS_FILE, METRICS_PLOT_FILE, MODEL_CARD_FILE, TRAINING_PLOT_FILE
from minibert.reporting import model_card, plots
from minibert.runs.log import read_log


def write_report(artifacts: ArtifactDirectory, metrics: dict[str, Any] | None) -> None:
    """`metrics` is None for a run that is not finished, and empty for one with no validation set."""
    root = artifacts.root
    with artifacts.atomic_write(root / TRAINING_PLOT_FILE) as path:
        plots.plot_training_dynamics(read_log(root), path)
    if metrics is not None:
        artifacts.write_json(root / METRICS_FILE, metrics)
        with artifacts.atomic_write(root / METRICS_PLOT_FILE) as path:
            plots.plot_metrics_summary(metrics, path)
    if artifacts.has_user_model_card():
        print_notice(f"{root / MODEL_CARD_FILE} has your own text, so it is not updated.")
        return
    with artifacts.atomic_write(root / MODEL_CARD_FILE) as path:
        path.write_text(model_card.render_model_card(root), "utf-8", "backslashreplace")
