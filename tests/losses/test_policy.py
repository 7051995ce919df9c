import jax
import numpy as np
import pytest

from burnish.errors import BurnishError
from burnish.losses import discounted_returns, kl_divergence, policy_gradient


def test_the_gradient_is_minus_the_rows_advantage_and_none_reaches_the_advantage():
    def total(log_probs, advantages):
        return policy_gradient(log_probs, advantages, lengths=np.array([2, 1])).total

    to_log_probs, to_advantages = jax.jit(jax.grad(total, (0, 1)))(-np.ones((2, 2)), np.array([3.0, -1.0]))
    assert to_log_probs.tolist() == [[-3, -3], [1, 0]]
    assert not to_advantages.any()


def test_kl_is_that_of_the_first_distribution_from_the_second():
    logits = np.array([[0, np.log(3), -np.inf], [5, 6, 7]])
    reference = np.array([[0, 0, np.log(2)], [1, 2, 3]])
    kl = jax.jit(lambda *pair: kl_divergence(*pair, reduction="none").total)(logits, reference)
    np.testing.assert_allclose(kl, [0.75 * np.log(3), 0], atol=1e-6)


def test_a_rows_reward_is_discounted_back_from_its_last_token():
    returns = discounted_returns([4, 8, 5], [4, 2, 0], discount=0.5)
    assert returns.tolist() == [[0.5, 1, 2, 4], [4, 8, 0, 0], [0, 0, 0, 0]]


def test_a_row_longer_than_the_width_keeps_its_reward():
    assert discounted_returns([4, 8, 5], [9, 2, 1], width=4).tolist() == [[4] * 4, [8, 8, 0, 0], [5, 0, 0, 0]]


def test_token_rewards_add_up_from_the_end_and_skip_the_padding():
    rewards = [[1, 2, 4, 8], [1, 2, np.nan, 9], [7, 7, 7, 7]]
    assert discounted_returns(rewards, [4, 2, 0], discount=0.5).tolist() == [[4, 6, 8, 8], [2, 2, 0, 0], [0] * 4]


def test_whole_number_rewards_of_one_token_are_taken():
    assert discounted_returns(np.array([[3], [5]]), discount=0.5).tolist() == [[3], [5]]


def test_normalising_counts_real_tokens_only_and_leaves_the_padding_zero():
    returns = discounted_returns([1, 4, 9], [4, 2, 0], normalise=True)
    np.testing.assert_allclose(returns * np.sqrt(2), [[-1] * 4, [2, 2, 0, 0], [0] * 4], rtol=1e-6)


def test_a_reward_for_each_row_needs_lengths():
    with pytest.raises(BurnishError, match="needs lengths"):
        discounted_returns([1.0, 2.0])
