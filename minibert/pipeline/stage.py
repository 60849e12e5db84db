"""One stage of a run: open the model, adapt its vocabulary, load a matching head, and fit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from minibert.backend.device import resolve_backend
from minibert.console import print_notice
from minibert.errors import UserError
from minibert.layout import CHECKPOINTS_DIRECTORY, STAGE_DONE_FILE
from minibert.metadata import METADATA_FORMAT, inherit_metadata, list_stored_options
from minibert.pretrained import Pretrained
from minibert.runs.run import Run
from minibert.settings.schema import TRAINING_DATA_SETTINGS, TrainingSettings
from minibert.tasks.base import Dataset, Stage, Task
from minibert.training import checkpoints
from minibert.training.distributed import World
from minibert.training.objective import Objective
from minibert.training.schedule import Schedule
from minibert.training.time_budget import TimeBudget, TrainingPaused
from minibert.training.trainer import Trainer, TrainingContext
from minibert.vocabulary.adaptation import adapt_tokenizer


class StageRunner:
    """Trains the stages of one run, each from where it stopped."""

    def __init__(self, task: Task, dataset: Dataset, run: Run, world: World, time_budget: TimeBudget) -> None:
        self.task = task
        self.dataset = dataset
        self.run = run
        self.world = world
        self.time_budget = time_budget
        self.context: TrainingContext | None = None
        self.has_begun = False

    def run_stage(self, stage: Stage) -> None:
        """Train the stage unless it is done. A finished stage of an ensemble keeps no checkpoint."""
        if stage.directory == self.run.directory:
            self.fit(stage)
            return
        done_path = stage.directory / STAGE_DONE_FILE
        if not (self.run.state.begun and self.world.run_on_main_rank(done_path.exists)):
            self.pause_unless_time_for(evaluation_count=3)
            print_notice(f"Training {stage.directory.relative_to(self.run.directory)}.")
            self.fit(stage)
            self.world.run_on_main_rank(partial(self.run.artifacts.write_json, done_path, {}))
        self.world.run_on_main_rank(partial(self.run.artifacts.remove, stage.directory / CHECKPOINTS_DIRECTORY))

    def fit(self, stage: Stage) -> None:
        find_checkpoint = partial(checkpoints.find_latest_checkpoint, self.run.artifacts, stage.directory)
        checkpoint = self.world.run_on_main_rank(find_checkpoint) if self.run.state.begun else None
        get_best_model = cache(partial(checkpoints.BestModel, self.run.artifacts, stage.directory))  # it is checksummed
        if checkpoint:
            pretrained = Pretrained.open(checkpoint, None, partial(self.open_complete_model, stage, get_best_model))
        else:
            pretrained = self.open_base_model()
        context = self.get_context(pretrained)
        if not checkpoint:
            pretrained = self.adapt_vocabulary(pretrained, stage)
        stage = replace(stage, settings=replace(stage.settings, **self.run.state.chosen_settings or {}))
        base_checkpoint = pretrained.checkpoint
        if (dropout := stage.settings.dropout) is not None:
            pretrained = pretrained.with_config(hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout)

        context.backend.set_seed(stage.settings.seed)
        if checkpoint:
            model = self.task.model_class.from_pretrained(pretrained)
            metadata = replace(pretrained.metadata, format=METADATA_FORMAT)
        else:
            model = self.task.create_model(pretrained, stage)
            model.inherit_head(pretrained)
            sources = [source for name in TRAINING_DATA_SETTINGS for source in self.run.sources.get(name, [])]
            metadata = inherit_metadata(pretrained.metadata, self.run.task, stage.settings, sources)
        if self.run.settings.dropout is None:  # a dropout chosen from this run's data must not reach later fine-tuning
            pretrained = replace(pretrained, checkpoint=base_checkpoint)
        pretrained.release_tensors()
        metadata = replace(metadata, settings=describe_settings(stage.settings), extra=model.get_extra_metadata())
        pretrained = replace(pretrained, metadata=metadata)

        objective = self.task.create_objective(model, pretrained, stage, context)
        settings = self.complete_settings(stage, objective)
        counts = self.task.count_data(objective, stage)
        if checkpoint:
            self.check_counts(metadata.counts, counts)
        if not self.has_begun:
            print_counts(counts)
        is_trained_on = stage.split.validates_on_training_data
        metadata = replace(
            metadata, settings=describe_settings(settings), counts=counts, validated_on_training_data=is_trained_on
        )

        def write_model(directory: Path) -> None:
            progress: dict[str, Any] = {"step": trainer.state.step, "step_count": trainer.schedule.step_count}
            model.save(
                replace(pretrained, metadata=replace(metadata, extra=model.get_extra_metadata(), **progress)), directory
            )

        uses_folds = self.task.selects_evaluation  # then `--eval-data` is only scored at the end
        self.begin()
        self.world.broadcast(None)  # the ranks meet here, since within the trainer a long wait is an error
        trainer = Trainer(
            objective,
            settings,
            context,
            stage.directory,
            write_model,
            pretrained.tokenizer.special_ids,
            checkpoint,
            get_best_model() if self.world.is_main and stage.keep_best else None,
            validation_name="training-set" if is_trained_on and not uses_folds else "validation",
        )
        trainer.train()

    def open_base_model(self) -> Pretrained:
        return self.task.open_base_model(self.run.resolve_address(self.run.settings.model))

    def open_complete_model(
        self, stage: Stage, get_best_model: Callable[[], checkpoints.BestModel], compact: Pretrained
    ) -> Pretrained:
        """Return a model with the rows that a compact checkpoint lacks: the stage's best, or else the base model."""
        if self.world.run_on_main_rank(lambda: get_best_model().is_intact):
            return Pretrained.open(stage.directory, compact.tokenizer)
        try:
            base = self.open_base_model().with_tokenizer(compact.tokenizer)
        except UserError as error:
            raise UserError(
                f"the checkpoint needs the model in {stage.directory}, which is missing or corrupt, or else the base "
                f"model: {error}"
            ) from None
        if not base.checkpoint.encoder:  # the run is from scratch, and its seed draws the same rows again
            self.get_context(compact).backend.set_seed(stage.settings.seed)
            base.checkpoint.encoder[compact.checkpoint.word_embeddings_key] = base.build_encoder().words.weight.detach()
        return base

    def get_context(self, pretrained: Pretrained) -> TrainingContext:
        """Return the command's context. The first call chooses the backend, for the shape of `pretrained`."""
        if self.context is None:
            settings = self.run.settings
            backend = resolve_backend(pretrained.config, settings.device, settings.precision, settings.kernels, True)
            print_notice(f"Using {backend}" + (f", in {self.world.size} processes." if self.world.size > 1 else "."))
            self.context = TrainingContext(self.run, self.world, self.time_budget, backend)
        return self.context

    def adapt_vocabulary(self, pretrained: Pretrained, stage: Stage) -> Pretrained:
        """Return the model with a vocabulary for the stage's data. The first stage also chooses the open settings."""
        statistics = self.world.run_on_main_rank(stage.split.collect_statistics)
        state = self.run.state
        if state.chosen_settings is None:
            state.chosen_settings = self.world.run_on_main_rank(
                partial(self.task.choose_settings, pretrained, statistics)
            )
        settings = replace(stage.settings, **state.chosen_settings)
        return pretrained.with_tokenizer(adapt_tokenizer(pretrained.tokenizer, statistics, settings, settings.add or 0))

    def complete_settings(self, stage: Stage, objective: Objective) -> TrainingSettings:
        """Return the stage's settings with its batch size, its length and its evaluation interval."""
        settings = self.task.complete_settings(stage.settings, objective)
        steps_per_epoch = Schedule(settings, objective.example_count).steps_per_epoch
        if stage.epochs:
            settings = replace(settings, steps=max(round(stage.epochs * steps_per_epoch), 1))
        if not settings.eval_every and self.task.selects_evaluation:  # the folds' must pair up
            settings = replace(settings, eval_every=max(settings.steps // 5, 1) if settings.steps else steps_per_epoch)
        return settings

    def check_counts(self, stored: Mapping[str, Any], actual: Mapping[str, Any]) -> None:
        """Reject a resume if this version of minibert reads other examples from the same files."""
        if Counter(iter_counts(stored)) - Counter(iter_counts(actual)):
            directory = self.run.directory
            raise UserError(
                f"the run in {directory} began with {format_counts(stored)}, but this version of minibert reads "
                f"{format_counts(actual)} from the same files, so it cannot resume. Its best model is kept; "
                f"start a new run from it with --model {directory} and another --out"
            )

    def begin(self) -> None:
        """Mark the run as begun. Called once the input has proved valid, because an overwritten run is deleted here."""

        def write_files() -> None:
            self.run.begin()
            self.dataset.write_validation_set(self.run.artifacts)

        if not self.has_begun:
            self.world.run_on_main_rank(write_files)
            self.run.state.begun = True
            self.has_begun = True

    def pause_unless_time_for(self, evaluation_count: int) -> None:
        """Pause between stages. A command that has run no step yet continues, or the run would never end."""
        budget = self.time_budget
        if self.world.run_on_main_rank(lambda: "step" in budget.durations and budget.is_exhausted(evaluation_count)):
            raise TrainingPaused


def describe_settings(settings: TrainingSettings) -> dict[str, Any]:
    return {option.name: getattr(settings, option.name) for option in list_stored_options(settings)}


def iter_counts(counts: Mapping[str, Any]) -> Iterator[int]:
    """Yield the values that are not zero. Their names differ between releases."""
    for value in counts.values():
        yield from iter_counts(value) if isinstance(value, Mapping) else filter(None, [value])


def format_counts(counts: Mapping[str, Any]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count and isinstance(count, int))


def print_counts(counts: Mapping[str, Any]) -> None:
    print_notice(f"Data: {format_counts(counts)}.")
    for name, by_class in counts.items():
        if isinstance(by_class, Mapping):
            print_notice(f"  {name}: " + ", ".join(f"{label} {count:,}" for label, count in by_class.items())[:1000])
