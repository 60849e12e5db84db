"""`run.json`: a run's identity, progress, settings and inputs."""

from __future__ import annotations

import uuid
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from minibert import filesystem
from minibert.errors import UserError
from minibert.layout import RUN_STATE_FILE
from minibert.settings.options import parse_settings

FORMAT = 2
FORMAT_1_ADDITIONS: dict[str, Any] = {"chosen_settings": {}, "pinned_addresses": {}}
KEY_TYPES = {
    "task": str,
    "id": str,
    "begun": bool,
    "finished": bool,
    "saves": int,
    "folder": str,
    "settings": dict,
    "inputs": dict,
    "chosen_settings": dict | None,
    "pinned_addresses": dict,
}
INVOCATION_SETTINGS = ("out", "resume", "overwrite", "time_limit", "device", "devices")  # never stored


@dataclass
class RunState:
    task: str
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    begun: bool = False  # whether the input was accepted, and any earlier run was removed
    finished: bool = False
    save_count: int = 0  # orders two copies of one run
    directory: str = ""  # the absolute path when last opened, to find inputs that moved with the run
    settings: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, list[list[str]]] = field(default_factory=dict)  # by setting: [name, digest] for each file
    chosen_settings: dict[str, Any] | None = None  # what the pipeline chose from the data
    pinned_addresses: dict[str, str] = field(default_factory=dict)  # each Hub address, with its commit

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "task": self.task,
            "id": self.run_id,
            "begun": self.begun,
            "finished": self.finished,
            "saves": self.save_count,
            "folder": self.directory,
            "settings": self.settings,
            "inputs": self.inputs,
            "chosen_settings": self.chosen_settings,
            "pinned_addresses": self.pinned_addresses,
        }


def read_run_state(directory: Path, task: str, settings_class: type) -> RunState | None:
    """Return the state of the run in `directory`, or None. Its settings are parsed only if it is a run of `task`."""
    path = directory / RUN_STATE_FILE
    if not path.exists():
        return None
    stored = filesystem.read_json(path, FORMAT)
    if stored["format"] == 1:
        stored |= {key: dict(value) for key, value in FORMAT_1_ADDITIONS.items()}
    filesystem.check_keys(path, stored, KEY_TYPES)
    try:
        inputs = {key: [[str(name), digest] for name, digest in files] for key, files in stored["inputs"].items()}
        settings = stored["settings"]
        if stored["task"] == task:
            settings = parse_stored_settings(settings, stored["format"], settings_class)
    except (TypeError, ValueError) as error:
        raise UserError(f"{path} is corrupt ({error}); restore it from a copy") from None
    return RunState(
        task=stored["task"],
        run_id=stored["id"],
        begun=stored["begun"],
        finished=stored["finished"],
        save_count=stored["saves"],
        directory=stored["folder"],
        settings=settings,
        inputs=inputs,
        chosen_settings=stored["chosen_settings"],
        pinned_addresses={address: str(pinned) for address, pinned in stored["pinned_addresses"].items()},
    )


def parse_stored_settings(stored: dict[str, Any], stored_format: int, settings_class: type) -> dict[str, Any]:
    """Return the stored settings in their types. A setting that is newer than format 1 gets its `format_1_value`."""
    values = parse_settings(settings_class, stored)
    for setting in fields(settings_class):
        if setting.name in stored:
            if values.setdefault(setting.name, None) is None and setting.default is not None:
                raise ValueError(f"the setting {setting.name} is null")
        elif stored_format == 1:
            values[setting.name] = setting.metadata.get("format_1_value", setting.default)
        elif not setting.metadata["mutable_on_resume"]:
            raise ValueError(f"the setting {setting.name} is missing")
    return {name: value for name, value in values.items() if name not in INVOCATION_SETTINGS}
