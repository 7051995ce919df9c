import pytest

import burnish
from tests.training.runs import PAIRS, Run, on_own_rows, read_rows, reward_recipe, text_recipe, write_rows


@pytest.mark.parametrize(("rows", "updates"), [(PAIRS + PAIRS[1:4], 2), (PAIRS[1:4], 1)])
def test_the_short_last_update_of_an_epoch_is_made_and_divided_by_its_own_targets(tmp_path, rows, updates):
    recipe = text_recipe(tmp_path, rows) | {"train.steps": None, "train.epochs": 1, "data.shuffle": False}
    run = Run(recipe | {"optimizer.learning_rate": 1e-12})
    rest = burnish.evaluate(recipe, {"data.eval": write_rows(tmp_path / "rest.jsonl", PAIRS[1:4])})
    assert run.series("step") == list(range(1, updates + 1))
    assert run.series("loss")[-1] == pytest.approx(rest["loss"], rel=1e-5)


def test_logging_and_evaluation_keep_their_intervals_and_include_the_last_update(tmp_path):
    intervals = {"train.steps": 7, "train.log_every": 2, "train.eval_every": 3, "eval.at_start": True}
    steps = []
    result = burnish.train(
        on_own_rows(text_recipe(tmp_path)), intervals, callbacks=[lambda event: steps.append(event.step)]
    )
    lines = read_rows(result.folder / "metrics.jsonl")
    assert steps == list(range(8))
    assert [line["step"] for line in lines] == [0, 2, 3, 4, 6, 7]
    assert [line["step"] for line in lines if "eval/loss" in line] == [0, 3, 6, 7]
    assert result.metrics == lines[-1]


def test_a_run_in_which_nothing_was_scored_is_not_exported(tmp_path):
    with pytest.raises(burnish.BurnishError, match="No update had a target"):
        burnish.train(reward_recipe(tmp_path, reward="def reward(prompts, completions): return [None] * len(prompts)"))
    assert not (tmp_path / "run" / "model").exists()
