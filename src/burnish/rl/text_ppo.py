"""The parts of PPO for text, which its entry in `methods.py` puts together.

As in Ziegler et al. 2019, "Fine-Tuning Language Models from Human Preferences", the policy has a value head, and the
KL penalty is a reward for each token. The formulas that PPO shares with agents in environments are in `losses/ppo.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from burnish.data.dataset import permutation
from burnish.data.packing import Batch, unpack_tokens
from burnish.decoding.sampling import Sampling
from burnish.errors import BurnishError
from burnish.losses import Weighted, discounted_returns, ppo
from burnish.losses.softmax import log_probability, token_entropy, token_kl
from burnish.losses.vocabulary import vocabulary_loss
from burnish.mesh.programs import compiled
from burnish.noise import fold
from burnish.rl.policy_loss import divisor_of, projection_of, reference_of
from burnish.rl.ppo_settings import PpoSettings
from burnish.rl.rollout import ByToken
from burnish.training.state import MODEL, Metrics, Models

# The proportional controller of Ziegler et al., which moves the KL weight by at most 2% a round.
_KL_GAIN = 0.1
_LARGEST_KL_ERROR = 0.2


@dataclass(frozen=True)
class PpoLoss:
    """The clipped objective and the value head's error.

    It reads "targets", "weights", "advantages", "returns" and the sampler's "log_probs" for each token.
    """

    sampling: Sampling
    settings: PpoSettings
    entropy_weight: float

    def __call__(self, models: Models, batch: Batch) -> dict[str, Weighted]:
        model = models[MODEL]
        weights = batch.per_token["weights"]
        hidden = model.body(batch.tokens)
        inputs = self.sampling.scorer_inputs(batch)
        total, reported = vocabulary_loss(self.score, model.head(model.body, hidden), weights > 0, inputs)
        value_errors = self.settings.values.losses(model.critic(hidden), batch.per_token["returns"])
        return {
            "policy_loss": Weighted(total, divisor_of(batch)),
            "value_loss": Weighted.where(weights, value_errors),
            **{name: Weighted.where(weights > 0, value) for name, value in reported.items()},
        }

    def score(self, logits: Array, token: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        log_probs = self.sampling.log_probs(logits, token)
        losses, reported = ppo.clipped_objective(log_probs, token["log_probs"], token["advantages"], self.settings.clip)
        reported["entropy"] = token_entropy(logits / self.sampling.temperature)
        if self.entropy_weight:
            losses -= self.entropy_weight * reported["entropy"]
        return token["weights"] * losses, reported


def estimate_advantages(
    *,
    loss: PpoLoss,
    models: Models,
    batches: Sequence[Batch],
    rewards: ByToken,
    drawn: Sequence[np.ndarray],
    discount: float,
    kl_weight: float,
) -> tuple[ByToken, ByToken, Metrics]:
    """Gives each token's advantage, the return that the value head should learn for it, and the rollout's metrics.

    `batches` hold the completions that have a reward, and `rewards` has a row of NaN for each other. `drawn` marks
    the model's own tokens in each completion. A tool's answer is no action, and no time passes in it.
    """
    lengths = np.array([is_own.sum() for is_own in drawn])
    within_completion = np.arange(rewards.shape[1]) < lengths[:, None]
    mask = within_completion & ~np.isnan(rewards)

    outputs = [_values_and_divergences(loss, models, batch, bool(kl_weight)) for batch in batches]
    measured = np.zeros((*rewards.shape, 3), np.float32)
    scored = np.flatnonzero(mask[:, 0]).tolist()
    for index, with_prompt in zip(scored, unpack_tokens(batches, outputs), strict=True):
        measured[index, : lengths[index]] = with_prompt[-len(drawn[index]) :][drawn[index]]
    values, log_ratios, kl = measured.transpose(2, 0, 1)

    penalised = loss.settings.preprocessed(rewards) - kl_weight * log_ratios
    penalised = np.where(mask, penalised, 0).astype(np.float32)
    advantages, returns, report = advantages_and_returns(loss.settings, discount, penalised, values, mask)

    metrics = {name: float(value) for name, value in report.items()}
    if kl_weight and mask.any():
        metrics["kl"] = float(kl[mask].mean())
        metrics["kl_weight"] = kl_weight
    return np.where(mask[:, :1], advantages, np.nan), np.asarray(returns), metrics


@compiled
def _values_and_divergences(
    loss: PpoLoss, models: Models, batch: Batch, reads_reference: bool
) -> Float[Array, "row time 3"]:
    """Each token's value, its log-ratio to the reference model, and the exact KL at its position."""
    model = models[MODEL]
    temperature = loss.sampling.temperature
    hidden = model.body(batch.tokens)
    values = loss.settings.values.value(model.critic(hidden))
    if not reads_reference:
        return jnp.stack([values, values * 0, values * 0], -1)

    def score(logits: Array, token: dict[str, Array], reference: Array) -> tuple[Array, dict[str, Array]]:
        logits = logits / temperature
        reference = reference / temperature
        log_ratio = log_probability(logits, token["targets"]) - log_probability(reference, token["targets"])
        return log_ratio, {"ratio": log_ratio, "kl": token_kl(logits, reference)}

    fixed = [projection_of(reference_of(models), batch)]
    is_target = batch.per_token["weights"] > 0
    _, divergences = vocabulary_loss(score, model.head(model.body, hidden), is_target, batch.per_token, fixed)
    return jnp.stack([values, divergences["ratio"], divergences["kl"]], -1)


@jax.jit(static_argnums=(0, 1))
def advantages_and_returns(
    settings: PpoSettings, discount: float, rewards: Array, values: Array, mask: Array
) -> tuple[Array, Array, dict[str, Array]]:
    """Generalised advantage estimation (Schulman et al. 2016), with a report on how well the values fit."""
    next_values = jnp.roll(values, -1, 1)
    # A completion that runs into the limit has had its reward, so that is a termination too.
    is_last = ~jnp.pad(mask[:, 1:], ((0, 0), (0, 1)))
    advantages = ppo.generalised_advantages(
        rewards.T, values.T, next_values.T, is_last.T, is_last.T, discount, settings.gae_lambda
    ).T
    returns = advantages + values
    if settings.value_buckets > 1:
        # A distribution is of whole returns. Optimism in their bootstrap would feed on itself.
        returns = discounted_returns(rewards, discount=discount)
    if settings.normalise_advantages:
        advantages = ppo.standardise(advantages, mask)
    return advantages, returns, settings.values.report(values, returns, mask)


def adapted_kl_weight(kl_weight: float, kl: float, target: float) -> float:
    """The weight for the next rollout, which rises while the KL is above its target and falls while it is below."""
    error = float(np.clip(kl / target - 1, -_LARGEST_KL_ERROR, _LARGEST_KL_ERROR))
    return kl_weight * (1 + _KL_GAIN * error)


def shuffled_minibatches(settings: PpoSettings, samples: np.ndarray, key: Any) -> list[np.ndarray]:
    """Deals the indices of the samples into minibatches, in a new order for each epoch."""
    count = 1
    if settings.minibatch_size:
        # They are as equal as they can be, since a small last one would get as long a step as the others.
        count = max(1, len(samples) // settings.minibatch_size)
    seed = int(fold(key, "ppo"))
    minibatches = []
    for epoch in range(settings.epochs):
        shuffled = samples[permutation(len(samples), seed, epoch)]
        minibatches += np.array_split(shuffled, count)
    return minibatches


def check_minibatch_size(settings: PpoSettings, rollout_size: int) -> None:
    if settings.minibatch_size and settings.minibatch_size > rollout_size:
        raise BurnishError(
            f"A rollout of {rollout_size} completions is too small for one minibatch of {settings.minibatch_size}. "
            "Raise train.batch_size, or lower ppo.minibatch_size."
        )


def check_unfiltered(sampling: Sampling) -> None:
    if sampling.filters or sampling.repetition_penalty != 1:
        raise BurnishError(
            "PPO's KL penalty is the log-ratio of each sampled token, which top-k and top-p can turn into a bonus. "
            "Remove decode.top_k, decode.top_p, decode.min_p and decode.repetition_penalty, "
            "or choose another policy.method."
        )
