"""Multi-label and regression heads, long texts, and continuing from a trained head."""

import json
import random
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pandas
import pytest
import scipy.stats
import torch
import transformers
from sklearn import metrics as sklearn_metrics

import minibert
from minibert.data.sources import resolve_sources
from minibert.tasks.classify import metrics
from minibert.tasks.classify.encoding import RowEncoder, split_windows
from minibert.tasks.classify.reading import read_task_rows
from minibert.tasks.classify.targets import MULTI_LABEL, REGRESSION
from minibert.tasks.classify.thresholds import choose_thresholds
from tests.support import (
    SENTENCES,
    make_model,
    read_outcome,
    run_cli_capturing_output,
    run_cli_expecting_error,
    stop_after,
)

ANIMALS = ["bird", "cat", "dog"]
ROWS = [
    {
        "text": text,
        "animals": [animal for animal in ANIMALS if animal in text],
        "year": 1990 + 20 * ("cat" in text),
        "mood": "sad" if "dog" in text else "glad",
    }
    for text in SENTENCES
]
FROZEN = {"steps": 1, "lr": 1e-12, "eval_share": 0, "seed": 7, "out": "continued"}
PROBES = SENTENCES[:4]


def write_rows(path, rows):
    Path(path).write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture(scope="module")
def common_flags(base_model_directory, tmp_path_factory):
    data = write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", ROWS)
    return {"model": base_model_directory, "data": data, "batch_size": 8, "lr": 3e-3, "eval_share": 0.2, "steps": 4}


@pytest.fixture(scope="module")
def mixed(common_flags, tmp_path_factory):
    flags = {"tasks": "year,animals,mood", "multi_label": "animals", "regression": "year", "dropout": 0}
    flags |= {"steps": 90, "lr": 6e-3, "batch_size": 16}
    return minibert.train("classify", **common_flags | flags, out=tmp_path_factory.mktemp("mixed"))


def compute_reference_logits(directory, *texts):
    inputs = transformers.AutoTokenizer.from_pretrained(directory)(*texts, padding=True, return_tensors="pt")
    return transformers.AutoModelForSequenceClassification.from_pretrained(directory)(**inputs).logits.detach()


def list_outputs(model, task, texts=PROBES):
    """Return a task's values, or its probabilities, as an array [texts, outputs]."""
    results = (result[task].to_dict() for result in minibert.load(model).classify(texts))
    return np.array([[r["value"]] if "value" in r else list(r["probabilities"].values()) for r in results])


def test_mixed_cascade_learns_and_predicts_what_it_scores(mixed, common_flags, capsys):
    scores = minibert.evaluate(mixed, data=common_flags["data"])
    assert scores["animals"]["macro_f1"] > 0.8
    assert scores["year"]["mae"] < 4
    results = minibert.load(mixed).classify(SENTENCES)
    labels = [[animal in row["animals"] for animal in ANIMALS] for row in ROWS]
    predictions = [[animal in result["animals"].labels for animal in ANIMALS] for result in results]
    assert scores["animals"]["macro_f1"] == pytest.approx(
        sklearn_metrics.f1_score(labels, predictions, average="macro")
    )
    errors = [result["year"].value - row["year"] for result, row in zip(results, ROWS)]
    assert scores["year"]["mae"] == pytest.approx(np.abs(errors).mean())
    assert set(scores["intervals"]["year"]) == {"pearson", "spearman", "mae", "rmse"}
    assert "year spearman" in run_cli_capturing_output(capsys, "eval", mixed.folder)
    record = run_cli_capturing_output(capsys, "predict", mixed.folder, SENTENCES[0], "--json")
    assert record["animals"]["labels"] == results[0]["animals"].labels
    assert record["year"] == pytest.approx(results[0]["year"].to_dict())
    Path("new.csv").write_text("text\nthe old cat sees a old dog .\n")
    header, row = run_cli_capturing_output(capsys, "predict", mixed.folder, "--data", "new.csv").splitlines()
    assert header == "text,year,animals,mood,mood_probability"
    assert row.split(",")[2] == "cat;dog"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(3))
def test_statistics_match_scikit_learn_and_scipy_on_a_resample(seed):
    generator = np.random.default_rng(seed)
    draws = generator.integers(40, size=40)
    weights = np.bincount(draws, minlength=40)[None].astype(float)

    def assert_matches(scores, labels, predictions, oracles):
        for name, oracle in oracles.items():
            assert scores.metrics["t"][name] == pytest.approx(oracle(labels, predictions))
            resampled = scores.statistics["t", name].compute(weights)[0]
            assert resampled == pytest.approx(oracle(labels[draws], predictions[draws]))

    values = generator.integers(6, size=(2, 40)) + 1e9
    oracles = {
        "pearson": lambda a, b: scipy.stats.pearsonr(a, b).statistic,
        "spearman": lambda a, b: scipy.stats.spearmanr(a, b).statistic,
        "mae": sklearn_metrics.mean_absolute_error,
        "rmse": sklearn_metrics.root_mean_squared_error,
    }
    assert_matches(metrics.score_values("t", *values), *values, oracles)
    sets = generator.random((2, 40, 4)) < [0.5, 0.2, 0.05, 0]
    oracles = {
        "macro_f1": lambda a, b: sklearn_metrics.f1_score(a, b, average="macro"),
        "micro_f1": lambda a, b: sklearn_metrics.f1_score(a, b, average="micro"),
    }
    assert_matches(metrics.score_label_sets("t", "abcd", *sets), *sets, oracles)
    classes = generator.integers(4, size=(2, 40))
    oracles = {
        "mae": sklearn_metrics.mean_absolute_error,
        "quadratic_kappa": lambda a, b: sklearn_metrics.cohen_kappa_score(a, b, weights="quadratic"),
    }
    scale = np.array([10, -1, 2, 3])
    assert_matches(metrics.score_classes("t", list(map(str, scale)), *classes), *scale[classes], oracles)
    assert "mae" not in metrics.score_classes("t", ["01", "02", "03", "04"], *classes).metrics["t"]


def read_labels(name, content, problem_type=MULTI_LABEL, names=None):
    Path(name).write_text(content, "utf-8")
    rows = read_task_rows(resolve_sources(name), ["text"], {"t": problem_type}, {"t": names} if names else {})
    return [row.labels["t"] for row in rows]


@pytest.mark.parametrize(
    ("name", "content", "names"),
    [
        ("a.csv", "text,t\nx,a; c\ny,\nz,b|\nw,-100\n", None),
        ("a.csv", 'text,t\nx,"a, c"\ny,\nz,b\n', None),
        ("a.csv", "text,t\nx,\"['a', 'c']\"\ny,[]\nz,['b']\n", None),
        ("a.csv", "text,t\nx,[1 0 1]\ny,[]\nz,[0 1 0]\n", list("abc")),
        (
            "a.jsonl",
            '{"text":"x","t":["a","c"]}\n{"text":"y","t":[]}\n{"text":"z","t":"b"}\n{"text":"w","t":null}',
            None,
        ),
        ("a.csv", "text,A,b,c\nx,1,0,1.0\ny,0,0,0\nz,0,TRUE,0\nw,,,\n", list("abc")),
        ("a.csv", "text,a,b,c\nx,1,,x\ny,,,\nz,,1,\n", list("abc")),
    ],
)
def test_label_set_formats_give_equal_labels(name, content, names):
    assert read_labels(name, content, names=names) == [["a", "c"], [], ["b"]]


def test_comma_is_part_of_a_label_beside_other_separators():
    assert read_labels("a.csv", 'text,t\nx,"arts, crafts"\ny,a;b\n') == [["arts, crafts"], ["a", "b"]]


def test_regression_reads_every_number():
    assert read_labels("a.csv", "text;t\na;-100\nb;2,5\nc;1E3\nd;\n", REGRESSION) == [-100, 2.5, 1000]


@pytest.mark.parametrize(
    ("content", "problem_type", "names", "message"),
    [
        ("text,a,b\nx,1,0\ny,2,0\n", MULTI_LABEL, ["a", "b"], "line 3: a is '2'"),
        ("text,a,b\nx,1,0\ny,1,\n", MULTI_LABEL, ["a", "b"], "line 3: b is empty"),
        ("text,a,b\nx,1,0\n", MULTI_LABEL, ["a", "b", "c"], "no column c"),
        ("text,t\nx,[1 0 0]\n", MULTI_LABEL, None, "--multi-label t=NAME"),
        ("text,t\nx,1\ny,many\n", REGRESSION, None, "line 3: t is 'many'"),
        ("text,t\nx,1e99\n", REGRESSION, None, "line 2"),
        ("text;t\nx;1,500\n", REGRESSION, None, "ambiguous"),
    ],
)
def test_malformed_label_names_its_line(content, problem_type, names, message):
    with pytest.raises(minibert.UserError, match=message):
        read_labels("a.csv", content, problem_type, names)


def test_thresholds_generalize_better_than_zero_and_than_the_exact_optimum():
    generator = np.random.default_rng(0)
    labels = generator.random((20_000, 12)) < 0.08
    logits = generator.normal(size=labels.shape) + 1.5 * labels - 3

    def score_thresholds(thresholds):
        return metrics.score_label_sets("t", "abcdefghijkl", labels, logits >= thresholds).metrics["t"]["macro_f1"]

    exact = []
    for label_column, logit_column in zip(labels[:100].T, logits[:100].T):
        precision, recall, candidates = sklearn_metrics.precision_recall_curve(label_column, logit_column)
        exact.append(candidates[np.argmax((precision * recall / (precision + recall + 1e-9))[:-1])])
    assert (
        score_thresholds(choose_thresholds(logits[:100], labels[:100])) > score_thresholds(exact) > score_thresholds(0)
    )


@pytest.mark.parametrize("flags", [{"folds": 2}, {"seeds": "1,2"}], ids=str)
def test_folds_and_seeds_choose_thresholds_and_resume(common_flags, flags, monkeypatch):
    flags = common_flags | flags | {"multi_label": "animals", "steps": 3}
    result = minibert.train("classify", **flags, out="uninterrupted")
    configs = [json.loads(path.read_text()) for path in sorted(result.folder.glob("models/*/config.json"))]
    thresholds = np.mean([config["minibert"]["tasks"][0]["thresholds"] for config in configs], 0)
    assert thresholds.all()
    for prediction in (row["animals"] for row in minibert.load(result).classify(SENTENCES)):
        margins = (
            torch.tensor(list(prediction.probabilities.values()), dtype=torch.float64).logit().numpy() - thresholds
        )
        assert prediction.labels == [animal for animal, margin in zip(ANIMALS, margins) if margin >= 0]
    stop_after(monkeypatch, 5)
    assert not minibert.train("classify", **flags).finished
    assert read_outcome(minibert.train("classify", resume=True)) == read_outcome(result)


def test_single_regression_head_resumes_exactly_and_matches_transformers(common_flags, monkeypatch):
    result = minibert.train("classify", **common_flags, regression="year", out="uninterrupted")
    values = list_outputs(result, "year")
    assert values == pytest.approx(compute_reference_logits(result.folder, PROBES).numpy(), rel=1e-6)
    assert transformers.AutoConfig.from_pretrained(result.folder).problem_type == REGRESSION
    assert np.abs(values - 2000).max() < 30
    assert minibert.load(result, precision="bf16").classify(PROBES)[0]["year"].value == pytest.approx(
        values[0, 0], abs=0.5
    )
    stop_after(monkeypatch, 2)
    assert not minibert.train("classify", **common_flags, regression="year").finished
    assert read_outcome(minibert.train("classify", resume=True)) == read_outcome(result)


def test_single_multi_label_head_matches_transformers(common_flags):
    result = minibert.train("classify", **common_flags, multi_label="animals")
    reference = transformers.pipeline("text-classification", str(result.folder), top_k=None)
    expected = {entry["label"]: entry["score"] for entry in reference(["cat"])[0]}
    assert minibert.load(result).classify("cat")[0]["animals"].probabilities == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("config", "activation"),
    [({"num_labels": 1}, torch.clone), ({"num_labels": 3, "problem_type": MULTI_LABEL}, torch.sigmoid)],
)
def test_external_head_matches_transformers(tmp_path, config, activation):
    directory = make_model(tmp_path / "external", "BertForSequenceClassification", **config)
    expected = activation(compute_reference_logits(directory, PROBES, PROBES[::-1]))
    assert list_outputs(directory, "label", list(zip(PROBES, PROBES[::-1]))) == pytest.approx(
        expected.numpy(), abs=1e-5
    )


def test_reranker_matches_transformers(real_data_directory):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    queries = ["Where do otters live?"] * 3
    passages = ["Otters live in rivers and along coasts.", "The train leaves at noon.", "Otters eat fish."]
    values = list_outputs(name, "label", list(zip(queries, passages)))
    assert values == pytest.approx(compute_reference_logits(name, queries, passages).numpy(), abs=1e-4)
    assert values.argmax() == 0


def test_regression_head_of_several_outputs_is_rejected_but_trainable(tmp_path, common_flags, capsys):
    directory = make_model(
        tmp_path / "external", "BertForSequenceClassification", num_labels=3, problem_type=REGRESSION
    )
    assert "--regression" in run_cli_expecting_error(capsys, "predict", directory, "cat")
    assert minibert.train("classify", **common_flags | FROZEN | {"model": directory}, regression="year").finished


def test_continued_cascade_keeps_shared_outputs_in_any_task_order(mixed):
    rows = [
        row
        | {
            "year": row["year"] * 9,
            "animals": [a.upper() for a in row["animals"] if a != "bird"] + ["ant"],
            "new": n % 2,
        }
        for n, row in enumerate(ROWS)
    ]
    flags = {
        "tasks": "new,mood,animals,year",
        "multi_label": "animals",
        "regression": "year",
        "labels": "mood=sad,glad",
    }
    result = minibert.train("classify", model=mixed.folder, data=write_rows("new.jsonl", rows), **flags, **FROZEN)
    assert list_outputs(result, "mood") == pytest.approx(list_outputs(mixed, "mood")[:, ::-1], abs=1e-4)
    assert list_outputs(result, "animals")[:, 1:] == pytest.approx(list_outputs(mixed, "animals")[:, 1:], abs=1e-4)
    assert list_outputs(result, "year") == pytest.approx(list_outputs(mixed, "year"), abs=1e-2)
    thresholds = [
        minibert.load(model).get_targets()[index].thresholds[1:] for model, index in ((result, 2), (mixed, 1))
    ]
    assert torch.equal(*thresholds)


@pytest.mark.parametrize(
    ("class_names", "flags", "order"),
    [(["SAD", "GLAD"], {}, [1, 0]), (["LABEL_0", "LABEL_1"], {"labels": "mood=glad,sad"}, [0, 1])],
)
def test_continued_external_classifier_keeps_its_head(tmp_path, common_flags, class_names, flags, order):
    directory = make_model(
        tmp_path / "external", "BertForSequenceClassification", id2label=dict(enumerate(class_names))
    )
    flags = common_flags | FROZEN | flags | {"model": directory, "tasks": "year,mood"}
    result = minibert.train("classify", **flags)
    assert list_outputs(result, "mood") == pytest.approx(list_outputs(directory, "label")[:, order], abs=1e-5)


@hypothesis.given(st.lists(st.integers(0, 300), min_size=1, max_size=2), st.integers(2, 40))
def test_windows_fit_and_cover_every_token(lengths, max_content_tokens):
    sides = [list(range(length)) for length in lengths]
    windows = split_windows(sides, max_content_tokens)
    assert all(sum(map(len, window)) <= max_content_tokens for window in windows)
    assert [sorted({token for part in parts for token in part}) for parts in zip(*windows)] == sides
    if len(sides) == 2 and min(lengths) <= max_content_tokens // 2:
        assert all(min(sides, key=len) in window for window in windows)


@pytest.mark.parametrize("columns", ["text", "query,text"])
def test_long_text_is_classified_by_its_last_window(base_model_directory, columns):
    generator = random.Random(0)
    fillers = (
        " ".join(generator.choices(["old", "green", "river", "house"], k=generator.randint(15, 22))) for _ in range(80)
    )
    rows = [
        {"query": "a", "text": f"{text} {ANIMALS[n % 2]}", "label": ANIMALS[n % 2]} for n, text in enumerate(fillers)
    ]
    flags = {"model": base_model_directory, "data": write_rows("long.jsonl", rows), "text_column": columns}
    flags |= {"max_length": 16, "batch_size": 8, "lr": 5e-3, "eval_share": 0.25, "dropout": 0}
    assert minibert.train("classify", **flags, steps=60).metrics["mean_macro_f1"] > 0.8
    truncating = minibert.train("classify", **flags, steps=1, truncate=True, out="truncating")
    texts = [("a", rows[0]["text"] + suffix)[-len(columns.split(",")) :] for suffix in ("", " dog")]
    assert np.ptp(list_outputs(truncating, "label", texts), axis=0).max() < 1e-6


def test_epochs_cover_all_windows_of_a_row_beyond_the_token_limit(base_model_directory, monkeypatch):
    monkeypatch.setattr("minibert.tasks.classify.train.MAX_ROW_TOKENS", 16)
    seen = []
    collate = RowEncoder.collate
    monkeypatch.setattr(
        "minibert.tasks.classify.encoding.RowEncoder.collate",
        lambda encoder, windows: seen.append(windows) or collate(encoder, windows),
    )
    rows = [{"text": " ".join("abcdefghijklmnopqrstuvwx"), "label": 0}, {"text": "y", "label": 1}]
    flags = {"max_length": 8, "steps": 2, "eval_share": 0}
    minibert.train("classify", model=base_model_directory, data=write_rows("long.jsonl", rows), **flags)
    assert list(map(len, seen)) == [3, 3]
    assert len({token for windows in seen for window in windows for token in window.ids[1:-1]}) == 25


def test_paired_test_compares_only_shared_tasks(capsys):
    labels = np.arange(40) % 2

    def score_tasks(**predictions):
        parts = [metrics.score_classes(task, ["a", "b"], labels, values) for task, values in predictions.items()]
        return metrics.merge_scores([(part, np.ones(40, bool)) for part in parts])

    cascade = score_tasks(topic=1 - labels, mood=labels)
    result = cascade.to_dict(score_tasks(mood=labels))
    assert (result["p_value_metric"], result["p_value"]) == ("mood macro_f1", 1.0)
    assert "over other tasks" in capsys.readouterr().err
    assert cascade.to_dict(score_tasks(mood=labels, topic=labels))["p_value_metric"] == "mean_macro_f1"
    assert "p_value" not in cascade.to_dict(score_tasks(style=labels))
    assert "no p_value" in capsys.readouterr().err


def test_constant_error_does_not_get_the_interval_of_a_proportion():
    intervals = metrics.score_values("year", np.arange(12.0), np.arange(12.0) + 1).to_dict()["intervals"]
    assert intervals["year"]["mae"] == [1.0, 1.0]


def test_dataframe_keeps_the_rows_without_labels(mixed):
    table = pandas.DataFrame([row | {"animals": ";".join(row["animals"])} for row in ROWS])
    table.to_csv("rows.csv", index=False)
    read_back = pandas.read_csv("rows.csv")
    assert read_back["animals"].isna().any()
    expected = minibert.evaluate(mixed, data="rows.csv")["animals"]
    assert minibert.evaluate(mixed, data=read_back)["animals"] == expected
    with pytest.raises(minibert.UserError, match="two columns named text"):
        minibert.evaluate(mixed, data=read_back.rename(columns={"mood": "text"}))


@pytest.mark.parametrize("flags", [{"seeds": "1,2"}, {"folds": 2}])
def test_failed_training_is_reported_for_seeds_and_folds(common_flags, capsys, flags):
    minibert.train("classify", **common_flags | flags | {"tasks": "mood", "regression": "year", "lr": 5, "steps": 2})
    messages = capsys.readouterr().err
    assert messages.count("the validation loss rose") == 2
    assert "for every validation row of mood" in messages


def test_fold_that_stops_early_reports_constant_predictions(common_flags, capsys):
    flags = {"tasks": "mood", "folds": 2, "lr": 1e-12, "steps": 50, "eval_every": 1, "patience": 1}
    minibert.train("classify", **common_flags | flags)
    messages = capsys.readouterr().err
    assert messages.count("Stopping early") == messages.count("for every validation row of mood") == 2
