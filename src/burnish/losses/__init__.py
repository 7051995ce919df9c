"""Losses as pure functions of arrays. Each gives a `Weighted`: a sum and the weight to divide it by."""

from burnish.losses.policy import discounted_returns, kl_divergence, policy_gradient
from burnish.losses.sequences import length_mask, roll
from burnish.losses.supervised import (
    cross_entropy,
    entropy,
    sigmoid_cross_entropy,
    soft_cross_entropy,
    squared_error,
)
from burnish.losses.weighted import Weighted, reduce

__all__ = [
    "Weighted",
    "cross_entropy",
    "discounted_returns",
    "entropy",
    "kl_divergence",
    "length_mask",
    "policy_gradient",
    "reduce",
    "roll",
    "sigmoid_cross_entropy",
    "soft_cross_entropy",
    "squared_error",
]
