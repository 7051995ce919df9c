import json
import tomllib

import numpy as np
import pytest
from safetensors.numpy import load_file

import burnish
from burnish.recipe.reading import read_recipe
from burnish.run.defaults import usual_eval_every, with_usual_length, with_usual_rate
from burnish.tasks.table import TASKS
from burnish.weights import weights_of
from tests.tiny import write_bert
from tests.training.runs import read_rows, text_recipe
from tests.trainings import training_for


def recipe_for(task, keys=()):
    return read_recipe({"task": task, "model.name": "any"} | dict(keys))


@pytest.mark.parametrize(
    ("task", "keys", "width", "rate"),
    [
        ("text-classification", {}, 768, 1e-4),
        ("text-classification", {}, 384, 2e-4),
        ("text-classification", {}, 32, 2e-4),
        ("text-generation", {}, 4096, 2.8e-5),
        ("text-generation", {"lora.rank": 16}, 4096, 2.8e-4),
        ("text-generation", {"lora.rank": 16, "optimizer.learning_rate": 5e-5}, 4096, 5e-5),
        ("preference-tuning", {}, 768, 1e-5),
        ("preference-tuning", {"preference.method": "reward-model"}, 768, 5e-5),
    ],
)
def test_the_rate_follows_the_task_the_width_and_lora(task, keys, width, rate):
    assert with_usual_rate(recipe_for(task, keys), TASKS[task], width).optimizer.learning_rate == rate


@pytest.mark.parametrize(
    ("task", "epochs"),
    [
        ("text-classification", [20, 7, 2, 1, 1]),
        ("text-generation", [2, 2, 2, 1, 1]),
        ("retrieval", [3, 3, 2, 1, 1]),
        ("preference-tuning", [1, 1, 1, 1, 1]),
    ],
)
def test_a_larger_file_gets_fewer_epochs(task, epochs):
    sizes = [200, 2_000, 20_000, 200_000, 20_000_000]
    assert [with_usual_length(recipe_for(task), TASKS[task], size).train.epochs for size in sizes] == epochs


@pytest.mark.parametrize(
    ("keys", "steps", "held_out", "every"),
    [({}, 1000, 100, 200), ({}, 1000, 2000, 500), ({}, 1000, 5000, None), ({"eval.metrics": "bleu"}, 1000, 1, None)],
)
def test_a_run_evaluates_along_the_way_where_that_costs_little(keys, steps, held_out, every):
    assert usual_eval_every(recipe_for("text-generation", keys), steps, held_out) == every


def test_a_reward_gets_no_call_that_was_not_asked_for():
    assert usual_eval_every(recipe_for("reward-tuning", {"reward.0.metric": "length"}), 1000, 10) is None


@pytest.fixture
def unset(tmp_path):
    """A recipe that leaves the rate and the length to their defaults."""
    recipe = text_recipe(tmp_path)
    return {key: value for key, value in recipe.items() if key not in ("train.steps", "optimizer.learning_rate")}


def stored(run):
    recipe = tomllib.loads((run / "recipe.toml").read_text())
    return recipe["optimizer"]["learning_rate"], recipe["train"].get("epochs")


def stop_at_step_2(event):
    if event.step == 2:
        raise InterruptedError


def test_a_run_stores_and_uses_the_defaults_that_its_plan_shows(unset):
    plan = burnish.plan(unset)
    result = burnish.train(unset)
    assert "A learning rate of 0.0003, for 2 epochs" in str(plan)
    assert stored(result.folder) == (3e-4, 2)
    log = read_rows(result.folder / "metrics.jsonl")
    assert (len(log), log[0]["learning_rate"]) == (plan.steps, pytest.approx(3e-4))


def test_a_run_of_an_earlier_release_resumes_with_the_defaults_that_it_stored(unset):
    # Its manifest has them as plain settings, exactly as if they had been given.
    earlier = {"optimizer.learning_rate": 5e-5, "train.epochs": 3}
    unbroken = burnish.train(unset, earlier | {"out": unset["out"].with_name("unbroken")})
    with pytest.raises(InterruptedError):
        burnish.train(unset, earlier, callbacks=[stop_at_step_2])
    resumed = burnish.train(unset, resume=True)
    assert stored(resumed.folder) == (5e-5, 3)
    assert (resumed.metrics["step"], resumed.metrics["loss"]) == (unbroken.metrics["step"], unbroken.metrics["loss"])

    extended = burnish.train(unset, {"train.steps": 12}, resume=True)
    assert (extended.metrics["step"], stored(extended.folder)) == (12, (5e-5, None))
    assert burnish.train(unset, resume=True).metrics == extended.metrics


def test_the_command_ends_with_a_verdict_against_the_starting_model(unset, command):
    keys = unset | {"train.steps": 20, "optimizer.learning_rate": 0.01, "data.eval": unset["data.train"]}
    start = burnish.evaluate(keys)["loss"]
    outcome = command("train", *(f"{key}={value}" for key, value in keys.items()))
    assert json.loads((keys["out"] / "run.json").read_text())["start"]["loss"] == pytest.approx(start)
    assert f"better than the starting model ({start:.4g}). It was still improving" in outcome.err
    assert outcome.err.endswith("Try train.steps=40.\n")

    log = read_rows(keys["out"] / "metrics.jsonl")
    assert log[0]["step"] == 1
    assert len([line for line in log if "eval/loss" in line]) == 5


@pytest.mark.parametrize(
    ("is_sentence_encoder", "labels", "keys", "starts_afresh"),
    [
        (True, "xyz", {}, True),
        (False, "xyz", {}, False),
        (True, "xyz", {"lora.rank": 2}, False),
        (True, ["bad", "good"], {}, False),
    ],
)
def test_a_new_head_on_a_sentence_encoder_gets_its_states_through_the_pooler(
    tmp_path, is_sentence_encoder, labels, keys, starts_afresh
):
    start = write_bert(tmp_path / "start")
    if is_sentence_encoder:
        (start / "modules.json").write_text("[]")
    rows = [{"text": "good", "label": label} for label in labels]
    training = training_for({"task": "text-classification", "model.name": start, "data.train": rows} | keys)
    pooler = weights_of(training.starting_models()["model"])["bert.pooler.dense.weight"]
    own = load_file(start / "model.safetensors")["bert.pooler.dense.weight"]
    np.testing.assert_array_equal(pooler, 2 * np.eye(len(own)) if starts_afresh else own)
