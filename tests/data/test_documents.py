"""Words and their labels from CoNLL-U, column files, spans, token lists and plain sentences."""

import json
from pathlib import Path

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics.sequence_labeling import get_entities

from minibert import UserError
from minibert.data.boundary_documents import read_boundary_documents
from minibert.data.conllu import read_conllu
from minibert.data.sources import Source
from minibert.data.tagged_documents import holds_words, read_tagged_documents
from minibert.data.words import TOKEN, WORD, tag_spans
from tests.data.support import format_conllu, read_texts, write_source

TREEBANK = format_conllu(
    "# sent_id = first",
    "# text = Zum Rhein!",
    "1-2 Zum",
    "1 Zu ADP APPR _ NER=O",
    "2 dem DET ART Case=Dat NER=O",
    "2.1 geht VERB",
    "3 Rhein PROPN NE Case=Dat NER=B-LOC|SpaceAfter=No|Name=B-RIVER",
    "4 ! PUNCT _ _ NER=O",
)


def read_tagged(source, **options):
    return [(document.words, document.labels) for document in read_tagged_documents([source], **options)]


def test_conllu_round_trips():
    content = TREEBANK + "# note\n1\t10 000\t10 000\tNUM\tN\tA=B\t0\troot\t0:root\tC=D\n\n"
    sentences = list(read_conllu(write_source("a.conllu", content)))
    assert "".join(sentence.serialize() for sentence in sentences) == content
    assert [sentence.text for sentence in sentences] == ["Zum Rhein!", "10 000"]
    assert (sentences[1].words[0].head, sentences[1].words[0].deprel) == ("0", "root")


def test_real_treebank_round_trips(real_data_directory):
    path = real_data_directory / "tagging/erzya_test.conllu"
    assert "".join(sentence.serialize() for sentence in read_conllu(Source(path, path.name))) == path.read_text()


def test_document_carries_multiword_tokens_and_spacing():
    (document,) = read_tagged_documents([write_source("a.conllu", TREEBANK)])
    assert (document.id, document.words) == ("first", ["Zu", "dem", "Rhein", "!"])
    assert document.multiword_tokens == [(0, 2, "Zum")]
    assert document.spaces_after == [False, True, False, True]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (None, ["ADP", "DET", "PROPN", "PUNCT"]),
        ("XPOS", ["APPR", "ART", "NE", None]),
        ("5", ["APPR", "ART", "NE", None]),
        ("feats", ["_", "Case=Dat", "Case=Dat", "_"]),
        ("NER", ["O", "O", "B-LOC", "O"]),
        ("name", ["O", "O", "B-RIVER", "O"]),
    ],
)
def test_label_column_selects_conllu_field(column, expected):
    assert read_tagged(write_source("a.conllu", TREEBANK, label_column=column))[0][1] == expected


def test_unknown_label_column_lists_the_choices():
    with pytest.raises(UserError, match="upos, xpos, feats, deprel, NER"):
        read_tagged(write_source("a.conllu", TREEBANK, label_column="entity"))


CONLL_2003 = "-DOCSTART- -X- -X- O\n\n# SYM O O\nUfa NNP B-NP B-LOC\n\nsnows VBZ B-VP O\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("two.txt", "# O\nUfa B-LOC\n\n\nsnows O"),
        ("crlf.txt", "\ufeff#  O \r\nUfa\tB-LOC\r\n \r\nsnows O\r\n"),
        ("eng.train", CONLL_2003),
        ("uner.iob2", "# sent_id = 1\n1\t#\tO\t-\t-\n2\tUfa\tB-LOC\t-\tann\n\n# text = snows\n1\tsnows\tO\t-\t-\n"),
        ("multi.conll", "# id 7f\tdomain=train\n# _ _ O\nUfa _ _ B-LOC\n\n# id 80\tdomain=train\nsnows _ _ O\n"),
        ("header.tsv", "token\ttag\n#\tO\nUfa\tB-LOC\n\nsnows\tO\n"),
    ],
)
def test_column_file_gives_sentences_with_last_tag_column(name, content):
    assert read_tagged(write_source(name, content)) == [(["#", "Ufa"], ["O", "B-LOC"]), (["snows"], ["O"])]


def test_label_column_selects_column_by_number_or_name():
    assert read_tagged(write_source("a.txt", CONLL_2003, label_column="2"))[0][1] == ["SYM", "NNP"]
    source = write_source("a.txt", CONLL_2003, label_column="chunk", columns=["word", "pos", "chunk", "ner"])
    assert read_tagged(source)[0][1] == ["O", "B-NP"]
    source = write_source("a.jsonl", [{"tokens": ["a"], "tags": ["O"], "chunks": ["B-NP"]}], label_column="chunks")
    assert read_tagged(source) == [(["a"], ["B-NP"])]


def test_column_file_line_without_tag_is_named():
    with pytest.raises(UserError, match=r"a\.txt, line 4: 1 columns"):
        read_tagged(write_source("a.txt", "a O\nb O\n\nc\nd O\n"))


def test_real_column_file_is_read_whole(real_data_directory):
    path = real_data_directory / "ner/wolof_train.txt"
    pairs = [f"{word} {tag}" for words, tags in read_tagged(Source(path, path.name)) for word, tag in zip(words, tags)]
    assert pairs == [line for line in path.read_text().split("\n") if line]


TEXT = "Ferries leave Nizhny Novgorod."
RESULT = {"from_name": "label", "type": "labels", "value": {"start": 14, "end": 29, "labels": ["LOC"]}}


@pytest.mark.parametrize(
    "row",
    [
        {"text": TEXT, "label": [[14, 29, "LOC"]]},
        {"text": TEXT, "entities": [{"id": 1, "start_offset": 13, "end_offset": 29, "label": "LOC"}]},
        {"text": TEXT, "label": [RESULT["value"] | {"text": "Nizhny Novgorod"}]},
        {"text": TEXT, "tokens": [{"text": "Ferries"}], "spans": [{"start": 14, "end": 29, "label": "LOC"}]},
        {"data": {"text": TEXT}, "annotations": [{"result": [RESULT]}, {"was_cancelled": True, "result": []}]},
    ],
)
def test_spans_become_tags(row):
    source = write_source("spans.json", json.dumps([row, {"text": "No names"}]))
    assert read_tagged(source) == [
        (WORD.findall(TEXT), ["O", "O", "B-LOC", "I-LOC", "O"]),
        (["No", "names"], ["O", "O"]),
    ]


def test_span_inside_word_splits_it_into_multiword_token():
    (document,) = read_tagged_documents([write_source("a.jsonl", [{"text": "Ufa's port", "label": [[0, 3, "LOC"]]}])])
    assert (document.words, document.labels) == (["Ufa", "'s", "port"], ["B-LOC", "O", "O"])
    assert document.multiword_tokens == [(0, 2, "Ufa's")]


@given(st.text("abӱ-.", min_size=8, max_size=20), st.sets(st.integers(0, 8), min_size=2))
def test_seqeval_recovers_the_spans_from_their_tags(text, edge_set):
    edges = sorted(edge_set)
    spans = [[start, end, "X"] for start, end in zip(edges[::2], edges[1::2])]
    tagged = tag_spans(text, spans, "row")
    entities = ["".join(tagged.words[first : last + 1]) for _, first, last in get_entities(tagged.tags)]
    assert entities == [text[start:end] for start, end, _ in spans]


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([[0, 7, "A"], [3, 13, "B"]], "overlap"),
        ([[14, 99, "A"]], "not within"),
        ([{"start": 1, "end": 8, "label": "A", "text": "Ferries"}], "covers 'erries '"),
        (["sport"], "is not a span"),
    ],
)
def test_invalid_spans_are_rejected(spans, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        read_tagged(write_source("a.jsonl", [{"text": TEXT, "label": spans}]))


def test_parquet_metadata_names_tags():
    tags = datasets.List(datasets.ClassLabel(names=["O", "B-LOC"]))
    features = datasets.Features(tokens=datasets.List(datasets.Value("string")), ner_tags=tags)
    datasets.Dataset.from_dict({"tokens": [["a", "b", "c"]], "ner_tags": [[1, 0, -1]]}, features).to_parquet(
        "a.parquet"
    )
    source = Source(Path("a.parquet"), "a.parquet")
    assert read_tagged(source)[0][1] == ["B-LOC", "O", None]
    assert read_tagged(source, known_names=["0", "1"])[0][1] == ["1", "0", None]


def test_labels_option_names_integer_tags():
    rows = [{"tokens": ["a", "b", "c", "d"], "tags": [2, 0, -1, "I-LOC"]}]
    names = {"": ["O", "I-LOC", "B-LOC"]}
    assert read_tagged(write_source("a.jsonl", rows, labels=names))[0][1] == ["B-LOC", "O", None, "I-LOC"]
    with pytest.raises(UserError, match=r"line 1: -1 may be a tag .* --labels"):
        read_tagged(write_source("a.jsonl", rows))
    with pytest.raises(UserError, match="line 1: the tag 2 is not among --labels"):
        read_tagged(write_source("a.jsonl", rows, labels={"": ["O", "I-LOC"]}))


@pytest.mark.parametrize("read_documents", [read_tagged_documents, read_boundary_documents])
def test_prediction_keeps_other_columns_and_blank_rows(read_documents):
    source = write_source("a.csv", 'author,tokens\nA,"[""hi""]"\n,\nB,"[""bye""]"\n')
    documents = read_documents([source], labelled=False)
    assert [(document.cells["author"], document.words) for document in documents] == [
        ("A", ["hi"]),
        ("", []),
        ("B", ["bye"]),
    ]


def test_undivided_sentences_are_cut_into_documents_for_training():
    source = write_source("a.txt", "".join(f"Sentence {index} ends.\n" for index in range(101)))
    (whole,) = read_boundary_documents([source])
    parts = read_boundary_documents([source], cut_undivided=True)
    assert len(parts) == 21 and all(part.labels[-1] == 1 for part in parts)
    assert [word for part in parts for word in part.words] == whole.words
    assert [label for part in parts for label in part.labels] == whole.labels
    assert len(read_boundary_documents([write_source("b.txt", "a\nb\nc\nd\n\ne\n")], cut_undivided=True)) == 2


@pytest.mark.parametrize("pattern", [TOKEN, WORD])
def test_soft_hyphen_does_not_split_a_word(pattern):
    assert pattern.findall("\xadri\xadver\xad bank\u2060s.") == ["ri\xadver", "bank\u2060s", "."]
    assert len(pattern.findall("river-\xadbank")) == len(pattern.findall("river-bank"))


def test_conllu_sentences_are_tokenized_as_raw_text_for_segmenting():
    documents = read_boundary_documents([write_source("a.conllu", f"{TREEBANK * 2}# newdoc id = b\n{TREEBANK}")])
    words = TOKEN.findall("Zum Rhein!")
    assert [(document.words, document.labels) for document in documents] == [
        (words * 2, [0, 0, 1] * 2),
        (words, [0, 0, 1]),
    ]


@pytest.mark.parametrize("words", [["it", "'s", '"', "a, b"], ["'", " ", "]"], ["one"], ["long"] * 40])
def test_lists_that_datasets_prints_into_a_csv_come_back_the_same(words):
    labels = list(range(len(words)))
    datasets.Dataset.from_dict({"tokens": [words], "labels": [labels]}).to_csv("rows.csv")
    (document,) = read_tagged_documents([Source(Path("rows.csv"), "rows.csv")])
    assert (document.words, document.labels) == (words, list(map(str, labels)))


def test_list_that_numpy_abbreviated_is_rejected():
    with pytest.raises(UserError, match="write them all"):
        read_tagged_documents([write_source("rows.csv", "tokens,labels\n['a' ... 'z'],[0 ... 1]\n")])


def test_tokens_and_tags_may_be_separated_by_spaces():
    source = write_source("rows.csv", "tokens,labels\n[ Oslo ] sleeps,O B-LOC O O\n")
    (document,) = read_tagged_documents([source])
    assert (document.words, document.labels) == (["[", "Oslo", "]", "sleeps"], ["O", "B-LOC", "O", "O"])


def test_rows_of_tokens_are_a_corpus():
    assert read_texts(write_source("rows.jsonl", [{"tokens": ["Oslo", "sleeps"], "labels": [1, 0]}])) == ["Oslo sleeps"]


def test_tsv_with_a_word_on_each_line_is_words_for_every_command():
    entities = write_source("entities.tsv", "Oslo\tB-LOC\nsleeps\tO\n\nWe\tO\nwalk\tO\n")
    assert read_texts(entities) == ["Oslo sleeps", "We walk"]
    assert holds_words(entities) and holds_words(write_source("pos.tsv", "Oslo\tPROPN\nsleeps\tVERB\n"))


def test_tsv_of_labelled_sentences_is_not_tagged_words():
    source = write_source("rows.tsv", "the soup was cold\tbad\nkind and quick staff\tgood\n")
    with pytest.raises(UserError, match="sentences where words are expected"):
        read_tagged_documents([source])
