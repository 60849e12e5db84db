"""`minibert.train`, `minibert.evaluate` and `minibert.load`. The command line calls these too."""

from __future__ import annotations

import filecmp
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from minibert import filesystem, hub
from minibert.console import print_notice
from minibert.data.memory import spool_data_settings
from minibert.data.sources import resolve_sources
from minibert.errors import UserError
from minibert.layout import METRICS_FILE
from minibert.metadata import DIGEST_LENGTH
from minibert.pipeline.loading import load_baseline, load_predictor
from minibert.runs.run import open_run
from minibert.settings.options import build_settings
from minibert.settings.recipes import apply_recipe
from minibert.settings.schema import EvalSettings, LoadSettings, VocabSettings
from minibert.tasks.table import TASKS
from minibert.training.distributed import join_torchrun

if TYPE_CHECKING:
    from minibert.inference.predictor import Predictor


@dataclass(frozen=True)
class Result:
    """How `train` ended. It can stand for its directory: `minibert.load(minibert.train(...))`."""

    folder: Path
    finished: bool  # False if the time limit came first
    metrics: dict[str, Any]

    def __fspath__(self) -> str:
        return str(self.folder)

    def to_dict(self) -> dict[str, Any]:
        return {"folder": str(self.folder), "finished": self.finished, "metrics": self.metrics}


def list_train_commands() -> dict[str, Any]:
    """Return the settings class of each subcommand of `minibert train`."""
    return {name: spec.settings_class for name, spec in TASKS.items()} | {"vocab": VocabSettings}


def train(task: str, **flags: Any) -> Result:
    """Run `minibert train <task>` with its flags as keywords, such as `train("mlm", model=..., data=...)`."""
    start_time = time.monotonic()
    with spool_data_settings(flags) as path_flags:
        return run_train_command(task, path_flags, start_time)


def run_train_command(task: str, flags: dict[str, Any], start_time: float) -> Result:
    commands = list_train_commands()
    if task not in commands:
        raise UserError(f"there is no task {task}; choose one of {', '.join(commands)}")
    given = apply_recipe(task, commands, flags)
    if task == "vocab":
        from minibert.vocabulary.build import build_vocabulary

        return Result(build_vocabulary(VocabSettings(**given)), True, {})

    with join_torchrun() as world, ExitStack() as stack:
        # Only the main rank locks the directory and has the mirror.
        with world.broadcast_errors():
            main_run = stack.enter_context(open_run(task, commands[task], given)) if world.is_main else None
        shared_run = world.broadcast(main_run and replace(main_run, mirror=None))
        run = main_run or shared_run
        finished = run.state.finished
        if finished:
            print_notice(
                f"The run in {run.directory} is finished. To train longer, start a run with --model {run.directory}."
            )
        else:
            from minibert.pipeline.experiment import run_training

            finished = run_training(run, world, start_time)
        if run.mirror:
            run.mirror.finish()
        metrics_path = run.directory / METRICS_FILE
        return Result(
            run.directory, finished, filesystem.read_json(metrics_path) if finished and metrics_path.exists() else {}
        )


def evaluate(model: Any, **flags: Any) -> dict[str, Any]:
    """Run `minibert eval` with its flags as keywords. A baseline's metrics are under the key `baseline`."""
    with spool_data_settings(flags) as path_flags:
        return run_eval_command(model, build_settings(EvalSettings, path_flags))


def run_eval_command(model: Any, settings: EvalSettings) -> dict[str, Any]:
    if settings.data:
        resolve_sources(settings.data, False, settings, report=False)  # a wrong path should not wait for the model
    predictor = load(model, settings.device, settings.precision, settings.kernels, settings.fasttext)
    baseline = load_baseline(settings.baseline, settings, predictor.source) if settings.baseline else None
    print_notice(f"Using {predictor.backend}.")
    scores = predictor.evaluate(settings, predictor)
    if not baseline:
        return scores.to_dict()
    if may_have_trained_on_scored_rows(baseline, predictor, settings):
        print_notice(
            f"The baseline {settings.baseline} was trained on a file that these rows may come from, so the comparison "
            "may favor it; pass --data with a test file."
        )
    print_notice(f"Scoring the baseline {settings.baseline}.")
    return scores.to_dict(baseline.evaluate(settings, predictor))


def may_have_trained_on_scored_rows(baseline: Predictor, main: Predictor, settings: EvalSettings) -> bool:
    """Return whether `baseline` was trained on `--data`; without it, on `main`'s data with another validation set."""
    trained_on = set(baseline.metadata.trained_on)
    if settings.data:
        sources = resolve_sources(settings.data, False, settings, report=False)
        return any(source.digest[:DIGEST_LENGTH] in trained_on for source in sources)
    if baseline.has_validation_set and filecmp.cmp(baseline.validation_path, main.validation_path, shallow=False):
        return False
    return not trained_on.isdisjoint(main.metadata.trained_on) and bool(
        set(baseline.metadata.data_names) & set(main.metadata.data_names)  # not only a common ancestor's data
    )


def load(
    model: Any, device: str = "auto", precision: str = "auto", kernels: str = "auto", fasttext: Any = None
) -> Predictor:
    """Open a Hub name or a directory for prediction. `fasttext` says where a classifier's word vectors are now."""
    values = {"device": str(device), "precision": precision, "kernels": kernels, "fasttext": fasttext}
    hub.download_files.cache_clear()  # a notebook may have seen an older revision
    return load_predictor(model if isinstance(model, str) else Path(model), build_settings(LoadSettings, values))
