"""Where a mirror's files are kept: a directory, such as a Google Drive mount, or a branch on the Hub."""

from __future__ import annotations

import errno
import hashlib
import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, Protocol

from minibert import filesystem, hub
from minibert.artifacts import ArtifactDirectory
from minibert.console import print_notice
from minibert.errors import UserError
from minibert.layout import MIRROR_MANIFEST_FILE, MIRROR_SAVES_DIRECTORY

BRANCH = "minibert-run"
MOUNT_UPLOAD_RATE = 5e6  # bytes a second that a mount is assumed to upload in the background
HUB_FALLBACK_RATE = 60e9 / (36 * 3600)  # of a free account's 100 GB, over the 36 hours that a squash takes to count
MAX_COMMIT_OPERATIONS = 100  # the Hub's recommended limit
MAX_INSPECTED_COMMITS = 200  # on the other branches of a repository


@dataclass(frozen=True)
class StoredFile:
    size: int  # -1 if something other than a file occupies the location
    version: str  # changes when the content changes


class Store(Protocol):
    """A location is a relative POSIX path."""

    key: Path | str  # identifies the store, for locking
    previous_save_count: int  # how many complete saves are kept beside a new one
    upload_rate: float  # the average number of bytes a second that may be written

    def create(self) -> None: ...

    def list_files(self, locations: Iterable[str]) -> dict[str, StoredFile]:
        """Return at least the files in the saves directory, and those of `locations` that exist."""

    def download(self, location: str, target: Path) -> None: ...

    def has_content(self, location: str, stored: StoredFile, checksum: str, reference: Path | None) -> bool:
        """Return whether the file has `checksum`. `reference` is a local file with that checksum, if there is one."""

    def commit(self, additions: Mapping[str, Path], deletions: Sequence[str]) -> None:
        """Write `additions` in their order, and delete `deletions` in theirs."""


class DirectoryStore:
    """A directory that may be a mount which uploads late and out of order, and moves deleted files to a trash."""

    previous_save_count = 2  # the newer one may still be uploading
    upload_rate = MOUNT_UPLOAD_RATE

    def __init__(self, path: Path, run_directory: Path) -> None:
        if not path.parent.is_dir() or path.is_file():
            raise UserError(
                f"cannot reach the mirror {path}: it must be a directory whose parent exists; "
                "mount the drive first, or pass another --mirror"
            )
        if path.resolve().is_relative_to(run_directory.resolve()) or run_directory.resolve().is_relative_to(
            path.resolve()
        ):
            raise UserError(f"the mirror {path} and the run's directory overlap; choose a mirror on another disk")
        self.path = path
        self.key: Path | str = path

    def create(self) -> None:
        self.path.mkdir(exist_ok=True)
        ArtifactDirectory(self.path).remove_temporary_files()

    def list_files(self, locations: Iterable[str]) -> dict[str, StoredFile]:
        saved = filesystem.list_relative_paths(self.path / MIRROR_SAVES_DIRECTORY)
        files = {}
        for location in {*locations, *(f"{MIRROR_SAVES_DIRECTORY}/{name}" for name in saved)}:
            path = self.path / location
            if path.is_file():
                status = path.stat()
                files[location] = StoredFile(status.st_size, f"{status.st_size}:{status.st_mtime_ns}")
            elif os.path.lexists(path) or next(filter(os.path.lexists, path.parents), self.path).is_file():
                files[location] = StoredFile(-1, "")
        return files

    def download(self, location: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self.path / location, target)

    def has_content(self, location: str, stored: StoredFile, checksum: str, reference: Path | None) -> bool:
        return filesystem.compute_checksum(self.path / location) == checksum

    def commit(self, additions: Mapping[str, Path], deletions: Sequence[str]) -> None:
        if not self.path.is_dir():  # a drive that was unmounted must not be replaced by the disk beneath it
            raise FileNotFoundError(errno.ENOENT, "the directory no longer exists")
        for location in deletions:
            self.delete(self.path / location)
            filesystem.remove_empty_parents(self.path / location, self.path)
        for location, source in additions.items():
            path = self.path / location
            if location == MIRROR_MANIFEST_FILE:
                with filesystem.atomic_write(path) as temporary_path:
                    shutil.copyfile(source, temporary_path)
            else:  # checksums detect a partial write, and a temporary file could be left behind
                self.delete(path)
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, path)
                filesystem.fsync_file(path)

    @staticmethod
    def delete(path: Path) -> None:
        """Truncate, so that a trash receives an empty file, then unlink. A file with another name is only unlinked."""
        if path.is_file() and not path.is_symlink() and path.stat().st_nlink == 1 and os.access(path, os.W_OK):
            os.truncate(path, 0)
            filesystem.fsync_file(path)
        path.unlink(missing_ok=True)


class HubStore:
    """The branch `minibert-run` of a repository. Large files that it no longer lists are deleted permanently."""

    previous_save_count = 1

    def __init__(self, repository_id: str) -> None:
        from huggingface_hub import HfApi

        self.repository_id = repository_id
        self.api = HfApi()
        self.key: Path | str = f"{self.api.endpoint}/{repository_id}"
        self.upload_rate = math.inf
        self._objects_by_commit: dict[str, set[str]] = {}
        self._commits_by_head: dict[str, list[str]] = {}

    def create(self) -> None:
        self.api.create_repo(self.repository_id, private=True, exist_ok=True)
        if not self.api.repo_info(self.repository_id).private:
            print_notice(f"{self.repository_id} is a public repository, so anyone can read the run mirrored there.")
        self.api.create_branch(self.repository_id, branch=BRANCH, exist_ok=True)

    def list_files(self, locations: Iterable[str]) -> dict[str, StoredFile]:
        from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

        try:
            files = hub.list_repository_files(self.api, self.repository_id, BRANCH)
        except RevisionNotFoundError:
            return {}
        except RepositoryNotFoundError:
            self.api.whoami()  # without a valid token, a private repository also appears to be missing
            return {}
        return {
            path: StoredFile(file.size, file.lfs.sha256 if file.lfs else file.blob_id) for path, file in files.items()
        }

    def download(self, location: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with filesystem.temporary_directory(target.parent) as temporary:
            path = self.api.hf_hub_download(self.repository_id, location, revision=BRANCH, local_dir=temporary)
            os.replace(path, target)

    def has_content(self, location: str, stored: StoredFile, checksum: str, reference: Path | None) -> bool:
        if reference is None:
            with tempfile.TemporaryDirectory() as temporary:
                self.download(location, Path(temporary, "file"))
                return filesystem.compute_checksum(Path(temporary, "file")) == checksum
        is_large_file = len(stored.version) == 64  # its SHA-256; any other file has Git's SHA-1
        digest = hashlib.sha256() if is_large_file else hashlib.sha1(b"blob %d\0" % stored.size, usedforsecurity=False)
        with reference.open("rb") as file:
            return hashlib.file_digest(file, lambda: digest).hexdigest() == stored.version

    def commit(self, additions: Mapping[str, Path], deletions: Sequence[str]) -> None:
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        previous_objects = self.list_objects(BRANCH)
        operations: list[Any] = [CommitOperationAdd(location, path) for location, path in additions.items()]
        operations += [CommitOperationDelete(location, is_folder=False) for location in deletions]
        for batch in batched(operations, MAX_COMMIT_OPERATIONS):
            self.api.create_commit(self.repository_id, batch, commit_message="Save the run", revision=BRANCH)
        try:
            with hub.translate_hub_errors(f"could not delete old checkpoints from {self.repository_id}"):
                self.delete_unused_objects(previous_objects)
            self.upload_rate = math.inf
        except UserError as error:
            if self.upload_rate == math.inf:
                print_notice(f"Mirror: {error}. Saves are uploaded less often, to stay within the free storage.")
            self.upload_rate = HUB_FALLBACK_RATE
        self.api.super_squash_history(self.repository_id, branch=BRANCH)

    def delete_unused_objects(self, previous_objects: set[str]) -> None:
        """Delete the mirror's large files that neither its branch nor the history of any other ref uses."""
        used_objects = self.list_objects(BRANCH)
        candidates = [
            file
            for file in self.api.list_lfs_files(self.repository_id)
            if file.file_oid not in used_objects
            and (file.file_oid in previous_objects or str(file.filename).startswith(MIRROR_SAVES_DIRECTORY + "/"))
        ]
        protected_objects = self.list_objects_of_other_refs() if candidates else set()
        if unused := [file for file in candidates if file.file_oid not in protected_objects]:
            self.api.permanently_delete_lfs_files(self.repository_id, unused, rewrite_history=False)

    def list_objects(self, revision: str) -> set[str]:
        """Return the SHA-256 of each large file in `revision`. Equal files share one object across all branches."""
        files = hub.list_repository_files(self.api, self.repository_id, revision)
        return {file.lfs.sha256 for file in files.values() if file.lfs}

    def list_objects_of_other_refs(self) -> set[str]:
        refs = self.api.list_repo_refs(self.repository_id, include_pull_requests=True)
        commits: set[str] = set()
        for ref in (*refs.branches, *refs.tags, *refs.converts, *(refs.pull_requests or ())):
            if ref.ref != f"refs/heads/{BRANCH}":
                if ref.target_commit not in self._commits_by_head:
                    history = self.api.list_repo_commits(self.repository_id, revision=ref.target_commit)
                    self._commits_by_head[ref.target_commit] = [commit.commit_id for commit in history]
                commits.update(self._commits_by_head[ref.target_commit])
        if len(commits) > MAX_INSPECTED_COMMITS:
            raise UserError(f"{self.repository_id} has too many commits to check which files are unused")
        for commit in commits - self._objects_by_commit.keys():
            self._objects_by_commit[commit] = self.list_objects(commit)
        return set().union(*(self._objects_by_commit[commit] for commit in commits))
