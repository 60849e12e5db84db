"""The snapshots in a mirror: adding one, discarding old ones, and restoring the newest one that is intact.

Each snapshot has a directory of its own and never modifies another's, so files may arrive in any order. Only files
that no longer change, those of a finished stage or run, are stored under their own names at the top of the mirror.
"""

from __future__ import annotations

import posixpath
import tempfile
import time
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path

from minibert import artifacts, filesystem, layout
from minibert.artifacts import Artifact
from minibert.console import print_notice
from minibert.errors import UserError
from minibert.layout import (
    MIRROR_MANIFEST_FILE,
    MODEL_CARD_FILE,
    find_done_stages,
    is_checkpoint_file,
    split_stage,
)
from minibert.runs.snapshot import SAVE_LOCATION, MirroredFile, Snapshot, format_location, parse_manifest
from minibert.runs.state import RunState
from minibert.runs.stores import DirectoryStore, Store, StoredFile

MAX_SETTLE_SECONDS = 12 * 3600  # a later time was written by a machine whose clock is wrong
RESERVED_NAMES = (*layout.MODEL_FILES, layout.WEIGHTS_FILE, *layout.REPORT_FILES, *layout.RUN_FILES)


class SnapshotArchive:
    def __init__(self, store: Store, address: str) -> None:
        self.store = store
        self.address = address
        self.writer = uuid.uuid4().hex
        self.snapshots: list[Snapshot] = []  # oldest first
        self.stored: dict[str, StoredFile] = {}
        self._checked: dict[tuple[str, str, str], bool] = {}  # by location, version and checksum
        self.refresh_listing()
        manifests = {
            location: self.read_manifest(location)
            for location in self.stored
            if location == MIRROR_MANIFEST_FILE or get_saved_name(location) == MIRROR_MANIFEST_FILE
        }
        self._previous_writer = manifests.get(MIRROR_MANIFEST_FILE, {}).get("writer")
        parsed = {location: parse_manifest(manifest, address) for location, manifest in manifests.items()}
        self._corrupt_manifests = {location for location, snapshot in parsed.items() if snapshot is None}
        unique = {(snapshot.sequence, snapshot.run_id): snapshot for snapshot in parsed.values() if snapshot}
        self.snapshots = [unique[key] for key in sorted(unique)]
        self.refresh_listing()
        if not self.snapshots:
            self.check_unused()

    @property
    def run_id(self) -> str | None:
        return self.snapshots[-1].run_id if self.snapshots else None

    @property
    def settle_time(self) -> float:
        """The Unix time by which everything written so far is expected to be uploaded."""
        settle_time = self.snapshots[-1].settle_time if self.snapshots else 0.0
        return settle_time if settle_time < time.time() + MAX_SETTLE_SECONDS else 0.0

    @property
    def next_sequence(self) -> int:
        sequences = [int(match["sequence"]) for match in map(SAVE_LOCATION.fullmatch, self.stored) if match]
        return max([0, *sequences, *(snapshot.sequence for snapshot in self.snapshots)]) + 1

    def check_unused(self) -> None:
        """Raise `UserError` if a store with no manifest holds files that a new mirror would conflict with."""
        if MIRROR_MANIFEST_FILE in self.stored or self.next_sequence > 2 + self.store.previous_save_count:
            raise UserError(
                f"{MIRROR_MANIFEST_FILE} in {self.address} is missing, corrupt or not a mirror's; "
                "restore it, or choose another --mirror"
            )
        if isinstance(self.store, DirectoryStore) and (names := self.stored.keys() & RESERVED_NAMES):
            raise UserError(f"{self.address} holds {min(names)} and is no mirror; give --mirror a directory of its own")

    def refresh_listing(self, names: Iterable[str] = ()) -> None:
        locations = (file.location for snapshot in self.snapshots for file in snapshot.files.values())
        self.stored = self.store.list_files({MIRROR_MANIFEST_FILE, *RESERVED_NAMES, *locations, *names})

    def read_manifest(self, location: str) -> dict:
        with tempfile.TemporaryDirectory() as temporary:
            self.store.download(location, Path(temporary, MIRROR_MANIFEST_FILE))
            return filesystem.read_json_or_empty(Path(temporary, MIRROR_MANIFEST_FILE))

    def is_present(self, file: MirroredFile) -> bool:
        """Return whether the file is stored with the right size, and is not known to be corrupt."""
        stored = self.stored.get(file.location)
        if stored is None or stored.size != filesystem.parse_size(file.checksum):
            return False
        return self._checked.get((file.location, stored.version, file.checksum), True)

    def verify(self, file: MirroredFile, local_path: Path | None = None) -> bool:
        """Return whether the stored content has the file's checksum. Each version of a file is read at most once."""
        if not self.is_present(file):
            return False
        stored = self.stored[file.location]
        key = (file.location, stored.version, file.checksum)
        if key not in self._checked:
            is_reference = local_path and local_path.exists() and filesystem.compute_checksum(local_path) == key[2]
            reference = local_path if is_reference else None
            self._checked[key] = self.store.has_content(file.location, stored, file.checksum, reference)
        return self._checked[key]

    def list_owned_locations(self) -> set[str]:
        """Return the stored locations that minibert wrote. A model card that was edited is the user's."""
        files = [file for snapshot in self.snapshots for file in snapshot.files.values()]
        owned = {file.location for file in files if file.location != MODEL_CARD_FILE or self.verify(file)}
        # A mount can upload a snapshot's files and lose its manifest.
        runs = {snapshot.run_id[:8] for snapshot in self.snapshots}
        basenames = {MIRROR_MANIFEST_FILE, *(posixpath.basename(file.location) for file in files)}
        for match in filter(None, map(SAVE_LOCATION.fullmatch, self.stored)):
            if match["run"] in runs and posixpath.basename(match["name"]) in basenames:
                owned.add(match[0])
        return {location for location in owned if location in self.stored and self.stored[location].size >= 0}

    def is_up_to_date(self, state: RunState, directory: Path) -> bool:
        """Return whether the newest snapshot is the save in `directory`, with every file intact."""
        if self.run_id != state.run_id or self._corrupt_manifests or MIRROR_MANIFEST_FILE not in self.stored:
            return False
        newest = self.snapshots[-1]
        is_intact = all(self.verify(file, directory / name) for name, file in newest.files.items())
        return newest.save_count == state.save_count and bool(newest.files) and is_intact

    def claim(self, state: RunState) -> None:
        """Become the mirror's only writer. If the mirror held another run, delete that run's files."""
        self.store.create()
        self.refresh_listing()
        self.check_writer()
        if self.run_id != state.run_id:
            count = state.save_count
            self.commit([Snapshot(state.run_id, self.next_sequence, count, False, count, 0.0, {})], {})
        else:
            self.commit([snapshot for snapshot in self.snapshots if snapshot.run_id == state.run_id], {})

    def check_writer(self) -> None:
        manifest = self.read_manifest(MIRROR_MANIFEST_FILE) if MIRROR_MANIFEST_FILE in self.stored else {}
        if parse_manifest(manifest, self.address) and manifest.get("writer") not in (
            self.writer,
            self._previous_writer,
        ):
            raise UserError(f"another run has taken over the mirror {self.address}; choose another --mirror")

    def add(self, state: RunState, directory: Path, record: Mapping[str, Artifact]) -> None:
        """Store the files of `record` from `directory` as a new snapshot, and discard those that it supersedes."""
        self.refresh_listing(record)
        self.check_writer()
        sequence = self.next_sequence
        checksums = {name: record[name].checksum or filesystem.compute_checksum(directory / name) for name in record}
        top_level_names = self.select_top_level_names(state.finished, directory, checksums)
        files = {}
        additions = {}
        for name, checksum in checksums.items():
            location = name if name in top_level_names else format_location(sequence, state.run_id, name)
            files[name] = MirroredFile(location, checksum, record[name].is_model_file)
            if self.verify(files[name], directory / name):
                continue
            is_intact = filesystem.compute_checksum(directory / name) == checksum
            may_reuse_copy = not is_intact or (state.finished and is_checkpoint_file(name))
            copies = (copy for copy in self.list_copies(checksum) if get_saved_name(copy.location) == name)
            if may_reuse_copy and (
                copy := next((copy for copy in copies if self.verify(copy, directory / name)), None)
            ):
                files[name] = copy
            elif is_intact:
                additions[location] = directory / name
            elif state.finished and is_checkpoint_file(name):
                del files[name]  # a finished run does not need it
            else:
                raise UserError(f"the run's {name} is corrupt, so it was not copied to {self.address}; check the disk")
        retained = self.select_retained_snapshots(state, files)
        byte_count = sum(path.stat().st_size for path in additions.values())
        settle_time = max(time.time(), self.settle_time) + byte_count / self.store.upload_rate
        oldest_save_count = retained[0].save_count if retained else state.save_count
        snapshot = Snapshot(
            state.run_id, sequence, state.save_count, state.finished, oldest_save_count, settle_time, files
        )
        self.commit([*retained, snapshot], additions)

    def select_top_level_names(self, finished: bool, directory: Path, checksums: Mapping[str, str]) -> set[str]:
        """Return the final files that can be stored under their own names. A user's file there blocks its stage."""
        owned = self.list_owned_locations()
        done_stages = find_done_stages(checksums)
        final_names = {name for name in checksums if finished or split_stage(name)[0] in done_stages}
        final_names = {name for name in final_names if not is_checkpoint_file(name)}
        blocked_names = {
            name
            for name in final_names & self.stored.keys() - owned
            if not self.verify(MirroredFile(name, checksums[name], False), directory / name)
        }
        blocked_stages = {split_stage(name)[0] for name in blocked_names - {MODEL_CARD_FILE}}
        if finished and blocked_stages:
            print_notice(f"{self.address} has your own {min(blocked_names)}, so the model is only among its saves.")
        return {name for name in final_names - blocked_names if split_stage(name)[0] not in blocked_stages}

    def select_retained_snapshots(self, state: RunState, new_files: Mapping[str, MirroredFile]) -> list[Snapshot]:
        """Return the newest complete snapshots, and the newest one that is expected to be uploaded by now."""
        new_checksums = {file.location: file.checksum for file in new_files.values()}

        def remains_present(file: MirroredFile) -> bool:
            if file.location in new_checksums:
                return new_checksums[file.location] == file.checksum
            return self.is_present(file)

        complete = [
            snapshot
            for snapshot in self.snapshots
            if snapshot.run_id == state.run_id
            and not snapshot.finished
            and all(map(remains_present, snapshot.files.values()))
        ]
        newest = complete[-1:] if state.finished else complete[-self.store.previous_save_count :]
        settled = [snapshot for snapshot in complete if snapshot.settle_time <= time.time()] or complete[:1]
        return [snapshot for snapshot in complete if snapshot in newest or snapshot is settled[-1]]

    def commit(self, snapshots: list[Snapshot], additions: Mapping[str, Path]) -> None:
        """Make `snapshots` the mirror's content: write their manifests and `additions`, and delete other files."""
        needed = {file.location for snapshot in snapshots for file in snapshot.files.values()}
        needed |= {snapshot.manifest_location for snapshot in snapshots}
        unused = self.list_owned_locations() - needed
        deletions = sorted(unused, key=lambda location: (location.endswith(MIRROR_MANIFEST_FILE), location))
        self.snapshots += [snapshot for snapshot in snapshots if snapshot not in self.snapshots]  # if the commit fails
        with tempfile.TemporaryDirectory() as temporary:
            paths = {snapshot.manifest_location: Path(temporary, str(snapshot.sequence)) for snapshot in snapshots}
            for snapshot, path in zip(snapshots, paths.values()):
                path.write_bytes(filesystem.encode_json(snapshot.to_json(self.writer)))
            intact = self.stored.keys() - self._corrupt_manifests
            manifests = {location: path for location, path in paths.items() if location not in intact}
            newest_path = paths[snapshots[-1].manifest_location]
            self.store.commit({**manifests, **additions, MIRROR_MANIFEST_FILE: newest_path}, deletions)
        self.snapshots = snapshots
        self._corrupt_manifests.clear()

    def list_copies(self, checksum: str) -> list[MirroredFile]:
        """Return the files of any snapshot that have this checksum, newest first."""
        files = (file for snapshot in reversed(self.snapshots) for file in snapshot.files.values())
        return [file for file in files if file.checksum == checksum]

    def download_verified(self, file: MirroredFile, target: Path) -> bool:
        """Download the file, or an equal one from another snapshot. Returns whether its checksum matched."""
        for copy in filter(self.is_present, (file, *self.list_copies(file.checksum))):
            self.store.download(copy.location, target)
            is_intact = filesystem.compute_checksum(target) == file.checksum
            self._checked[copy.location, self.stored[copy.location].version, file.checksum] = is_intact
            if is_intact:
                return True
        return False

    def restore(self, directory: Path, min_save_count: int, is_required: bool) -> dict[str, Artifact]:
        """Download the newest intact snapshot with at least `min_save_count` saves, and return its files.

        If none is intact, one that lacks only finished stages is used without those, and they are trained again.
        If there is none at all, returns no files, or raises `UserError` if `is_required` and progress would be lost.
        """
        snapshots = [snapshot for snapshot in reversed(self.snapshots) if snapshot.run_id == self.run_id]
        candidates = [snapshot for snapshot in snapshots if snapshot.files and snapshot.save_count >= min_save_count]
        downloaded: dict[str, str] = {}  # checksums, by name

        def find_corrupt_names(snapshot: Snapshot) -> Iterable[str]:
            """Download the snapshot's files, those that appear to be missing first, and yield each that fails."""
            for name, file in sorted(snapshot.files.items(), key=lambda item: self.is_present(item[1])):
                if downloaded.pop(name, None) == file.checksum or self.download_verified(file, directory / name):
                    downloaded[name] = file.checksum
                elif name != MODEL_CARD_FILE and not (snapshot.finished and is_checkpoint_file(name)):
                    yield name

        def build_record(snapshot: Snapshot, lost_stages: set[str]) -> dict[str, Artifact]:
            return {
                name: Artifact(None if name.endswith(artifacts.MUTABLE_FILES) else file.checksum, file.is_model_file)
                for name, file in snapshot.files.items()
                if name in downloaded and name != artifacts.RECORD_FILE and split_stage(name)[0] not in lost_stages
            }

        if candidates:
            print_notice(f"Fetching the run from {self.address}.")
        for snapshot in candidates:
            if (name := next(iter(find_corrupt_names(snapshot)), None)) is None:
                return build_record(snapshot, set())
            print_notice(f"Save {snapshot.save_count} in {self.address} is skipped: {name} is missing or corrupt.")
        for snapshot in candidates if is_required else ():
            lost_stages = {split_stage(name)[0] for name in find_corrupt_names(snapshot)}
            if not snapshot.finished and "" not in lost_stages:
                print_notice(f"{', '.join(sorted(lost_stages))} could not be restored, and will be trained again.")
                return build_record(snapshot, lost_stages)
        is_before_first_save = snapshots[0].oldest_save_count == 0 and not any(each.finished for each in snapshots)
        if is_required and not (is_before_first_save and all(self._checked.values())):
            raise UserError(
                f"no save in the mirror {self.address} is complete and intact; if its files are still uploading, "
                "wait and resume again; otherwise start again with --overwrite"
            )
        if is_required:
            print_notice(f"The run in {self.address} stopped before a save was complete, so it starts again.")
        return {}


def get_saved_name(location: str) -> str | None:
    """Return the path inside a snapshot's directory, or None for a location outside the saves directory."""
    match = SAVE_LOCATION.fullmatch(location)
    return match["name"] if match else None
