import numpy as np
import pytest

from burnish.rl.baselines import flatness, weigh
from burnish.rl.rollout import Completion, Rollout
from burnish.rl.settings import PolicySettings


def group(*completions):
    """Each is (its length, its reward for the whole, its rewards by token)."""
    made = [
        Completion(
            np.zeros(length), "", True, whole + sum(tokens or ()), {}, np.zeros(length), tokens and np.array(tokens)
        )
        for length, whole, tokens in completions
    ]
    return Rollout([None], [made])


def test_a_token_is_weighed_by_the_return_from_it_against_the_others_at_its_position():
    rollout = group((2, 1.0, [1, 2]), (3, 0.0, [0, 0, 4]), (1, np.nan, None))
    advantages, *_ = weigh(PolicySettings(method="rloo", group_size=3, discount=0.5), rollout, 3, {})
    # The returns are 2.5, 3, 0 and 1, 2, 4.
    np.testing.assert_allclose(advantages, [[1.5, 1, -4], [-1.5, -1, 4], [np.nan] * 3])


def test_a_reward_for_the_whole_reaches_each_token_discounted():
    rollout = group((3, 5.0, None), (1, 1.0, None))
    advantages, _, metrics = weigh(PolicySettings(method="self-critical", discount=0.5), rollout, 4, {})
    assert advantages.tolist() == [[1, 2, 4, 0]] and metrics == {"greedy_reward": 1}


def test_reinforce_keeps_a_running_baseline_for_each_position():
    policy = PolicySettings(method="reinforce", baseline_decay=0.5)
    advantages, carry, _ = weigh(policy, group((2, 0.0, [1, 3])), 2, {"baselines": [2.0, 1.0]})
    assert advantages.tolist() == [[2, 2]] and carry["baselines"] == pytest.approx([3, 2])


@pytest.mark.parametrize(("method", "share"), [("grpo", 1), ("self-critical", 0), ("reinforce", 0), ("ppo", 0)])
def test_every_method_reports_a_rollout_with_one_reward(method, share):
    policy = PolicySettings(method=method)
    assert flatness(policy, np.zeros((2, 2))) == {"flat_groups": 1}
    assert flatness(policy, np.array([[0.0, 0], [1, 1]])) == {"flat_groups": share}
