"""`publish`: copies a model and its report, and nothing else of its run, to a directory or to the Hub."""

from __future__ import annotations

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from minibert import artifacts, filesystem, hub, layout
from minibert.artifacts import RECORD_FILE, Artifact, ArtifactDirectory
from minibert.console import print_notice
from minibert.errors import UserError
from minibert.layout import CONFIG_FILE, MODEL_CARD_FILE, RUN_STATE_FILE
from minibert.metadata import read_metadata
from minibert.reporting.model_card import render_model_card
from minibert.settings.schema import PublishSettings


def publish_model(model: str, destination: str, settings: PublishSettings) -> None:
    source = Path(model).expanduser()
    repository_id = hub.parse_repository_id(destination)
    record = select_model_files(hub.resolve_model_directory(source))
    state = filesystem.read_json_or_empty(source / RUN_STATE_FILE)
    if state.get("finished") is False:
        print_notice(f"The run in {model} is not finished; this publishes its best model so far.")
    if ArtifactDirectory(source).has_user_model_card():
        print_notice(f"Your own {source / MODEL_CARD_FILE} is not published; the copy gets a new model card.")
    if vectors := read_metadata(source).extra.get("fasttext"):
        print_notice(f"The word vectors {vectors['name']} are not copied; whoever uses the model needs them too.")
    if repository_id:
        with hub.translate_hub_errors(f"could not publish to {destination}"):
            publish_to_hub(source, record, repository_id, settings)
    else:
        publish_to_directory(source, record, Path(destination).expanduser(), settings)
    print_notice(f"Published {len(record) + 1} files to {destination}.")


def select_model_files(source: Path) -> dict[str, Artifact]:
    """Return the files to publish, apart from the card. Raises `UserError` if one of them is missing or corrupt."""
    if (source / layout.TOKEN_IDS_FILE).exists():
        raise UserError(f"{source} is a checkpoint with only the trained embeddings; publish its run's directory")
    directory = ArtifactDirectory(source)
    if corrupt := directory.find_corrupt_model_files():
        raise UserError(f"{source / corrupt[0]} is missing or corrupt; restore it from a copy, or resume the run")
    record = directory.read_record()
    if CONFIG_FILE not in record:  # minibert did not write this directory, so only what loading reads is published
        stages = layout.list_stages(source) if (source / layout.INFERENCE_MANIFEST_FILE).exists() else []
        names = [f"{stage}/{name}" for stage in stages for name in layout.list_model_files(source / stage)]
        record = dict.fromkeys(names + layout.list_model_files(source), Artifact(is_model_file=True))
        best_score = filesystem.read_json_or_empty(source / layout.BEST_SCORE_FILE)  # a stage of an ensemble
        if layout.WEIGHTS_FILE in record:
            record[layout.WEIGHTS_FILE] = Artifact(best_score.get("checksum"), True)
    if CONFIG_FILE not in record:
        raise UserError(f"{source} is not a model's directory; give a run's directory, and finish or resume it first")
    return {
        name: record[name] for name in record if artifacts.is_published(name, record[name]) and name != MODEL_CARD_FILE
    }


def stage_files(
    source: Path, record: dict[str, Artifact], staging: Path, model_name: str, settings: PublishSettings
) -> dict[str, Artifact]:
    """Copy the files into `staging` and verify the copies, then add the card. Returns their record.

    The card is rendered from the copies, so it cannot quote any other file of `source`.
    """
    for name in record:
        (staging / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, staging / name)
    card = render_model_card(staging, model_name, settings.license, settings.language)
    (staging / MODEL_CARD_FILE).write_text(card, "utf-8", "backslashreplace")
    staged = artifacts.describe_files(staging)
    for name, artifact in record.items():
        if artifact.checksum not in (None, staged[name].checksum) and Path(name).name not in artifacts.EDITABLE_FILES:
            raise UserError(f"{source / name} has changed since minibert wrote it; restore it from a copy")
        staged[name] = replace(staged[name], is_model_file=artifact.is_model_file)
    return staged


def publish_to_directory(source: Path, record: dict[str, Artifact], target: Path, settings: PublishSettings) -> None:
    is_run = any((target / name).exists() for name in (RUN_STATE_FILE, layout.MIRROR_SAVES_DIRECTORY))
    if target.is_file() or target.resolve() == source.resolve() or is_run:
        raise UserError(f"{target} is a file, a run, a mirror or the model itself; choose another directory")
    destination = ArtifactDirectory(target)
    busy_message = f"another command is writing to {target}; wait for it, or choose another directory"
    with filesystem.lock_destination(target, busy_message), filesystem.create_directory(target):
        destination.check_writable([*record, MODEL_CARD_FILE, *layout.list_model_files(target)])
        if (existing := destination.read_record()) and not settings.overwrite:
            raise UserError(f"{target} already holds {min(existing)}; choose another directory, or pass --overwrite")
        destination.check_replaceable(source / name for name in record)
        destination.remove_temporary_files()
        with filesystem.temporary_directory(target) as staging:
            staged = stage_files(source, record, staging, ".", settings)
            destination.remove(target)
            destination.install(staging, staged, target)


def publish_to_hub(source: Path, record: dict[str, Artifact], repository_id: str, settings: PublishSettings) -> None:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    api = HfApi()
    with tempfile.TemporaryDirectory() as temporary:
        staging = Path(temporary, "model")
        staged = stage_files(source, record, staging, repository_id, settings)
        filesystem.write_json(staging / RECORD_FILE, artifacts.encode_record(staged))
        validate_card(api, (staging / MODEL_CARD_FILE).read_text("utf-8"))
        api.create_repo(repository_id, private=not settings.public, exist_ok=True)
        info = api.model_info(repository_id)
        if not info.private and not settings.public:
            raise UserError(
                f"{repository_id} exists and is public; pass --public to publish there, or choose another name"
            )
        if info.private and settings.public:
            print_notice(f"{repository_id} exists and stays private; change that in its settings on the Hub.")
        files = hub.list_repository_files(api, repository_id, info.sha)
        owned = find_owned_hub_files(api, repository_id, info.sha, files, Path(temporary, "existing"))
        for name in sorted(files.keys() - owned):
            if name in staged or layout.is_model_file(name):
                raise artifacts.create_collision_error(f"{name} in {repository_id}")
        if owned and not settings.overwrite:
            raise UserError(f"{repository_id} already holds {min(owned)}; choose another name, or pass --overwrite")
        operations: list[Any] = [CommitOperationAdd(name, staging / name) for name in (*staged, RECORD_FILE)]
        operations += [CommitOperationDelete(name, is_folder=False) for name in sorted(owned - staged.keys())]
        api.create_commit(repository_id, operations, commit_message="Publish the model", parent_commit=info.sha)


def validate_card(api: Any, card: str) -> None:
    """Have the Hub check the card's metadata. `create_commit` does so too, but only once the repository exists."""
    from huggingface_hub import get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    request = {"content": card, "repoType": "model"}
    response = get_session().post(f"{api.endpoint}/api/validate-yaml", json=request, headers=build_hf_headers())
    if response.status_code == 400:
        reason = hub.describe_response(response)
        raise UserError(f"the Hub rejects the model card ({reason}); correct --license or --language")
    hf_raise_for_status(response)


def find_owned_hub_files(
    api: Any, repository_id: str, revision: str | None, files: dict[str, Any], temporary: Path
) -> set[str]:
    """Return the repository's files that minibert published. Raises `UserError` if one was changed afterwards."""

    def download(name: str) -> Path:
        return Path(api.hf_hub_download(repository_id, name, revision=revision, local_dir=temporary))

    if RECORD_FILE not in files:  # it may be a model that was published before there were records
        has_card = MODEL_CARD_FILE in files and artifacts.MODEL_CARD_SIGNATURE in download(MODEL_CARD_FILE).read_bytes()
        return set(artifacts.infer_published_record(files)) if has_card else set()
    record = artifacts.read_record_file(download(RECORD_FILE))
    for name in record.keys() & files.keys():
        checksum = record[name].checksum
        if checksum and (
            files[name].size != filesystem.parse_size(checksum)
            or (not files[name].lfs and filesystem.compute_checksum(download(name)) != checksum)
        ):
            raise artifacts.create_change_error(f"{name} in {repository_id}")
    return record.keys() & files.keys()
