"""What minibert knows about a model beyond its weights: the `minibert` key of `config.json`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import Field, asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Protocol

from minibert import filesystem, hub
from minibert.errors import UserError
from minibert.layout import CONFIG_FILE
from minibert.records import parse_record
from minibert.settings.options import build_settings
from minibert.settings.schema import PATH_SETTINGS, CleaningSettings

METADATA_FORMAT = 2
DIGEST_LENGTH = 16  # hexadecimal digits of a data file's SHA-256


class DataFile(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def digest(self) -> str: ...


@dataclass(frozen=True)
class ModelMetadata:
    """It holds no local path and none of the data, because models get shared.

    The defaults describe a model that minibert did not write.
    """

    task: str = ""
    clean: list[Any] = field(default_factory=list)
    text_column: list[str] = field(default_factory=lambda: ["text"])
    lineage: list[str] = field(default_factory=list)
    base_model: str | None = None
    trained_on: list[str] = field(default_factory=list)  # digests of data files
    data_names: list[str] = field(default_factory=list, metadata={"format_1_value": []})
    settings: dict[str, Any] = field(default_factory=dict, metadata={"format_1_value": {}})
    counts: dict[str, Any] = field(default_factory=dict, metadata={"format_1_value": {}})
    validated_on_training_data: bool = field(default=False, metadata={"format_1_value": False})
    step: int = field(default=0, metadata={"format_1_value": 0})  # at which the weights were saved
    step_count: int = field(default=0, metadata={"format_1_value": 0})  # of the schedule
    format: int = 1
    extra: dict[str, Any] = field(default_factory=dict)  # the task's keys; see `parse_extra`

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form."""
        stored = asdict(self)
        extra = stored.pop("extra")
        return stored | extra

    def parse_extra[T](self, record_class: type[T]) -> T:
        """Return the task's keys as its record."""
        return parse_record(record_class, self.extra, "the model's config.json", self.format)

    def parse_training_settings[T](self, settings_class: type[T], task: str) -> T:
        """Return the settings that trained the model, if that was for `task`. Otherwise those of format 1."""
        options = list_stored_options(settings_class)
        stored = self.settings if self.task == task else {}
        missing = [option for option in options if option.name not in stored]
        if missing and self.task == task and self.format > 1:
            raise UserError(f"the model's config.json lacks the setting {missing[0].name}; restore it from a copy")
        values = {o.name: o.metadata["format_1_value"] for o in missing if "format_1_value" in o.metadata}
        values |= {option.name: stored[option.name] for option in options if option.name in stored}
        return build_settings(settings_class, values, "the model's config.json: ")


def list_stored_options(settings_class: Any) -> list[Field[Any]]:
    """Return the fields of the settings that a model keeps: those that decide its weights, without paths."""
    omitted = (*PATH_SETTINGS, "clean")
    return [o for o in fields(settings_class) if not o.metadata["mutable_on_resume"] and o.name not in omitted]


def read_metadata(source: str | Path) -> ModelMetadata:
    """Return the metadata of a Hub name or a directory."""
    path = hub.resolve_model_directory(source) / CONFIG_FILE
    stored = filesystem.read_json(path).get("minibert") if path.exists() else None
    if stored is None:
        return ModelMetadata()
    if not isinstance(stored, dict):
        raise UserError(f"{path} is corrupt (its minibert key is not an object); restore it from a copy")
    filesystem.check_format(path, stored, METADATA_FORMAT)
    extra = {key: value for key, value in stored.items() if key not in ModelMetadata.__dataclass_fields__}
    return parse_record(ModelMetadata, stored | {"extra": extra}, path, stored["format"])


def read_architectures(source: str | Path) -> str:
    """Return the names of the transformers classes that a model's config.json declares, in one string."""
    path = hub.resolve_model_directory(source) / CONFIG_FILE
    return str(filesystem.read_json(path).get("architectures") or "") if path.exists() else ""


def get_public_name(source_name: str) -> str:
    """Return a data set's address on the Hub, or a local file's name without its directory."""
    return "/".join(source_name.split("/")[:5]) if source_name.startswith("hf://") else Path(source_name).name


def inherit_metadata(
    base: ModelMetadata, task: str, settings: CleaningSettings, sources: Sequence[DataFile] = ()
) -> ModelMetadata:
    """Return the metadata of a model that is trained from `base`, which is that of `settings.model`."""
    lineage = list(base.lineage)
    base_model = base.base_model
    if settings.model and (directory := Path(settings.model).expanduser()).is_dir():
        lineage.append(directory.resolve().name)
    elif settings.model:
        lineage.append(settings.model)
        base_model = hub.split_revision(settings.model)[0]
    return ModelMetadata(
        task=task,
        clean=base.clean if settings.clean is None else settings.clean,
        text_column=settings.text_column or ["text"],
        lineage=lineage,
        base_model=base_model,
        trained_on=sorted({*base.trained_on, *(source.digest[:DIGEST_LENGTH] for source in sources)}),
        data_names=list(dict.fromkeys(get_public_name(source.name) for source in sources)),
        format=METADATA_FORMAT,
    )
