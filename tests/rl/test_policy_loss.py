import jax.numpy as jnp
import numpy as np
import pytest

from burnish.decoding.sampling import Sampling
from burnish.rl.policy_loss import PolicyLoss

POLICY, REFERENCE = np.log([[0.6, 0.4]], dtype=np.float32), np.log([[0.9, 0.1]], dtype=np.float32)
KL, ENTROPY = 0.31124, 0.67301


def scored(loss):
    token = {"targets": jnp.array([0]), "advantages": jnp.array([2.0]), "weights": jnp.array([1.0])}
    total, values = loss.score(jnp.asarray(POLICY), token, jnp.asarray(REFERENCE))
    return {name: value.item() for name, value in (values | {"loss": total}).items()}


def test_the_loss_is_policy_gradient_plus_kl_less_entropy():
    values = scored(PolicyLoss(Sampling(), kl_weight=0.5, entropy_weight=0.25))
    assert values["loss"] == pytest.approx(-2 * np.log(0.6) + 0.5 * KL - 0.25 * ENTROPY, abs=1e-4)


def test_a_filter_cannot_turn_the_kl_penalty_into_a_bonus():
    # The only token that can be drawn has a log-ratio of -0.405.
    values = scored(PolicyLoss(Sampling(top_k=1), kl_weight=1.0))
    assert values == pytest.approx({"log_prob": 0, "kl": KL, "entropy": ENTROPY, "loss": KL}, abs=1e-4)
