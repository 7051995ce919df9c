"""Reward functions that were written for TRL run unchanged."""

import asyncio

import numpy as np
import pytest

from burnish.data.table import Row
from burnish.errors import BurnishError
from burnish.rl.episode import Episode, Prompt
from burnish.rl.function_reward import FunctionReward
from burnish.rl.metric_reward import MetricReward
from burnish.rl.rewards import Completions, Reward, TrainerState
from burnish.rl.rollout import score_episodes


def completions_of(*texts, opened=""):
    prompt = Prompt(np.zeros(1), "Why?", Row({"solution": "4"}, "row 1"), ["4"])
    episodes = [
        Episode(prompt=prompt, ids=ids, drawn=ids >= 0, log_probs=0.0 * ids, text=text, ended=True, opened=opened)
        for text in texts
        for ids in [np.array(list(text.encode()))]
    ]
    return Completions.of(episodes, group_size=len(texts), trainer_state=TrainerState(3, 12))


def scored(function, form=None, timeout=None):
    scorer = FunctionReward("f", function, timeout, form)
    completions = completions_of("<think>a</think>b", "abababab")
    scorer.check(completions.rows)
    return score_episodes(completions, [Reward("f", 1.0, scorer)])


@pytest.mark.peer
def test_trls_own_rewards():
    rewards = pytest.importorskip("trl.rewards")
    assert scored(rewards.think_format_reward, "messages").rewards.tolist() == [[1, 0]]
    assert scored(rewards.get_soft_overlong_punishment(10, 4)).rewards.tolist() == [[-1, -0.5]]
    assert scored(rewards.get_repetition_penalty_reward(2)).rewards[0, 1] == pytest.approx(-5 / 7)


def test_a_form_brings_all_of_trls_arguments():
    def reward(**given):
        assert given["prompts"] == [[{"role": "user", "content": "Why?"}]] * 2 and given["solution"] == ["4", "4"]
        assert given["completions"][1] == [{"role": "assistant", "content": "abababab"}]
        given["log_metric"]("hits", 1)
        given["log_metric"]("hits", 2)
        given["log_extra"]("first", [ids[0] for ids in given["completion_ids"]])
        return [given["trainer_state"].global_step / given["trainer_state"].max_steps, None]

    rollout = scored(reward, "messages")
    assert (rollout.metrics()["reward"], rollout.metrics()["reward/f/hits"]) == (0.25, 1.5)
    assert [sample["notes"] for sample in rollout.samples()] == [{"first": ord("<")}, {"first": ord("a")}]


def test_without_a_form_a_function_gets_texts_and_nothing_but_columns():
    def reward(prompts, completions, **columns):
        assert (prompts, list(columns)) == (["Why?"] * 2, ["solution"])
        return [text.count("a") for text in completions]

    assert scored(reward).rewards.tolist() == [[1, 4]]
    assert scored(lambda *given, **columns: reward(*given, **columns)).rewards.tolist() == [[1, 4]]


@pytest.mark.parametrize(
    "reward",
    [
        lambda completions, **_: [turns[0]["content"] for turns in completions],
        lambda completions, **given: given["completion_ids"],
    ],
)
def test_a_function_that_needs_a_form_is_told_of_the_key(reward):
    with pytest.raises(BurnishError, match='form = "messages"'):
        scored(reward)


def test_an_async_function_has_one_loop_for_all_its_calls_even_from_within_another():
    loops = set()

    async def reward(completions, **_):
        loops.add(asyncio.get_running_loop())
        return await asyncio.gather(*(asyncio.sleep(0, len(text)) for text in completions))

    async def as_in_a_notebook():
        return scored(reward)

    assert scored(reward).rewards.tolist() == asyncio.run(as_in_a_notebook()).rewards.tolist() == [[17, 8]]
    assert len(loops) == 1


def test_an_async_function_that_exits_or_hangs_stops_the_run_as_any_other():
    async def exits(completions):
        raise SystemExit(3)

    async def hangs(completions):
        await asyncio.sleep(1000)

    with pytest.raises(BurnishError, match="raised SystemExit: 3"):
        scored(exits)
    with pytest.raises(BurnishError, match="within its timeout"):
        scored(hangs, timeout=0.2)


THOUGHTS = ["<think>4</think>5", "[THINK]5[/THINK]4", "<|channel>thought\n4<channel|>", "<think>4", "5</think>4"]


@pytest.mark.parametrize(("metric", "pattern"), [("final-number", None), ("exact_match", None), ("regex", "4")])
def test_built_in_rewards_read_the_answer_without_its_thought(metric, pattern):
    reward = MetricReward(metric, pattern, 64)
    assert reward(completions_of(*THOUGHTS)).values == [0, 1, 0, 0, 1]
    assert reward(completions_of("4", opened="<think>")).values == [0]


def test_a_pattern_about_thoughts_sees_them():
    for pattern in (r"<(think|answer)>", r"<think\s*>"):
        assert MetricReward("regex", pattern, 64)(completions_of(*THOUGHTS)).values == [1, 0, 0, 1, 0]
    assert MetricReward("regex", r"<\/think>", 64)(completions_of(*THOUGHTS)).values == [1, 0, 0, 0, 1]
