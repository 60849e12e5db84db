"""The segmenter: raw text, its scorer, and two views with folds and seeds."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

import minibert
from minibert.data.boundary_documents import read_boundary_documents
from minibert.data.documents import Document
from minibert.data.sources import resolve_sources
from minibert.runs.log import read_log
from minibert.tasks.segment import boundaries
from minibert.tasks.segment.predictor import SegmentPredictor
from minibert.tasks.segment.raw_text import find_sentence_start
from tests.support import (
    SENTENCES,
    TINY,
    read_outcome,
    run_cli,
    run_cli_capturing_output,
    run_cli_expecting_error,
    stop_after,
)

TEXT_PARTS = st.sampled_from([*SENTENCES[:3], " ", "\n", "\r\n\r\n", ".", "«", "\u200f"]) | st.text(max_size=5)


def compute_boundary_metrics(labels, predictions):
    statistics = boundaries.build_boundary_statistics(labels, predictions)
    return {name: statistic.value for name, statistic in statistics.items()}


def read_rows(path):
    return list(map(json.loads, Path(path).read_text("utf-8").splitlines()))


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory, train_kwargs):
    return minibert.load(minibert.train(**train_kwargs["segment"], out=tmp_path_factory.mktemp("segment")))


@pytest.fixture(scope="module")
def ensemble_directory(tmp_path_factory, train_kwargs):
    return minibert.train(**train_kwargs["ensemble"], out=tmp_path_factory.mktemp("ensemble")).folder


def test_word_logits_match_transformers(segmenter):
    words = ["the", "cat", "walking", "near"]
    reference = transformers.AutoModelForTokenClassification.from_pretrained(segmenter.source)
    expected = reference(torch.tensor([segmenter.tokenizer.encode(" ".join(words)).ids])).logits[0, [1, 2, 4, 5]]
    np.testing.assert_allclose(segmenter.compute_word_logits(segmenter.model, [words])[0], expected.detach(), atol=1e-4)
    assert reference.config.id2label == {0: "inside", 1: "end"}


@given(st.lists(TEXT_PARTS).map("".join))
def test_segments_join_to_the_text(segmenter, text):
    (segments,) = segmenter.segment_batch([text])
    assert "".join(segments) == text
    assert all(segments)


def test_raw_text_is_converted_to_the_training_view(segmenter, capsys, monkeypatch):
    def predict_boundary_before_the(self, model, texts):
        assert all(word.isalpha() for words in texts for word in words)
        return [np.array([[0, 9 if word == "the" else -9] for word in [*words[1:], ""]]) for words in texts]

    monkeypatch.setattr(SegmentPredictor, "compute_word_logits", predict_boundary_before_the)
    sentences = [f"{text} " for text in SENTENCES[:8]]
    assert segmenter.segment("".join(sentences)) == sentences
    Path("talk.txt").write_text("".join(sentences).replace(" a ", " a\n"))
    output = run_cli_capturing_output(capsys, "predict", segmenter.source, "--data", "talk.txt")
    assert output.splitlines() == SENTENCES[:8]


@pytest.mark.parametrize(
    "text", ['end| ." ^Next', "end| . ^« Next", "don|'t^", "end|.^Next", "end| -\n ^next", "end|. ^"]
)
def test_closing_marks_stay_with_their_sentence(text):
    """`|` is the end of the last word, and `^` the start of the next sentence."""
    unmarked = text.replace("|", "").replace("^", "")
    assert find_sentence_start(unmarked, text.index("|")) == (0 if "'" in text else text.index("^") - 1)


@pytest.mark.parametrize("terminator", ["։", "।", "።", "။", "۔", "᠃", "。"])
def test_any_sentence_terminal_ends_a_sentence_without_a_space(terminator):
    text = f"one{terminator}two"
    assert find_sentence_start(text, 3) == find_sentence_start(text, 4) == 4


def test_unknown_script_is_learned_and_split_at_its_terminator(train_kwargs):
    rng = np.random.default_rng(0)
    words = ["շուն", "կատու", "գետ", "տուն"]
    texts = ("".join(" ".join(rng.choice(words, rng.integers(1, 4))) + "։\n" for _ in range(3)) for _ in range(30))
    Path("hy.txt").write_text("\n".join(texts), "utf-8")
    changes = {"data": "hy.txt", "steps": 30, "eval_every": 30, "save_every": 30}
    segmenter = minibert.load(minibert.train(**train_kwargs["segment"] | changes))
    assert segmenter.tokenizer.unk_id not in segmenter.tokenizer.encode(" ".join(words) + "։").ids
    assert segmenter.segment("շուն գետ։տուն։կատու տուն։") == ["շուն գետ։", "տուն։", "կատու տուն։"]


def test_continued_segmenter_keeps_its_head(segmenter, train_kwargs):
    changes = {"model": segmenter.source, "steps": 1, "lr": 1e-9}
    continued = minibert.load(minibert.train(**train_kwargs["segment"] | changes, seed=7))
    torch.testing.assert_close(continued.model.head.weight, segmenter.model.head.weight)


def test_overlap_with_eval_data_is_left_out(train_kwargs, sample_data):
    rows = read_rows(sample_data.plain)
    result = minibert.train(**train_kwargs["segment"] | {"steps": 1}, eval_data=write_rows("dev.jsonl", rows[:3]))
    audit = json.loads((result.folder / "training_audit.json").read_bytes())
    assert audit["training_ids"] == [row["doc_id"] for row in rows[3:]]


def test_predict_keeps_every_column_and_row(segmenter, capsys):
    rows = [{"turn": 1, "tokens": ["a", "dog"]}, {"turn": None, "tokens": None}, {"turn": 3, "tokens": ["cat"]}]
    output = run_cli_capturing_output(capsys, "predict", segmenter.source, "--data", write_rows("turns.jsonl", rows))
    records = list(map(json.loads, output.splitlines()))
    assert [(record["turn"], len(record["labels"])) for record in records] == [(1, 2), (None, 0), (3, 1)]


@pytest.mark.parametrize("strip", [False, True])
def test_plain_text_trains_with_and_without_punctuation(base_model_directory, capsys, strip):
    Path("text.txt").write_text("\n\n".join("\n".join(SENTENCES[n : n + 5]) for n in range(0, 40, 5)))
    result = minibert.train("segment", model=base_model_directory, data="text.txt", strip_punctuation=strip, epochs=1)
    row = read_rows(result.folder / "cache/held_out.jsonl")[0]
    assert ("." in row["tokens"]) != strip
    assert (sum(row["labels"]), row["labels"][-1]) == (5, 1)
    assert minibert.load(result).view.punctuation != strip
    metrics = run_cli_capturing_output(capsys, "eval", result.folder, "--data", "text.txt", "--json")
    assert set(metrics) == {"precision", "recall", "f1", "intervals"}


def test_scorer_matches_official_results(real_data_directory):
    cases = json.loads((real_data_directory / "segmentation/scorer_vectors.json").read_bytes())
    for case in cases["cases"] if isinstance(cases, dict) else cases:
        sides = (side.values() if isinstance(side, dict) else side for side in (case["gold"], case["prediction"]))
        metrics = compute_boundary_metrics(*([list(map(int, labels)) for labels in side] for side in sides))
        assert {f"macro_{name}": value for name, value in metrics.items()} == pytest.approx(case["expected"])


@given(st.lists(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1), min_size=1, max_size=3))
def test_scorer_matches_scikit_learn(texts):
    labels, predictions = ([[pair[side] for pair in pairs] for pairs in texts] for side in (0, 1))
    expected = np.mean([f1_score(a, b, zero_division=0) for a, b in zip(labels, predictions)])
    assert compute_boundary_metrics(labels, predictions)["f1"] == pytest.approx(expected)


def test_aligned_words_get_their_patterns():
    second = Document("d", ["(", "a", ",", "b", "12", ".", "a", "c"], None, "")
    alignment = boundaries.align_words(["a", "b", "a", "c"], second.words)
    assert alignment.tolist() == [1, 3, 6, 7]
    assert boundaries.align_words(["b", "x"], second.words) is None
    target_decisions = np.array([1, 0, 0, 1], bool)
    second_decisions = np.array([0, 0, 0, 0, 0, 1, 0, 1], bool)
    patterns = boundaries.compute_patterns(target_decisions, second, second_decisions, alignment)
    assert patterns.tolist() == [6 + 1, 3 + 2, 0, 9]


def test_best_fusion_rule_is_found():
    rule = [0, 0, 1, 0, 1, 1, 0, 1, 1, 1, 1, 1]
    patterns = np.tile(np.arange(12), 5)
    assert boundaries.find_best_rule([Document("d", ["w"] * 60, [rule[n] for n in patterns], "")], [patterns]) == rule


def test_ensemble_validates_on_every_document_and_keeps_final_models(ensemble_directory):
    audit = json.loads((ensemble_directory / "training_audit.json").read_bytes())
    assert sorted(name for fold in audit["held_out_ids"] for name in fold) == sorted(audit["training_ids"])
    model_names = sorted(path.parent.name for path in ensemble_directory.glob("**/model.safetensors"))
    assert model_names == [f"{view}-seed-{seed}" for view in ("second", "target") for seed in (1, 2)]


def test_shared_model_gets_a_threshold_for_each_view(train_kwargs, sample_data):
    """The stored scores come from training's arrays, and must be those of the saved model on each view's file."""
    result = minibert.train(**train_kwargs["segment"], second_view=sample_data.marked)
    directory = result.folder
    assert [path.parent for path in directory.glob("**/best.json")] == [directory]
    assert transformers.AutoModelForTokenClassification.from_pretrained(directory).num_labels == 2
    views = json.loads((directory / "inference_manifest.json").read_bytes())["views"]
    predictor = minibert.load(directory)
    for index, (name, file_name) in enumerate([("target", "held_out.jsonl"), ("second", "held_out_second.jsonl")]):
        rows = read_rows(directory / "cache" / file_name)
        decisions = predictor.predict_view(index, [row["tokens"] for row in rows]).single
        expected = np.mean([f1_score(row["labels"], values) for row, values in zip(rows, decisions)])
        assert views[name]["held_out_f1"] == pytest.approx(expected)
    assert result.metrics["fused"]["f1"] >= result.metrics["f1"]


def test_shared_model_trains_on_both_views(train_kwargs, sample_data):
    keywords = train_kwargs["segment"] | {"second_view": sample_data.marked, "steps": None, "epochs": 1}
    shared = minibert.train(**keywords, out="shared").folder
    separate = minibert.train(**keywords, shared_model=False, out="separate").folder

    def count_tokens(directory):
        return max(entry.get("tokens", 0) for entry in read_log(directory))

    assert count_tokens(shared) == sum(map(count_tokens, separate.glob("models/*")))


def test_unfinished_shared_model_is_scored_without_fusion(train_kwargs, sample_data, monkeypatch):
    stop_after(monkeypatch, 7)
    result = minibert.train(**train_kwargs["segment"], second_view=sample_data.marked)
    metrics = minibert.evaluate(result.folder)
    assert not result.finished and "f1" in metrics and "fused" not in metrics


def test_shared_ensemble_resumes_and_stores_each_view_separately(train_kwargs, sample_data, monkeypatch, capsys):
    keywords = train_kwargs["ensemble"] | {"shared_model": None}
    expected = read_outcome(minibert.train(**keywords, out="uninterrupted"))
    stop_after(monkeypatch, 7)
    assert not minibert.train(**keywords).finished
    directory = minibert.train("segment", resume=True).folder
    assert read_outcome(directory) == expected
    assert sorted(path.name for path in directory.glob("models/*")) == ["target-seed-1", "target-seed-2"]
    flags = "--data", sample_data.plain, "--second-view", sample_data.marked, "--submission"
    path = Path(run_cli_capturing_output(capsys, "predict", directory, *flags).strip())
    for view, source in (("target", sample_data.plain), ("second", sample_data.marked)):
        for name in ("seed-1", "seed-2", "ensemble"):
            probabilities = np.load(path.with_name(f"{view}-{name}.npz"))["probabilities"]
            assert len(probabilities) == sum(len(row["tokens"]) for row in read_rows(source))


def test_submission_matches_evaluation(ensemble_directory, sample_data, capsys):
    with zipfile.ZipFile("blind.zip", "w") as archive:
        for name, path, serialize in (("nopnx-np", sample_data.plain, json.dumps), ("np", sample_data.marked, repr)):
            lines = (f"{row['doc_id']}\t{serialize(row['tokens'])}\n" for row in read_rows(path))
            archive.writestr(f"blind_{name}.tsv", "doc_id\ttokens\n" + "".join(lines))
    output = run_cli_capturing_output(capsys, "predict", ensemble_directory, "--data", "blind.zip", "--submission")
    path = Path(output.strip())
    with zipfile.ZipFile(path) as archive:
        header, *lines = archive.read("prediction").decode().splitlines()
        assert archive.namelist() == ["prediction"]
    assert header == "Document ID,Prediction"
    rows = read_rows(sample_data.plain)
    predictions = {name: list(map(int, digits)) for name, digits in (line.split(",") for line in lines)}
    actual = [(name, len(labels), labels[-1]) for name, labels in predictions.items()]
    assert actual == [(row["doc_id"], len(row["tokens"]), 1) for row in rows]
    metrics = minibert.evaluate(ensemble_directory, data=sample_data.plain, second_view=sample_data.marked)
    assert metrics["fused"] == compute_boundary_metrics([row["labels"] for row in rows], predictions.values())
    first, second, mean = (
        np.load(path.with_name(f"target-{name}.npz"))["probabilities"] for name in ("seed-1", "seed-2", "ensemble")
    )
    np.testing.assert_allclose((first + second) / 2, mean)
    assert json.loads(path.with_name("inference_report.json").read_bytes())["fused"]
    error = run_cli_expecting_error(capsys, "predict", ensemble_directory, "--data", sample_data.plain, "--submission")
    assert "--second-view" in error


def test_unaligned_document_falls_back_but_stops_a_submission(ensemble_directory, sample_data, capsys):
    rows = read_rows(sample_data.marked)
    rows[3]["tokens"] = ["other"] * len(rows[3]["tokens"])
    flags = "--data", sample_data.plain, "--second-view", write_rows("second.jsonl", rows)
    assert run_cli("eval", ensemble_directory, *flags) == 0
    assert "d3" in capsys.readouterr().err
    assert "d3" in run_cli_expecting_error(capsys, "predict", ensemble_directory, *flags, "--submission")
    assert not Path("inference_runs").exists()


def test_eval_data_changes_no_selection(ensemble_directory, train_kwargs, sample_data):
    result = minibert.train(
        **train_kwargs["ensemble"], eval_data=sample_data.plain, eval_second_view=sample_data.marked
    )
    assert "fused" in result.metrics
    expected, actual = (read_outcome(path)[0] | {"metrics.json": None} for path in (ensemble_directory, result.folder))
    assert actual == expected


@pytest.mark.parametrize(
    ("corrupt_row", "message"),
    [
        (lambda row: row["labels"].pop(), "line 3: document d2 has"),
        (lambda row: row.update(doc_id="d1"), "line 3: document d1 has the id"),
        (lambda row: row.update(doc_id="new"), "document new is in one view only"),
        (lambda row: row["labels"].__setitem__(0, 2), "document d2 has the label 2"),
        (lambda row: row.update(tokens="[a, b"), "document d2: its tokens are not a list"),
    ],
)
def test_invalid_document_is_named(base_model_directory, sample_data, capsys, corrupt_row, message):
    rows = read_rows(sample_data.plain)
    corrupt_row(rows[2])
    flags = "--data", write_rows("bad.jsonl", rows), "--second-view", sample_data.marked
    assert message in run_cli_expecting_error(capsys, "train", "segment", "--model", base_model_directory, *flags)


def test_parquet_gives_the_same_documents(sample_data):
    rows = read_rows(sample_data.plain)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "documents.parquet")
    assert [d.to_row() for d in read_boundary_documents(resolve_sources("documents.parquet"))] == rows


def test_araseg_recipe_runs_and_resumes(real_data_directory, capsys, monkeypatch):
    for name in ("NoPnx-NP", "NP"):
        write_rows(f"{name}.jsonl", read_rows(real_data_directory / f"segmentation/english/{name}_train.jsonl")[:10])
    views = {"data": "NoPnx-NP.jsonl", "second_view": "NP.jsonl"}
    sizes = {"steps": 2, "batch_size": 1, "window": 64, "overlap": 8, "train_overlap": 0}
    stop_after(monkeypatch, 19)
    assert not minibert.train("segment", recipe="araseg", model=TINY, **views, **sizes).finished
    directory = minibert.train("segment", resume=True).folder
    assert [len(list(directory.glob(pattern))) for pattern in ("folds/*", "models/*")] == [10, 6]
    flags = "--data", "NoPnx-NP.jsonl", "--second-view", "NP.jsonl", "--submission"
    assert Path(run_cli_capturing_output(capsys, "predict", directory, *flags).strip()).exists()
