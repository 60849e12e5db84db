"""Arrays that an evaluation stores in its stage, for decisions that are made once all folds have run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from minibert.artifacts import ArtifactDirectory
from minibert.errors import UserError
from minibert.layout import PREDICTIONS_DIRECTORY


def get_arrays_path(stage_directory: Path, step: int) -> Path:
    return stage_directory / PREDICTIONS_DIRECTORY / f"step-{step:06d}.npz"


def write_arrays(artifacts: ArtifactDirectory, stage_directory: Path, step: int, arrays: Mapping[str, Any]) -> None:
    with artifacts.atomic_write(get_arrays_path(stage_directory, step)) as path, path.open("wb") as file:
        np.savez(file, **arrays)


def read_arrays(stage_directory: Path, step: int, names: Sequence[str]) -> list[np.ndarray]:
    """Return the arrays with these `names` that the evaluation at `step` stored."""
    path = get_arrays_path(stage_directory, step)
    try:
        with np.load(path) as arrays:
            return [arrays[name] for name in names]
    except (ValueError, KeyError, EOFError, BadZipFile, FileNotFoundError):
        raise UserError(f"{path} is missing or corrupt; restore it, or start again with --overwrite") from None
