"""Corrupt files give a result or a UserError, within limits on time and memory."""

import gzip
import json
import lzma
import resource
import shutil
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import minibert
from minibert import UserError
from minibert.data import labels
from minibert.data.boundary_documents import read_boundary_documents
from minibert.data.sources import resolve_sources
from minibert.data.tagged_documents import read_tagged_documents
from minibert.data.word_vectors import WordVectors
from minibert.model import CheckpointError
from minibert.runs.run import open_run
from minibert.settings.recipes import apply_recipe
from minibert.tasks.classify.spec import ClassifySettings
from minibert.tokenizer import training
from minibert.tokenizer.serialization import save_tokenizer
from minibert.training import checkpoints
from tests.support import ROOT, SENTENCES, make_vectors

VALUES = st.sampled_from([None, True, -1, 0, 10**12, 0.5, "", "x", [], [[]], ["x"], {}, {"x": 1}])
SPLICES = st.binary(max_size=4) | st.sampled_from([b'"', b",", b"\n", b"\t", b"[", b"\xff\xff\xff\x7f", b"9" * 12])


def read_table(path):
    return labels.read_labelled_rows(resolve_sources(path), ["text"], ["mood"])


def load_model(path):
    return minibert.load(path.parent).embed(["the cat"])


def read_tags(path):
    return read_tagged_documents(resolve_sources(path))


def resume_run(path):
    with open_run("classify", ClassifySettings, {"out": path.parent, "resume": True}) as run:
        checkpoints.find_latest_checkpoint(run.artifacts, path.parent)


READERS = {
    "table.csv": read_table,
    "table.csv.gz": read_table,
    "table.csv.xz": read_table,
    "table.arrow": read_table,
    "table.xlsx": read_table,
    "table.parquet": read_table,
    "documents.jsonl": lambda path: read_boundary_documents(resolve_sources(path)),
    "words.conllu": read_tags,
    "words.iob2": read_tags,
    "spans.json": read_tags,
    "vectors.bin": lambda path: WordVectors(path).embed_padded([["cat", "unseen"]]),
    "vectors.vec": lambda path: WordVectors(path).embed_padded([["cat", "unseen"]]),
    "recipe.toml": lambda path: apply_recipe("classify", minibert.api.list_train_commands(), {"recipe": path}),
    "bpe/tokenizer.json": lambda path: minibert.load_tokenizer(path.parent).encode("the cat"),
    "run/tokenizer.json": load_model,
    "run/tokenizer_config.json": load_model,
    "run/config.json": load_model,
    "run/model.safetensors": load_model,
    "run/run.json": resume_run,
}


@pytest.fixture(scope="module")
def sample_directory(tmp_path_factory, sample_data, train_kwargs):
    directory = tmp_path_factory.mktemp("files")
    rows = [{"text": text, "mood": "sad"} for text in SENTENCES[:4]]
    (directory / "table.csv").write_bytes(sample_data.table.read_bytes()[:300])
    (directory / "table.csv.gz").write_bytes(gzip.compress(sample_data.table.read_bytes(), mtime=0))
    (directory / "table.csv.xz").write_bytes(lzma.compress(sample_data.table.read_bytes()))
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, directory / "table.parquet")
    with pyarrow.ipc.new_stream(directory / "table.arrow", table.schema) as writer:
        writer.write_table(table)
    workbook = openpyxl.Workbook()
    for row in [rows[0].keys(), *(row.values() for row in rows)]:
        workbook.active.append(list(row))
    workbook.save(directory / "table.xlsx")
    (directory / "documents.jsonl").write_text('{"doc_id": "a", "tokens": ["b", "c"], "labels": [0, 1]}')
    (directory / "words.conllu").write_text("# sent_id = a\n1\tcat\t_\tNOUN" + "\t_" * 6 + "\n\n")
    (directory / "words.iob2").write_text("# sent_id = a\n1\tcat\tB-PET\t-\n2\tsat\tO\t-\n\n")
    result = {"from_name": "label", "value": {"start": 0, "end": 3, "labels": ["PET"]}}
    tasks = [
        {"data": {"text": "cat sat"}, "annotations": [{"result": [result]}]},
        {"text": "cat", "label": [[0, 3, "A"]]},
    ]
    (directory / "spans.json").write_text(json.dumps(tasks))
    make_vectors(directory / "vectors.bin", ["cat dog"], dim=2, bucket=4)
    shutil.copy(ROOT / "minibert/recipes/masrihead.toml", directory / "recipe.toml")
    save_tokenizer(training.learn_bpe(SENTENCES, 270), directory / "bpe", 512)
    minibert.train(**train_kwargs["classify"] | {"steps": 1}, out=directory / "run")
    return directory


def replace_value(value, draw):
    """Return the same JSON with one value, at any depth, replaced."""
    if not value or not isinstance(value, dict | list) or not draw(st.integers(0, 4)):
        return draw(VALUES)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    value[key] = replace_value(value[key], draw)
    return value


@contextmanager
def limit_resources(seconds=20, gigabytes=2):
    previous_limits = resource.getrlimit(resource.RLIMIT_AS)
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + gigabytes * 2**30, previous_limits[1]))
    handler = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("the reader hangs"))
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
        resource.setrlimit(resource.RLIMIT_AS, previous_limits)


@pytest.mark.parametrize("name", READERS)
@settings(suppress_health_check=list(HealthCheck))
@given(st.data())
def test_corrupt_file_gives_result_or_user_error(sample_directory, name, choices):
    path = sample_directory / name
    draw = choices.draw
    original = path.read_bytes()
    if ".json" in name and draw(st.integers(0, 3)):
        corrupt = json.dumps(replace_value(json.loads(original), draw)).encode()
    else:
        offset = draw(st.integers(0, min(len(original), 5000)))
        splice = draw(SPLICES)
        corrupt = original[:offset] + splice + original[offset + draw(st.sampled_from([0, len(splice), 10**9])) :]
    try:
        path.write_bytes(corrupt)
        with limit_resources(), suppress(UserError, CheckpointError):
            READERS[name](path)
    finally:
        path.write_bytes(original)
