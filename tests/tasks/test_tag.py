"""The tagger: training, pooling, entities, raw text and files."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import minibert
from minibert.data.sources import resolve_sources
from minibert.errors import UserError
from minibert.tasks.tag.reading import read_sentences
from tests.support import SENTENCES, TINY, make_model, run_cli_capturing_output, run_cli_expecting_error

TEXT = "the  cold cat, walking near a river"
NOUN_TYPES = {"cat": "PET", "dog": "PET", "bird": "PET", "river": "PLACE", "house": "PLACE"}


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_conllu(path, sentences):
    """Each line of a sentence is `ID FORM UPOS MISC`."""
    blocks = (["{}\t{}\t_\t{}\t_\t_\t_\t_\t_\t{}\n".format(*line.split()) for line in lines] for lines in sentences)
    Path(path).write_text("\n".join(map("".join, blocks)), "utf-8")
    return path


def make_entity_row(sentence):
    """An entity is a noun with the adjective before it."""
    words = sentence.split()
    tags = ["O"] * len(words)
    for index, word in enumerate(words):
        if word in NOUN_TYPES:
            tags[index - 1 : index + 1] = f"B-{NOUN_TYPES[word]}", f"I-{NOUN_TYPES[word]}"
    return {"tokens": words, "labels": tags}


@pytest.fixture(scope="module")
def entity_kwargs(tmp_path_factory, train_kwargs):
    path = write_rows(tmp_path_factory.mktemp("entities") / "entities.jsonl", map(make_entity_row, SENTENCES))
    return train_kwargs["tag"] | {"data": path, "steps": 150, "eval_every": 150, "save_every": 150}


@pytest.fixture(scope="module")
def result(tmp_path_factory, entity_kwargs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("matplotlib.figure.Figure.savefig", lambda figure, path, **options: Path(path).touch())
        return minibert.train(**entity_kwargs, out=tmp_path_factory.mktemp("tagger"))


@pytest.fixture(scope="module")
def tagger(result):
    return minibert.load(result)


def test_tagger_learns_and_reports_each_type(result):
    assert result.metrics["entity_f1"] > 0.9
    assert result.metrics["accuracy"] > 0.9
    assert set(result.metrics["entities_by_type"]) == {"PET", "PLACE"}
    confusion = result.metrics["confusion"]
    assert {tag: sum(row.values()) for tag, row in confusion.items()} == result.metrics["support_by_class"]


@pytest.mark.parametrize("pooling", ["first", "mean"])
def test_word_logits_match_transformers(train_kwargs, pooling):
    tagger = minibert.load(minibert.train(**train_kwargs["tag"] | {"steps": 1}, word_pooling=pooling))
    reference = transformers.AutoModelForTokenClassification.from_pretrained(tagger.source)
    logits = reference(torch.tensor([tagger.tokenizer.encode("cats walking near").ids])).logits[0].detach()
    expected = [pieces.mean(0) if pooling == "mean" else pieces[0] for pieces in logits[1:-1].split([2, 2, 1])]
    np.testing.assert_allclose(tagger.compute_word_logits([["cats", "walking", "near"]])[0], expected, atol=1e-4)


def test_every_word_is_tagged_at_its_offsets(tagger):
    assert [TEXT[word.start : word.end] for word in tagger.tag(TEXT)] == TEXT.replace(",", " ,").split()
    assert len(tagger.tag(["cat", "\u200f", "نعم", ""])) == 4
    assert len(tagger.tag("walking " * 700)) == 700
    assert tagger.tag("") == []


def test_entities_have_text_offsets_and_scores(tagger, capsys):
    text = "the  cold  cat sees a warm river."
    entities = tagger.entities(text)
    assert [(e.text, e.label, e.start, e.end) for e in entities] == [
        ("cold  cat", "PET", 5, 14),
        ("warm river", "PLACE", 22, 32),
    ]
    probabilities = torch.tensor(tagger.compute_word_logits([[w.word for w in tagger.tag(text)]])[0]).softmax(1).amax(1)
    assert entities[0].score == pytest.approx(probabilities[1:3].mean().item())
    assert [entity.text for entity in tagger.entities(text[:-1].split())] == ["cold cat", "warm river"]
    record = run_cli_capturing_output(capsys, "predict", tagger.source, text, "--json")
    assert record["entities"] == [entity.to_dict() for entity in entities]


def test_tagger_from_elsewhere_matches_pipeline_and_has_no_entities(tmp_path):
    directory = make_model(tmp_path / "other", "BertForTokenClassification", id2label={0: "x", 1: "y", 2: "z"})
    text = "the cats sees a walking dog"
    pieces = transformers.pipeline("token-classification", str(directory), aggregation_strategy="none")(text)
    expected = [(piece["entity"], piece["start"]) for piece in pieces if not piece["word"].startswith("##")]
    tagger = minibert.load(directory)
    assert [(word.label, word.start) for word in tagger.tag(text)] == expected
    with pytest.raises(UserError, match="mark no spans"):
        tagger.entities(text)


def test_continued_tagger_keeps_shared_classes(result, entity_kwargs):
    rows = [*map(make_entity_row, SENTENCES), {"tokens": ["walk"], "labels": ["B-ACT"]}]
    changes = {"model": result.folder, "data": write_rows("more.jsonl", rows), "steps": 1, "lr": 1e-9}
    continued = minibert.train(**entity_kwargs | changes, seed=7, eval_data=result.folder / "cache/held_out.jsonl")
    assert continued.metrics["entity_f1"] == result.metrics["entity_f1"]


def test_default_pooling_is_mean_unless_a_kept_head_had_another(train_kwargs, tagger):
    kwargs = train_kwargs["tag"] | {"steps": 1}
    first = minibert.train(**kwargs, word_pooling="first", out="first")
    assert minibert.load(minibert.train(**kwargs | {"model": first.folder})).encoder.pooling == "first"
    assert tagger.encoder.pooling == "mean"


def test_overlap_with_eval_data_is_left_out(train_kwargs):
    path = write_rows("dev.jsonl", map(json.loads, train_kwargs["tag"]["data"].read_text().splitlines()[:9]))
    tagger = minibert.load(minibert.train(**train_kwargs["tag"] | {"steps": 1}, eval_data=path))
    assert tagger.metadata.counts["training sentences"] == len(SENTENCES) - 9


def test_tagger_that_predicts_one_tag_is_reported(train_kwargs, capsys):
    minibert.train(**train_kwargs["tag"] | {"steps": 3, "lr": 0.03})
    assert "predicts O for every validation word" in capsys.readouterr().err


@pytest.mark.parametrize("sentence_count", [2, 20])
def test_missing_letters_are_added(train_kwargs, sentence_count):
    rows = [
        {"tokens": ["ძაღლი", "ყეფს", str(number)], "labels": ["NOUN", "VERB", "NUM"]}
        for number in range(sentence_count)
    ]
    tagger = minibert.load(minibert.train(**train_kwargs["tag"] | {"data": write_rows("a.jsonl", rows), "steps": 1}))
    assert tagger.tokenizer.unk_id not in tagger.tokenizer.encode("ძაღლი ყეფს").ids


def test_raw_text_is_split_by_the_multiword_tokens_of_training(train_kwargs):
    lines = ["1 gehe VERB _", "2-3 zum _ _", "2 zu ADP _", "3 dem DET _"]
    path = write_conllu("de.conllu", ([*lines, f"4 {number} NUM _"] for number in range(9)))
    tagger = minibert.load(minibert.train(**train_kwargs["tag"] | {"data": path, "steps": 1}))
    assert [(word.word, word.start, word.end) for word in tagger.tag("gehe zum 3")] == [
        ("gehe", 0, 4),
        ("zu", 5, 8),
        ("dem", 5, 8),
        ("3", 9, 10),
    ]


def test_tagger_of_unspaced_words_asks_for_a_list(train_kwargs, capsys):
    lines = ["1 ໝາ NOUN SpaceAfter=No", "2 ນອນ VERB _"]
    path = write_conllu("lo.conllu", ([*lines, f"3 {number} NUM _"] for number in range(9)))
    directory = minibert.train(**train_kwargs["tag"] | {"data": path, "steps": 1}).folder
    assert "list of words" in run_cli_expecting_error(capsys, "predict", directory, "ໝານອນ")
    Path("lo.txt").write_text("1\nໝານອນ\n", "utf-8")
    assert "lo.txt, line 2" in run_cli_expecting_error(capsys, "predict", directory, "--data", "lo.txt")
    assert len(minibert.load(directory).tag(["ໝາ", "ນອນ"])) == 2


def test_predict_keeps_every_column_and_row(tagger, capsys):
    rows = [{"turn": 1, "tokens": ["a", "dog"]}, {"turn": None, "tokens": None}, {"turn": 3, "tokens": ["cat"]}]
    output = run_cli_capturing_output(capsys, "predict", tagger.source, "--data", write_rows("turns.jsonl", rows))
    records = list(map(json.loads, output.splitlines()))
    assert [{name: record[name] for name in rows[0]} for record in records] == rows
    assert [len(record.get("words", ())) for record in records] == [2, 0, 1]


def test_real_column_files_train_and_score(real_data_directory):
    train_path, dev_path = (real_data_directory / f"ner/wolof_{name}.txt" for name in ("train", "dev"))
    flags = {"steps": 400, "eval_every": 400, "lr": 3e-4}
    metrics = minibert.train("tag", model=TINY, data=train_path, eval_data=dev_path, **flags).metrics
    assert set(metrics["entities_by_type"]) == {"DATE", "LOC", "ORG", "PER"}
    assert metrics["entity_f1"] > 0.1


def test_real_tagger_from_elsewhere_finds_entities(real_data_directory):
    text = "Ships from the North Sea Oil Company sail to New Zealand."
    entities = minibert.load("dslim/bert-base-NER").entities(text)
    expected = transformers.pipeline("ner", "dslim/bert-base-NER", aggregation_strategy="first")(text)
    assert [(e.label, e.start, e.end, e.score) for e in entities] == [
        (e["entity_group"], e["start"], e["end"], pytest.approx(e["score"], abs=1e-2)) for e in expected
    ]
    assert len(entities) == 2


def test_list_of_sentences_is_not_tagged_as_words(train_kwargs):
    model = minibert.load(minibert.train(**train_kwargs["tag"] | {"steps": 1}))
    with pytest.raises(minibert.UserError, match="one at a time"):
        model.entities(["the cat sees a dog", "a dog sees"])
    assert [word.word for word in model.tag(["old cat", "sees"])] == ["old cat", "sees"]


@pytest.mark.parametrize(
    ("tags", "class_names", "expected"),
    [
        ("b-per i-per o", None, "B-per I-per O"),
        ("B-PER I-PER B-per B-PER O", None, "B-PER I-PER B-PER B-PER O"),
        ("b-per o B-LOC", ["B-PER", "O"], "B-PER O B-LOC"),
        ("Nc NC b o", None, "Nc NC b o"),
    ],
)
def test_only_span_tags_ignore_case(tags, class_names, expected):
    sources = resolve_sources(write_rows("tags.jsonl", [{"tokens": tags.split(), "labels": tags.split()}]))
    assert read_sentences(sources, class_names)[0].labels == expected.split()


def test_evaluation_data_without_any_known_tag_is_rejected(result):
    with pytest.raises(UserError, match=r"the model has none of them.*--labels"):
        minibert.evaluate(result, data=[{"tokens": ["the", "cat"], "labels": [0, 1]}])
