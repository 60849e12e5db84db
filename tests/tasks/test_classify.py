"""Classifiers, the tables that they read, and word vectors."""

import csv
import json
import shutil
import struct
import tracemalloc
from itertools import pairwise
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
import transformers
from sklearn.metrics import accuracy_score, confusion_matrix, f1_score

import minibert
from minibert.data import labels
from minibert.data.sources import resolve_sources
from minibert.data.word_vectors import HEADER, MAGIC, WordVectors
from minibert.pretrained import Pretrained
from minibert.tasks.classify.model import CascadeClassifier, ClassifierMetadata, WordVectorInfo
from minibert.tasks.classify.targets import HeadMetadata
from tests.support import (
    SENTENCES,
    TINY,
    make_model,
    make_vectors,
    run_cli,
    run_cli_capturing_output,
    run_cli_expecting_error,
)


@pytest.fixture(scope="module")
def vectors(tmp_path_factory):
    path = tmp_path_factory.mktemp("ft") / "v.bin"
    return make_vectors(path, [*SENTENCES, "7aga gameda حلو جدا"], dim=8, bucket=500, minn=1), path


@pytest.fixture(scope="module")
def cascade(tmp_path_factory, train_kwargs, vectors):
    flags = {"steps": 120, "seed": 1, "eval_every": 40, "save_every": 99, "eval_share": 0.2, "fasttext": vectors[1]}
    return minibert.train(**train_kwargs["classify"] | flags, out=tmp_path_factory.mktemp("cascade"))


def test_cascade_learns_and_metrics_match_scikit_learn(cascade, sample_data):
    assert cascade.metrics["mean_macro_f1"] > 0.8
    rows = list(csv.DictReader(sample_data.table.open(encoding="utf-8")))
    rows = [row | {"mood": "sad"} if n % 3 == 0 else row for n, row in enumerate(rows)]
    Path("test.jsonl").write_text("\n".join(json.dumps({"text": row["text"], "mood": row["mood"]}) for row in rows))
    scores = minibert.evaluate(cascade, data="test.jsonl")
    true_labels = [row["mood"] for row in rows]
    predictions = [result["mood"].label for result in minibert.load(cascade).classify(row["text"] for row in rows)]
    mood = scores["mood"]
    assert set(scores) == {"mood", "mean_macro_f1", "intervals"}
    assert [mood["macro_f1"], mood["accuracy"]] == pytest.approx(
        [f1_score(true_labels, predictions, average="macro"), accuracy_score(true_labels, predictions)]
    )
    assert list(mood["f1_by_class"].values()) == pytest.approx(f1_score(true_labels, predictions, average=None))
    assert [[row.get(name, 0) for name in ("glad", "sad")] for row in mood["confusion"].values()] == confusion_matrix(
        true_labels, predictions
    ).tolist()
    assert not transformers.AutoModel.from_pretrained(cascade.folder, output_loading_info=True)[1]["missing_keys"]


def test_prediction_is_independent_of_batch(cascade):
    model = minibert.load(cascade)
    texts = ["", "cat", *SENTENCES[:5], "old dog " * 20]
    for text, batched_result in zip(texts, model.classify(texts)):
        assert model.classify([text])[0]["topic"].probabilities == pytest.approx(
            batched_result["topic"].probabilities, abs=1e-5
        )


def test_head_input_widths_match_published_architecture(tmp_path):
    pretrained = Pretrained.open(make_model(tmp_path, hidden=768, num_hidden_layers=1, intermediate_size=8))
    tasks = [HeadMetadata(name, list(name), True) for name in ("ab", "abc", "abcd")]
    model = CascadeClassifier(pretrained, ClassifierMetadata(tasks, WordVectorInfo("vectors", "", 300)))
    assert [head.in_features for head in model.heads] == [1792, 1794, 1797]


def test_word_vectors_get_latin_words_that_cleaning_removes(train_kwargs, vectors):
    model = minibert.load(
        minibert.train(
            **train_kwargs["classify"] | {"steps": 1, "eval_share": 0}, fasttext=vectors[1], clean="masribert"
        )
    )
    assert model.encoder.encode([["7aga gameda"]])[0][0].words == ["7aga", "gameda"]
    assert torch.equal(model.embed("7aga gameda"), model.embed("7aga wesha"))
    assert model.classify("7aga gameda") != model.classify("7aga wesha")


def test_moved_model_finds_word_vectors_or_names_flag(cascade, vectors, capsys):
    expected = minibert.load(cascade).classify(SENTENCES[:2])
    assert run_cli("publish", cascade.folder, "moved") == 0
    assert "--fasttext" in run_cli_expecting_error(capsys, "predict", "moved", "the cat")
    assert "other vectors" in run_cli_expecting_error(
        capsys, "predict", "moved", "the cat", "--fasttext", vectors[1].with_suffix(".vec")
    )
    assert minibert.load("moved", fasttext=vectors[1]).classify(SENTENCES[:2]) == expected
    shutil.copy(vectors[1], "moved")
    assert minibert.load("moved").classify(SENTENCES[:2]) == expected


def test_word_vectors_match_fasttext(vectors, hub):
    model, path = vectors
    hub.add("user/vectors", {"model.bin": path.read_bytes()})
    binary = WordVectors("user/vectors")
    text = WordVectors(path.with_suffix(".vec"))
    for word in ("cat", "حلو", "مشوفتهاش", "кӧргӧ", "7aga", "😂"):
        np.testing.assert_allclose(binary.get_vector(word), model[word], atol=1e-6)
        np.testing.assert_allclose(text.get_vector(word), model[word] * (word in model.words), atol=1e-6)


def test_published_bin_file_matches_its_vec_file(real_data_directory):
    binary, text = (
        WordVectors(real_data_directory / f"fasttext/crime-and-punishment.{suffix}") for suffix in ("bin", "vec")
    )
    assert len(text.word_positions) == 291
    for word in map(bytes.decode, text.word_positions):
        np.testing.assert_allclose(binary.get_vector(word), text.get_vector(word), atol=1e-4)


def test_large_vector_file_is_memory_mapped():
    with open("large.bin", "wb") as file:
        file.write(HEADER.pack(MAGIC, 12, 300, 5, 5, 5, 5, 1, 2, 1, 2_000_000, 3, 6, 100, 1e-4, 1, 1, 0, 9, -1))
        file.write(b"cat\0" + bytes(9) + struct.pack("<?2q", False, 2_000_001, 300))
        file.truncate(file.tell() + 2_000_001 * 1200)
    tracemalloc.start()
    large = WordVectors("large.bin")
    assert large.get_vector("dog").shape == (300,) and large.fingerprint
    assert tracemalloc.get_traced_memory()[1] < 5e6
    tracemalloc.stop()


def test_single_pair_task_matches_transformers(base_model_directory):
    rows = [{"a": a, "b": b, "label": n % 3} for n, (a, b) in enumerate(pairwise(SENTENCES))]
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = {"text_column": "a,b", "labels": "label=yes,no,maybe", "steps": 3, "lr": 1e-3}
    directory = minibert.train("classify", model=base_model_directory, data="pairs.jsonl", **flags).folder
    reference = transformers.pipeline("text-classification", str(directory), top_k=None)
    assert reference.model.config.id2label == {0: "yes", 1: "no", 2: "maybe"}
    expected = {
        result["label"]: result["score"] for result in reference([{"text": "the cat", "text_pair": "a dog"}])[0]
    }
    assert minibert.load(directory).classify([("the cat", "a dog")])[0]["label"].probabilities == pytest.approx(
        expected, abs=1e-5
    )


def test_external_classifier_matches_transformers(tmp_path):
    directory = make_model(tmp_path / "external", "BertForSequenceClassification", id2label={0: "x", 1: "y", 2: "z"})
    expected = {
        f["label"]: f["score"]
        for f in transformers.pipeline("text-classification", str(directory), top_k=None)(["the cat"])[0]
    }
    assert minibert.load(directory).classify(["the cat"])[0]["label"].probabilities == pytest.approx(expected, abs=1e-5)


EXPECTED_ROWS = [(("null",), {"label": "1"}), (("a, b",), {"label": "None"}), (("кече",), {"label": "0"})]


@pytest.mark.parametrize(
    "content",
    [
        'text,label\nnull,1\n"a, b",None\nкече,0\n',
        '\ufeffID, TEXT, LABEL\r\n1,null, 1 \r\n\r\n2,"a, b",None\r\n,,\r\n3,кече,0.0\r\n4,x,-100\r\n5,y,\r\n',
        "sep=;\ntext;label\nnull;1,0\na, b;None\nкече;0\n",
        "Survey, March\n\ntext\tlabel\nnull\t1.0\na, b\tNone\nкече\t0\n",
        "xlsx",
        "parquet",
    ],
)
def test_table_formats_give_equal_rows(content):
    path = Path("rows." + (content if content.isalpha() else "csv"))
    rows = [["null", 1.0], ["a, b", "None"], ["кече", 0]]
    if content == "xlsx":
        workbook = openpyxl.Workbook()
        for row in [["A title"], [], ["Text ", "Label"], *rows]:
            workbook.active.append(row)
        workbook.save(path)
    elif content == "parquet":
        pyarrow.parquet.write_table(
            pa.table({"text": [row[0] for row in rows], "label": [str(row[1]) for row in rows]}), path
        )
    else:
        path.write_bytes(content.encode())
    assert [
        (row.texts, row.labels) for row in labels.read_labelled_rows(resolve_sources(path), ["text"], ["label"])
    ] == EXPECTED_ROWS


def test_files_with_different_columns_and_spellings_train_together(base_model_directory, capsys):
    Path("a.csv").write_text(
        "text,mood\n" + "".join(f"cat {n},{['Sad', 'sad', 'glad', 'sad'][n % 4]}\n" for n in range(40))
    )
    Path("b.csv").write_text(
        "text,joke\n" + "".join(f"dog {n},{['TRUE', 'True', 'False'][n % 3]}\n" for n in range(30)) + "DOG  1,True\n"
    )
    flags = {"tasks": "joke,mood", "labels": "joke=literal,sarcastic", "batch_size": 1, "steps": 4, "eval_share": 0.2}
    directory = minibert.train("classify", model=base_model_directory, data=["a.csv", "b.csv"], **flags).folder
    assert "mood: glad 8, sad 24" in capsys.readouterr().err
    validation_texts = [
        " ".join(json.loads(line)["text"].lower().split()) for line in (directory / "cache/held_out.jsonl").open()
    ]
    assert validation_texts.count("dog 1") in (0, 2)
    assert all(line["loss"] > 0 for line in map(json.loads, (directory / "log.jsonl").open()) if "loss" in line)
    Path("test.csv").write_text("text,mood\ncat,sad\ncat,angry\n")
    assert "test.csv, line 3: 'angry'" in run_cli_expecting_error(capsys, "eval", directory, "--data", "test.csv")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'text,label\na,1\n"b,0\nc,1\nd,0\n', "rows.csv, line 3: a quote"),
        ("text,label\nкече,1\n".encode("cp1251"), "--encoding"),
        (b"tweet,label\na,1\n", "--text-column"),
        (b"text,mood\na,1\n", "--tasks"),
        (b"text,label\na,1\nb,1\n", "1 classes"),
        (b"text,label\na, b,1\n", "rows.csv, line 2"),
    ],
)
def test_malformed_table_raises_user_error(base_model_directory, capsys, content, message):
    Path("rows.csv").write_bytes(content)
    assert message in run_cli_expecting_error(
        capsys, "train", "classify", "--model", base_model_directory, "--data", "rows.csv"
    )
    assert not Path("runs").exists()


@pytest.mark.plots
def test_predict_keeps_input_rows_and_escapes_formulas(base_model_directory, capsys, monkeypatch):
    labels = ["$\\bad{$", "=a|b"]
    Path("rows.jsonl").write_text(
        "\n".join(json.dumps({"text": t, "label": labels[n % 2]}) for n, t in enumerate(SENTENCES))
    )
    directory = minibert.train("classify", model=base_model_directory, data="rows.jsonl", steps=1, max_length=12).folder
    assert "=a\\|b" in (directory / "README.md").read_text()
    monkeypatch.setattr("minibert.inference.predictor.CHUNK_SIZE", 2)
    Path("new.csv").write_text("id;Text;label\n-1;=1+1;x\n2;@cat;y\n3;;z\n4;dog;w\n5;a;v\n")
    run_cli_capturing_output(capsys, "predict", directory, "--data", "new.csv", "--out", "out.csv")
    rows = list(csv.reader(open("out.csv", encoding="utf-8-sig")))  # noqa: SIM115
    assert rows[0] == ["id", "Text", "label", "label_predicted", "label_probability"]
    assert [row[:3] for row in rows[1:4]] == [["-1", "'=1+1", "x"], ["2", "'@cat", "y"], ["3", "", "z"]]
    assert len(rows) == 6
    assert {row[3] for row in rows[1:] if row[1]} <= {labels[0], "'" + labels[1]}
    assert "exists" in run_cli_expecting_error(capsys, "predict", directory, "--data", "new.csv", "--out", "out.csv")


def test_masrihead_recipe_runs(real_data_directory):
    files = [real_data_directory / "arabic/arsarcasm_train.csv", real_data_directory / "arabic/emotion_train.csv"]
    flags = {
        "model": TINY,
        "fasttext": real_data_directory / "fasttext/crime-and-punishment.bin",
        "steps": 2,
        "eval_sample": 60,
    }
    result = minibert.train("classify", recipe="masrihead", data=files, text_column="tweet", **flags)
    assert list(result.metrics) == ["sarcasm", "sentiment", "emotion", "mean_macro_f1", "intervals"]
    assert list(minibert.load(result).classify(["7aga gameda"])[0]["sarcasm"].probabilities) == ["literal", "sarcastic"]


@pytest.mark.parametrize("label", ["#REF!", "NaN", "sad."])
def test_malformed_label_raises_user_error(base_model_directory, capsys, label):
    Path("rows.csv").write_text(f"text,label\na,0\nb,1\nc,sad\nd,{label}\n")
    assert "rows.csv, line 5" in run_cli_expecting_error(
        capsys, "train", "classify", "--model", base_model_directory, "--data", "rows.csv"
    )


def test_missing_emoji_are_added_to_vocabulary(base_model_directory):
    rows = [f"{text} {emoji},{label}" for text in SENTENCES[:40] for emoji, label in (("😂", "glad"), ("💔", "sad"))]
    Path("rows.csv").write_text("\n".join(["text,label", *(row.replace(",", " ", row.count(",") - 1) for row in rows)]))
    flags = {"model": base_model_directory, "data": "rows.csv", "steps": 1, "eval_share": 0, "overwrite": True}
    for keep_vocab in (False, True):
        result = minibert.train("classify", **flags, keep_vocab=keep_vocab)
        glad, sad = minibert.load(result).embed(["cat 😂", "cat 💔"])
        assert transformers.AutoTokenizer.from_pretrained(result.folder).tokenize("😂") == [
            "[UNK]" if keep_vocab else "😂"
        ]
        assert glad.allclose(sad) == keep_vocab


def test_predict_output_lines_up_with_blank_rows(cascade, capsys):
    Path("new.csv").write_text('text\nold cat\n""\ntext\n\ncold dog\n')
    run_cli_capturing_output(capsys, "predict", cascade.folder, "--data", "new.csv", "--out", "out.csv")
    rows = list(csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines()))
    assert [row["text"] for row in rows] == ["old cat", "", "text", "", "cold dog"]
    assert [bool(row["mood"]) for row in rows] == [True, False, True, False, True]


@pytest.mark.parametrize("texts", [None, [None], [float("nan")], [("cat", None)], [("cat", "dog")], [()]])
def test_input_that_is_not_one_text_raises_user_error(cascade, texts):
    with pytest.raises(minibert.UserError):
        minibert.load(cascade).classify(texts)


def test_text_without_known_token_is_rejected_or_marked(cascade, capsys):
    with pytest.raises(minibert.UserError, match="knows no word"):
        minibert.load(cascade).classify(["cat", "ሰላም ዓለም !"])
    assert "knows no word" in run_cli_expecting_error(capsys, "predict", cascade.folder, "ሰላም")
    Path("unknown.csv").write_text("text,mood\nሰላም,sad\nዓለም,glad\n", "utf-8")
    assert "knows no word" in run_cli_expecting_error(capsys, "eval", cascade.folder, "--data", "unknown.csv")
    Path("mixed.csv").write_text("text,mood\nሰላም,sad\ncat ዓለም,glad\n", "utf-8")
    for command in ("eval", "predict"):
        assert run_cli(command, cascade.folder, "--data", "mixed.csv") == 0
        output = capsys.readouterr()
        assert "The vocabulary cannot read 2 words in 2 texts; 1 had no known word" in output.err
    assert ["[no known word]" in line for line in output.out.splitlines()] == [False, True, False]


@pytest.mark.plots
def test_class_and_task_named_confusion_are_reported(base_model_directory, capsys):
    rows = [f"cat {n},{['confusion', 'joy'][n % 2]}" for n in range(20)]
    Path("rows.csv").write_text("\n".join(["text,confusion", *rows]))
    result = minibert.train("classify", model=base_model_directory, data="rows.csv", tasks="confusion", steps=1)
    assert list(result.metrics["confusion"]["f1_by_class"]) == ["confusion", "joy"]
    lines = [line.split() for line in run_cli_capturing_output(capsys, "eval", result.folder).splitlines()]
    assert ["confusion", "macro_f1"] in [line[:2] for line in lines]
    assert (
        sum(line[:1] == ["confusion"] and line[-1].isdecimal() for line in lines) == 2
    )  # its scores and its matrix row


def test_continued_cascade_keeps_its_word_vector_encoder(cascade, train_kwargs, vectors):
    flags = {"model": cascade.folder, "tasks": "topic", "steps": 1, "lr": 1e-12, "seed": 5, "fasttext": vectors[1]}
    result = minibert.train(**train_kwargs["classify"] | flags)
    actual, expected = (minibert.load(model).classify(SENTENCES[0])[0]["topic"] for model in (result, cascade))
    assert actual.probabilities == pytest.approx(expected.probabilities, abs=1e-4)
