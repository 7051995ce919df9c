"""The task `control` from end to end: training, resuming, using an agent, and what is refused."""

import json
import logging
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import burnish
from burnish import BurnishError
from burnish.recipe.reading import read_recipe
from burnish.recipe.template import recipe_template
from tests.control.recipes import RECIPE, WORLDS
from tests.training.runs import read_rows, words, write_rows

EXAMPLE = Path(__file__).parents[2] / "examples" / "control"
SIGNS = [{"observation": [99, 0]}, {"observation": [101, 2]}]
ANSWERS = [{"action": 5}, {"action": 6}]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    keys = {"out": tmp_path_factory.mktemp("control") / "run", "checkpoint.every": 5}
    return burnish.train(RECIPE, keys).folder


def weights(folder):
    return load_file(folder / "model.safetensors")


def test_it_learns_and_logs_each_term(run):
    first, *_, last = read_rows(run / "metrics.jsonl")
    assert first["return"] < 3 and last["eval/return"] == 4
    assert (last["step"], last["env_steps"], last["episodes"], last["eval/examples"]) == (12, 384, 96, 6)
    assert {"policy_loss", "value_loss", "entropy", "update_kl", "clip_fraction", "explained_variance"} <= set(last)
    # The schedule counts the 48 updates, of which the last round's four have 4, 3, 2 and 1 to go.
    assert last["learning_rate"] == pytest.approx(0.03 * 2.5 / 48, rel=1e-4)
    assert burnish.report(run).is_file()


def test_an_agent_is_exported_in_float32_only(run, tmp_path):
    with pytest.raises(burnish.BurnishError, match="float32 only"):
        burnish.export(run, tmp_path / "half", dtype="float16")


def test_the_statistics_are_saved_with_the_agent(run, tmp_path):
    assert weights(run / "model")["observations.mean"] == pytest.approx([100, 1.5], abs=0.2)
    assert list(burnish.predict(run, input=SIGNS)) == ANSWERS
    last = read_rows(run / "metrics.jsonl")[-1]
    assert {f"eval/{key}": value for key, value in burnish.evaluate(run).items()}.items() <= last.items()

    early = burnish.export(run, tmp_path / "early", step=10)
    assert weights(early)["observations.count"] == 320
    assert list(burnish.predict(RECIPE, {"model.name": early}, input=SIGNS)) == ANSWERS
    assert list(burnish.predict(RECIPE, {"model.name": run}, input=SIGNS)) == ANSWERS
    assert list(burnish.predict(RECIPE, input=SIGNS)) != ANSWERS


@pytest.mark.slow
def test_a_run_can_start_from_anothers_agent(run, tmp_path):
    further = burnish.train(RECIPE, {"out": tmp_path, "model.name": run / "model", "train.env_steps": 32})
    assert further.metrics["return"] > 3.5
    assert weights(tmp_path / "model")["observations.count"] == 384 + 32


@pytest.mark.slow
def test_a_new_process_gives_the_same_actions(run, tmp_path):
    (tmp_path / "signs.csv").write_text('observation\n"[99, 0]"\n"[101, 2]"\n')
    command = [sys.executable, "-m", "burnish", "predict", run, "--input", tmp_path / "signs.csv"]
    assert list(map(json.loads, subprocess.check_output(command).splitlines())) == ANSWERS


def test_a_folder_of_another_agent_or_a_later_format_is_refused(run, tmp_path):
    with pytest.raises(BurnishError, match=r"another kind of agent: network.*tanh.*relu"):
        burnish.evaluate(run, {"agent.network": f"{WORLDS}:other"})
    with pytest.raises(BurnishError, match="normalise_observations is True there"):
        burnish.evaluate(run, {"agent.normalise_observations": False})
    later = shutil.copytree(run / "model", tmp_path / "later")
    (later / "config.json").write_text('{"burnish_agent_format": 2}')
    with pytest.raises(BurnishError, match="format 2"):
        burnish.evaluate(RECIPE, {"model.name": later})


def test_resumed_equals_unbroken_where_no_episode_was_under_way(run, tmp_path):
    def stop(event):
        if event.step == 7:
            raise RuntimeError("stopped")

    keys = {"out": tmp_path / "run"}
    with pytest.raises(RuntimeError, match="stopped"):
        burnish.train(RECIPE, keys, callbacks=[stop])
    with pytest.raises(BurnishError, match=r"env\.count: was 4"):
        burnish.train(RECIPE, keys | {"env.count": 8}, resume=True)
    with pytest.raises(BurnishError, match="not shortened"):
        burnish.train(RECIPE, keys | {"train.env_steps": 64}, resume=True)
    resumed = burnish.train(RECIPE, keys, resume=True).folder
    np.testing.assert_equal(weights(resumed / "model"), weights(run / "model"))
    ours, theirs = ([row | {"seconds": 0} for row in read_rows(each / "metrics.jsonl")] for each in (resumed, run))
    assert ours == theirs


@pytest.mark.parametrize("actions", ["shifted", pytest.param("box", marks=pytest.mark.slow)])
def test_the_first_minibatch_of_every_rollout_has_a_ratio_of_one(actions, tmp_path):
    # With one update a round, the log is that of the first. The network has dropout, and the statistics move.
    keys = {"out": tmp_path, "ppo.epochs": 1, "ppo.minibatch_size": 32, "ppo.clip": 1e-5, "train.env_steps": 128}
    burnish.train(RECIPE, keys | {"env.options.actions": actions})
    rows = read_rows(tmp_path / "metrics.jsonl")
    assert [row["clip_fraction"] for row in rows] == [0] * 4
    assert min(row["grad_norm"] for row in rows) > 0


@pytest.mark.slow
def test_each_skipped_update_is_counted_and_only_rounds_wholly_lost_stop_the_run(tmp_path, caplog):
    (tmp_path / "hook.py").write_text(
        "import jax.numpy as jnp\n"
        "def spoil(weights, step):\n"
        "    return {name: jnp.where((step % 4 == 1) | (step >= 12), jnp.nan, each) for name, each in weights.items()}"
    )
    keys = {"out": tmp_path / "run", "optimizer.after_update": f"{tmp_path}/hook.py:spoil", "train.max_skipped": 2}
    with caplog.at_level(logging.WARNING, "burnish"), pytest.raises(BurnishError, match="Stopped after 2"):
        burnish.train(RECIPE, keys)
    rows = read_rows(tmp_path / "run" / "metrics.jsonl")
    assert [row["skipped"] for row in rows] == [1, 1, 1, 4, 4] and rows[-1]["skipped_total"] == 11
    assert "Step 1 skipped 1 of its 4 updates: the update is not finite" in caplog.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"env.name": None}, "needs env.name"),
        ({"env.name": "CartPol-v1"}, "Did you mean: `CartPole`"),
        ({"env.options.colour": 1}, "colour"),
        ({"env.options.actions": "several"}, "action space MultiDiscrete"),
        ({"env.options.observations": "endless"}, "observation space Sequence"),
        ({"env.options.broken": "observation"}, "an observation that is not finite: [nan, 4.0]"),
        ({"env.options.broken": "reward"}, "a reward that is not finite"),
        ({"env.options.broken": "huge", "agent.normalise_rewards": False}, "too large for float32"),
        ({"env.name": f"{WORLDS}:small"}, "should return a new gymnasium.Env"),
        ({"agent.network": f"{WORLDS}:Signs"}, "should return a burnish.nn model"),
        ({"agent.network": f"{WORLDS}:batch_norm"}, "keeps a running value"),
        ({"agent.network": f"{WORLDS}:forked"}, "to one array"),
        ({"model.name": "nowhere"}, "nowhere does not exist"),
        ({"model.name": Path(__file__).parent}, "holds no config.json"),
        ({"ppo.value_buckets": 51}, "must be even, not 51"),
        ({"ppo.minibatch_size": 33}, "too few for one minibatch of 33"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_bad_input_is_refused_before_anything_is_written(keys, message, tmp_path):
    with pytest.raises(BurnishError) as refusal:
        burnish.train(RECIPE, keys | {"out": tmp_path / "run"})
    assert message in str(refusal.value)
    assert not (tmp_path / "run").exists()


def test_a_plan_checks_the_starting_agent():
    with pytest.raises(BurnishError, match="nowhere does not exist"):
        burnish.plan(RECIPE, {"model.name": "nowhere"})


@pytest.mark.parametrize(
    "setting",
    ["model.dropout=0", "data.train=a", "lora.rank=2", "decode.top_k=2", "policy.method=ppo", "train.steps=2"],
)
def test_keys_of_text_are_refused(setting):
    with pytest.raises(BurnishError, match=f"{setting.partition('=')[0]} would be ignored"):
        read_recipe(RECIPE, [setting])


@pytest.mark.parametrize("setting", ["agent.network=a:b", "train.env_steps=2", "eval.episodes=2"])
def test_its_keys_are_refused_elsewhere(setting):
    with pytest.raises(BurnishError, match="the task reward-tuning does not use it"):
        read_recipe({"task": "reward-tuning", "model.name": "a"}, [setting])


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(BurnishError, match=r'pip install "burnish\[control\]"'):
        burnish.plan({"task": "control", "env.name": "CartPole-v1"})


def test_the_template_and_the_example_can_be_planned_and_asked(command, tmp_path):
    (tmp_path / "recipe.toml").write_text(recipe_template("control"))
    assert not {"model", "data"} & set(tomllib.loads(recipe_template("control")))
    planned = command("plan", "recipe.toml").out
    assert "100,352 environment steps in 49 rounds" in planned and "160 updates of 128 steps" in planned

    network = f"agent.network={EXAMPLE}/network.py:wide"
    printed = command("predict", EXAMPLE / "recipe.toml", network, "--input", EXAMPLE / "observations.jsonl").out
    assert np.shape([json.loads(line)["action"] for line in printed.splitlines()]) == (3, 1)
    wrong = command("predict", *words(RECIPE), "--input", write_rows(tmp_path / "rows.jsonl", [{"state": [1, 2]}]))
    assert wrong.status == 2 and 'needs "observation"' in wrong.err
