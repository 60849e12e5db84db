"""The manifest of one save in a mirror: which files it has, where they are stored, and their checksums."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minibert import filesystem
from minibert.errors import UserError
from minibert.hashing import stable_hash
from minibert.layout import MIRROR_MANIFEST_FILE, MIRROR_SAVES_DIRECTORY

FORMAT = 2
SAVE_LOCATION = re.compile(rf"{MIRROR_SAVES_DIRECTORY}/(?P<sequence>\d{{6,}})-(?P<run>\w+)/(?P<name>.+)")


@dataclass(frozen=True)
class MirroredFile:
    location: str
    checksum: str
    is_model_file: bool


@dataclass(frozen=True)
class Snapshot:
    """A manifest can be stored before its files, so only their checksums show that a snapshot is complete."""

    run_id: str
    sequence: int  # orders all snapshots in the mirror, of whichever run
    save_count: int
    finished: bool
    oldest_save_count: int  # of the snapshots that were kept beside this one; 0 if none had been discarded yet
    settle_time: float  # the Unix time by which a mount is expected to have uploaded it
    files: dict[str, MirroredFile]  # by path in the run's directory; empty if the run has only claimed the mirror

    @property
    def manifest_location(self) -> str:
        return format_location(self.sequence, self.run_id, MIRROR_MANIFEST_FILE)

    def to_json(self, writer: str) -> dict[str, Any]:
        """`writer` identifies the process that has claimed the mirror."""
        stored = {
            "format": FORMAT,
            "id": self.run_id,
            "sequence": self.sequence,
            "saves": self.save_count,
            "finished": self.finished,
            "oldest_saves": self.oldest_save_count,
            "settle_time": self.settle_time,
            "writer": writer,
            "files": {name: vars(file) for name, file in self.files.items()},
        }
        return stored | {"checksum": hash_manifest(stored)}


def format_location(sequence: int, run_id: str, name: str) -> str:
    return f"{MIRROR_SAVES_DIRECTORY}/{sequence:06d}-{run_id[:8]}/{name}"


def hash_manifest(stored: dict[str, Any]) -> str:
    content = {key: value for key, value in stored.items() if key != "checksum"}
    return f"{stable_hash(filesystem.encode_json(content).decode()):016x}"


def parse_manifest(stored: dict[str, Any], address: str) -> Snapshot | None:
    """Return the snapshot that a manifest of any known format describes, or None if the manifest is corrupt."""
    if isinstance(stored.get("format"), int):
        filesystem.check_format(Path(MIRROR_MANIFEST_FILE), stored, FORMAT)
    snapshot = None
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        if stored["format"] == 1:
            files = {name: MirroredFile(name, checksum, False) for name, checksum in stored["files"].items()}
            save_count = int(stored["saves"])
            if all(filesystem.parse_size(file.checksum) >= 0 for file in files.values()):
                snapshot = Snapshot(str(stored["id"]), 0, save_count, False, save_count, 0.0, files)
        elif stored["checksum"] == hash_manifest(stored):
            snapshot = Snapshot(
                run_id=stored["id"],
                sequence=stored["sequence"],
                save_count=stored["saves"],
                finished=stored["finished"],
                oldest_save_count=stored["oldest_saves"],
                settle_time=stored["settle_time"],
                files={name: MirroredFile(**file) for name, file in stored["files"].items()},
            )
    if snapshot:
        for path in (snapshot.manifest_location, *snapshot.files, *(file.location for file in snapshot.files.values())):
            if not filesystem.is_safe_relative_path(path):
                raise UserError(f"the mirror {address} lists {path}, which lies outside it; choose another mirror")
    return snapshot
