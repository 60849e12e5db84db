"""`inference_manifest.json`, which lists the models of an ensemble by view."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minibert import filesystem, hub
from minibert.artifacts import ArtifactDirectory
from minibert.errors import UserError
from minibert.layout import INFERENCE_MANIFEST_FILE, MODELS_DIRECTORY
from minibert.records import parse_record

MANIFEST_FORMAT = 1
ROOT_MODEL = "."


@dataclass(frozen=True)
class ViewMembers:
    models: list[str]  # directories, relative to the manifest


@dataclass(frozen=True)
class Manifest:
    """A task that stores more in the file parses it with a record of its own."""

    views: dict[str, ViewMembers]


def read_manifest[T](directory: Path, record_class: type[T]) -> T | None:
    """Return None for a model without one, such as an unfinished run or one member of an ensemble."""
    path = directory / INFERENCE_MANIFEST_FILE
    if not path.exists():
        return None
    stored = filesystem.read_json(path, MANIFEST_FORMAT)
    return parse_record(record_class, stored, path, stored["format"])


def read_members(directory: Path) -> list[list[str]]:
    """Return the directories of the models of each view, relative to `directory`."""
    manifest = read_manifest(directory, Manifest)
    members = [view.models for view in manifest.views.values()] if manifest else [[ROOT_MODEL]]
    names = [name for view in members for name in view if name != ROOT_MODEL]
    if not (members and all(members) and all(map(filesystem.is_safe_relative_path, names))):
        raise UserError(f"{directory / INFERENCE_MANIFEST_FILE} is corrupt (its models); restore it from a copy")
    return members


def resolve_first_member(source: str | Path) -> str | Path:
    """Return `source`, or the directory of its first model if it is an ensemble. One on the Hub is downloaded."""
    directory = hub.resolve_model_directory(source)
    name = read_members(directory)[0][0]
    if name == ROOT_MODEL:
        return source
    if not Path(source).expanduser().is_dir():
        hub.download_files(hub.split_revision(str(source))[0], (f"{MODELS_DIRECTORY}/*",), directory.name)
    return directory / name


def write_manifest(
    artifacts: ArtifactDirectory,
    members: Mapping[str, Sequence[Path]],
    view_details: Mapping[str, dict[str, Any]] | None = None,
    **details: Any,
) -> dict[str, Any]:
    """Write the models of each view, with a task's own keys for each view and for the whole. Returns the views."""
    views = {
        name: {"models": list(map(artifacts.get_name, directories))} | (view_details or {}).get(name, {})
        for name, directories in members.items()
    }
    artifacts.write_json(
        artifacts.root / INFERENCE_MANIFEST_FILE, {"format": MANIFEST_FORMAT, "views": views} | details
    )
    return views
