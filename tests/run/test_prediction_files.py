"""`predict --output`, to a .csv or a .parquet file."""

import csv
import json
from datetime import date, datetime

import pyarrow.parquet as pq
import pytest

from burnish.data.table import SURVEYED_ROWS, Row
from burnish.run.prediction_files import write_table
from tests.training.runs import write_rows

FORMULAS = ["=1+1", "+1+cmd|' /C calc'!A0", "-2+3", "@SUM(A1)", "\t=1", " =1", "\uff1d1+1"]
HARMLESS = ["-1.5", "+3", "1e-3", "a=b", 'say "hi",\nthen go', "naïve 日本語", "007"]


@pytest.fixture
def predict(command, classifier_folder, tmp_path):
    def run(rows, name=None):
        write_rows(tmp_path / "rows.jsonl", rows)
        words = ["predict", "task=text-classification", f"model.name={classifier_folder}", "--input", "rows.jsonl"]
        outcome = command(*words, *["--output", name] * (name is not None))
        assert outcome.status == 0, outcome.err
        return [json.loads(line) for line in outcome.out.splitlines()] if name is None else tmp_path / name

    return run


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_table_has_the_inputs_columns_and_then_the_predictions(predict):
    rows = [{"id": 7, "text": "a good day", "label": "mine"}, {"id": 8, "text": "the cat", "label": None}]
    expected = [
        row | {"predicted_label": each["label"]} | {f"scores.{name}": score for name, score in each["scores"].items()}
        for row, each in zip(rows, predict(rows), strict=True)
    ]
    table = pq.read_table(predict(rows, "out/new.parquet")).to_pylist()
    assert [{name: row[name] for name in expected[0]} for row in table] == expected
    assert list(table[0])[:4] == ["id", "text", "label", "predicted_label"]
    as_text = [{name: "" if value is None else str(value) for name, value in row.items()} for row in table]
    assert read_csv(predict(rows, "new.CSV")) == as_text


def test_a_cell_that_a_spreadsheet_would_run_stays_text(predict):
    rows = [{"text": text, "=heading": 1} for text in FORMULAS + HARMLESS]
    written = read_csv(predict(rows, "new.csv"))
    assert [row["text"] for row in written] == [f"'{text}" for text in FORMULAS] + HARMLESS
    assert "'=heading" in written[0]
    assert pq.read_table(predict(rows, "new.parquet"))["text"].to_pylist() == FORMULAS + HARMLESS


def test_a_column_of_several_types_and_one_that_comes_late_are_kept(predict):
    rows = [{"text": "a", "note": 1}] * SURVEYED_ROWS + [{"text": "b", "note": {"by": "me"}, "late": [1, 2]}]
    table = pq.read_table(predict(rows, "new.parquet"))
    assert table["note"].to_pylist()[-2:] == ["1", '{"by": "me"}']
    assert table["late"].to_pylist()[-2:] == [None, [1, 2]]


def test_a_failed_prediction_keeps_the_earlier_table(command, classifier_folder, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"text": "a"}, {"text": None}])
    (tmp_path / "new.csv").write_text("earlier")
    words = ["task=text-classification", f"model.name={classifier_folder}", "--input", "rows.jsonl"]
    assert command("predict", *words, "--output", "new.csv").status == 2
    assert (tmp_path / "new.csv").read_text() == "earlier"


def test_a_time_among_dates_keeps_its_hour(tmp_path):
    rows = [(Row({"when": when}, "a row"), {}) for when in (date(2024, 1, 2), datetime(2024, 1, 3, 14, 30))]
    write_table(tmp_path / "new.parquet", ["when"], rows)
    assert pq.read_table(tmp_path / "new.parquet")["when"].to_pylist() == ["2024-01-02", "2024-01-03 14:30:00"]
