"""A whole run: read and split the data, train a stage for each view, fold and seed, then report."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from statistics import fmean

import torch

from minibert.console import print_notice
from minibert.layout import CONFIG_FILE, FOLDS_DIRECTORY, LOG_FILE, MODELS_DIRECTORY
from minibert.metadata import read_metadata
from minibert.pipeline.results import report_results, warn_if_loss_rose
from minibert.pipeline.stage import StageRunner
from minibert.pretrained_tokenizer import load_tokenizer
from minibert.reporting.report import write_report
from minibert.runs.log import read_log
from minibert.runs.run import Run
from minibert.tasks.base import Dataset, Selection, Stage, Task
from minibert.tasks.table import TASKS
from minibert.tokenizer.cleaning import Cleaner
from minibert.training.distributed import World
from minibert.training.launcher import choose_process_count, count_gpus, launch_workers
from minibert.training.time_budget import TimeBudget, TrainingPaused

FINAL_REPORT_EVALUATION_COUNT = 20
PAUSED_REPORT_SECONDS = 3


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after it was saved."""

    def __init__(self, signal: int) -> None:
        super().__init__()
        self.signal = signal


def run_training(run: Run, world: World, start_time: float) -> bool:
    """Train, score and report. Returns whether the run finished within its time limit."""
    time_budget = TimeBudget(start_time, run.settings.time_limit, run.mirror)
    try:
        # The caller's random state and gradient mode are restored afterwards.
        with torch.random.fork_rng(range(torch.cuda.device_count())), torch.enable_grad():
            run_experiment(run, world, time_budget)
    except TrainingPaused as pause:
        has_time = not pause.signal and time_budget.remaining_seconds > PAUSED_REPORT_SECONDS
        if world.is_main and has_time and (run.directory / CONFIG_FILE).exists():
            write_report(run.artifacts, None)
        cause = "Interrupted" if pause.signal else "Stopped for the time limit"
        print_notice(f"{cause}, with everything saved. To continue:\n  {run.resume_command}")
        if not pause.signal:
            return False
        if run.mirror:
            run.mirror.finish()
        raise Interrupted(pause.signal) from None
    except (KeyboardInterrupt, OSError):
        if run.state.begun:
            print_notice(f"The last checkpoint is safe. To continue:\n  {run.resume_command}")
        raise
    print_notice(f"The run is finished. The model is in {run.directory}.")
    return True


def run_experiment(run: Run, world: World, time_budget: TimeBudget) -> None:
    """Read the data, start the further processes that `--devices` asks for, and train every stage."""
    settings = run.settings
    task: Task = resolve_name(TASKS[run.task].task_class)(settings, run.sources)
    # A resumed run has inherited the base model's cleaning and tokenizer, and may no longer have that model.
    model_source = run.find_saved_model() or run.resolve_address(settings.model)
    dataset = task.load_dataset(
        Cleaner(read_metadata(model_source).clean if settings.clean is None else settings.clean), run.artifacts
    )

    def estimate_step_tokens() -> float:
        lengths = map(len, load_tokenizer(model_source).tokenize_batch(dataset.sample_texts()))
        return task.estimate_step_tokens(fmean(lengths) + 2)

    process_count = (
        choose_process_count(settings.devices, settings.device, estimate_step_tokens) if world.size == 1 else 1
    )
    worker = partial(run_worker_experiment, replace(run, mirror=None))
    use_gpus = count_gpus(settings.device) > 0
    with launch_workers(worker, process_count, use_gpus) if process_count > 1 else nullcontext(world) as world:
        Experiment(task, dataset, run, world, time_budget).run_stages()


def run_worker_experiment(run: Run, world: World) -> None:
    """Follow the main rank, which alone watches the time limit and reports errors."""
    with suppress(TrainingPaused):
        run_experiment(run, world, TimeBudget(0, None, None))


class Experiment:
    def __init__(self, task: Task, dataset: Dataset, run: Run, world: World, time_budget: TimeBudget) -> None:
        self.task = task
        self.dataset = dataset
        self.run = run
        self.world = world
        self.runner = StageRunner(task, dataset, run, world, time_budget)

    def run_stages(self) -> None:
        task = self.task
        views = range(len(task.view_names))
        validated = []
        selections: list[Selection | None] = []
        for view in views:
            stages = self.plan_folds(view) if task.refits else self.plan_models(view)
            for stage in stages:
                self.runner.run_stage(stage)
            validated.append(stages)
            needs_selection = self.dataset.fold_count and task.selects_evaluation
            selections.append(
                self.world.run_on_main_rank(partial(task.select_evaluation, stages)) if needs_selection else None
            )
        final = [self.plan_models(view, selections[view]) for view in views] if task.refits else validated
        folds = validated if task.refits else []
        for stage in (stage for stages in final for stage in stages if task.refits):
            self.runner.run_stage(stage)

        self.runner.begin()
        self.world.run_on_main_rank(partial(self.write_ensemble, folds, final, selections))
        self.runner.pause_unless_time_for(FINAL_REPORT_EVALUATION_COUNT)
        for stages, selection in zip(validated, selections):
            self.world.run_on_main_rank(partial(warn_if_loss_rose, stages, selection))
        self.world.run_on_main_rank(partial(report_results, self.run, folds[0] if folds else [], selections[0]))

    def plan_folds(self, view: int) -> list[Stage]:
        prefix = self.run.directory / FOLDS_DIRECTORY / self.task.view_names[view]
        return [
            Stage(
                prefix.with_name(f"{prefix.name}-{fold + 1}"),
                self.run.settings,
                self.dataset.get_split(fold),
                view,
                False,
            )
            for fold in range(self.dataset.fold_count)
        ]

    def plan_models(self, view: int, selection: Selection | None = None) -> list[Stage]:
        """Return the stages whose models are kept. After folds, they train on everything for the selected length."""
        task = self.task
        settings = self.run.settings
        split = self.dataset.get_split(0 if self.dataset.fold_count and not task.refits else None)
        if len(task.view_names) == 1 and not task.refits and not task.seeds:
            return [Stage(self.run.directory, settings, split)]
        epochs = selection.epochs if selection and not settings.steps else None
        if selection and settings.steps:
            settings = replace(settings, steps=selection.steps[0])
        return [
            Stage(
                self.run.directory / MODELS_DIRECTORY / f"{task.view_names[view]}-seed-{seed}",
                replace(settings, seed=seed),
                split,
                view,
                epochs=epochs,
            )
            for seed in task.seeds or [settings.seed]
        ]

    def write_ensemble(
        self, folds: Sequence[list[Stage]], final: Sequence[list[Stage]], selections: Sequence[Selection | None]
    ) -> None:
        """Write the task's results. If the models are below the run's directory, give it their metadata and logs."""
        run = self.run
        members = [[stage.directory for stage in stages] for stages in final]
        self.task.write_results(run, members, selections)
        if members[0] != [run.directory]:
            run.artifacts.write_json(run.directory / CONFIG_FILE, {"minibert": read_metadata(members[0][0]).to_dict()})
            directories = [stage.directory for stages in (*folds, *final) for stage in stages]
            entries = (
                entry | {"stage": run.artifacts.get_name(path)} for path in directories for entry in read_log(path)
            )
            run.artifacts.write_jsonl(run.directory / LOG_FILE, entries)
