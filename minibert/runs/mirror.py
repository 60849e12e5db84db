"""Keeps a copy of a run in a directory or on the Hub, from a thread that runs beside training."""

from __future__ import annotations

import shutil
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from minibert import filesystem, hub
from minibert.artifacts import EDITABLE_FILES, RECORD_FILE, Artifact, ArtifactDirectory, encode_record
from minibert.console import print_notice
from minibert.errors import RunError, UserError
from minibert.layout import (
    CACHE_DIRECTORY,
    CHECKPOINTS_DIRECTORY,
    MODEL_CARD_FILE,
    is_checkpoint_file,
    split_stage,
)
from minibert.runs.archive import SnapshotArchive
from minibert.runs.state import RunState
from minibert.runs.stores import DirectoryStore, HubStore

RETRY_DELAYS = (1.0, 5.0)  # seconds before each further attempt
MAX_BACKLOG_SECONDS = 5.0  # a save is held back while earlier ones are expected to need longer than this to upload


@dataclass(frozen=True)
class PendingSave:
    """The run's files at one save, as hard links in `directory`."""

    state: RunState
    directory: Path
    record: dict[str, Artifact]


def select_mirrored_files(artifacts: ArtifactDirectory) -> dict[str, Artifact]:
    """Return the recorded files without the cache and an edited model card, and with only the newest checkpoints."""
    record = artifacts.read_record()
    excluded = [CACHE_DIRECTORY]
    for stage in {split_stage(name)[0] for name in record if is_checkpoint_file(name)}:
        checkpoints = artifacts.list_steps(artifacts.root / stage / CHECKPOINTS_DIRECTORY)
        excluded += map(artifacts.get_name, checkpoints[:-1])
    if MODEL_CARD_FILE in record:
        excluded += artifacts.find_changed_files([MODEL_CARD_FILE])
    prefixes = tuple(name + "/" for name in excluded)
    return {name: artifact for name, artifact in record.items() if not (name + "/").startswith(prefixes)}


@contextmanager
def open_mirror(address: str, artifacts: ArtifactDirectory) -> Iterator[Mirror]:
    """Lock and read the mirror at `address`. On exit, the last save is uploaded and no thread is left."""
    repository_id = hub.parse_repository_id(address)
    store = HubStore(repository_id) if repository_id else DirectoryStore(Path(address).expanduser(), artifacts.root)
    busy_message = f"another run is using the mirror {address}; stop it, or choose another --mirror"
    with (
        filesystem.lock_destination(store.key, busy_message),
        filesystem.temporary_directory(artifacts.root) as staging_directory,
    ):
        with hub.translate_hub_errors(f"cannot reach the mirror {address}"):
            mirror = Mirror(SnapshotArchive(store, address), artifacts, staging_directory)
        try:
            yield mirror
        finally:
            mirror.flush()


class Mirror:
    def __init__(self, archive: SnapshotArchive, artifacts: ArtifactDirectory, staging_directory: Path) -> None:
        self.archive = archive
        self.address = archive.address
        self.artifacts = artifacts
        self.staging_directory = staging_directory
        self.upload_seconds: float | None = None  # of the slowest upload so far
        self._failure = ""
        self._is_claimed = False
        self._is_flushing = False
        self._pending: PendingSave | None = None
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    @property
    def run_id(self) -> str | None:
        """The id of the run that the mirror holds, or None if it is empty."""
        return self.archive.run_id

    def check_inputs(self, input_paths: Iterable[Path]) -> None:
        """Raise `UserError` if an input is one of the files that a new run would delete from the mirror."""
        if isinstance(store := self.archive.store, DirectoryStore):
            owned_paths = {(store.path / location).resolve() for location in self.archive.list_owned_locations()}
            for path in input_paths:
                if path.resolve() in owned_paths:
                    raise UserError(f"{path} is an input, and --mirror would replace it; choose another --mirror")

    def restore(self, directory: Path, min_save_count: int, is_required: bool) -> dict[str, Artifact]:
        with hub.translate_hub_errors(f"cannot fetch the run from the mirror {self.address}"):
            return self.archive.restore(directory, min_save_count, is_required)

    def is_up_to_date(self, state: RunState) -> bool:
        with hub.translate_hub_errors(f"cannot read the mirror {self.address}"):
            return self.archive.is_up_to_date(state, self.artifacts.root)

    def claim(self, state: RunState) -> None:
        """Reserve the mirror for this run. This proves before training that it can be written."""
        if not self._is_claimed:
            with hub.translate_hub_errors(f"cannot write to the mirror {self.address}"):
                self.archive.claim(state)
            self._is_claimed = True

    def submit(self, state: RunState) -> None:
        """Queue the run's current files for upload, in place of any save that is still waiting."""
        directory = self.staging_directory / str(state.save_count)
        record = select_mirrored_files(self.artifacts)
        for name, artifact in record.items():
            source = self.artifacts.root / name
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            if source.name in EDITABLE_FILES and filesystem.read_json_or_empty(source):
                record[name] = replace(artifact, checksum=None)
            if record[name].checksum is None:  # it may be modified in place, as the log is
                shutil.copyfile(source, directory / name)
            else:
                filesystem.link_file(source, directory / name)
        if state.finished:  # the mirror's top level becomes a model directory, which `publish` can verify
            filesystem.write_json(directory / RECORD_FILE, encode_record(record))
            record[RECORD_FILE] = Artifact()
        with self._lock:
            if self._pending:
                shutil.rmtree(self._pending.directory)
            self._pending = PendingSave(replace(state), directory, record)
        self._start_thread()

    def wait(self) -> None:
        """Wait for the uploads that are due."""
        if thread := self._thread:
            thread.join()

    def flush(self) -> None:
        """Upload the last save even if it is not due, and wait for that."""
        self._is_flushing = True
        self._start_thread()
        self.wait()
        self._is_flushing = False

    def finish(self) -> None:
        """Flush, and raise `RunError` if the last save did not reach the mirror."""
        self.flush()
        if self._failure:
            raise RunError(f"{self._failure}. The run is safe in its own directory; resume it to copy it again")

    def _start_thread(self) -> None:
        with self._lock:
            if self._pending and not self._thread:
                self._thread = threading.Thread(target=self._upload_pending_saves, daemon=True)
                self._thread.start()

    def _upload_pending_saves(self) -> None:
        while True:
            with self._lock:
                is_due = self._is_flushing or self.archive.settle_time <= time.time() + MAX_BACKLOG_SECONDS
                save = self._pending if is_due else None
                if save is None:
                    self._thread = None
                    return
                self._pending = None
            self._upload_with_retries(save)
            shutil.rmtree(save.directory, ignore_errors=True)

    def _upload_with_retries(self, save: PendingSave) -> None:
        for delay in (*RETRY_DELAYS, None):
            start_time = time.monotonic()
            try:
                with hub.translate_hub_errors(f"could not copy the run to {self.address}"):
                    self.archive.add(save.state, save.directory, save.record)
            except UserError as error:
                self._failure = str(error)
                is_last_attempt = delay is None or self._pending is not None
                print_notice(f"Mirror: {error}. " + ("The next save retries." if is_last_attempt else "Retrying."))
                if is_last_attempt:
                    return
                time.sleep(delay or 0)
            else:
                self._failure = ""
                self.upload_seconds = max(self.upload_seconds or 0.0, time.monotonic() - start_time)
                return
