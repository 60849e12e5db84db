"""Mirrors in a directory, and on a local Hub through the real client."""

import json
import os
import shutil
import signal
import zipfile
from pathlib import Path

import pytest

import minibert
from minibert.artifacts import ArtifactDirectory
from minibert.layout import split_stage
from minibert.runs.mirror import open_mirror
from minibert.runs.stores import BRANCH, DirectoryStore
from tests.runs.support import call_after_saves, corrupt_file, pause_run, read_files, write_files
from tests.support import (
    SENTENCES,
    build_command,
    read_outcome,
    run_cli,
    run_cli_capturing_output,
    run_cli_expecting_error,
    run_forked,
)

HUB_MIRROR = "hf://user/run"


@pytest.fixture
def keywords(train_kwargs, uninterrupted_result, monkeypatch):
    """An MLM run whose every save is uploaded at once."""
    monkeypatch.setattr(DirectoryStore, "upload_rate", float("inf"))
    uninterrupted_result("mlm")
    call_after_saves(monkeypatch)
    return train_kwargs["mlm"]


def list_saves(mirror="drive"):
    return sorted(Path(mirror, "minibert-saves").iterdir())


def resume_on_empty_machine(mirror="drive", task="mlm"):
    shutil.rmtree("runs")
    return read_outcome(minibert.train(task, resume=True, mirror=mirror))


@pytest.mark.parametrize("mirror", ["drive", HUB_MIRROR])
def test_empty_machine_resumes_from_mirror(keywords, uninterrupted_result, hub, mirror, monkeypatch):
    pause_run(monkeypatch, keywords, mirror=mirror, resume=True)
    assert resume_on_empty_machine(mirror) == uninterrupted_result("mlm")
    if mirror == "drive":
        files = read_files(mirror)
        assert minibert.load(mirror).embed("a cat").equal(minibert.load("runs/mlm").embed("a cat"))
    else:
        repository = hub.repositories["user/run"]
        files = repository.files(BRANCH)
        assert repository.private and len(repository.branches[BRANCH]) == 1 and repository.branches["main"] == [{}]
        stored_objects = {each.content for each in repository.objects.values()}
        assert stored_objects == {files[name] for name in files if name.endswith(".safetensors")}
    assert "model.safetensors" in files and sum(name.endswith("optimizer.safetensors") for name in files) == 1
    assert not any("cache" in name for name in files)
    assert not any(text.encode() in content for content in files.values() for text in [hub.token, *SENTENCES])


@pytest.mark.parametrize("apply_fault", [corrupt_file, os.remove])
def test_restore_falls_back_on_previous_save(keywords, uninterrupted_result, apply_fault, monkeypatch, capsys):
    pause_run(monkeypatch, keywords, mirror="drive")
    assert "unfinished run" in run_cli_expecting_error(capsys, "predict", "drive", "a [MASK]")
    apply_fault(next(list_saves()[-1].rglob("optimizer.safetensors")))
    apply_fault("drive/mirror.json")
    assert resume_on_empty_machine() == uninterrupted_result("mlm")
    assert "is skipped: checkpoints/step-000007/optimizer.safetensors" in capsys.readouterr().err


def test_corrupt_final_model_is_not_restored_or_published(keywords, uninterrupted_result, capsys):
    minibert.train(**keywords, mirror="drive")
    corrupt_file("drive/model.safetensors")
    assert "model.safetensors is missing or corrupt" in run_cli_expecting_error(capsys, "publish", "drive", "copy")
    assert resume_on_empty_machine() == uninterrupted_result("mlm")
    assert Path("drive/model.safetensors").read_bytes() == Path("runs/mlm/model.safetensors").read_bytes()


def test_mirror_without_intact_save_is_an_error(keywords, capsys):
    minibert.train(**keywords | {"steps": 2}, mirror="drive")
    for path in Path("drive").rglob("model.safetensors"):
        corrupt_file(path)
    before = read_files("drive")
    command = build_command(**keywords | {"steps": 2}, mirror="drive", resume=True, out="other")
    assert "no save in the mirror drive is complete" in run_cli_expecting_error(capsys, *command)
    assert read_files("drive") == before and not Path("other").exists()


@pytest.mark.parametrize("mirror", ["drive", HUB_MIRROR])
def test_missing_and_corrupt_files_are_uploaded_again(keywords, hub, mirror):
    minibert.train(**keywords | {"steps": 2}, mirror=mirror)
    if mirror == "drive":
        os.remove("drive/tokenizer.json")
        corrupt_file("drive/model.safetensors")
    else:
        files = hub.repositories["user/run"].files(BRANCH)
        del files["tokenizer.json"]
        files["model.safetensors"] = files["model.safetensors"][::-1]
    minibert.train("mlm", resume=True)
    files = read_files("drive") if mirror == "drive" else hub.repositories["user/run"].files(BRANCH)
    for name in ("tokenizer.json", "model.safetensors"):
        assert files[name] == Path("runs/mlm", name).read_bytes()
    hub.on_change = pytest.fail
    minibert.train("mlm", resume=True)
    assert mirror != "drive" or read_files("drive") == files


def test_corrupt_local_model_is_restored_from_mirror(keywords, uninterrupted_result):
    minibert.train(**keywords, mirror="drive")
    corrupt_file("runs/mlm/model.safetensors")
    assert read_outcome(minibert.train("mlm", resume=True)) == uninterrupted_result("mlm")


def test_deletion_does_not_truncate_linked_file():
    write_files(".", {"local": b"weights"})
    os.link("local", "hard")
    os.symlink("local", "symbolic")
    for name in ("hard", "symbolic"):
        DirectoryStore.delete(Path(name))
    assert read_files(".") == {"local": b"weights"}


def test_hub_mirror_keeps_other_branches_and_their_objects(keywords, hub, monkeypatch):
    user_files = {"README.md": b"mine", "paper.pdf": b"%PDF"}
    hub.add("user/run", dict(user_files), private=True)
    pause_run(monkeypatch, keywords, 4, mirror=HUB_MIRROR)
    repository = hub.repositories["user/run"]
    published = {"weights.safetensors": Path("runs/mlm/model.safetensors").read_bytes()}
    repository.branches["main"] += [user_files | published, dict(user_files)]  # only in the history
    minibert.train("mlm", resume=True)
    assert len(repository.branches["main"]) == 3 and user_files.items() <= repository.files(BRANCH).items()
    assert published["weights.safetensors"] in [each.content for each in repository.objects.values()]
    assert repository.deleted_objects


@pytest.mark.parametrize(("failure_count", "status"), [(2, 0), (999, 1)])
def test_failed_upload_does_not_stop_training(
    train_kwargs, uninterrupted_result, hub, failure_count, status, monkeypatch, capsys
):
    def fail_commits(run):
        if run.state.save_count == 1:
            hub.failing_commits = failure_count

    expected = uninterrupted_result("mlm")
    call_after_saves(monkeypatch, fail_commits)
    assert run_cli(*build_command(**train_kwargs["mlm"] | {"save_every": 6}, mirror=HUB_MIRROR)) == status
    assert "could not copy" in capsys.readouterr().err and read_outcome("runs/mlm") == expected
    hub.failing_commits = 0
    assert run_cli("train", "mlm", "--resume") == 0 and "metrics.json" in hub.repositories["user/run"].files(BRANCH)


def test_full_hub_account_is_explained(keywords, hub, capsys):
    hub.quota = 0
    assert run_cli(*build_command(**keywords | {"steps": 2}, mirror=HUB_MIRROR)) == 1
    message = capsys.readouterr().err.splitlines()[-1]
    assert "HTTP 403: Private repository storage limit reached" in message and hub.url not in message


def test_unreachable_mirror_is_not_a_fresh_start(keywords, hub, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    for mirror in ("unmounted/drive", HUB_MIRROR):
        assert "cannot reach" in run_cli_expecting_error(capsys, *build_command(**keywords, resume=True, mirror=mirror))
    assert not Path("runs").exists()


def test_mirror_of_another_run_needs_overwrite(keywords, capsys):
    keywords = keywords | {"steps": 2, "mirror": "drive"}
    minibert.train(**keywords)
    old_saves = list_saves()
    assert "holds a run" in run_cli_expecting_error(capsys, *build_command(**keywords, out="other"))
    from_mirror = build_command(**keywords | {"model": "drive"}, out="other", overwrite=True)
    assert "is an input" in run_cli_expecting_error(capsys, *from_mirror)
    minibert.train(**keywords, out="other", overwrite=True, seed=1)
    assert not set(old_saves) & set(list_saves())
    assert "different runs" in run_cli_expecting_error(capsys, "train", "mlm", "--resume")


def test_mirror_in_use_on_this_machine_is_rejected(keywords, capsys):
    with open_mirror("drive", ArtifactDirectory(Path("first"))):
        message = run_cli_expecting_error(capsys, *build_command(**keywords, mirror="drive", resume=True))
    assert "another run is using the mirror" in message


def test_run_stops_writing_once_another_machine_takes_over(train_kwargs, monkeypatch, capsys):
    other_files = {}

    def take_over(run):
        if run.state.save_count == 1:
            write_files("drive", other_files)

    minibert.train(**train_kwargs["mlm"] | {"steps": 2}, mirror="other-drive", out="other")
    other_files.update(read_files("other-drive"))
    call_after_saves(monkeypatch, take_over)
    monkeypatch.setattr("minibert.runs.mirror.RETRY_DELAYS", ())
    assert run_cli(*build_command(**train_kwargs["mlm"], mirror="drive")) == 1
    assert "another run has taken over" in capsys.readouterr().err.splitlines()[-1]
    assert other_files.items() <= read_files("drive").items()


def test_manifest_with_path_outside_mirror_is_rejected(keywords, capsys):
    manifest = {"format": 1, "id": "abc", "saves": 1, "files": {"../thesis.txt": "4:00000000"}}
    write_files(".", {"drive/mirror.json": json.dumps(manifest).encode(), "thesis.txt": b"mine"})
    assert "outside" in run_cli_expecting_error(capsys, *build_command(**keywords, mirror="drive", overwrite=True))
    assert Path("thesis.txt").exists()


def test_killed_ensemble_resumes_to_same_submission(train_kwargs, sample_data, monkeypatch, capsys):
    keywords = train_kwargs["ensemble"] | {"steps": 2, "save_every": 1}
    expected = read_outcome(minibert.train(**keywords, out="uninterrupted"))

    def kill_in_sixth_stage(run):
        if len({split_stage(name)[0] for name in run.artifacts.read_record()} - {""}) == 6:
            os.kill(os.getpid(), signal.SIGKILL)

    with monkeypatch.context() as patch:
        call_after_saves(patch, kill_in_sixth_stage)
        assert run_forked(lambda: run_cli(*build_command(**keywords, mirror="drive"))) == -signal.SIGKILL
    lost_stage = min(Path("drive/folds").iterdir())
    corrupt_file(lost_stage / "log.jsonl")  # a finished stage is stored once, so it is trained again
    assert resume_on_empty_machine(task="segment") == expected
    messages = capsys.readouterr().err
    assert f"folds/{lost_stage.name} could not be restored" in messages and "Resuming" in messages
    views = ("--data", sample_data.plain, "--second-view", sample_data.marked, "--submission")
    archives = [
        run_cli_capturing_output(capsys, "predict", model, *views).strip() for model in ("uninterrupted", "drive")
    ]
    assert len(set(archives)) == 2 and len({zipfile.ZipFile(path).read("prediction") for path in archives}) == 1
