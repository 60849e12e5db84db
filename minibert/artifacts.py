"""The record of which files in a directory minibert wrote.

minibert replaces, deletes, mirrors and publishes only the files in that record. Any other file is the user's.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from minibert import filesystem
from minibert.errors import UserError
from minibert.filesystem import CHECKSUM_FILE
from minibert.layout import (
    AUDIT_FILE,
    BEST_SCORE_FILE,
    CACHE_DIRECTORY,
    CACHE_PATTERN,
    CHECKPOINTS_DIRECTORY,
    CONFIG_FILE,
    INFERENCE_MANIFEST_FILE,
    LOG_FILE,
    METRICS_FILE,
    METRICS_PLOT_FILE,
    MIRROR_MANIFEST_FILE,
    MIRROR_SAVES_DIRECTORY,
    MODEL_CARD_FILE,
    MODEL_FILES,
    MODELS_DIRECTORY,
    PREDICTIONS_DIRECTORY,
    REPORT_FILES,
    ROWS_DIRECTORY,
    ROWS_PATTERN,
    RUN_FILES,
    RUN_STATE_FILE,
    STAGE_DIRECTORIES,
    STAGE_DONE_FILE,
    STEP_PATTERN,
    TRAINING_PLOT_FILE,
    WEIGHTS_FILE,
    is_model_file,
    list_children,
    list_model_files,
    list_stages,
    split_stage,
)

FORMAT = 1
RECORD_FILE = "minibert-files.json"

MUTABLE_FILES = (RUN_STATE_FILE, LOG_FILE)  # recorded without a checksum
EDITABLE_FILES = (CONFIG_FILE, "tokenizer_config.json", INFERENCE_MANIFEST_FILE)  # an edit is not corruption
MODEL_CARD_SIGNATURE = b"Made with `minibert train "


@dataclass(frozen=True)
class Artifact:
    checksum: str | None = None  # None if it is unknown, or while the file is being replaced
    is_model_file: bool = False


def is_published(name: str, artifact: Artifact) -> bool:
    """Return whether a file belongs to the model or its report, and not to the state of training."""
    stage, inner_name = split_stage(name)
    is_final_stage = not stage or stage.startswith(MODELS_DIRECTORY)
    return name in REPORT_FILES or (is_final_stage and (artifact.is_model_file or is_model_file(inner_name)))


def read_record_file(path: Path) -> dict[str, Artifact]:
    """Return the artifacts in a record file, by their relative paths."""
    stored = filesystem.read_json_or_empty(path)
    if "format" in stored:
        filesystem.check_format(path, stored, FORMAT)
    with suppress(TypeError, KeyError, AttributeError):
        files = stored["files"]
        if all(map(filesystem.is_safe_relative_path, files)):
            return {name: Artifact(entry["checksum"], entry["is_model_file"]) for name, entry in files.items()}
    raise UserError(f"{path} is corrupt; restore it from a copy, or delete it to have it rebuilt without checksums")


def encode_record(record: Mapping[str, Artifact]) -> dict[str, Any]:
    return {"format": FORMAT, "files": {name: vars(record[name]) for name in sorted(record)}}


@dataclass(frozen=True)
class ArtifactDirectory:
    """The files that minibert wrote under `root`. Methods take paths that start with `root`.

    All state is in the record file. A name is recorded before its file is written, so a kill leaves no unrecorded
    file. One process writes at a time.
    """

    root: Path

    def read_record(self, *paths: Path) -> dict[str, Artifact]:
        """Return the recorded files that exist, by their relative paths: all, or those at or under `paths`."""
        record_path = self.root / RECORD_FILE
        record = read_record_file(record_path) if record_path.exists() else infer_record(self.root)
        prefixes = tuple("" if path == self.root else self.get_name(path) + "/" for path in paths or [self.root])
        names = (name for name in record if (name + "/").startswith(prefixes))
        return {name: record[name] for name in names if os.path.isfile(f"{self.root}/{name}")}

    def get_name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def list_files(self, directory: Path) -> list[Path]:
        """Return the recorded files that exist at or under `directory`, in sorted order."""
        return [self.root / name for name in sorted(self.read_record(directory))]

    def list_steps(self, directory: Path) -> list[Path]:
        """Return the recorded `step-N` files and directories in `directory`, oldest first."""
        names = {path.relative_to(directory).parts[0] for path in self.list_files(directory)}
        return sorted((directory / name for name in names if STEP_PATTERN.fullmatch(name)), key=filesystem.parse_step)

    def find_changed_files(self, names: Iterable[str], allow_edits: bool = False) -> list[str]:
        """Return the names whose content differs from the record. `allow_edits` exempts what users edit by hand."""
        record = self.read_record()

        def is_changed(name: str) -> bool:
            path = self.root / name
            if record[name].checksum is None or (allow_edits and name == MODEL_CARD_FILE):
                return False
            if allow_edits and path.name in EDITABLE_FILES:
                return not filesystem.read_json_or_empty(path)
            return filesystem.compute_checksum(path) != record[name].checksum

        return list(filter(is_changed, names))

    def find_missing_files(self) -> dict[str, Artifact]:
        """Return the recorded files that do not exist. The next write drops them from the record."""
        path = self.root / RECORD_FILE
        record = read_record_file(path) if path.exists() else {}
        return {name: record[name] for name in record if not (self.root / name).is_file()}

    def list_missing_model_files(self) -> list[str]:
        return [name for name, artifact in self.find_missing_files().items() if artifact.is_model_file]

    def has_user_model_card(self) -> bool:
        """Return whether the model card is one that the user wrote or edited."""
        if MODEL_CARD_FILE in self.read_record():
            return bool(self.find_changed_files([MODEL_CARD_FILE]))
        return os.path.lexists(self.root / MODEL_CARD_FILE)

    def find_corrupt_model_files(self) -> list[str]:
        """Return the names of the model's recorded files that are missing, or changed other than by an edit."""
        record = self.read_record()
        names = [name for name in record if is_published(name, record[name]) and name not in REPORT_FILES]
        return self.list_missing_model_files() + self.find_changed_files(names, allow_edits=True)

    def check_writable(self, names: Iterable[str]) -> None:
        """Raise `UserError` if writing one of these relative paths would replace a user's file or edit."""
        record = self.read_record()
        for name in names:
            path = self.root / name
            if name not in record and os.path.lexists(path):
                raise create_collision_error(path)
            if name == MODEL_CARD_FILE and name in record and self.find_changed_files([name]):
                raise create_change_error(path)
            parent = next((parent for parent in path.parents if os.path.lexists(parent)), self.root)
            if not parent.is_dir():
                raise create_collision_error(parent)

    def check_replaceable(self, input_paths: Iterable[Path]) -> None:
        """Raise `UserError` if replacing all recorded files would lose an input or a file that the user changed."""
        self.check_inputs(input_paths)
        published = [name for name, artifact in self.read_record().items() if is_published(name, artifact)]
        if changed := self.find_changed_files(published):
            raise create_change_error(self.root / changed[0])

    def check_inputs(self, input_paths: Iterable[Path]) -> None:
        """Raise `UserError` if an input of the command is a recorded file."""
        recorded_paths = {path.resolve() for path in self.list_files(self.root)}
        for path in input_paths:
            if path.resolve() in recorded_paths:
                raise UserError(f"{path} is an input, and writing to {self.root} would replace it; copy it elsewhere")

    def check_run_collisions(self, allow_model_card: bool) -> None:
        """Raise `UserError` if a user's file has a path that a run may write. A run that has begun keeps their card."""
        record = self.read_record()
        names = []
        for stage in ["", *(f"{stage}/" for stage in list_stages(self.root))]:
            names += [stage + name for name in (*MODEL_FILES, WEIGHTS_FILE, *REPORT_FILES, *RUN_FILES)]
            for directory in (stage + CHECKPOINTS_DIRECTORY, stage + PREDICTIONS_DIRECTORY):
                names += list_children(self.root, directory, STEP_PATTERN)
        names += list_children(self.root, CACHE_DIRECTORY, CACHE_PATTERN)
        for name in (CACHE_DIRECTORY, CHECKPOINTS_DIRECTORY, PREDICTIONS_DIRECTORY, *STAGE_DIRECTORIES):
            names += [] if (self.root / name).is_dir() else [name]
        allowed_names = {name.rpartition("/")[0] for name in record}
        allowed_names |= {MODEL_CARD_FILE} if allow_model_card else set()
        self.check_writable(name for name in names if name not in allowed_names)

    def install(self, source: Path, artifacts: Mapping[str, Artifact], directory: Path) -> None:
        """Move files from `source` into `directory`, in the order of `artifacts`, and record them.

        A `directory` that does not exist yet appears in one atomic rename.
        """
        added = {self.get_name(directory / name): artifact for name, artifact in artifacts.items()}
        self.check_writable(added)
        for name in artifacts:
            filesystem.fsync_file(source / name)
        record = self.read_record()
        pending = {name: Artifact(None, added[name].is_model_file) for name in added if name in record}
        if record | added | pending != record or not (self.root / RECORD_FILE).exists():
            self._write_record(record | added | pending)
        if directory.exists():
            for name in artifacts:
                filesystem.move_path(source / name, directory / name)
        else:
            filesystem.move_path(source, directory)
        if added | pending != added:
            self._write_record(record | added)

    @contextmanager
    def atomic_write(self, path: Path) -> Iterator[Path]:
        """Yield a temporary path that replaces `path`, and is recorded, if the block succeeds."""
        with filesystem.temporary_directory(self.root) as temporary:
            yield temporary / path.name
            checksum = None if path.name in MUTABLE_FILES else filesystem.compute_checksum(temporary / path.name)
            self.install(temporary, {path.name: Artifact(checksum)}, path.parent)

    @contextmanager
    def atomic_directory(self, directory: Path) -> Iterator[Path]:
        """Yield a temporary directory. If the block succeeds, its files and `checksums.json` replace `directory`."""
        with filesystem.temporary_directory(self.root) as temporary:
            yield temporary
            artifacts = describe_files(temporary)
            checksums = {name: artifact.checksum for name, artifact in artifacts.items()}
            (temporary / CHECKSUM_FILE).write_bytes(filesystem.encode_json(checksums))
            artifacts[CHECKSUM_FILE] = Artifact(filesystem.compute_checksum(temporary / CHECKSUM_FILE))
            self.remove(directory)
            self.install(temporary, artifacts, directory)

    @contextmanager
    def write_model(self, directory: Path) -> Iterator[Path]:
        """Yield a temporary directory. If the block succeeds, its files become the model files of `directory`."""
        with filesystem.temporary_directory(self.root) as temporary:
            yield temporary
            self.install(temporary, describe_files(temporary, is_model_file=True), directory)

    def write_json(self, path: Path, value: Any) -> None:
        with self.atomic_write(path) as temporary_path:
            temporary_path.write_bytes(filesystem.encode_json(value))

    def write_jsonl(self, path: Path, rows: Iterable[Any]) -> None:
        with self.atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
            file.writelines(filesystem.encode_json(row, indent=None) for row in rows)

    def link(self, source: Path, path: Path) -> None:
        """Give `source`, which is never modified in place, the second name `path`."""
        with self.atomic_write(path) as temporary_path:
            filesystem.link_file(source, temporary_path)

    def remove(self, *paths: Path) -> None:
        """Delete the recorded files at or under `paths`, and the directories that this leaves empty."""
        if not paths or not (names := self.read_record(*paths)):
            return
        record = self.read_record()
        if not (self.root / RECORD_FILE).exists():
            self._write_record(record)
        for name in names:
            (self.root / name).unlink()
            filesystem.remove_empty_parents(self.root / name, self.root)
            del record[name]
        self._write_record(record)

    def remove_temporary_files(self) -> None:
        """Delete what a killed process left half written. The caller holds the directory's lock."""
        for path in self.root.iterdir():
            if re.fullmatch(re.escape(filesystem.TEMPORARY_PREFIX) + "[0-9a-f]{32}", path.name):
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _write_record(self, record: Mapping[str, Artifact]) -> None:
        if record:
            filesystem.write_json(self.root / RECORD_FILE, encode_record(record))
        else:
            (self.root / RECORD_FILE).unlink(missing_ok=True)


def create_collision_error(path: Path | str) -> UserError:
    return UserError(
        f"{path} was not written by minibert, which needs that name and never replaces your files, even with "
        "--overwrite; move it, or choose another destination"
    )


def create_change_error(path: Path | str) -> UserError:
    return UserError(f"{path} has changed since minibert wrote it, and would be replaced; rename or delete it first")


def describe_files(directory: Path, is_model_file: bool = False) -> dict[str, Artifact]:
    """Return an artifact for each file under `directory`. `config.json` is last, as it marks a model as complete."""
    names = sorted(filesystem.list_relative_paths(directory), key=lambda name: name == CONFIG_FILE)
    return {name: Artifact(filesystem.compute_checksum(directory / name), is_model_file) for name in names}


def infer_record(root: Path) -> dict[str, Artifact]:
    """Return what minibert wrote in a directory with no record file, such as one from before there were records."""
    card_path = root / MODEL_CARD_FILE
    has_card = card_path.is_file() and MODEL_CARD_SIGNATURE in card_path.read_bytes()
    state = filesystem.read_json_or_empty(root / RUN_STATE_FILE)
    metadata = filesystem.read_json_or_empty(root / CONFIG_FILE).get("minibert")
    saved_files = [CONFIG_FILE, WEIGHTS_FILE, "tokenizer.json", "tokenizer_config.json", "vocab.txt"]
    if {"format", "task", "id", "begun", "saves"} <= state.keys():
        record = infer_directory_record(root, CACHE_DIRECTORY, CACHE_PATTERN) | {RUN_STATE_FILE: Artifact()}
        record |= infer_directory_record(root, ROWS_DIRECTORY, ROWS_PATTERN)
        if not state["begun"]:
            return record
        has_stages = state["task"] == "segment" or state["format"] != 1
        saved_files += [LOG_FILE, BEST_SCORE_FILE]
        saved_files += [STAGE_DONE_FILE, AUDIT_FILE, INFERENCE_MANIFEST_FILE] if has_stages else []
        for stage in ["", *(f"{stage}/" for stage in list_stages(root) if has_stages)]:
            stage_files = list_model_files(root / stage) if state["task"] == "embed" else []
            record |= {stage + name: Artifact() for name in (*saved_files, *stage_files)}
            if checksum := filesystem.read_json_or_empty(root / stage / BEST_SCORE_FILE).get("checksum"):
                record[stage + WEIGHTS_FILE] = Artifact(checksum)
            record |= infer_directory_record(root, stage + CHECKPOINTS_DIRECTORY, STEP_PATTERN)
            if has_stages:
                record |= infer_directory_record(root, stage + PREDICTIONS_DIRECTORY, STEP_PATTERN)
        reports = [TRAINING_PLOT_FILE] + [MODEL_CARD_FILE] * has_card
        reports += [METRICS_FILE, METRICS_PLOT_FILE] if has_card or state.get("finished") else []
        return record | dict.fromkeys(reports, Artifact())
    if has_card and (root / CONFIG_FILE).is_file():  # a published copy
        stage_files = [f"{stage}/{name}" for stage in list_stages(root) for name in saved_files]
        return infer_published_record([*os.listdir(root), *stage_files])
    if isinstance(metadata, dict) and metadata.get("task") == "vocab":
        has_weights = "hidden_size" in filesystem.read_json(root / CONFIG_FILE)
        return {name: Artifact() for name in saved_files if has_weights or name != WEIGHTS_FILE}
    return {}


def infer_published_record(names: Iterable[str]) -> dict[str, Artifact]:
    return {name: Artifact() for name in names if is_published(name, Artifact())}


def infer_directory_record(root: Path, directory: str, pattern: re.Pattern[str]) -> dict[str, Artifact]:
    """Return the files in `directory` that match `pattern`, and those that a matching child's checksums list."""
    record: dict[str, Artifact] = {}
    for child in list_children(root, directory, pattern):
        checksums = filesystem.read_json_or_empty(root / child / CHECKSUM_FILE)
        names = filter(filesystem.is_safe_relative_path, checksums)
        record |= {f"{child}/{name}": Artifact(checksums[name]) for name in names}
        record[f"{child}/{CHECKSUM_FILE}" if (root / child).is_dir() else child] = Artifact()
    return record


def exclude_artifacts(paths: Iterable[Path]) -> list[Path]:
    """Return the paths that are not files of any run, model or mirror that minibert wrote."""

    @cache
    def list_artifacts(directory: Path) -> frozenset[Path]:
        """Return the files that `directory` and its ancestors record."""
        names = [RECORD_FILE]
        with suppress(OSError, UserError):
            names += ArtifactDirectory(directory).read_record()
        if RUN_STATE_FILE in names or os.path.isdir(directory / MIRROR_SAVES_DIRECTORY):
            names.append(MIRROR_MANIFEST_FILE)
        inherited = list_artifacts(directory.parent) if directory != directory.parent else frozenset()
        return inherited | {directory / name for name in names}

    def is_artifact(path: Path) -> bool:
        return MIRROR_SAVES_DIRECTORY in path.parts or path in list_artifacts(path.parent)

    return [path for path in paths if not is_artifact(Path(os.path.abspath(path)))]


def is_artifact(path: Path) -> bool:
    return not exclude_artifacts([path])
