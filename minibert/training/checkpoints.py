"""What one stage of training keeps on disk: checkpoints to resume from, and the best model so far.

A checkpoint is a model directory with the optimizer's tensors and the trainer's state, and their checksums.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from minibert import filesystem
from minibert.artifacts import Artifact, ArtifactDirectory, describe_files
from minibert.console import print_notice
from minibert.errors import UserError
from minibert.layout import BEST_SCORE_FILE, CHECKPOINTS_DIRECTORY, WEIGHTS_FILE, is_model_file
from minibert.model import write_tensors

FORMAT = 1
STATE_FILE = "state.json"
OPTIMIZER_FILE = "optimizer.safetensors"
MAX_CHECKPOINT_COUNT = 2  # the older one is the fallback if the newer is corrupt
STATE_KEY_TYPES = {
    "step": int,
    "tokens": int,
    "seconds": int | float,
    "micro_batch": int,
    "best_score": int | float | None,
    "evaluations_without_gain": int,
    "finished": bool,
}
ModelWriter = Callable[[Path], None]  # writes the model into a directory


@dataclass
class TrainerState:
    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    micro_batch: int = 0
    best_score: float = -math.inf
    evaluations_without_gain: int = 0
    finished: bool = False

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "step": self.step,
            "tokens": self.tokens,
            "seconds": self.seconds,
            "micro_batch": self.micro_batch,
            "best_score": self.best_score if math.isfinite(self.best_score) else None,
            "evaluations_without_gain": self.evaluations_without_gain,
            "finished": self.finished,
        }


def read_state(checkpoint: Path) -> TrainerState:
    stored = filesystem.read_json(checkpoint / STATE_FILE, FORMAT, STATE_KEY_TYPES)
    return TrainerState(
        step=stored["step"],
        tokens=stored["tokens"],
        seconds=stored["seconds"],
        micro_batch=stored["micro_batch"],
        best_score=-math.inf if stored["best_score"] is None else stored["best_score"],
        evaluations_without_gain=stored["evaluations_without_gain"],
        finished=stored["finished"],
    )


def find_latest_checkpoint(artifacts: ArtifactDirectory, directory: Path) -> Path | None:
    """Return the newest intact checkpoint of the stage in `directory`, and remove the corrupt ones after it."""
    checkpoints = artifacts.list_steps(directory / CHECKPOINTS_DIRECTORY)
    for index, checkpoint in reversed(list(enumerate(checkpoints))):
        if filesystem.verify_checksums(checkpoint):
            read_state(checkpoint)  # a newer format is rejected before anything is removed
            for corrupt in checkpoints[index + 1 :]:
                print_notice(f"{corrupt} is corrupt, so the run continues from {checkpoint.name}.")
                artifacts.remove(corrupt)
            return checkpoint
    if checkpoints:
        raise UserError(
            f"every checkpoint in {checkpoints[0].parent} is corrupt; restore one from a copy, "
            "or delete them and resume to train again from the start"
        )
    return None


def restore_optimizer(checkpoint: Path, tensors: Mapping[str, Tensor]) -> None:
    """Copy the checkpoint's optimizer state into `tensors`."""
    with safe_open(checkpoint / OPTIMIZER_FILE, "pt") as file:
        for name, tensor in tensors.items():
            tensor.copy_(file.get_tensor(name))


def save_checkpoint(
    artifacts: ArtifactDirectory,
    directory: Path,
    write_model: ModelWriter,
    tensors: Mapping[str, Tensor],
    state: TrainerState,
) -> None:
    """Write a checkpoint of the stage in `directory` atomically, then remove the old ones."""
    with artifacts.atomic_directory(directory / CHECKPOINTS_DIRECTORY / f"step-{state.step:06d}") as temporary:
        write_model(temporary)
        write_tensors(tensors, temporary / OPTIMIZER_FILE)
        (temporary / STATE_FILE).write_bytes(filesystem.encode_json(state.to_json()))
    retained_count = 1 if state.finished else MAX_CHECKPOINT_COUNT
    artifacts.remove(*artifacts.list_steps(directory / CHECKPOINTS_DIRECTORY)[:-retained_count])


def flush_model_files(directory: Path) -> dict[str, Artifact]:
    """Return the record of the model in `directory`, once its files are on the disk."""
    files = describe_files(directory, is_model_file=True)
    for name in files:
        filesystem.fsync_file(directory / name)
    return files


@dataclass(frozen=True)
class PendingModel:
    """A model that is written to a temporary directory, and has not replaced the stored one yet."""

    directory: Path
    files: Future[dict[str, Artifact]]
    step: int
    score: float | None
    cleanup: ExitStack  # ends the thread and removes the directory


class BestModel:
    """The model at the top of a stage. It can be newer than the checkpoint, so `best.json` stores its own score."""

    def __init__(self, artifacts: ArtifactDirectory, directory: Path) -> None:
        self.artifacts = artifacts
        self.directory = directory
        self.score = -math.inf
        self.is_intact = False
        self.pending: PendingModel | None = None
        if not (directory / BEST_SCORE_FILE).exists():
            return
        stored = filesystem.read_json_or_empty(directory / BEST_SCORE_FILE)
        weights_path = directory / WEIGHTS_FILE
        other_names = [
            artifacts.get_name(path)
            for path in artifacts.list_files(directory)
            if path.parent == directory and is_model_file(path.name) and path != weights_path
        ]
        self.is_intact = (
            isinstance(stored.get("score", ""), int | float | None)
            and weights_path.is_file()
            and stored.get("checksum") == filesystem.compute_checksum(weights_path)
            and not artifacts.find_changed_files(other_names, allow_edits=True)
        )
        if not self.is_intact:
            print_notice(f"The best model in {directory} is corrupt or half replaced, so a later one replaces it.")
        elif stored["score"] is not None:
            self.score = stored["score"]

    def save_if_best(self, write_model: ModelWriter, step: int, score: float | None) -> None:
        """Write the model if `score` is the best so far. One without a score is written only while none has a score.

        A thread checksums the files and waits for the disk while training continues. `commit` then puts them in place.
        """
        if self.score > -math.inf and (score is None or score <= self.score):
            return
        self.commit()
        with ExitStack() as stack:
            temporary = stack.enter_context(filesystem.temporary_directory(self.artifacts.root))
            write_model(temporary)
            files = stack.enter_context(ThreadPoolExecutor(1)).submit(flush_model_files, temporary)
            self.pending = PendingModel(temporary, files, step, score, stack.pop_all())
        self.score = -math.inf if score is None else score

    def commit(self, wait: bool = True) -> None:
        """Replace the stored model by the one that `save_if_best` wrote. Without `wait`, only once it is on disk."""
        pending = self.pending
        if not pending or not (wait or pending.files.done()):
            return
        self.pending = None
        with pending.cleanup:
            files = pending.files.result()
            self.artifacts.install(pending.directory, files, self.directory)
        stored = {"step": pending.step, "score": pending.score, "checksum": files[WEIGHTS_FILE].checksum}
        self.artifacts.write_json(self.directory / BEST_SCORE_FILE, stored)
        self.is_intact = True

    def repair(self, write_model: ModelWriter, step: int) -> None:
        """Store the model if the best one is missing or corrupt. For a stage that has no evaluation left."""
        if not self.is_intact:
            self.save_if_best(write_model, step, None)
            self.commit()
