"""No command changes or uploads a file that minibert did not write."""

import os
import random
import shutil
import tarfile
from itertools import chain
from pathlib import Path

import pytest

import minibert
from minibert import artifacts, filesystem, layout
from minibert.artifacts import ArtifactDirectory
from minibert.errors import UserError
from tests.runs.support import IS_SOAK, corrupt_file, read_files, write_files
from tests.support import ROOT, build_command, run_cli, run_cli_expecting_error

MARKER = b"the user's own file"
# Paths that resemble minibert's own, and that no command needs.
SIMILAR_NAMES = [
    "notes.txt",
    "vocab.xlsx",
    "vocab.docx",
    "tokenizer_notes.json",
    "model-old.safetensors",
    "model.safetensors.bak",
    "checkpoints/step-5000/model.safetensors",
    "checkpoints/.step-000003.partial/notes.txt",
    "other/run/checkpoints/step-000003/state.json",
    "cache/downloads/corpus.txt",
    "cache/held_out.txt",
    "models/other/config.json",
    "models/other/model.safetensors",
    "folds/notes.txt",
    "predictions/gold.csv",
    "predictions/scores.npz",
    ".outbox/letter.txt",
    ".new.partial/notes.txt",
    ".config.json.partial",
    "inference_runs/notes.txt",
]
COLLIDING_NAMES = [
    *layout.MODEL_FILES,
    *layout.REPORT_FILES,
    *layout.RUN_FILES,
    *("model.safetensors", "minibert-files.json", "mirror.json", ".lock", "checkpoints", "config.json/notes.txt"),
    *("cache/held_out.jsonl", "checkpoints/step-000002/model.safetensors", "models/target-seed-1/config.json"),
]
COMMANDS = ["mlm", "classify", "segment", "vocab", "publish", "hub publish", "predict", "embed command"]
SLOW_COMMANDS = ["tag", "embed", "ensemble", "hub mirror"]


@pytest.fixture(scope="module")
def trained_segmenter(train_kwargs, tmp_path_factory):
    return Path(minibert.train(**train_kwargs["segment"] | {"steps": 1}, out=tmp_path_factory.mktemp("segmenter")))


def add_user_files(generator, directory, names):
    """Write a random half of `names`, and a file in each subdirectory. Returns the files that were new."""
    subdirectories = [path for path in sorted(Path(directory).rglob("*")) if path.is_dir()]
    paths = [Path(directory, name) for name in names if generator.random() < 0.5]
    files = {}
    for path in paths + [subdirectory / "mine.txt" for subdirectory in subdirectories]:
        if not path.exists() and not any(parent.is_file() for parent in path.parents):
            files[path] = MARKER + os.fsencode(path)
            write_files(".", {path: files[path]})
    return files


@pytest.mark.parametrize("seed", range(12 if IS_SOAK else 1))
@pytest.mark.parametrize("name", COMMANDS + SLOW_COMMANDS * IS_SOAK)
def test_no_command_changes_or_uploads_user_files(train_kwargs, sample_data, trained_segmenter, hub, name, seed):
    """Run a command three times, and add user files before each. The last time, their names may collide."""
    generator = random.Random(f"{name} {seed}")
    shutil.copytree(trained_segmenter, "model")
    corpus = train_kwargs["mlm"]
    command = {
        "hub mirror": build_command(**corpus | {"steps": 2}, out="out", mirror="hf://user/name"),
        "vocab": build_command("vocab", model=corpus["model"], data=corpus["data"], out="out"),
        "publish": ["publish", "model", "out"],
        "hub publish": ["publish", "model", "hf://user/name"],
        "predict": ["predict", "model", "--data", sample_data.plain],
        "embed command": ["embed", "model", "--data", sample_data.corpus, "--out", "out/vectors.npy"],
    }.get(name) or build_command(**train_kwargs[name] | {"steps": 1}, out="out", mirror="drive")
    if name == "predict":
        command += ["--submission"] if seed % 2 else ["--out", "out/result.jsonl"]
    can_resume = command[0] == "train" and name != "vocab"
    last_flags = generator.choice([[], ["--overwrite"], ["--overwrite"], ["--resume"] * can_resume])
    user_files = {}
    for flags, colliding_count in (([], 0), (["--overwrite"], 0), (last_flags, 4)):
        if colliding_count and generator.random() < 0.7:  # otherwise minibert's own files hold most of these names
            for path in [path for path in Path().glob("out/**/*") if path.is_file() and path not in user_files]:
                path.unlink()
        for directory in ("out", "drive", "model"):
            colliding_names = generator.sample(COLLIDING_NAMES, colliding_count * (directory != "model"))
            user_files |= add_user_files(generator, directory, SIMILAR_NAMES + colliding_names)
        before = read_files("out"), read_files("drive")
        status = run_cli(*command, *flags)
        assert status == 0 or (status == 2 and colliding_count and (read_files("out"), read_files("drive")) == before)
        assert {path: path.read_bytes() for path in user_files} == user_files
        assert {path for path in Path().rglob("*") if path.is_file() and MARKER in path.read_bytes()} == set(user_files)
        commits = [commit for each in hub.repositories.values() for commit in chain(*each.branches.values())]
        assert not any(MARKER in content for commit in commits for content in commit.values())


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
@pytest.mark.parametrize("name", ["vocab.txt", "model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("task", ["mlm", "vocab"])
def test_collision_is_rejected_before_any_write(train_kwargs, task, name, flags, capsys):
    write_files(".", {name: b"the cat\nthe dog\n"})
    data = "vocab.txt" if name == "vocab.txt" else train_kwargs["mlm"]["data"]
    command = build_command(task, model=train_kwargs["mlm"]["model"], data=data, out=".")
    assert f"{name} was not written by minibert" in run_cli_expecting_error(capsys, *command, *flags)
    assert os.listdir() == [name]


def test_overwrite_rejects_recorded_input_and_edited_file(train_kwargs, capsys):
    keywords = train_kwargs["mlm"] | {"steps": 1, "out": "run"}
    minibert.train(**keywords)
    for flags in ({"data": "run/vocab.txt"}, {"model": "run"}):
        assert "is an input" in run_cli_expecting_error(capsys, *build_command(**keywords | flags, overwrite=True))
    with Path("run/README.md").open("a") as file:
        file.write("My own notes.")
    before = read_files("run")
    assert "README.md has changed" in run_cli_expecting_error(capsys, *build_command(**keywords, overwrite=True))
    assert read_files("run") == before


def test_predict_does_not_replace_inputs_models_or_concurrent_output(trained_segmenter, sample_data, capsys):
    shutil.copytree(trained_segmenter, "model")
    shutil.copy(sample_data.plain, "input.jsonl")
    os.link("input.jsonl", "link.jsonl")
    before = read_files(".")
    command = ("predict", "model", "--data", "input.jsonl", "--overwrite", "--out")
    for path, message in [("link.jsonl", "input"), ("model/vocab.txt", "input"), ("model/log.jsonl", "model or run")]:
        assert message in run_cli_expecting_error(capsys, *command, path)
    with filesystem.lock_destination(Path("result.jsonl"), ""):
        assert "another command" in run_cli_expecting_error(capsys, *command, "./result.jsonl")
    assert read_files(".") == before


def test_format_1_directories_are_published_and_overwritten_without_user_files(train_kwargs):
    with tarfile.open(ROOT / "tests/fixtures/format-1.tar.xz") as archive:
        archive.extractall(filter="data")
    directories = [*Path("stored/finished").iterdir(), *Path("stored/paused").iterdir()]
    for directory in directories:
        assert set(ArtifactDirectory(directory).read_record()) == set(read_files(directory)) - {".lock"}
    user_files = add_user_files(random.Random(0), "stored/finished/ensemble", SIMILAR_NAMES)
    assert run_cli("publish", "stored/finished/ensemble", "copy") == 0
    assert len(list(Path("copy").rglob("model.safetensors"))) == 4
    assert not any(MARKER in content for content in read_files("copy").values())
    os.remove("copy/minibert-files.json")  # as the first release published it
    user_files |= add_user_files(random.Random(1), "copy", SIMILAR_NAMES)
    assert run_cli("publish", "stored/finished/mlm", "copy", "--overwrite") == 0
    keywords = train_kwargs["mlm"] | {"steps": 1, "mirror": "stored/mirror"}
    minibert.train(**keywords, out="stored/finished/ensemble", overwrite=True)
    assert {path: path.read_bytes() for path in user_files} == user_files
    for directory in ("copy", "stored/finished/ensemble"):
        assert not list(Path(directory).glob("*/target-*/*.json"))
    assert not Path("stored/mirror/checkpoints").exists()


def test_model_writer_files_are_recorded_and_published():
    directory = ArtifactDirectory(Path("run"))
    with directory.write_model(Path("run/models/seed-1")) as temporary:
        write_files(temporary, {"config.json": b'{"a": 1}', "2_Dense/weights.bin": b"1"})
    directory.write_json(Path("run/models/seed-1/private.json"), {})
    published = [name for name, artifact in directory.read_record().items() if artifacts.is_published(name, artifact)]
    assert published == ["models/seed-1/2_Dense/weights.bin", "models/seed-1/config.json"]
    corrupt_file("run/models/seed-1/2_Dense/weights.bin")
    assert directory.find_corrupt_model_files() == published[:1]


def test_write_and_remove_leave_unrecorded_files():
    directory = ArtifactDirectory(Path("run"))
    write_files("run", {"stage/mine.json": MARKER})
    for name in ("stage/done.json", "stage-2/done.json"):
        directory.write_json(Path("run", name), {})
    with pytest.raises(UserError, match="not written by minibert"):
        directory.write_json(Path("run/stage/mine.json"), {})
    assert artifacts.exclude_artifacts(Path("run").rglob("*.json")) == [Path("run/stage/mine.json")]
    directory.remove(Path("run/stage"))
    assert directory.list_files(Path("run")) == [Path("run/stage-2/done.json")]
    directory.remove(Path("run"))
    assert read_files("run") == {"stage/mine.json": MARKER} and os.listdir("run") == ["stage"]
