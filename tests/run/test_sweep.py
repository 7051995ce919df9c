import json
import signal
import subprocess
import sys
import time

import pytest

import burnish
from burnish.recipe.keys import parse_alternatives
from tests.training.runs import PAIRS, log_of, on_own_rows, snapshot, text_recipe, words

RATE = "optimizer.learning_rate"


@pytest.fixture
def recipe(tmp_path):
    return on_own_rows(text_recipe(tmp_path)) | {"train.steps": 2, "out": tmp_path / "sweep"}


def test_each_run_is_what_it_would_be_alone_and_the_best_is_named(recipe, tmp_path):
    found = burnish.sweep(recipe, over={RATE: [1e-5, 1e-2, 1e-3]})
    assert found.metric == "eval/loss"
    assert [trial.score for trial in found.trials] == [log_of(trial.folder)[-1]["eval/loss"] for trial in found.trials]
    assert found.best.keys == {RATE: 1e-2}
    assert all(trial.folder.name in found.report.read_text(encoding="utf-8") for trial in found.trials)

    alone = burnish.train(recipe | {RATE: 1e-3, "out": tmp_path / "alone"}).folder
    assert log_of(alone) == log_of(found.trials[2].folder)


def test_another_rate_compiles_only_the_optimizer(recipe, compilations):
    burnish.sweep(recipe, over={RATE: [1e-5]})
    compilations.clear()
    burnish.sweep(recipe, over={RATE: [1e-5, 3e-3]})
    assert compilations == ["jit(_apply)"]


def test_a_failed_run_does_not_end_it_and_stands_in_the_table(command, recipe):
    outcome = command("sweep", *words(recipe), "--over", f"{RATE}=-1,0.01", "--over", "seed=0,1")
    heading, *rows, best, report = outcome.out.splitlines()
    assert outcome.status == 0
    assert heading.split() == [RATE, "seed", "eval/loss"]
    assert [row.split()[:2] for row in rows] == [["-1", "0"], ["-1", "1"], ["0.01", "0"], ["0.01", "1"]]
    assert ["failed:" in row for row in rows] == [True, True, False, False]
    assert f"{RATE}=0.01" in best and report.endswith(str(recipe["out"] / "report.html"))


def test_a_sweep_whose_every_run_fails_is_an_error(command, recipe):
    outcome = command("sweep", *words(recipe), "--over", "data.train=absent.jsonl,missing.jsonl")
    assert outcome.status == 2 and "absent.jsonl" in outcome.out + outcome.err


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ({}, "needs a key to vary"),
        ({RATE: "0.1"}, "should be a list"),
        ({RATE: []}, "should be a list"),
        ({"out": ["a", "b"]}, "names the folders of its runs itself"),
        ({"optimizer.learning_rat": [0.1]}, RATE),
    ],
)
def test_a_mistake_in_the_grid_is_refused_before_anything_is_written(recipe, over, message):
    with pytest.raises(burnish.BurnishError, match=message):
        burnish.sweep(recipe, over=over)
    assert not recipe["out"].exists()


def test_values_that_no_folder_can_be_named_for_stay_apart_and_inside(recipe):
    found = burnish.sweep(recipe, over={"data.templates.prompt": ["../{prompt}", "..\\{prompt}"]})
    assert [trial.error for trial in found.trials] == [None, None]
    assert {trial.folder for trial in found.trials} == {path for path in recipe["out"].iterdir() if path.is_dir()}
    assert len({trial.folder for trial in found.trials}) == 2


def test_a_recipe_files_own_folder_is_kept_for_its_run(recipe, tmp_path):
    keys = {
        key: str(value) if key in ("out", "model.name", "data.train", "data.eval") else value
        for key, value in recipe.items()
    }
    (tmp_path / "recipe.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))
    assert burnish.sweep(tmp_path / "recipe.toml", over={RATE: [0.01]}).report.parent.name == "sweep-sweep"
    assert not recipe["out"].exists()


def test_what_a_sweep_would_spoil_or_use_up_is_refused(recipe):
    with pytest.raises(burnish.BurnishError, match="is an iterator"):
        burnish.sweep(recipe | {"data.train": iter(PAIRS)}, over={RATE: [0.01]})
    recipe["out"].mkdir()
    (recipe["out"] / "report.html").write_text("mine")
    with pytest.raises(burnish.BurnishError, match="is not Burnish's"):
        burnish.sweep(recipe, over={RATE: [0.01]})


def test_runs_that_hold_out_different_rows_get_a_warning(recipe, caplog):
    del recipe["data.eval"]
    burnish.sweep(recipe | {"data.eval_share": 0.34}, over={"seed": [0, 1, 2]})
    assert "held out different rows" in caplog.text


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("lora.rank=8, 16", [8, 16]),
        ("policy.clip=0.2,[0.2,0.28]", [0.2, [0.2, 0.28]]),
        ("data.system=\"Be brief, please\",Don't be,It's fine", ["Be brief, please", "Don't be", "It's fine"]),
        ("lora.rank=,8", [None, 8]),
    ],
)
def test_a_comma_within_brackets_or_quotes_belongs_to_its_value(text, values):
    assert parse_alternatives(text) == (text.partition("=")[0], values)


@pytest.mark.slow
def test_a_killed_sweep_finishes_without_repeating_a_run(recipe):
    recipe |= {"train.steps": 300, "checkpoint.every": 50, "train.eval_every": 300}
    rates = [1e-4, 1e-3, 1e-2]
    first, second, _ = (recipe["out"] / f"{RATE}={rate}" for rate in rates)
    command = [sys.executable, "-m", "burnish", "sweep", *words(recipe), "--over", f"{RATE}=1e-4,1e-3,1e-2"]
    with subprocess.Popen(command) as process:
        while not (second / "checkpoints" / "100").exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not (second / "model").exists()

    before = snapshot(first)
    steps = []
    found = burnish.sweep(recipe, over={RATE: rates}, callbacks=[lambda event: steps.append(event.step)])
    assert snapshot(first) == before
    assert steps[0] > 50 and steps.count(300) == 2
    assert [log_of(trial.folder)[-1]["step"] for trial in found.trials] == [300] * 3
