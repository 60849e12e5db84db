"""Opens a run's directory: locks it, restores it from a copy if that is newer, and checks settings and inputs.

Nothing here imports torch, so mistakes are reported at once, and a run killed in its first second can be resumed.
"""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from minibert import filesystem, hub
from minibert.artifacts import Artifact, ArtifactDirectory, create_collision_error
from minibert.console import print_notice
from minibert.data.hub_datasets import pin_address
from minibert.data.memory import is_spooled
from minibert.data.sources import Source, resolve_sources
from minibert.errors import UserError
from minibert.layout import (
    CACHE_DIRECTORY,
    CHECKPOINTS_DIRECTORY,
    CONFIG_FILE,
    LOCK_FILE,
    MIRROR_SAVES_DIRECTORY,
    MODEL_CARD_FILE,
    ROWS_DIRECTORY,
    RUN_STATE_FILE,
    VALIDATION_PATTERN,
    WEIGHTS_FILE,
    list_children,
    list_model_files,
)
from minibert.runs.mirror import Mirror, open_mirror, select_mirrored_files
from minibert.runs.repair import repair_run
from minibert.runs.resume import check_inputs_unchanged, merge_settings, select_stored_sources, serialize_settings
from minibert.runs.state import RunState, read_run_state
from minibert.settings.options import format_flag
from minibert.settings.schema import DATA_SETTINGS


@dataclass
class Run:
    task: str
    settings: Any
    directory: Path
    state: RunState
    sources: dict[str, list[Source]]  # by the name of the setting
    mirror: Mirror | None = None

    @property
    def artifacts(self) -> ArtifactDirectory:
        return ArtifactDirectory(self.directory)

    @property
    def resume_command(self) -> str:
        words = ["minibert", "train", self.task, "--resume", "--out", str(self.directory)]
        return shlex.join(words + (["--mirror", self.settings.mirror] if self.settings.mirror else []))

    def resolve_address(self, address: str) -> str:
        """Return a Hub address with the commit that this run is pinned to. Any other address is unchanged."""
        return self.state.pinned_addresses.get(address, address)

    def find_saved_model(self) -> Path | None:
        """Return a checkpoint of this run, or else another of its models, with an unchanged config and tokenizer."""
        names = self.artifacts.read_record().keys() if self.state.begun else set()
        prefixes = [name.removesuffix(WEIGHTS_FILE) for name in names if name.endswith(WEIGHTS_FILE)]
        for prefix in sorted(prefixes, key=lambda prefix: CHECKPOINTS_DIRECTORY not in prefix):
            required = {prefix + CONFIG_FILE, prefix + "tokenizer.json"}
            if required <= names and not self.artifacts.find_changed_files(required):
                return self.directory / prefix
        return None

    def write_state(self) -> None:
        self.artifacts.write_json(self.directory / RUN_STATE_FILE, self.state.to_json())

    def begin(self) -> None:
        """Claim the mirror and remove an earlier run's files. Call this only after the input has been validated."""
        if self.mirror:
            self.mirror.claim(self.state)
        if not self.state.begun:
            self.write_state()
            remove_training_files(self.artifacts)
            validation_names = list_children(self.directory, CACHE_DIRECTORY, VALIDATION_PATTERN)
            self.artifacts.remove(*(self.directory / name for name in validation_names))
            input_names = {source.path.name for sources in self.sources.values() for source in sources}
            spooled_paths = self.artifacts.list_files(self.directory / ROWS_DIRECTORY)
            self.artifacts.remove(*(path for path in spooled_paths if path.name not in input_names))
            self.state.begun = True
            self.write_state()

    def record_save(self, finished: bool = False) -> None:
        """Count a save, and queue the directory's current files for the mirror."""
        self.state.save_count += 1
        self.state.finished = finished
        self.write_state()
        if self.mirror:
            self.mirror.submit(self.state)


@contextmanager
def open_run(task_name: str, settings_class: type, given: Mapping[str, Any]) -> Iterator[Run]:
    """Lock the output directory, and start or resume the run in it. A new run that is rejected leaves no files."""
    default_directory = Path("runs", task_name)
    directory = Path(given.get("out", default_directory)).expanduser()
    read_only_directory = None
    if given.get("resume") and given.get("overwrite"):
        raise UserError("--resume continues a run and --overwrite replaces it; pass one of them")
    if directory.exists() and not directory.is_dir():
        raise UserError(f"{directory} is a file; give --out a directory")
    if given.get("resume") and (directory / RUN_STATE_FILE).exists() and not os.access(directory, os.W_OK):
        print_notice(f"{directory} is read-only, so the run continues in {default_directory}.")
        read_only_directory = directory
        directory = default_directory
    if (directory / MIRROR_SAVES_DIRECTORY).is_dir():
        raise UserError(f"{directory} is a mirror; pass it as --mirror, and choose another --out")
    with filesystem.create_directory(directory), lock_run_directory(directory), ExitStack() as stack:
        opener = RunOpener(task_name, settings_class, given, ArtifactDirectory(directory))
        opener.artifacts.remove_temporary_files()
        had_run = (directory / RUN_STATE_FILE).exists()
        try:
            yield opener.open(stack, read_only_directory)
        except ValueError:
            if not had_run and not filesystem.read_json_or_empty(directory / RUN_STATE_FILE).get("begun"):
                opener.artifacts.remove(directory / RUN_STATE_FILE, directory / CACHE_DIRECTORY)
            raise


@contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    """Hold the directory's lock. A new lock file is removed again if the directory ends up with no run."""

    def holds_run() -> bool:
        return "saves" in filesystem.read_json_or_empty(directory / RUN_STATE_FILE)

    path = directory / LOCK_FILE
    is_new = not os.path.lexists(path)
    if not is_new and not holds_run() and (not path.is_file() or path.stat().st_size):
        raise create_collision_error(path)
    with filesystem.lock_file(path, f"another run is using {directory}; stop it, or choose another --out"):
        try:
            yield
        finally:
            if is_new and not holds_run() and os.name == "posix":
                path.unlink(missing_ok=True)


def list_training_files(artifacts: ArtifactDirectory) -> list[str]:
    """Return the relative paths of the recorded files, apart from `run.json` and the cache."""
    return [name for name in artifacts.read_record() if name.split("/")[0] not in (RUN_STATE_FILE, CACHE_DIRECTORY)]


def remove_training_files(artifacts: ArtifactDirectory) -> None:
    """Remove the files of `list_training_files`, apart from a model card that the user has edited."""
    excluded_names = [MODEL_CARD_FILE] if artifacts.has_user_model_card() else []
    artifacts.remove(*(artifacts.root / name for name in list_training_files(artifacts) if name not in excluded_names))


@dataclass
class RunOpener:
    """The steps of `open_run` that need the lock."""

    task: str
    settings_class: type
    given: Mapping[str, Any]
    artifacts: ArtifactDirectory

    @property
    def directory(self) -> Path:
        return self.artifacts.root

    def open(self, stack: ExitStack, read_only_directory: Path | None) -> Run:
        state = self.read_local_state()
        if read_only_directory:
            state = self.restore_from_directory(state, read_only_directory)
        address = self.given.get("mirror") or (state.settings.get("mirror") if state else None)
        mirror = stack.enter_context(open_mirror(address, self.artifacts)) if address else None
        if mirror and mirror.run_id and not self.given.get("overwrite"):
            state = self.restore_from_mirror(state, mirror)
        if state and state.finished and (corrupt := self.artifacts.find_corrupt_model_files()):
            raise UserError(
                f"{self.directory / corrupt[0]} is missing or corrupt; restore it from a copy, or choose another --out"
            )
        run = self.create_run(state, mirror)
        if run.state.begun and not run.state.finished:
            repair_run(self.artifacts)
        if not (self.given.get("overwrite") and (self.directory / RUN_STATE_FILE).exists()):
            run.write_state()
        if mirror and run.state.finished and not mirror.is_up_to_date(run.state):
            mirror.claim(run.state)
            mirror.submit(run.state)
        return run

    def read_state(self, directory: Path) -> RunState | None:
        state = read_run_state(directory, self.task, self.settings_class)
        if state and state.task != self.task and self.given.get("resume") and (state.begun or "data" not in self.given):
            raise UserError(f"{directory} holds a {state.task} run; resume that task, or choose another --out")
        return state

    def read_local_state(self) -> RunState | None:
        """Return the state to resume, or None if a new run may start. Raises `UserError` if neither is allowed."""
        state = None if self.given.get("overwrite") else self.read_state(self.directory)
        if not (state and state.finished):
            self.artifacts.check_run_collisions(allow_model_card=bool(state and self.given.get("resume")))
        if state is None:  # loading the new model could read these in place of its own
            self.artifacts.check_writable(list_model_files(self.directory))
        if state is None and not self.given.get("overwrite") and (names := list_training_files(self.artifacts)):
            raise UserError(f"{self.directory} holds {names[0]}, but no run; choose another --out, or pass --overwrite")
        if state and not state.begun and (not self.given.get("resume") or "data" in self.given):
            return None  # it stopped during its preparation, so there is nothing to keep
        if state and not self.given.get("resume"):
            raise UserError(
                f"{self.directory} holds a run; pass --resume to continue it, --overwrite to replace it, or --out"
            )
        return state

    def check_same_run(self, state: RunState | None, run_id: str, description: str) -> None:
        if state and state.begun and state.run_id != run_id:
            raise UserError(f"{self.directory} and {description} hold different runs; choose another --out or --mirror")

    def restore_from_directory(self, state: RunState | None, source: Path) -> RunState | None:
        """Copy the run in `source` if it has more saves than `state`. Returns the state to resume."""
        source_state = self.read_state(source)
        assert source_state
        self.check_same_run(state, source_state.run_id, str(source))
        if state and state.begun and state.save_count >= source_state.save_count:
            return state
        validation_names = list_children(source, CACHE_DIRECTORY, VALIDATION_PATTERN)
        files = {
            name: artifact
            for name, artifact in ArtifactDirectory(source).read_record().items()
            if not name.startswith(CACHE_DIRECTORY + "/")
            or name.startswith(ROWS_DIRECTORY + "/")
            or name in validation_names
        }
        with filesystem.temporary_directory(self.directory) as temporary:
            for name in files:
                (temporary / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source / name, temporary / name)
            return self.install_copy(temporary, files, state)

    def restore_from_mirror(self, state: RunState | None, mirror: Mirror) -> RunState | None:
        """Download the mirror's newest intact save if it is ahead of `state`. Returns the state to resume."""
        if not self.given.get("resume"):
            raise UserError(f"the mirror {mirror.address} holds a run; pass --resume to continue it, or --overwrite")
        self.check_same_run(state, mirror.run_id or "", f"the mirror {mirror.address}")
        min_save_count = 0
        if state and state.begun:
            names = select_mirrored_files(self.artifacts)
            is_corrupt = self.artifacts.list_missing_model_files() or self.artifacts.find_changed_files(names, True)
            min_save_count = state.save_count - state.finished if is_corrupt else state.save_count + 1
        with filesystem.temporary_directory(self.directory) as temporary:
            files = mirror.restore(temporary, min_save_count, is_required=not (state and state.begun))
            return self.install_copy(temporary, files, state) if files else state

    def install_copy(self, source: Path, files: dict[str, Artifact], local_state: RunState | None) -> RunState:
        """Replace the local run with the copy in `source`. Until the last step, it counts as not begun."""
        state = self.read_state(source)
        if state is None:
            raise UserError(f"the copy of the run lacks {RUN_STATE_FILE}; restore it, or start again with --overwrite")
        if self.artifacts.has_user_model_card():
            files = {name: files[name] for name in files if name != MODEL_CARD_FILE}
        self.artifacts.check_writable(files)
        state_path = self.directory / RUN_STATE_FILE
        self.artifacts.write_json(state_path, replace(state, begun=False, finished=False).to_json())
        remove_training_files(self.artifacts)
        if not local_state or local_state.run_id != state.run_id:
            self.artifacts.remove(self.directory / CACHE_DIRECTORY)
        self.artifacts.install(source, {name: files[name] for name in files if name != RUN_STATE_FILE}, self.directory)
        self.artifacts.write_json(state_path, state.to_json())
        return state

    def create_run(self, stored: RunState | None, mirror: Mirror | None) -> Run:
        """Resolve the settings and inputs, and check them against `stored` and against the files to be replaced."""
        if stored is None and not ("model" in self.given and "data" in self.given):
            cause = f"there is no run in {self.directory} to resume; check --out, or " * bool(self.given.get("resume"))
            raise UserError(f"{cause}give --model and --data to start a run")
        values = merge_settings(stored, self.settings_class, self.given, self.directory) if stored else self.given
        settings = replace(self.settings_class(**values), out=str(self.directory))
        run = Run(self.task, settings, self.directory, stored or RunState(self.task), {}, mirror)
        for name in DATA_SETTINGS:
            if values.get(name) and (name in self.given or not run.state.finished):
                run.sources[name] = self.find_sources(run, name)
        inputs = {name: [[source.name, source.digest] for source in sources] for name, sources in run.sources.items()}
        input_paths = [source.path for sources in run.sources.values() for source in sources]
        input_paths += [Path(values[name]).expanduser() for name in ("fasttext", "recipe") if values.get(name)]
        model_directory = Path(settings.model).expanduser()
        if model_directory.is_dir():
            inputs["model"] = hub.compute_model_checksums(model_directory)
            input_paths += [model_directory / name for name in list_model_files(model_directory)]
        if stored:
            check_inputs_unchanged(stored, inputs, self.directory)
        else:
            self.artifacts.check_replaceable(input_paths)
            if mirror:
                mirror.check_inputs(input_paths)
            run.state.inputs = inputs
            if not model_directory.is_dir():
                run.state.pinned_addresses[settings.model] = hub.pin_model_address(settings.model)
        self.keep_spooled_rows(run)
        run.state.directory = str(self.directory.resolve())
        run.state.settings = serialize_settings(run.settings)
        return run

    def find_sources(self, run: Run, setting_name: str) -> list[Source]:
        """Return the files of a data setting. A data set on the Hub is pinned the first time that it is read."""
        addresses = getattr(run.settings, setting_name)
        try:
            for address in addresses:
                if address.startswith("hf://") and address not in run.state.pinned_addresses:
                    run.state.pinned_addresses[address] = pin_address(address)
            is_training_data = not setting_name.startswith("eval")
            sources = resolve_sources(map(run.resolve_address, addresses), is_training_data, run.settings)
        except UserError as error:
            if setting_name in self.given:
                raise
            raise UserError(f"{error}, or say with {format_flag(setting_name)} where the run's data is now") from None
        if run.settings.legacy_reading and setting_name in run.state.inputs:
            return select_stored_sources(sources, run.state.inputs[setting_name], setting_name)
        return sources

    def keep_spooled_rows(self, run: Run) -> None:
        """Copy rows that were passed in memory into the cache, where a resume without `data=` finds them."""
        for name, sources in run.sources.items():
            if len(sources) == 1 and is_spooled(sources[0].path):
                path = self.directory / ROWS_DIRECTORY / sources[0].path.name
                if not (path.exists() and path.samefile(sources[0].path)):
                    self.artifacts.link(sources[0].path, path)
                run.sources[name] = [replace(sources[0], path=path)]
                run.settings = replace(run.settings, **{name: [str(path)]})
