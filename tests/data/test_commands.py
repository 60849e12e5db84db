"""The reading options reach the commands, and a run of format 1 reads its files as it did."""

import json
from pathlib import Path

import datasets

import minibert
from minibert.data.boundary_documents import read_boundary_documents
from minibert.data.labels import LabelEncoder, read_labelled_rows
from minibert.data.sources import resolve_sources
from minibert.settings.schema import InputSettings
from tests.data.support import read_cells, read_texts, write_source
from tests.support import SENTENCES, run_cli_capturing_output


def test_tagger_evaluates_with_the_column_and_names_that_it_trained_with(base_model_directory, capsys):
    sentences = ["".join(f"{word} {int(word == 'cat')} X\n" for word in text.split()) for text in SENTENCES[:10]]
    write_source("words.txt", "\n".join(sentences))
    keywords = {"data": "words.txt", "label_column": 2, "labels": "O,B-PET", "steps": 1}
    result = minibert.train("tag", model=base_model_directory, **keywords)
    assert json.loads((result.folder / "config.json").read_text())["id2label"] == {"0": "O", "1": "B-PET"}
    assert set(minibert.evaluate(result, data="words.txt")["f1_by_class"]) == {"O", "B-PET"}
    write_source("new.jsonl", [{"speaker": "A", "tokens": ["a", "cat"]}])
    assert run_cli_capturing_output(capsys, "predict", result.folder, "--data", "new.jsonl", "--json")["speaker"] == "A"


def test_segmenter_validates_on_undivided_sentences(base_model_directory):
    write_source("sentences.txt", "\n".join(SENTENCES[:20]))
    assert "f1" in minibert.train("segment", model=base_model_directory, data="sentences.txt", steps=1).metrics


def test_legacy_reading_gives_the_rows_and_classes_of_the_first_release():
    def resolve_legacy_sources(name, content=None):
        if content:
            write_source(name, content)
        return resolve_sources(name, settings=InputSettings(legacy_reading=True))

    assert read_texts(*resolve_legacy_sources("numbered.txt", "1\ta\n2\tb\n")) == ["1\ta", "2\tb"]
    assert read_cells(*resolve_legacy_sources("a.tsv", 'text\tlabel\n"a\tup\nb"\t down\n')) == [["a\tup\nb", "down"]]
    assert len(read_boundary_documents(resolve_legacy_sources("lines.txt", "a\nb\nc\nd\n"), cut_undivided=True)) == 1
    rows = read_labelled_rows(resolve_legacy_sources("a.csv", "text,label\na,007\nb,-1\nc,2\n"), ["text"], ["label"])
    assert LabelEncoder.from_rows("label", rows, {}, rejects_ambiguous=False).names == ["-1", "2", "7"]
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["down", "up"]))
    datasets.Dataset.from_dict({"text": ["a"], "label": [1]}, features).to_parquet(Path("a.parquet"))
    assert read_labelled_rows(resolve_legacy_sources("a.parquet"), ["text"], ["label"])[0].labels == {"label": "1"}
