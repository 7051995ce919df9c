"""The methods that weigh each sample against a baseline, with no value head."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from burnish.losses import discounted_returns
from burnish.rl import advantages
from burnish.rl.rollout import Rollout
from burnish.rl.settings import GROUP_METHODS, PolicySettings
from burnish.training.state import Metrics

_returns = jax.jit(discounted_returns, static_argnames="width")


class Weighed(NamedTuple):
    advantages: Float[np.ndarray, "completion time"]
    """NaN for a completion that has none."""
    carry: dict[str, Any]
    metrics: Metrics


def flatness(policy: PolicySettings, rewards: advantages.Rewards) -> Metrics:
    """For a method that compares no samples of one prompt, the whole rollout is one group."""
    groups = rewards if policy.method in GROUP_METHODS else rewards.reshape(1, -1)
    return {"flat_groups": float(advantages.flat_groups(groups).mean())} if groups.size > 1 else {}


def weigh(policy: PolicySettings, both: Rollout, width: int, carry: Mapping[str, Any]) -> Weighed:
    """For self-critical training, the last completion of each group is the greedy one.

    Where rewards come token by token, each position's return has a baseline of its own.
    """
    size, shape = policy.group_size or 1, both.rewards.shape
    if both.by_token:
        by_time = np.asarray(_returns(np.nan_to_num(both.token_rewards(width)), discount=policy.discount))
        returns = np.where(np.isnan(both.rewards), np.nan, by_time.T.reshape(width, *shape))
    else:
        returns = both.rewards[None]
    kept, metrics = {}, {}
    if policy.method == "reinforce":
        earlier = list(carry.get("baselines", ())) + [None] * len(returns)
        pairs = zip(returns, earlier, strict=False)
        gains, kept["baselines"] = map(
            list, zip(*(advantages.against_running_mean(*pair, policy.baseline_decay) for pair in pairs), strict=True)
        )
    elif policy.method == "self-critical":
        gains = [advantages.against_greedy(each[:, :size], each[:, size]) for each in returns]
        metrics["greedy_reward"] = float(advantages.masked_mean(both.rewards[:, size]))
    else:
        gains = list(map(advantages.leave_one_out if policy.method == "rloo" else advantages.standardised, returns))
    table = np.reshape(gains, (len(returns), -1)).T
    if len(returns) < width:
        spread = _returns(
            np.nan_to_num(table[:, 0]), both.first_samples(size).lengths, discount=policy.discount, width=width
        )
        table = np.where(np.isnan(table), np.nan, np.asarray(spread))
    return Weighed(table, kept, metrics)
