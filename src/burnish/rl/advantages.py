"""From the rewards of each prompt's samples to advantages.

NaN marks a sample with no reward. It stays out of every baseline, and its advantage is NaN.
"""

import numpy as np
from jaxtyping import Bool, Float

Rewards = Float[np.ndarray, "prompt sample"]


def masked_mean(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    """The mean of the values that are not NaN, and 0 if there are none."""
    return np.nansum(values, axis) / np.maximum(np.sum(~np.isnan(values), axis), 1)


def flat_groups(rewards: Rewards) -> Bool[np.ndarray, " prompt"]:
    """The groups whose rewards differ by no more than float32 rounding."""
    filled = np.where(np.isnan(rewards), masked_mean(rewards, 1)[:, None], rewards)
    return np.ptp(filled, axis=1) <= 4 * np.finfo(np.float32).eps * np.abs(filled).max(axis=1)


def centred(rewards: Rewards) -> Rewards:
    """Each reward less its group's mean: exactly 0 in a flat group."""
    return (rewards - masked_mean(rewards, 1)[:, None]) * ~flat_groups(rewards)[:, None]


def leave_one_out(rewards: Rewards) -> Rewards:
    """RLOO (Kool et al. 2019): each reward less the mean of the others in its group."""
    scored = np.sum(~np.isnan(rewards), axis=1, keepdims=True)
    return centred(rewards) * scored / np.maximum(scored - 1, 1)


def standardised(rewards: Rewards) -> Rewards:
    """GRPO (Shao et al. 2024): centred rewards over their group's standard deviation."""
    scored = np.sum(~np.isnan(rewards), axis=1, keepdims=True)
    deviation = np.sqrt(np.nansum(centred(rewards) ** 2, axis=1, keepdims=True) / np.maximum(scored - 1, 1))
    return centred(rewards) / (deviation + 1e-4)


def against_greedy(rewards: Rewards, greedy: Float[np.ndarray, " prompt"]) -> Rewards:
    """Self-critical training (Rennie et al. 2017): each reward less that of the greedy completion."""
    return rewards - greedy[:, None]


def against_running_mean(rewards: Rewards, baseline: float | None, decay: float) -> tuple[Rewards, float | None]:
    """REINFORCE: each reward less a running mean of earlier ones, and that mean's next value.

    The first batch is its own baseline. Starting from zero would push every early sample up.
    """
    if np.isnan(rewards).all():
        return rewards, baseline
    mean = float(masked_mean(rewards))
    baseline = mean if baseline is None else baseline
    return rewards - baseline, decay * baseline + (1 - decay) * mean
