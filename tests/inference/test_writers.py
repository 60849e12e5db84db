"""Predictions as spreadsheets and Parquet files."""

from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest
from openpyxl.utils.escape import unescape

from minibert import UserError
from minibert.inference.writers import UNREADABLE, PredictionRecord, write_predictions
from tests.support import run_cli_expecting_error

ROWS = [
    {"id": 1, "text": "=1+1", "tags": None, "score": None},
    {"id": "b", "text": "bell\a _x0041_ кече", "tags": ["x", "y"], "score": 0.5},
    {"id": 3, "text": "#N/A", "tags": [], "score": 1.0},
]


def write_rows(rows, name):
    write_predictions((PredictionRecord(row, row, "") for row in rows), Path(name).suffix, Path(name), False)


def test_xlsx_keeps_text_as_text():
    write_rows(ROWS, "out.xlsx")
    header, *rows = openpyxl.load_workbook("out.xlsx").active.iter_rows()
    assert [cell.value for cell in header] == list(ROWS[0])
    assert [row[1].data_type for row in rows] == ["s"] * 3
    assert [unescape(row[1].value) for row in rows] == [row["text"] for row in ROWS]
    assert [row[3].value for row in rows] == [None, 0.5, 1]


def test_xlsx_rejects_a_cell_that_it_would_truncate():
    with pytest.raises(UserError, match="row 2 has a cell of over 32,767"):
        write_rows([{"text": "a" * 40_000}], "out.xlsx")
    assert not list(Path().iterdir())


def test_parquet_keeps_types_and_lists():
    write_rows(ROWS, "out.parquet")
    assert pyarrow.parquet.read_table("out.parquet").to_pylist() == [row | {"id": str(row["id"])} for row in ROWS]


def test_unreadable_row_does_not_turn_a_parquet_column_into_text():
    records = [PredictionRecord({}, {"embedding": value}, "") for value in ([0.5, 1.0], UNREADABLE)]
    write_predictions(records, ".parquet", Path("out.parquet"), False)
    expected = {"embedding": [[0.5, 1.0], None], "embedding_error": [None, UNREADABLE]}
    assert pyarrow.parquet.read_table("out.parquet").to_pydict() == expected


@pytest.mark.parametrize("name", ["out.conllu", "out.npy"])
def test_plain_text_is_not_written_under_another_format_suffix(base_model_directory, capsys, name):
    assert "writes no" in run_cli_expecting_error(capsys, "predict", base_model_directory, "a [MASK]", "--out", name)
    assert not Path(name).exists()


def test_xlsx_writes_as_text_the_numbers_that_it_would_change():
    write_rows([{"id": 1234567890123456789, "count": 10**15 - 1, "ratio": float("inf")}], "out.xlsx")
    _, row = openpyxl.load_workbook("out.xlsx").active.values
    assert row == ("1234567890123456789", 10**15 - 1, "inf")


def test_table_columns_match_whatever_their_case():
    write_rows([{"text": "a"}, {"Text": "b"}], "out.csv")
    assert Path("out.csv").read_text("utf-8-sig").split() == ["text", "a", "b"]
    with pytest.raises(UserError, match="the column Text is not in the first row"):
        write_rows([{"text": "a"}, {"text": "b", "Text": "c"}], "both.csv")
