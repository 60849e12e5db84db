"""Tables and corpora in each format give the rows and texts that were written."""

import bz2
import csv
import gzip
import io
import json
import lzma
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from minibert import UserError
from minibert.data.boundary_documents import read_boundary_documents
from minibert.data.labels import LabelEncoder, read_labelled_rows
from minibert.data.sources import DECOMPRESSION_MODULES, ReadOptions, Source, import_dependency
from minibert.data.tagged_documents import read_tagged_documents
from tests.data.support import format_conllu, read_cells, read_texts, write_source

property_test = settings(suppress_health_check=list(HealthCheck))
LABELS = st.sampled_from(["up", "down"])


def compress_zstd(content):
    return import_dependency(DECOMPRESSION_MODULES[".zst"], None).compress(content)


def format_table(rows, **options):
    output = io.StringIO()
    csv.writer(output, **options).writerows(rows)
    return output.getvalue()


@property_test
@given(
    rows=st.lists(st.tuples(st.text('ab ",;\n\t|ӱ', max_size=8), LABELS).map(list), min_size=1, max_size=6),
    delimiter=st.sampled_from(",;|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_rows_from_csv_writer_round_trip(rows, delimiter, quoting):
    content = format_table([["text", "label"], *rows], delimiter=delimiter, quoting=quoting)
    assert read_cells(write_source("rows.csv", content)) == rows


# A cell with both a tab and a line break can look exactly like two rows that were joined with tabs.
@property_test
@given(
    rows=st.lists(st.tuples(st.text('ab ",\n', max_size=8) | st.text('ab "\t', max_size=8), LABELS), min_size=1),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    step=st.sampled_from([1, -1]),
)
def test_rows_from_tsv_writer_round_trip(rows, quoting, step):
    table = [list(row[::step]) for row in [("text", "label"), *rows]]
    assert read_cells(write_source("rows.tsv", format_table(table, delimiter="\t", quoting=quoting))) == table[1:]


@property_test
@given(st.lists(st.tuples(st.text('ab ",', max_size=8), LABELS).map(list), min_size=1, max_size=6))
def test_rows_joined_with_tabs_round_trip(rows):
    content = "".join("\t".join(row) + "\n" for row in [["text", "label"], *rows])
    assert read_cells(write_source("rows.tsv", content, quotes="text")) == rows
    try:
        detected = read_cells(write_source("rows.tsv", content))
    except UserError as error:
        assert "--quotes text" in str(error) and '""' in content
        return
    # Detection never merges rows, and changes a cell only if a CSV writer would have written it so.
    for (text, _), (cell, _) in zip(rows, detected, strict=True):
        assert text in (cell, format_table([[cell]], quoting=csv.QUOTE_ALL).rstrip("\r\n"))


@property_test
@given(st.lists(st.text('ab ",;\n', max_size=8) | st.just("text"), min_size=1, max_size=6))
def test_one_column_from_csv_writer_round_trips_for_prediction(texts):
    source = write_source("rows.csv", format_table([[text] for text in ["text", *texts]]))
    assert read_cells(source, keep_blank=True) == [[text] for text in texts]


FRAGMENTS = ["text", "label", "tokens", "1", "1-2", "-1", "O", "B-X", "# ", "-DOCSTART-", "sep=", *'\t\t\n\n ,;"[]{}:=']


@pytest.mark.parametrize("suffix", [".txt", ".csv", ".tsv", ".json", ".conllu", ".iob2"])
@property_test
@given(
    start=st.sampled_from(["", "text\tlabel\n", "text,label\n", "tokens\tlabels\n", '{"text": "a b", "label": ']),
    fragments=st.lists(st.sampled_from(FRAGMENTS), max_size=25),
    options=st.sampled_from([{}, {"columns": ["text", "label"]}, {"columns": ["text"]}, {"label_column": "2"}]),
)
def test_any_text_gives_rows_or_user_error(suffix, start, fragments, options):
    source = write_source("file" + suffix, start + "".join(fragments), **options)
    for read in (
        lambda: read_cells(source, keep_blank=True),
        lambda: read_texts(source),
        lambda: LabelEncoder.from_rows("label", read_labelled_rows([source], ["text"], ["label"]), {}),
        lambda: read_tagged_documents([source]),
        lambda: read_boundary_documents([source], cut_undivided=True),
    ):
        with suppress(UserError):
            read()


@pytest.mark.parametrize(
    "texts",
    [
        ['"Worst trip', "kind driver", 'a pipe of 2"', "late"],
        ['"Stop," he shouted', "late"],
        ['"Quoted title"', "late"],
        ["late"] * 60 + ['"never closed', "early"],
    ],
)
def test_quotes_in_tab_joined_file_are_text(texts):
    source = write_source("rows.tsv", "text\tlabel\n" + "".join(f"{text}\tup\n" for text in texts))
    assert read_cells(source) == [[text, "up"] for text in texts]


def test_tsv_quoted_by_spreadsheet_is_unquoted():
    assert read_cells(write_source("a.tsv", 'text\tlabel\n"cold, wet"\tup\ndry\tup\n'))[0] == ["cold, wet", "up"]
    assert read_cells(write_source("b.tsv", 'text\tlabel\n"a\nb"\tup\nc 2" d\tup\n')) == [
        ["a\nb", "up"],
        ['c 2" d', "up"],
    ]


def test_ambiguous_tsv_names_line_and_flag():
    content = 'text\nfirst\n"second\nthird"\n'
    with pytest.raises(UserError, match=r"line 3: .*--quotes text"):
        read_cells(write_source("rows.tsv", content))
    assert len(read_cells(write_source("rows.tsv", content, quotes="text"))) == 3
    assert len(read_cells(write_source("rows.tsv", content, quotes="csv"))) == 2


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", ";"), ("a.txt", "\t")])
def test_columns_option_names_headerless_table(name, delimiter):
    content = f"slow, dirty train{delimiter}down\nnew seats{delimiter}up\n"
    for header in ("", f"Text{delimiter}Label\n"):
        source = write_source(name, header + content, columns=["text", "label"])
        assert read_cells(source) == [["slow, dirty train", "down"], ["new seats", "up"]]


def test_headerless_table_error_suggests_columns():
    with pytest.raises(UserError, match="--columns text,label"):
        read_cells(write_source("rows.tsv", "slow train\tdown\n"))


def test_one_column_csv_is_not_split():
    texts = ["Салам, кузе илет", "plain", "more, text", "a; b"]
    assert read_texts(write_source("rows.csv", "\n".join(["text", *texts]))) == texts


def test_prediction_keeps_blank_rows_and_repeated_headers():
    source = write_source("rows.csv", "id,text\n1,a\n,\n\nid,text\n2,b\n\n\n")
    assert read_cells(source) == [["1", "a"], ["2", "b"]]
    assert read_cells(source, keep_blank=True) == [["1", "a"], ["", ""], [None, None], ["id", "text"], ["2", "b"]]


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [(".gz", gzip.compress), (".bz2", bz2.compress), (".xz", lzma.compress), (".zst", compress_zstd)],
)
def test_compressed_file_is_read_and_truncation_is_rejected(suffix, compress):
    content = compress(b"text,label\nrain,down\n") + compress(b"sun,up\n")
    assert read_cells(write_source("rows.csv" + suffix, content)) == [["rain", "down"], ["sun", "up"]]
    for corrupt in (content[:-5], b"not compressed"):
        with pytest.raises(UserError, match="truncated or corrupt"):
            read_cells(write_source("rows.csv" + suffix, corrupt))


ROWS = [{"text": "rain", "label": "down"}, {"text": "sun", "label": "up"}]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        json.dumps({"version": 1, "data": ROWS}),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        "\n\n".join(map(json.dumps, ROWS)),
    ],
)
def test_json_layouts_give_the_same_rows(content):
    assert read_cells(write_source("rows.json", content)) == [["rain", "down"], ["sun", "up"]]


def test_json_errors_name_the_line():
    with pytest.raises(UserError, match="line 3: not valid JSON"):
        read_cells(write_source("rows.json", '[\n{"text": "a"},\n{"text": b}\n]'))
    with pytest.raises(UserError, match="line 2: not valid JSON"):
        read_cells(write_source("rows.jsonl", '{"text": "a"}\n{"text": "b"\n{"text": "c"}\n'))


def test_workbook_gives_clean_text_of_visible_sheets_and_names_them(capsys):
    workbook = openpyxl.Workbook()
    workbook.active.title = "May"
    sheets = {"May": ["text", "one_x000D_\ntwo", None, "three"], "Draft": ["text", "secret"], "Notes": ["memo", "x"]}
    for title, cells in sheets.items():
        sheet = workbook[title] if title == "May" else workbook.create_sheet(title)
        for cell in cells:
            sheet.append([cell])
    workbook["Draft"].sheet_state = "hidden"
    workbook.save("book.xlsx")
    source = Source(Path("book.xlsx"), "book.xlsx")
    assert read_cells(source) == [["one\ntwo"], ["three"]]
    assert capsys.readouterr().err.splitlines() == [
        "book.xlsx: reading sheet May.",
        "  Skipped (hidden sheet): Draft.",
        "  Skipped (no column text): Notes.",
    ]
    assert read_cells(source, keep_blank=True) == [["one\ntwo"], [None], ["three"]]


CONLLU = format_conllu("# text = Snow & ice.", "1 Snow", "2 &", "3 ice", "4 .", "", "1-2 Im", "1 In", "2 dem", "3 Wald")
ARTICLE = '<doc id="7" url="?curid=7" title="A &amp; B">\nA &amp; B\n\nSnow &amp; ice.\nIm Wald\n\n</doc>\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("treebank.conllu", CONLLU),
        ("treebank.txt", CONLLU),
        ("mhr_news-sentences.txt", "1\tSnow & ice.\n2\tIm Wald\n"),
        ("AA/wiki_00", ARTICLE),
        (
            "AA/wiki_01",
            '{"id": "7", "title": "A", "text": "Snow & ice."}\n{"id": "8", "title": "B", "text": "Im Wald"}',
        ),
        ("names.txt", "Snow O\n& O\nice. O\n\nIm O\nWald B-LOC\n"),
    ],
)
def test_annotated_corpus_gives_sentences_alone(name, content):
    source = write_source(name, content)
    assert read_texts(source) == ["Snow & ice.", "Im Wald"]
    assert [cells[-1] for cells in read_cells(source)] == ["Snow & ice.", "Im Wald"]
    assert read_texts(replace(source, options=ReadOptions(format="text")))[0] == content.splitlines()[0]


def test_plain_text_is_not_mistaken_for_another_format():
    texts = ["1990\twas a cold year", "Plan B", "# not a comment"]
    assert read_texts(write_source("plain.txt", "\n".join(texts))) == texts


def test_line_over_limit_is_rejected(monkeypatch):
    monkeypatch.setattr("minibert.data.lines.MAX_LINE_LENGTH", 1000)
    with pytest.raises(UserError, match="line 2: over 1,000 characters"):
        read_cells(write_source("table.csv", "text,mood\n" + "a" * 2000))
