"""Reward tuning with tools and environments, on a tiny model that calls them often."""

import json
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest

import burnish
from burnish.data.packing import unpack_tokens
from burnish.rl.policy_loss import scored_log_probs
from burnish.tasks.episodes import Player
from burnish.training.state import MODEL
from burnish.weights import Flat, changed
from tests.mesh.jobs import finish, logged, start_hosts
from tests.tools import TOOLS, call, game_recipe, tool_recipe
from tests.training.runs import Run, changed_between, log_of, on_own_rows, read_rows, words, write_rows
from tests.trainings import first_update, training_for


@pytest.fixture
def played(monkeypatch):
    """Every episode that is played during the test."""
    episodes = []
    play = Player.play

    def noting(*given):
        episodes.extend(new := play(*given))
        return new

    monkeypatch.setattr(Player, "play", noting)
    return episodes


def tool_answers(episode):
    return [turn["content"] for turn in episode.turns if turn["role"] == "tool"]


def count_turns(episode):
    return sum(turn["role"] == "assistant" for turn in episode.turns)


@pytest.mark.parametrize(
    "keys", [{}, {"decode": {"temperature": 0.8, "min_p": 0.001, "repetition_penalty": 1.2}}], ids=["plain", "filtered"]
)
def test_over_several_turns_the_scorer_gives_the_samplers_log_probabilities(tmp_path, played, keys):
    _, state, update = first_update(training_for(tool_recipe(tmp_path) | keys))
    assert {1, 2, 3} <= set(map(count_turns, played))
    batches = [batch for _, batch in update.batches]
    sampling = update.batches[0][0].sampling
    scored = unpack_tokens(
        batches, [scored_log_probs(sampling, Flat.of(state.models[MODEL]), each) for each in batches]
    )
    weights = unpack_tokens(batches, [batch.per_token["weights"] for batch in batches])
    targets = unpack_tokens(batches, [batch.per_token["targets"] for batch in batches])
    trained = np.concatenate(weights) > 0
    assert np.concatenate(targets)[trained].tolist() == [token for each in played for token in each.own_ids]
    sampled = np.concatenate([episode.log_probs for episode in played])
    np.testing.assert_allclose(np.concatenate(scored)[trained], sampled, atol=1e-4)


@pytest.mark.parametrize("method", ["grpo", pytest.param("ppo", marks=pytest.mark.slow)])
def test_the_targets_under_a_tools_answer_change_no_loss(tmp_path, played, method):
    step, state, update = first_update(training_for(tool_recipe(tmp_path) | {"policy.method": method}))
    assert not all(episode.drawn.all() for episode in played)

    def with_targets(choose):
        def rewritten(batch):
            targets = np.where(choose(batch.per_token["weights"]), 7, batch.per_token["targets"])
            return changed(batch, per_token=batch.per_token | {"targets": targets.astype(np.int32)})

        gradients, terms = step.gradient(state, replace(update, batches=[(f, rewritten(b)) for f, b in update.batches]))
        return terms["policy_loss"].total, gradients["transformer.wte.weight"].tolist()

    untouched = with_targets(lambda weights: weights < 0)
    assert with_targets(lambda weights: weights == 0) == untouched
    assert with_targets(lambda weights: weights > 0) != untouched
    assert sum((batch.per_token["weights"] > 0).sum() for _, batch in update.batches) == sum(
        episode.drawn.sum() for episode in played
    )


def test_an_episode_is_what_the_template_writes_of_its_messages(tmp_path, played):
    training = training_for(tool_recipe(tmp_path))
    first_update(training)
    tokenizer = training.job.setup.pretrained.tokenizer
    for episode in played:
        answers = tokenizer.spell(episode.ids[~episode.drawn])
        assert answers.replace("<|turn|>a", "") == "".join(f"<|turn|>t{text}<|end|>" for text in tool_answers(episode))
        calls = [each["function"] for turn in episode.turns[:-1] for each in turn.get("tool_calls", ())]
        assert tool_answers(episode) == [str(sum(each["arguments"].values())) for each in calls]
        assert episode.ended == (episode.ids[-1] == 0 and "tool_calls" not in episode.turns[-1])
        assert count_turns(episode) <= 3 and len(episode.ids) <= 40 and episode.drawn[-1]
    assert {episode.ended for episode in played} == {True, False}


def test_an_episode_does_not_depend_on_the_others_in_its_batch(tmp_path):
    rows = [{"prompt": str(number) * number} for number in range(1, 10)]
    recipe = tool_recipe(tmp_path)
    together, alone = (list(burnish.predict(recipe, {"eval.batch_size": size}, input=rows)) for size in (9, 1))
    assert together == alone
    assert all(
        each["messages"][0] == {"role": "user", "content": row["prompt"]} for each, row in zip(alone, rows, strict=True)
    )
    assert {each["finish"] for each in alone} == {"stop", "length"} and max(len(each["messages"]) for each in alone) > 3


FAILING = '''
import time

def add(a: int, b: int) -> str:
    """Adds."""
    if a == 3:
        raise SystemExit("no more")
    while a == 4:
        time.sleep(0.01)
    return "<|end|>"
'''


def test_a_call_that_fails_is_answered_and_counted(tmp_path, played):
    calls = ["<tool_call>{</tool_call>", call("sub"), call(a="x", b=1), call(a=3, b=1), call(a=4, b=1), call(a=5, b=1)]
    recipe = tool_recipe(tmp_path, TOOLS + FAILING, calls) | {
        "env.timeout": 0.3,
        "train.batch_size": 32,
        "policy.group_size": 16,
    }
    (line,) = Run(recipe | {"decode.max_new_tokens": 100, "data.max_length": 128, "env.max_turns": 2}).lines
    answers = {answer for episode in played for answer in tool_answers(episode)}
    kinds = ("malformed", "unknown_tool", "arguments", "exception", "timeout")
    assert all(line[f"tool_failures/{kind}"] > 0 for kind in kinds) and 0 < line["tool_failures"] < 1
    assert {"Error: SystemExit: no more", "<|end|>"} <= answers
    # A marker in an answer stays text, so each answer has one end token.
    for episode in played:
        assert (episode.ids[~episode.drawn] == 0).sum() == len(tool_answers(episode))


def test_each_episode_has_an_environment_of_its_own_which_gives_its_reward(tmp_path, played):
    run = Run(on_own_rows(game_recipe(tmp_path)))
    samples = read_rows(run.folder / "samples.jsonl")
    assert {sample["prompt"] for sample in samples} == {"12 from 5", "345 from 70"}
    assert len({id(episode.tool_use.environment) for episode in played}) == len(played)
    for sample in samples:
        start = int(sample["prompt"].split()[-1])
        totals = [int(turn["content"]) for turn in sample["messages"] if turn["role"] == "tool"]
        assert set(np.diff([start, *totals])) <= {3, 1100}
        assert sample["reward"] >= max([start, *totals])
    assert run.lines[-1]["reward/Counter"] == run.lines[-1]["reward"] > 70
    assert "(calls) add" in (run.folder / "report.html").read_text(encoding="utf-8")

    burnish.evaluate(run.folder, samples=tmp_path / "episodes.jsonl")
    last = [{key: each[key] for key in each if key not in ("step", "split")} for each in samples[-2:]]
    assert read_rows(tmp_path / "episodes.jsonl") == last


def test_an_environment_may_write_the_whole_prompt_and_another_for_each_sample(tmp_path, played):
    source = TOOLS.replace('return f" from {start}"', 'LENGTHS.append(1)\n        return "9" * 3 * len(LENGTHS)')
    recipe = game_recipe(tmp_path, "LENGTHS = []\n" + source) | {"data.train": [{"start": 1}, {"start": 2}]}
    _, state, update = first_update(training_for(recipe))
    assert [len(episode.prompt.raw.messages[0]["content"]) for episode in played] == list(range(3, 51, 3))
    scored = [scored_log_probs(loss.sampling, Flat.of(state.models[MODEL]), batch) for loss, batch in update.batches]
    assert sum(map(np.sum, scored)) == pytest.approx(sum(episode.log_probs.sum() for episode in played), rel=1e-5)


def test_the_model_learns_to_call(tmp_path):
    keys = {"train.steps": 15, "optimizer.learning_rate": 1e-2, "eval.samples": 16, "env.max_turns": 2}
    before, after = Run(on_own_rows(tool_recipe(tmp_path)) | keys).series("eval/tool_calls")
    assert after > before + 0.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"eval.decode.strategy": "beam"}, "cannot wait for a tool"),
        ({"policy.mle_weight": 0.5, "data.columns.completion": "start"}, "cannot stand for an episode"),
        ({"decode.stop": ["</tool_call>"]}, "no call would be answered"),
        ({"env.count": 2}, "env.count would be ignored"),
        ({"env.options.size": 2}, "it needs env.name"),
        ({"env.tools": None}, None),
        ({"data.chat_template": "{plain}"}, "does not write|calls Burnish can read"),
    ],
)
def test_what_cannot_work_with_tools_is_refused(tmp_path, change, message):
    (tmp_path / "plain.jinja").write_text("{% for each in messages %}{{ each.content }}<|end|>{% endfor %}")
    if "data.chat_template" in change:
        change = {"data.chat_template": tmp_path / "plain.jinja"}
    with pytest.raises(burnish.BurnishError, match=message or "env.max_turns would be ignored"):
        burnish.train(tool_recipe(tmp_path) | change)
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("self.total = start", "1 / 0", r"rows.jsonl.*Counter raised ZeroDivisionError.*tools.py, line 13"),
        ('f" from {start}"', "[start]", "must give a text"),
        ("def reset", "def begin", "needs a method reset"),
        ("def get_reward", "def _hidden", "needs a reward"),
    ],
)
def test_a_fault_of_the_environment_is_named(tmp_path, old, new, message):
    with pytest.raises(burnish.BurnishError, match=message):
        burnish.train(game_recipe(tmp_path, TOOLS.replace(old, new)))


def test_beside_references_no_column_of_an_environment_becomes_its_prompt(tmp_path, caplog):
    rows = [{"secret": 42, "answer": "42", "history": [1, 2]}, {"secret": 43, "answer": "43", "history": []}]
    recipe = game_recipe(tmp_path) | {"reward.0.metric": "final-number", "data.train": rows}
    burnish.plan(recipe, examples=tmp_path / "examples.jsonl")
    assert "42" not in read_rows(tmp_path / "examples.jsonl")[0]["input"]
    assert "unused column" not in caplog.text
    with pytest.raises(burnish.BurnishError, match="has no reference"):
        burnish.plan(recipe | {"data.train": [{"secret": 42}]})


def test_a_bare_text_beside_an_environment_is_not_lost(tmp_path):
    recipe = game_recipe(tmp_path)
    with pytest.raises(burnish.BurnishError, match='a column named "prompt"'):
        burnish.predict(recipe, input=["hello"])
    (episode,) = burnish.predict(recipe, input=[{"prompt": "hello"}])
    assert episode["messages"][0]["content"] == "hello from 0"


def test_the_plan_refuses_rows_that_reset_cannot_take(tmp_path):
    with pytest.raises(burnish.BurnishError, match=r"Counter\.reset cannot be called.*level"):
        burnish.plan(game_recipe(tmp_path, TOOLS.replace("start=0", "level")))


def test_rows_need_a_prompt_from_somewhere(tmp_path):
    recipe = game_recipe(tmp_path, TOOLS.replace('f" from {start}"', "None"))
    with pytest.raises(burnish.BurnishError, match=r"has no prompt.*data.columns.prompt"):
        burnish.train(recipe | {"data.train": write_rows(tmp_path / "asked.jsonl", [{"question": "12"}] * 2)})


def test_a_changed_tool_is_noticed_on_resuming_and_an_export_needs_none(tmp_path):
    recipe = tool_recipe(tmp_path) | {
        "reward": [{"metric": "length"}],
        "reward.0.function": None,
        "reward.0.form": None,
    }
    run = burnish.train(recipe).folder
    (tmp_path / "tools.py").write_text(TOOLS + "# Changed.")
    with pytest.raises(burnish.BurnishError, match=r"(?s)env.tools.*--allow-code-change"):
        burnish.train(run, {"train.steps": 2}, resume=True)
    burnish.train(run, {"train.steps": 2}, resume=True, allow_code_change=True)
    (tmp_path / "tools.py").unlink()
    assert (burnish.export(run, tmp_path / "export") / "model.safetensors").is_file()


UNSTEADY = TOOLS.replace(
    "        self.total += a + b", "        time.sleep(random.random() / 50)\n        self.total += a + b"
)


@pytest.mark.end_to_end
def test_a_killed_run_resumes_bit_for_bit_however_long_its_tools_take(tmp_path):
    recipe = game_recipe(tmp_path, "import random, time\n" + UNSTEADY)
    recipe |= {"train.steps": 12, "checkpoint.every": 2, "optimizer.learning_rate": 3e-3, "policy.epochs": 2}
    command = [sys.executable, "-m", "burnish", "train", "--resume", *words(recipe)]
    subprocess.run([*command, f"out={tmp_path / 'whole'}"], check=True, capture_output=True)
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not (tmp_path / "run" / "checkpoints" / "4").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert not (tmp_path / "run" / "model").exists()
    subprocess.run(command, check=True, capture_output=True)
    assert not changed_between(tmp_path / "whole" / "model", tmp_path / "run" / "model")
    for log in ("metrics.jsonl", "samples.jsonl"):
        assert log_of(tmp_path / "run", log) == log_of(tmp_path / "whole", log)


@pytest.mark.slow
def test_of_two_hosts_each_runs_its_own_calls_and_they_train_as_one_does(tmp_path):
    noted = f"        print(os.environ.get('HOST'), file=open({json.dumps(str(tmp_path / 'calls'))}, 'a'))\n"
    source = "import os\n" + TOOLS.replace("        self.total += a + b\n", noted + "        self.total += a + b\n")
    recipe = game_recipe(tmp_path, source) | {"train.steps": 2, "train.precision": "float32"}
    ends = finish(start_hosts("train", *words(recipe)))
    assert [status for *_, status in ends] == [0, 0], ends
    alone = Run(recipe, "alone")
    for key in ("reward", "tool_calls", "loss"):
        assert logged(tmp_path / "run", key) == pytest.approx(alone.series(key), abs=1e-4)
    calls = (tmp_path / "calls").read_text().split()
    assert calls.count("0") + calls.count("1") == calls.count("None") and min(map(calls.count, "01")) > 0
