import json

import numpy as np
import pytest

from burnish.reporting import write_report
from burnish.reporting.runs import read_runs
from burnish.reporting.summary import headlines
from burnish.reporting.verdict import verdict_on

RECIPE = '[data]\ntrain = "a.csv"\neval = "b.csv"\n[train]\nepochs = 3.0\n[optimizer]\nlearning_rate = 0.0003\n'
FALLING = [1 / step for step in range(1, 101)]
FLAT = [1.0] * 100


@pytest.fixture
def verdict(tmp_path):
    """Of a run of 100 steps, from its scores at even intervals. Of 400 rows, a share has a standard error of 0.025."""

    def of(scores, start=0.1, losses=FALLING, metric="f1", recipe=RECIPE, beside=None, **manifest):
        lines = {step: {"step": step, "loss": loss} for step, loss in enumerate(losses, 1)}
        for index, score in enumerate(scores, 1):
            lines[100 * index // len(scores)] |= {f"eval/{metric}": score, "eval/examples": 400} | (beside or {})
        (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines.values()))
        (tmp_path / "recipe.toml").write_text(recipe)
        usual = {"metric": metric, "exported": 100, "start": {} if start is None else {metric: start}}
        (tmp_path / "run.json").write_text(json.dumps(usual | manifest))
        return verdict_on(read_runs([tmp_path])[0])

    return of


def test_a_run_that_is_still_improving_is_told_to_train_for_longer(verdict, tmp_path):
    said = verdict([0.4, 0.6, 0.7, 0.78, 0.8], beside={"eval/commonest/f1": 0.2})
    assert said == (
        "The held-out f1 is 0.8: better than the starting model (0.1), and better than always giving the commonest "
        "answer (0.2). It was still improving, from 0.7 at step 60. Try train.epochs=6."
    )
    write_report([tmp_path], tmp_path / "report.html")
    assert said in (tmp_path / "report.html").read_text()


def test_the_headline_of_the_report_counts_from_the_starting_model(verdict, tmp_path):
    verdict([0.4, 0.8], start=0.1)
    assert headlines(read_runs([tmp_path]))["F1, evaluation"] == [("0.8", "from 0.1")]


@pytest.mark.parametrize(
    ("scores", "options", "ending"),
    [
        ([0.6, 0.8, 0.8, 0.81, 0.8], {}, "more updates would add little. Try a sweep over optimizer.learning_rate."),
        ([0.6, 0.7, 0.78, 0.79, 0.8], {}, "too few rows are held out to tell. Try train.epochs=6."),
        (
            [0.05, 0.005, 6e-4, 4e-4, 3e-4],
            {"metric": "loss", "start": 4.8, "beside": {"eval/perplexity": 1.0003}},
            "only harder ones could show a further gain.",
        ),
        ([0.9, 1.0, 1.0], {}, "That is as high as these rows can show."),
        ([0.5, 0.6, 0.7, 0.8, 0.8], {"steps": 1000}, "stopped early, since no evaluation bettered that of step 80."),
        ([9.0, 9.0], {"metric": "return", "start": None}, "To see whether it has learnt, try eval.at_start=true."),
        (
            [0.6, 0.8, 0.75, 0.7, 0.7],
            {},
            "overfitting since step 40, where it was 0.8. Try a new run with train.steps=40.",
        ),
        (
            [2.0, 1.5, 1.6, 1.7],
            {"metric": "loss", "start": 3.0},
            "where it was 1.5. Try a new run with train.steps=50.",
        ),
        (
            [0.6, 0.8, 0.75, 0.7, 0.7],
            {"losses": FLAT},
            "grown worse since step 40, where it was 0.8. Try optimizer.learning_rate=0.0001.",
        ),
        ([0.6, 0.8, 0.75, 0.7, 0.7], {"exported": 40}, "more rows would help, and more updates would not."),
        ([0.5, 0.4], {"start": 0.7}, "Training has only harmed it. Try optimizer.learning_rate=0.0001."),
        (
            [0.1, 0.11],
            {"losses": np.linspace(1, 0.9, 100)},
            "too little to tell from chance. Try optimizer.learning_rate=0.0009.",
        ),
        ([0.1, 0.11], {}, "Check that they are like the held-out ones, or give more."),
        ([0.8], {"start": None}, "0.8. To see whether it is still improving or overfits, try train.eval_every=20."),
        ([0.5, None], {}, "is not a finite number. Try optimizer.learning_rate=0.0001."),
        ([0.5, 0.4], {"start": 0.7, "own_optimizer": True}, "Try a lower rate."),
    ],
)
def test_the_course_of_the_metric_decides_what_to_try(verdict, scores, options, ending):
    assert verdict(scores, **options).endswith(ending)


def test_a_difference_within_the_standard_error_is_no_gain(verdict):
    said = verdict([0.52], start=0.5, metric="accuracy", beside={"eval/commonest/accuracy": 0.6})
    assert "not clearly better than the starting model (0.5), and worse than always giving the commonest" in said


def test_the_recipe_says_which_metric_counts_and_which_way(verdict):
    recipe = RECIPE + '[checkpoint]\nbest = "eval/length"\nbest_is = "lowest"\n'
    assert "better than the starting model (9)" in verdict([4.0], start=9.0, metric="length", recipe=recipe)


def test_a_run_with_nothing_held_out_is_told_so_and_an_unfinished_one_gets_no_verdict(verdict):
    assert verdict([], recipe='[data]\ntrain = "a.csv"\n').endswith("Try data.eval_share=0.1.")
    assert verdict([0.8], exported=None) == ""


def test_rewards_that_differ_by_chance_are_seldom_called_better_or_worse(verdict):
    random = np.random.default_rng(0)
    said = []
    for start, *scores in random.binomial(400, 0.3, (40, 3)) / 400:
        said.append(verdict(scores, start, metric="reward", beside={"eval/reward_deviation": 0.46}))
    assert sum("not clearly better" in each for each in said) >= 36


def test_a_discriminator_is_no_judge(verdict):
    recipe = RECIPE + "[[reward]]\ndiscriminator = true\n"
    assert "cannot judge the run" in verdict([-0.3], start=0.0, metric="reward", recipe=recipe)


@pytest.mark.parametrize("start", [None, [0.1], {"f1": "0.1"}])
def test_a_damaged_start_counts_as_none(verdict, tmp_path, start):
    verdict([0.8])
    (tmp_path / "run.json").write_text(json.dumps({"metric": "f1", "exported": 100, "start": start}))
    assert verdict_on(read_runs([tmp_path])[0]).startswith("The held-out f1 is 0.8. ")
