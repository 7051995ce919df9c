"""The advantages of each policy method, on paper. Nothing here runs a model."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from burnish.decoding.sampling import Sampling
from burnish.rl import methods
from burnish.rl.episode import Episode
from burnish.rl.ppo_settings import PpoSettings
from burnish.rl.rollout import Completion, Rollout
from burnish.rl.settings import PolicySettings

NAN = np.nan
GROUP_METHODS = [methods.rloo_advantages, methods.grpo_advantages]


def test_rloo_subtracts_the_mean_of_the_others_in_each_group():
    assert_allclose(methods.rloo_advantages(np.array([[1.0, 2, 6], [0, 0, 3]])), [[-3, -1.5, 4.5], [-1.5, -1.5, 3]])


def test_grpo_divides_by_each_groups_sample_deviation():
    assert_allclose(methods.grpo_advantages(np.array([[1.0, 2, 3], [30, 10, 20]])), [[-1, 0, 1], [1, -1, 0]], atol=2e-4)


def test_each_prompt_has_its_own_greedy_baseline():
    assert_allclose(methods.self_critical_advantages(np.array([[1.0, 4, 3], [2, 0, 1]])), [[-2, 1], [1, -1]])


def test_the_running_baseline_starts_at_the_first_mean_and_then_lags_the_batch():
    advantages, baseline = methods.reinforce_advantages(np.array([[1.0], [3.0]]), None, 0.9)
    assert_allclose(advantages, [[-1], [1]])
    advantages, baseline = methods.reinforce_advantages(np.array([[10.0], [14.0]]), baseline, 0.9)
    assert_allclose(advantages, [[8], [12]])
    assert baseline == pytest.approx(0.9 * 2 + 0.1 * 12)


def test_a_batch_with_no_reward_leaves_the_running_baseline():
    assert methods.reinforce_advantages(np.array([[NAN, NAN]]), 2.0, 0.9)[1] == 2.0


@pytest.mark.parametrize("method", GROUP_METHODS)
@pytest.mark.parametrize("rewards", [np.full(8, 0.35, np.float32), np.full(7, 0.35), np.array([0.1 + 0.2, 0.3])])
def test_rewards_equal_up_to_rounding_give_exactly_zero(method, rewards):
    assert_array_equal(method(rewards[None]), 0)
    assert methods.flat_groups(rewards[None]).all()


def test_the_odd_one_out_stays_of_order_one():
    rewards = np.array([[0.35] * 7 + [0.95]], np.float32)
    assert_allclose(methods.rloo_advantages(rewards), [[-0.6 / 7] * 7 + [0.6]], rtol=1e-5)
    assert_allclose(methods.grpo_advantages(rewards), np.array([[-1] * 7 + [7]]) / 8**0.5, rtol=1e-3)
    assert not methods.flat_groups(rewards).any()


def test_an_unscored_sample_stays_out_of_its_groups_baseline():
    rewards = np.array([[1, NAN, 3]])
    assert_allclose(methods.centred(rewards), [[-1, NAN, 1]])
    assert_allclose(methods.rloo_advantages(rewards), [[-2, NAN, 2]])
    assert_allclose(methods.grpo_advantages(rewards), [[-(0.5**0.5), NAN, 0.5**0.5]], atol=1e-4)
    assert_allclose(methods.reinforce_advantages(rewards, None, 0.9)[0], [[-1, NAN, 1]])


@pytest.mark.parametrize("method", GROUP_METHODS)
def test_a_group_with_one_score_or_none_pushes_nothing(method):
    assert_array_equal(method(np.array([[5, NAN], [NAN, NAN]])), [[0, NAN], [NAN, NAN]])


def completion(length, reward=0.0, by_token=None):
    """`reward` is for the whole completion, and comes on top of those by token."""
    zeros = np.zeros(length)
    episode = Episode(prompt=None, ids=zeros, drawn=zeros == 0, log_probs=zeros, text="", ended=True)
    return Completion(episode, reward + sum(by_token or ()), {}, None if by_token is None else np.array(by_token))


def estimate(policy, group, max_new_tokens, carry=None):
    config = methods.MethodConfig(
        policy=policy, ppo=PpoSettings(), sampling=Sampling(), max_new_tokens=max_new_tokens, rollout_size=len(group)
    )
    experience = methods.Experience(rollout=Rollout([group]), carry=carry or {}, models={}, pack=None)
    return policy.entry.advantages(config, experience)


def test_a_token_is_weighed_by_the_return_from_it_against_the_others_at_its_position():
    group = [completion(2, 1.0, by_token=[1, 2]), completion(3, by_token=[0, 0, 4]), completion(1, NAN)]
    estimates = estimate(PolicySettings(method="rloo", group_size=3, discount=0.5), group, 3)
    # The returns are 2.5, 3, 0 and 1, 2, 4.
    assert_allclose(estimates.per_token["advantages"], [[1.5, 1, -4], [-1.5, -1, 4], [NAN] * 3])


def test_a_reward_for_the_whole_reaches_each_token_discounted():
    sample = completion(3, 5.0)
    greedy = completion(1, 1.0)
    estimates = estimate(PolicySettings(method="self-critical", discount=0.5), [sample, greedy], 4)
    assert estimates.per_token["advantages"].tolist() == [[1, 2, 4, 0]]


def test_reinforce_keeps_a_running_baseline_for_each_position():
    policy = PolicySettings(method="reinforce", baseline_decay=0.5)
    estimates = estimate(policy, [completion(2, by_token=[1, 3])], 2, carry={"baselines": [2.0, 1.0]})
    assert estimates.per_token["advantages"].tolist() == [[2, 2]]
    assert estimates.carry["baselines"] == pytest.approx([3, 2])


@pytest.mark.parametrize(("name", "share"), [("grpo", 1), ("self-critical", 0), ("reinforce", 0), ("ppo", 0)])
def test_every_method_reports_a_rollout_with_one_reward(name, share):
    method = methods.POLICY_METHODS[name]
    assert methods.baseline_metrics(method, np.zeros((2, 2)))["flat_groups"] == 1
    assert methods.baseline_metrics(method, np.array([[0.0, 0], [1, 1]]))["flat_groups"] == share


def test_the_reward_of_the_greedy_completions_is_reported():
    assert methods.baseline_metrics(methods.SELF_CRITICAL, np.array([[5.0, 1], [0, 2]]))["greedy_reward"] == 1.5
