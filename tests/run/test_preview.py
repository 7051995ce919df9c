"""The starting model's texts beside the tuned one's."""

import html
import json

import pytest

import burnish
from burnish.tasks.generating import Completer
from tests import tiny
from tests.training.runs import PAIRS, on_own_rows, text_recipe

ROWS = PAIRS[2:]


def completions(source):
    rows = [{"prompt": row["prompt"]} for row in ROWS]
    return [each["completion"] for each in burnish.predict(source, input=rows)]


def previewed(run):
    sides = json.loads((run / "report.preview.json").read_text(encoding="utf-8"))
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
    (run / "report.preview.json").write_text("{")
    assert "Perplexity" in burnish.report(run).read_text(encoding="utf-8")


def test_a_run_with_no_room_to_write_still_trains(recipe, tmp_path):
    keys = {"model.name": tiny.write_t5(tmp_path / "t5"), "data.max_length": 32, "decode.max_new_tokens": 48}
    run = burnish.train(recipe | keys).folder
    assert (run / "model" / "config.json").exists() and not (run / "report.preview.json").exists()


def test_running_out_of_memory_for_it_is_only_a_warning(recipe, monkeypatch, caplog):
    def exhausted(*_, **__):
        raise RuntimeError("RESOURCE_EXHAUSTED")

    monkeypatch.setattr(Completer, "complete", exhausted)
    assert burnish.train(recipe).metrics["step"] == 3
    assert "too little memory" in caplog.text
