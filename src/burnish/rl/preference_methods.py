"""The preference methods: what model each trains, and what its loss is.

A method is a loss, a `PreferenceMethod`, and a line in `PREFERENCE_METHODS` at the end of this file. All other code
asks the entry, and never tests the method's name.

In the packed example of a pair, the first segment is the chosen completion and the second is the rejected one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from burnish.data.packing import Batch
from burnish.losses import Weighted
from burnish.losses.softmax import log_probability
from burnish.losses.vocabulary import vocabulary_loss
from burnish.rl.policy_loss import projection_of, reference_of, sum_by_segment
from burnish.training.state import MODEL, Loss, Models

if TYPE_CHECKING:  # The settings take their choices from this file's table.
    from burnish.rl.settings import PreferenceSettings

PREFERENCE_LOSS = "preference_loss"
"""The term that every method minimises. Its other terms are only reported."""


@dataclass(frozen=True, kw_only=True)
class PreferenceMethod:
    generates: bool
    """Whether it trains a model that writes completions, or else one that gives a text a score."""
    reads_reference: bool
    """Whether its losses read the starting model."""
    paired: bool = True
    """Whether a row has a chosen and a rejected completion, or else one that is labelled good or bad."""
    loss: Callable[["PreferenceSettings"], Loss]
    eval_loss: Callable[["PreferenceSettings"], Loss]
    keys: tuple[str, ...] = ()
    """The recipe keys that it reads, of those in [preference] that only some methods do."""


def bradley_terry(rewards: Float[Array, "slot 2"], weights: Float[Array, " slot"]) -> dict[str, Weighted]:
    """-log sigmoid(chosen - rejected), after Bradley and Terry 1952. In the accuracy, a tie counts as half right."""
    margins = rewards[:, 0] - rewards[:, 1]
    values = {
        PREFERENCE_LOSS: jax.nn.softplus(-margins),
        "accuracy": (jnp.sign(margins) + 1) / 2,
        "chosen_reward": rewards[:, 0],
        "rejected_reward": rewards[:, 1],
    }
    return {name: Weighted.where(weights, value) for name, value in values.items()}


def of_log_ratios(
    terms_of: Callable[[Float[Array, "slot segment"]], dict[str, Weighted]],
    models: Models,
    batch: Batch,
    differentiable: bool,
) -> dict[str, Weighted]:
    """The terms that a function gives of each completion's log(policy / reference).

    `vocabulary_loss` differentiates only sums over tokens, and such a loss is not one. So a first pass finds the loss,
    and its gradient with respect to each token's log-probability. A second pass, which evaluation leaves out, applies
    the chain rule: it differentiates the sum of the log-probabilities, each times that gradient.
    """
    policy = projection_of(models[MODEL], batch)
    reference = projection_of(reference_of(models), batch)
    is_target = batch.per_token["weights"] > 0

    def loss_of(log_ratios: Array) -> tuple[Array, dict[str, Weighted]]:
        terms = terms_of(sum_by_segment(log_ratios, batch))
        return terms[PREFERENCE_LOSS].total, terms

    _, values = vocabulary_loss(_log_ratios, jax.lax.stop_gradient(policy), is_target, batch.per_token, [reference])
    if not differentiable:
        return terms_of(sum_by_segment(values["ratio"], batch))

    gradients, terms = jax.grad(loss_of, has_aux=True)(values["ratio"])
    surrogate, _ = vocabulary_loss(_chain_rule, policy, is_target, batch.per_token | {"gradients": gradients})
    only_its_gradient = surrogate - jax.lax.stop_gradient(surrogate)
    loss = terms[PREFERENCE_LOSS]
    return terms | {PREFERENCE_LOSS: Weighted(loss.total + only_its_gradient, loss.weight)}


def _log_ratios(logits: Array, token: dict[str, Array], reference: Array) -> tuple[Array, dict[str, Array]]:
    log_probs = log_probability(logits, token["targets"])
    reference_log_probs = log_probability(reference, token["targets"])
    return log_probs, {"ratio": log_probs - reference_log_probs}


def _chain_rule(logits: Array, token: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
    return token["gradients"] * log_probability(logits, token["targets"]), {}


# DPO: Rafailov et al. 2023, "Direct Preference Optimization: Your Language Model is Secretly a Reward Model"


@dataclass(frozen=True)
class DpoLoss:
    """The Bradley-Terry loss, with beta * log(policy / reference) as a completion's reward."""

    beta: float
    differentiable: bool = True

    def __call__(self, models: Models, batch: Batch) -> dict[str, Weighted]:
        def terms_of(log_ratios: Array) -> dict[str, Weighted]:
            return bradley_terry(self.beta * log_ratios, batch.values["weight"])

        return of_log_ratios(terms_of, models, batch, self.differentiable)


DPO = PreferenceMethod(
    generates=True,
    reads_reference=True,
    loss=lambda settings: DpoLoss(settings.beta),
    eval_loss=lambda settings: DpoLoss(settings.beta, differentiable=False),
    keys=("preference.beta",),
)


# KTO: Ethayarajh et al. 2024, "KTO: Model Alignment as Prospect Theoretic Optimization"


@dataclass(frozen=True)
class KtoLoss:
    """1 - sigmoid(beta * (r - z)) for a good completion, and 1 - sigmoid(beta * (z - r)) for a bad one.

    r is log(policy / reference). The reference point z comes with the batch, and has no gradient.
    """

    beta: float
    good_weight: float = 1.0
    bad_weight: float = 1.0
    differentiable: bool = True

    def __call__(self, models: Models, batch: Batch) -> dict[str, Weighted]:
        weights = batch.values["weight"]
        is_good = batch.values["is_good"] > 0

        def terms_of(log_ratios: Array) -> dict[str, Weighted]:
            rewards = self.beta * log_ratios[:, 0]
            gains = rewards - self.beta * batch.values["reference_point"]
            margins = jnp.where(is_good, gains, -gains)
            losses = jnp.where(is_good, self.good_weight, self.bad_weight) * jax.nn.sigmoid(-margins)
            return {
                PREFERENCE_LOSS: Weighted.where(weights, losses),
                "accuracy": Weighted.where(weights, (jnp.sign(margins) + 1) / 2),
                "chosen_reward": Weighted.where(weights * is_good, rewards),
                "rejected_reward": Weighted.where(weights * ~is_good, rewards),
            }

        return of_log_ratios(terms_of, models, batch, self.differentiable)


def mean_log_ratio(models: Models, batch: Batch) -> dict[str, Weighted]:
    """The mean over completions of log(policy / reference), from which KTO's reference point is found."""

    def terms_of(log_ratios: Array) -> dict[str, Weighted]:
        return {"log_ratio": Weighted.where(batch.values["weight"], log_ratios[:, 0])}

    return of_log_ratios(terms_of, models, batch, differentiable=False)


KTO = PreferenceMethod(
    generates=True,
    reads_reference=True,
    paired=False,
    loss=lambda settings: KtoLoss(settings.beta, settings.good_weight, settings.bad_weight),
    eval_loss=lambda settings: KtoLoss(settings.beta, differentiable=False),
    keys=("preference.beta", "preference.good_weight", "preference.bad_weight"),
)


# A reward model: Stiennon et al. 2020, "Learning to summarize from human feedback"


def reward_model_loss(models: Models, batch: Batch) -> dict[str, Weighted]:
    """The Bradley-Terry loss, with the model's one output as a completion's reward."""
    rewards = models[MODEL](batch)[..., 0]
    return bradley_terry(rewards, batch.values["weight"])


REWARD_MODEL = PreferenceMethod(
    generates=False,
    reads_reference=False,
    loss=lambda settings: reward_model_loss,
    eval_loss=lambda settings: reward_model_loss,
)


PREFERENCE_METHODS: dict[str, PreferenceMethod] = {
    "dpo": DPO,
    "kto": KTO,
    "reward-model": REWARD_MODEL,
}
