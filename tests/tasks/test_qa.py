"""Extractive question answering: files, windows, offsets, decoding and scores."""

import csv
import json
import re
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import torch
import transformers

import minibert
from minibert.data.rows import Row
from minibert.data.sources import resolve_sources
from minibert.tasks.qa.cleaning import clean_with_offsets
from minibert.tasks.qa.decoding import decode_answer
from minibert.tasks.qa.encoding import Context, Window
from minibert.tasks.qa.metrics import score_answer
from minibert.tasks.qa.model import AnswerRules
from minibert.tasks.qa.reading import DEFAULT_COLUMNS, Question, locate_answer, read_answers, read_questions
from minibert.tasks.qa.train import label_windows
from minibert.tokenizer.cleaning import Cleaner
from tests.support import SENTENCES, make_model, run_cli_capturing_output, run_cli_expecting_error

FILLERS = [text.replace(" кӱчык", "") for text in SENTENCES]
CONTEXT = "the old cat sees a green river , near a house ."
ANSWERED_CONTEXT = "the green river finds a warm house . 7 8 the cat ."


def make_paragraph(index):
    """The answer is "7 8" at some distance into the context. Every fourth context lacks it."""
    context = " ".join([*FILLERS[index : index + index % 3], "7 8" if index % 4 else "walk", FILLERS[-index]])
    answers = [{"text": "7 8", "answer_start": context.index("7")}] if index % 4 else []
    questions = [{"id": f"{index}{text}", "question": text, "answers": answers} for text in ("a ?", "the ?")]
    return {"context": context, "qas": questions}


@pytest.fixture(scope="module")
def squad_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("squad") / "squad.json"
    path.write_text(
        json.dumps({"version": "2", "data": [{"title": "t", "paragraphs": list(map(make_paragraph, range(40)))}]})
    )
    return path


@pytest.fixture(scope="module")
def trained(base_model_directory, squad_path, tmp_path_factory):
    flags = {"window": 24, "steps": 60, "batch_size": 16, "lr": 3e-3, "eval_share": 0.25, "clean": "arabic"}
    return minibert.train("qa", model=base_model_directory, data=squad_path, **flags, out=tmp_path_factory.mktemp("qa"))


def find_reference_answer(directory, question, context):
    """Return the offsets and the probability of transformers' best span of at most 30 tokens."""
    inputs = transformers.AutoTokenizer.from_pretrained(directory)(question, context, return_tensors="pt")
    model, loading = transformers.AutoModelForQuestionAnswering.from_pretrained(directory, output_loading_info=True)
    assert not loading["missing_keys"]
    outputs = model(**inputs)
    indices = [index for index, sequence in enumerate(inputs.sequence_ids()) if sequence == 1]
    starts, ends = (
        logits[0, [0, *indices]].detach().softmax(0)[1:] for logits in (outputs.start_logits, outputs.end_logits)
    )
    scores = starts.outer(ends).triu().tril(29)
    first, last = (inputs.token_to_chars(indices[index]) for index in divmod(int(scores.argmax()), len(indices)))
    return {
        "text": context[first.start : last.end],
        "start": first.start,
        "end": last.end,
        "score": float(scores.max()),
    }


def test_model_finds_answer_in_any_window_or_abstains(trained):
    assert trained.metrics["f1"] > 0.9
    assert trained.metrics["unanswerable_accuracy"] > 0.9
    model = minibert.load(trained)
    context = "www.example.org  \u200f" + " ".join(FILLERS[:9]) + "\u200b 7 \u200f 8 " + FILLERS[0]
    answer = model.answer("a ?", context)
    assert (answer.text, answer.start) == ("7 \u200f 8", context.index("7"))
    assert context[answer.start : answer.end] == answer.text
    assert model.answer("a ?", CONTEXT).text == model.answer("a ?", "").text == ""
    assert model.answer("a ?", CONTEXT, allow_empty=False).text


def test_validation_contexts_are_not_trained_on(trained, squad_path):
    rows = list(map(json.loads, (trained.folder / "cache/held_out.jsonl").read_text().splitlines()))
    contexts = {row["context"] for row in rows}
    questions = read_questions(resolve_sources(squad_path), DEFAULT_COLUMNS)
    assert 0 < len(rows) == sum(question.context in contexts for question in questions)


def test_predict_reads_arguments_nested_files_and_tables(trained, squad_path, capsys):
    assert run_cli_capturing_output(capsys, "predict", trained.folder, "a ?", ANSWERED_CONTEXT) == "7 8\n"
    run_cli_capturing_output(capsys, "predict", trained.folder, "--data", squad_path, "--out", "out.jsonl")
    records = list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
    assert [record["id"] for record in records[:3]] == ["0a ?", "0the ?", "1a ?"]
    assert records[2]["answer"]["text"] == "7 8"
    Path("new.csv").write_text(f"question,context\n,\na ?,{ANSWERED_CONTEXT}\n")
    rows = csv.DictReader(run_cli_capturing_output(capsys, "predict", trained.folder, "--data", "new.csv").splitlines())
    assert [(row["answer"], row["start"]) for row in rows] == [("", ""), ("7 8", "37")]


@pytest.mark.parametrize(("question", "context"), [(None, CONTEXT), ("a ?", ["cat"]), ("a ?", "ሰላም ዓለም")])
def test_unusable_input_raises_user_error(trained, question, context):
    with pytest.raises(minibert.UserError):
        minibert.load(trained).answer(question, context)


def test_saved_model_and_card_code_match_transformers(trained, monkeypatch):
    context = ANSWERED_CONTEXT
    expected = find_reference_answer(trained.folder, "a ?", context)
    assert minibert.load(trained).answer("a ?", context).to_dict() == pytest.approx(expected, abs=1e-5)
    monkeypatch.chdir(trained.folder)
    namespace = {}
    exec(re.findall(r"```python\n(.*?)```", Path("README.md").read_text("utf-8"), re.DOTALL)[1], namespace)
    assert namespace["predict"]("a ?", context) == expected["text"]


def test_external_checkpoint_matches_transformers_and_keeps_its_head(tmp_path, squad_path):
    directory = make_model(tmp_path / "external", "BertForQuestionAnswering")
    expected = pytest.approx(find_reference_answer(directory, "a cat ?", CONTEXT), abs=1e-5)
    assert minibert.load(directory).answer("a cat ?", CONTEXT).to_dict() == expected
    result = minibert.train("qa", model=directory, data=squad_path, steps=1, lr=1e-12, eval_share=0)
    assert find_reference_answer(result.folder, "a cat ?", CONTEXT) == expected


def test_distilbert_squad_matches_transformers(real_data_directory):
    name = "distilbert/distilbert-base-cased-distilled-squad"
    context = "The ferry was built in 1961. It crosses the lake twice a day, and carries up to forty bicycles."
    model = minibert.load(name)
    for question in ("When was the ferry built?", "How often does it cross?"):
        assert model.answer(question, context).to_dict() == pytest.approx(
            find_reference_answer(name, question, context), abs=1e-4
        )
    assert model.answer("When was the ferry built?", "Gulls nest on the pier. " * 150 + context).text == "1961"


def test_loss_matches_cross_entropy_of_transformers_logits(tmp_path):
    directory = make_model(tmp_path / "external", "BertForQuestionAnswering")
    rows = [
        {"question": "a ?", "context": CONTEXT, "answer": "green river"},
        {"question": "the cat ?", "context": "a dog", "answer": ""},
    ]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = minibert.train(
        "qa", model=directory, data="rows.jsonl", steps=1, eval_share=0, dropout=0, precision="fp32"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(directory)
    losses = []
    for row, labels in zip(rows, ([6, 7], [0, 0])):
        inputs = tokenizer(row["question"], row["context"], return_tensors="pt")
        indices = [0, *(index for index, sequence in enumerate(inputs.sequence_ids()) if sequence == 1)]
        logits = torch.cat(model(**inputs).to_tuple())[:, indices]
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(labels)).item())
    assert json.loads((result.folder / "log.jsonl").read_text())["loss"] == pytest.approx(np.mean(losses), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "a.json",
            '{"data": [{"paragraphs": [{"context": "x y x", "qas": [\n'
            '{"question": "q", "answers": [{"text": "x", "answer_start": 4}]}]}]}]}',
        ),
        ("a.jsonl", '{"question": "q", "context": "x y x", "answers": {"text": ["x"], "answer_start": [3]}}'),
        ("a.csv", "Question,Context,answer,answer_start\nq,x y x, x,4.0\n"),
        (
            "a.csv",
            "question,context,answers\nq,x y x,\"{'text': array(['x'], dtype=object), "
            "'answer_start': array([4], dtype=int32)}\"\n",
        ),
    ],
)
def test_formats_give_equal_questions(name, content):
    Path(name).write_text(content)
    (question,) = read_questions(resolve_sources(name), DEFAULT_COLUMNS)
    assert (question.text, question.context, question.answers, question.span) == ("q", "x y x", ["x"], (4, 5))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "q", "context": "x"}, "line 1: the question has no answers"),
        ({"question": "q", "context": "x", "answers": [{"start": 0}]}, "line 1: answers is malformed"),
        ({"question": "q", "context": " ", "answers": []}, "is empty"),
        ({"question": "q", "context": "x", "answers": []}, "only unanswerable"),
        ({"question": "q", "context": "x", "answer": "y"}, "line 1: the context does not contain 'y'"),
        ({"data": [{"paragraphs": [{"context": "x", "qas": 3}]}]}, "paragraphs[0]: qas must be a list"),
    ],
)
def test_malformed_question_names_its_location(base_model_directory, capsys, row, message):
    Path("rows.json").write_text(json.dumps(row))
    assert message in run_cli_expecting_error(
        capsys, "train", "qa", "--model", base_model_directory, "--data", "rows.json"
    )


PHRASES = st.lists(st.sampled_from(["The", "a", "an", "cat", "Cat,", "dog", "a-b", "!", "قط،", "the's", "\n"])).map(
    " ".join
)


def test_scores_match_torchmetrics():
    compute_squad = pytest.importorskip("torchmetrics.functional.text").squad

    @hypothesis.given(PHRASES, st.lists(PHRASES.map(lambda text: f"{text} cat"), max_size=3))
    def check_scores(prediction, answers):
        target = {"id": "0", "answers": {"text": answers or [""]}}
        expected = compute_squad({"id": "0", "prediction_text": prediction}, target)
        assert score_answer(prediction, answers) == pytest.approx(
            [float(expected[key]) / 100 for key in ("exact_match", "f1")]
        )

    check_scores()


@hypothesis.given(
    st.text("aoо ӧ\u0308и\u0306#_@😂\u200fـَأﻻ7", max_size=20),
    st.sampled_from(["arabic", "cyrillic", "masribert", [["^|(?<=a)", "-"]]]),
)
def test_cleaning_offsets_point_at_their_source(text, rules):
    text = f"{text} 59 {text}"
    cleaned, offsets = clean_with_offsets(Cleaner(rules), text)
    assert cleaned == Cleaner(rules)(text)
    assert len(offsets) == len(cleaned)
    assert offsets[cleaned.index("9")] == (text.index("9"), text.index("9") + 1)
    assert all(0 <= start <= end <= len(text) for start, end in offsets)


def make_context(text, pattern=r"\S+"):
    offsets = np.array([match.span() for match in re.finditer(pattern, text)])
    return Context(text, np.arange(len(offsets)), offsets)


def test_answer_longer_than_the_overlap_is_still_trained_on():
    context = make_context("a b c d e f")
    windows = [Window([], context, 0, 4), Window([], context, 3, 6)]
    assert label_windows(Question("", context.text, ["d"], (6, 7), ""), windows) == [(4, 4), (1, 1)]
    assert label_windows(Question("", context.text, ["c d e"], (4, 9), ""), windows) == [(3, 4), (0, 0)]


def test_expected_f1_prefers_the_span_that_most_candidates_overlap():
    windows = [Window([], make_context("a b c d e"), 0, 5)]
    log_probs = [np.log(np.array([[0, 0.4, 0, 0.3, 0.3, 0], [0, 0.4, 0, 0, 0.3, 0.3]]).T + 1e-9)]
    rules = AnswerRules(max_answer_tokens=3)
    assert decode_answer(windows, log_probs, rules, "most-probable").text == "a"
    assert decode_answer(windows, log_probs, rules, "expected-f1").text == "c d e"


def test_whole_word_answer_includes_the_marks_that_cleaning_removed():
    windows = [Window([], make_context("قلمٌ في", "[ء-ي]"), 0, 5)]
    log_probs = [np.log(np.array([[0, 0.3, 0.7, 0, 0, 0], [0, 0, 0.7, 0.3, 0, 0]]).T + 1e-9)]
    assert decode_answer(windows, log_probs, AnswerRules(), "most-probable").text == "ل"
    assert decode_answer(windows, log_probs, AnswerRules(whole_words=True), "most-probable").text == "قلمٌ"


@pytest.mark.parametrize(
    ("context", "answer", "stated_start", "expected"),
    [
        ("category of a cat", "cat", None, (14, 17)),
        ("category of a cat", "cat", 1, (0, 3)),
        ("two cats", "cat", None, (4, 7)),
        ("in Oslo", "oslo", None, (3, 7)),
        ("Oslo or oslo", "oslo", 0, (8, 12)),
        ("ni ile\u0301", "il\u00e9", 3, (3, 7)),
        ("in Oslo", "Bergen", 0, None),
    ],
)
def test_answer_is_located_as_a_whole_word_in_any_normalization(context, answer, stated_start, expected):
    assert locate_answer(context, answer, stated_start) == expected


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("['Bob' 'Ann']", ["Bob", "Ann"]),
        (r'{"text":["AC\/DC"],"answer_start":[0]}', ["AC/DC"]),
        ('[{"text":"Ann","answer_start":null}]', ["Ann"]),
        (1990.0, ["1990"]),
    ],
)
def test_answers_are_read_as_pandas_writes_them(cell, expected):
    assert [text for text, _ in read_answers(Row({"answers": cell}, "a.csv"))] == expected


def test_predict_marks_an_unreadable_context_and_writes_squad_2_as_a_table(trained, capsys):
    question = {"question": "the cat", "answers": [], "is_impossible": False}
    impossible = question | {"is_impossible": True, "plausible_answers": []}
    paragraphs = [{"context": "a dog", "qas": [question, impossible]}, {"context": "😀 😀", "qas": [question]}]
    Path("squad.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    run_cli_capturing_output(capsys, "predict", trained.folder, "--data", "squad.json", "--out", "answers.csv")
    rows = csv.DictReader(Path("answers.csv").read_text("utf-8-sig").splitlines())
    assert [row["answer"] == "[no known word]" for row in rows] == [False, False, True]
