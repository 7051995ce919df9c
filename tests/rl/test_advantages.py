import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from burnish.rl import advantages

NAN = np.nan
GROUP_METHODS = [advantages.leave_one_out, advantages.standardised]


def test_leave_one_out_subtracts_the_mean_of_the_others_in_each_group():
    assert_allclose(advantages.leave_one_out(np.array([[1.0, 2, 6], [0, 0, 3]])), [[-3, -1.5, 4.5], [-1.5, -1.5, 3]])


def test_standardised_divides_by_each_groups_sample_deviation():
    assert_allclose(advantages.standardised(np.array([[1.0, 2, 3], [30, 10, 20]])), [[-1, 0, 1], [1, -1, 0]], atol=2e-4)


def test_each_prompt_has_its_own_greedy_baseline():
    assert_allclose(advantages.against_greedy(np.array([[1.0, 4], [2, 0]]), np.array([3.0, 1])), [[-2, 1], [1, -1]])


def test_the_running_baseline_starts_at_the_first_mean_and_then_lags_the_batch():
    gains, baseline = advantages.against_running_mean(np.array([[1.0], [3.0]]), None, 0.9)
    assert_allclose(gains, [[-1], [1]])
    gains, baseline = advantages.against_running_mean(np.array([[10.0], [14.0]]), baseline, 0.9)
    assert_allclose(gains, [[8], [12]])
    assert baseline == pytest.approx(0.9 * 2 + 0.1 * 12)


def test_a_batch_with_no_reward_leaves_the_running_baseline():
    assert advantages.against_running_mean(np.array([[NAN, NAN]]), 2.0, 0.9)[1] == 2.0


@pytest.mark.parametrize("method", GROUP_METHODS)
@pytest.mark.parametrize("rewards", [np.full(8, 0.35, np.float32), np.full(7, 0.35), np.array([0.1 + 0.2, 0.3])])
def test_rewards_equal_up_to_rounding_give_exactly_zero(method, rewards):
    assert_array_equal(method(rewards[None]), 0)
    assert advantages.flat_groups(rewards[None]).all()


def test_the_odd_one_out_stays_of_order_one():
    rewards = np.array([[0.35] * 7 + [0.95]], np.float32)
    assert_allclose(advantages.leave_one_out(rewards), [[-0.6 / 7] * 7 + [0.6]], rtol=1e-5)
    assert_allclose(advantages.standardised(rewards), np.array([[-1] * 7 + [7]]) / 8**0.5, rtol=1e-3)
    assert not advantages.flat_groups(rewards).any()


def test_an_unscored_sample_stays_out_of_its_groups_baseline():
    rewards = np.array([[1, NAN, 3]])
    assert_allclose(advantages.centred(rewards), [[-1, NAN, 1]])
    assert_allclose(advantages.leave_one_out(rewards), [[-2, NAN, 2]])
    assert_allclose(advantages.standardised(rewards), [[-(0.5**0.5), NAN, 0.5**0.5]], atol=1e-4)
    assert_allclose(advantages.against_running_mean(rewards, None, 0.9)[0], [[-1, NAN, 1]])


@pytest.mark.parametrize("method", GROUP_METHODS)
def test_a_group_with_one_score_or_none_pushes_nothing(method):
    assert_array_equal(method(np.array([[5, NAN], [NAN, NAN]])), [[0, NAN], [NAN, NAN]])
