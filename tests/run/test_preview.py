"""The starting model's texts beside the tuned one's."""

import html
import json

import pytest

import burnish
from tests.training.runs import PAIRS, on_own_rows, text_recipe

ROWS = PAIRS[2:]


def completions(source):
    rows = [{"prompt": row["prompt"]} for row in ROWS]
    return [each["completion"] for each in burnish.predict(source, input=rows)]


def previewed(run):
    sides = json.loads((run / "preview.json").read_text(encoding="utf-8"))
    return [[sample["completion"] for sample in sides[side]] for side in ("before", "after")]


@pytest.fixture
def recipe(tmp_path):
    return on_own_rows(text_recipe(tmp_path, ROWS)) | {"optimizer.learning_rate": 0.05, "train.steps": 3}


def test_the_report_has_what_the_model_wrote_before_and_after_and_a_longer_run_keeps_the_first(recipe):
    run = burnish.train(recipe).folder
    before, after = previewed(run)
    assert [before, after] == [completions(recipe), completions(run)] and before != after
    page = html.unescape((run / "report.html").read_text(encoding="utf-8"))
    assert all(text in page for text in before + after if text.isprintable())

    burnish.train(recipe | {"train.steps": 12}, resume=True)
    assert previewed(run) == [before, completions(run)] != [before, after]


def test_a_damaged_preview_costs_only_its_part_of_the_report(recipe):
    run = burnish.train(recipe).folder
    (run / "preview.json").write_text("{")
    assert "Perplexity" in burnish.report(run).read_text(encoding="utf-8")
