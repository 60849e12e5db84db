"""The end of a run: its final metrics, their variation over folds and seeds, and warnings about a failed training."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from minibert import filesystem
from minibert.console import print_notice, suppress_notices
from minibert.errors import UserError
from minibert.inference.predictor import Predictor
from minibert.inference.statistics import nest_keys
from minibert.layout import BEST_SCORE_FILE
from minibert.pipeline.loading import load_predictor
from minibert.reporting.report import write_report
from minibert.runs.log import read_evaluations
from minibert.runs.run import Run
from minibert.settings.schema import EvalSettings, LoadSettings
from minibert.tasks.base import Selection, Stage


def report_results(run: Run, folds: Sequence[Stage], selection: Selection | None) -> None:
    """Score the saved model as `minibert eval` does, write the report, and mark the run as finished."""
    predictor = load_predictor(run.directory, LoadSettings(device=run.settings.device, kernels=run.settings.kernels))
    metrics = score_final_model(predictor) if predictor.has_validation_set else {}
    if selection and folds:
        metrics["folds"] = summarize_folds(folds, selection)
    write_report(run.artifacts, metrics)
    run.record_save(finished=True)


def score_final_model(predictor: Predictor) -> dict[str, Any]:
    """Return the metrics of the validation set, or none if it cannot be scored. The run finishes either way."""
    try:
        scores = predictor.evaluate(EvalSettings(), predictor)
    except UserError as error:
        print_notice(f"Warning: the validation set cannot be scored: {error}.")
        return {}
    for warning in scores.warnings:
        print_notice(f"Warning: {warning}.")
    return scores.to_dict() | ({"seeds": summarize_seeds(predictor)} if predictor.member_count > 1 else {})


def summarize_values(values: Sequence[float]) -> dict[str, float]:
    return {"mean": fmean(values)} | ({"std": stdev(values)} if len(values) > 1 else {})


def summarize_seeds(ensemble: Predictor) -> dict[str, Any]:
    """Return the mean and the sample standard deviation of each main metric over the members of an ensemble."""
    members = (ensemble.select_member(index) for index in range(ensemble.member_count))
    with suppress_notices():
        results = [member.evaluate(EvalSettings(), ensemble).statistics for member in members]
    return nest_keys({key: summarize_values([result[key].value for result in results]) for key in results[0]})


def summarize_folds(folds: Sequence[Stage], selection: Selection) -> dict[str, Any]:
    """Return the same over the folds, for the validation metrics of the selected evaluation."""
    entries = [read_evaluations(fold.directory)[step] for fold, step in zip(folds, selection.steps)]
    keys = [key for key in entries[0] if key.startswith("eval_") and all(key in entry for entry in entries)]
    return {key.removeprefix("eval_"): summarize_values([entry[key] for entry in entries]) for key in keys}


def warn_if_loss_rose(stages: Sequence[Stage], selection: Selection | None) -> None:
    """Compare each stage's loss before training with that of its kept model, or for a fold with the selected one."""
    for index, stage in enumerate(stages):
        evaluations = read_evaluations(stage.directory)
        selected_step = selection.steps[index] if selection else None
        step = filesystem.read_json_or_empty(stage.directory / BEST_SCORE_FILE).get("step", selected_step)
        if 0 not in evaluations or step not in evaluations:
            continue
        initial_loss = evaluations[0]["eval_loss"]
        final_loss = evaluations[step]["eval_loss"]
        if final_loss > initial_loss:
            print_notice(
                f"Warning: the validation loss rose from {initial_loss:.4f} before training to {final_loss:.4f}, "
                f"in {stage.directory}. Training has overfitted or diverged; try a lower --lr, fewer --epochs or "
                "more data."
            )
