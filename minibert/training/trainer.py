"""The training loop: steps, evaluations, checkpoints and stopping.

Data order, masks, dropout and the learning rate are functions of the seed and the step, so a resume needs only the
weights, the optimizer's state and a few counters.
"""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from minibert.backend.device import Backend
from minibert.console import format_count, print_notice
from minibert.errors import RunError
from minibert.runs.run import Run
from minibert.settings.schema import TrainingSettings
from minibert.training import checkpoints
from minibert.training.compact_vocabulary import MAX_COMPACT_FRACTION, CompactVocabulary
from minibert.training.distributed import World
from minibert.training.log import TrainingLog
from minibert.training.objective import Evaluation, Objective
from minibert.training.schedule import Schedule
from minibert.training.step import StepRunner
from minibert.training.time_budget import TimeBudget, TrainingPaused

MAX_NON_FINITE_STEPS = 20  # in a row; fp16 needs up to 16 to find its loss scale


@dataclass(frozen=True)
class TrainingContext:
    """What all trainings of one command share."""

    run: Run
    world: World
    time_budget: TimeBudget
    backend: Backend


class Trainer:
    def __init__(
        self,
        objective: Objective,
        settings: TrainingSettings,
        context: TrainingContext,
        directory: Path,
        write_model: Callable[[Path], None],
        special_ids: frozenset[int],
        checkpoint: Path | None = None,
        best: checkpoints.BestModel | None = None,
        validation_name: str = "validation",
    ) -> None:
        """Move the model to the device, and restore the optimizer from `checkpoint`.

        Args:
            directory: gets the log and the checkpoints.
            write_model: saves `objective.model` into a directory.
            special_ids: the tokens that a compact vocabulary has besides the data's.
            best: keeps the best model. It is None for a fold, and on every rank but the main one.
            validation_name: what progress lines call the data that `objective` evaluates on.
        """
        self.objective = objective
        self.settings = settings
        self.run = context.run
        self.world = context.world
        self.time_budget = context.time_budget
        self.backend = context.backend
        self.directory = directory
        self.write_model = write_model
        self.validation_name = validation_name
        self.schedule = Schedule(settings, objective.example_count)
        self.state = checkpoints.read_state(checkpoint) if checkpoint else checkpoints.TrainerState()
        self.vocabulary = self.compact_vocabulary(special_ids) if settings.uses_compact_vocabulary else None
        model = self.backend.prepare_for_training(objective.model)
        max_examples = max(int(self.backend.estimate_max_tokens(model) / objective.mean_length), 1)
        micro_batch = settings.micro_batch or self.state.micro_batch or max_examples
        row_by_token = self.vocabulary.row_by_token if self.vocabulary else None
        self.step_runner = StepRunner(objective, settings, self.backend, self.world, micro_batch, row_by_token)
        if checkpoint:
            checkpoints.restore_optimizer(checkpoint, self.step_runner.optimizer.state)
        self.best = best
        self.time_budget.checkpoint_bytes = 3 * sum(parameter.nbytes for parameter in model.parameters())

    def compact_vocabulary(self, special_ids: frozenset[int]) -> CompactVocabulary | None:
        token_ids = np.union1d(self.objective.list_token_ids(), list(special_ids))
        if len(token_ids) > MAX_COMPACT_FRACTION * self.objective.model.bert.config.vocab_size:
            return None
        return CompactVocabulary(self.objective.model, token_ids, self.backend.device)

    def train(self) -> None:
        """Train to the end of the schedule or to an early stop, or raise `TrainingPaused` with everything saved."""
        state = self.state
        if state.finished:
            if self.best:
                self.best.repair(self.write_complete_model, state.step)
            return
        schedule = self.schedule
        action = f"Resuming after step {state.step:,} of" if state.step else "Training for"
        print_notice(
            f"{action} {format_count(schedule.step_count, 'step')} of "
            f"{format_count(self.settings.batch_size, 'example')}; "
            f"an epoch is {format_count(schedule.steps_per_epoch, 'step')}."
        )
        log = TrainingLog(self.run.artifacts, self.directory, state.step, self.schedule.step_count, self.world.is_main)
        with self.time_budget.catch_signals(), closing(log), ExitStack() as stack:
            if self.best:
                stack.callback(self.best.commit)
            if state.step == 0:
                self.evaluate(log)
            while not state.finished:
                self.run_iteration(log)

    def run_iteration(self, log: TrainingLog) -> None:
        """Run one step, then evaluate, save or pause if that is due."""
        state = self.state
        budget = self.time_budget
        start_time = time.perf_counter()
        lr = self.schedule.get_lr(state.step)
        with budget.measure("step"):
            loss_and_norm, token_count = self.step_runner.train_step(
                state.step, *self.schedule.get_examples(state.step), lr
            )
        # One exchange on the host makes all ranks take the same branches below.
        control_flags = torch.tensor([token_count, budget.signal, budget.is_exhausted(), budget.is_save_due()])
        token_count, signalled, out_of_time, save_due = self.world.all_reduce_sum(control_flags).tolist()
        state.step += 1
        state.tokens += token_count
        state.finished = state.step == self.schedule.step_count
        evaluation_due = state.finished or state.step % self.schedule.eval_every == 0
        save_due = save_due or (self.settings.save_every and state.step % self.settings.save_every == 0)
        log.add_step(state.step, lr, state.tokens, state.seconds + time.perf_counter() - start_time, loss_and_norm)
        if evaluation_due or save_due or signalled or out_of_time:
            log.flush()
        state.seconds += time.perf_counter() - start_time

        if self.best:
            self.best.commit(wait=False)
        if log.non_finite_count >= MAX_NON_FINITE_STEPS:
            raise self.make_divergence_error()
        if evaluation_due:
            self.evaluate(log)
        if state.finished or signalled or out_of_time or (save_due and not log.non_finite_count):
            if log.non_finite_count and not loss_and_norm[0].isfinite():
                raise self.make_divergence_error()
            with budget.measure("save"):
                self.world.run_on_main_rank(self.save_checkpoint)
        if signalled or (out_of_time and not state.finished):
            raise TrainingPaused(budget.signal or (signal.SIGTERM if signalled else 0))

    def evaluate(self, log: TrainingLog) -> None:
        """Log the validation metrics, keep the model if it is the best, and stop early if `patience` has run out."""
        state = self.state
        with self.time_budget.measure("evaluation"):
            evaluation = self.world.run_on_main_rank(self.evaluate_and_keep_best)
        if not evaluation:
            return
        log.add_evaluation(state.step, state.step / self.schedule.steps_per_epoch, evaluation, self.validation_name)
        if not math.isfinite(evaluation.metrics["loss"]):
            raise self.make_divergence_error()
        if state.step == 0:
            return
        improved = evaluation.score > state.best_score
        state.evaluations_without_gain = 0 if improved else state.evaluations_without_gain + 1
        state.best_score = max(evaluation.score, state.best_score)
        patience = self.settings.patience
        if patience and state.evaluations_without_gain >= patience and not state.finished:
            print_notice(f"Stopping early: no improvement in {format_count(patience, 'evaluation')}.")
            state.finished = True
        if state.finished and not self.best:  # a fold keeps no model that the final report could score
            for warning in evaluation.warnings:
                print_notice(f"Warning: {warning}.")

    def evaluate_and_keep_best(self) -> Evaluation | None:
        if not self.objective.has_validation_set:
            return None
        with self.use_complete_model():
            evaluation = self.objective.evaluate(self.state.step)
            # The model at step 0 is logged, but is never the best.
            if self.best and self.state.step and math.isfinite(evaluation.metrics["loss"]):
                self.best.save_if_best(self.write_model, self.state.step, evaluation.score)
        return evaluation

    @contextmanager
    def use_complete_model(self) -> Iterator[None]:
        """Put the model in evaluation mode, with its whole vocabulary."""
        self.objective.model.eval()
        with torch.no_grad(), self.vocabulary.expand() if self.vocabulary else nullcontext(), self.backend.autocast():
            if self.vocabulary and self.state.step:
                self.objective.calibrate_frozen_tokens(self.vocabulary.row_by_token >= 0)
            yield
        self.objective.model.train()

    def write_complete_model(self, directory: Path) -> None:
        with self.use_complete_model():
            self.write_model(directory)

    def save_checkpoint(self) -> None:
        if self.best:
            self.best.save_if_best(self.write_complete_model, self.state.step, None)
            self.best.commit()  # a resume from this checkpoint does not repeat the evaluations before it
        self.state.micro_batch = self.step_runner.micro_batch
        write_model = (
            partial(self.vocabulary.write_checkpoint, self.write_model) if self.vocabulary else self.write_model
        )
        optimizer_state = self.step_runner.optimizer.state
        checkpoints.save_checkpoint(self.run.artifacts, self.directory, write_model, optimizer_state, self.state)
        self.run.record_save()

    def make_divergence_error(self) -> RunError:
        return RunError(
            f"the loss is not finite (NaN) at step {self.state.step:,}, and nothing was saved over the last "
            "checkpoint; start again with a lower --lr, or resume with --precision fp32"
        )
