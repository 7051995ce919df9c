"""The loss of the policy methods that have no value head: policy gradient, KL from the reference model, and entropy.

Sampling takes no gradient, so the loss scores the sampled tokens again, with the advantages that `methods.py` found.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from burnish.data.packing import Batch
from burnish.decoding.sampling import Sampling
from burnish.losses import Weighted, policy_gradient
from burnish.losses.ppo import clipped_objective
from burnish.losses.softmax import token_entropy, token_kl
from burnish.losses.vocabulary import Projection, vocabulary_loss
from burnish.mesh.programs import compiled
from burnish.models.lora import StartingWeights, without_adapters
from burnish.models.model import Model
from burnish.training.state import MODEL, REFERENCE, Models
from burnish.weights import Flat


def reference_of(models: Models) -> Model:
    """The starting model. With LoRA it shares the policy's frozen weights, and otherwise it is a copy."""
    reference = models.get(REFERENCE)
    if reference is None:
        return without_adapters(models[MODEL])
    if isinstance(reference, StartingWeights):
        return reference.laid_over(models[MODEL])
    return reference


def projection_of(model: Model, batch: Batch) -> Projection:
    """Runs a language model up to its logits, which `vocabulary_loss` computes a chunk at a time."""
    return model.head(model.body, model.body(batch.tokens))


def divisor_of(batch: Batch) -> Array:
    """A micro-batch's share of what its update's loss is divided by. Unless it says so, that is its tokens' weight."""
    return jnp.sum(batch.per_token.get("divisor", batch.per_token["weights"]))


def sum_by_segment(values: Float[Array, "row time"], batch: Batch) -> Float[Array, "slot segment"]:
    segments = jnp.ravel(batch.tokens.segments) - 1  # Padding becomes -1, which the sum drops.
    return jax.ops.segment_sum(values.ravel(), segments, batch.first.size).reshape(batch.first.shape)


@dataclass(frozen=True)
class Clipping:
    """For a rollout that gives several updates: how far the probability ratio may fall and rise, and still pay."""

    low: float
    high: float
    by_sequence: bool
    """Whether each token takes the geometric mean of its completion's ratios (Zheng et al. 2025, GSPO)."""


@dataclass(frozen=True)
class PolicyLoss:
    """-advantage * log p + kl_weight * KL - entropy_weight * entropy, for each sampled token.

    It reads "targets", "weights" and "advantages" for each token. Log-probabilities are those of the distribution
    sampled. KL and entropy are exact sums over the vocabulary, at the sampling temperature and before top-k and top-p,
    so no filter can bias them.

    With `clipping`, the first term is -min(ratio * advantage, clip(ratio) * advantage), and it also reads "log_probs".
    """

    sampling: Sampling
    kl_weight: float | None
    """With 0 the KL is only reported. None leaves the reference model unread."""
    entropy_weight: float = 0.0
    clipping: Clipping | None = None

    def __call__(self, models: Models, batch: Batch) -> dict[str, Weighted]:
        policy = projection_of(models[MODEL], batch)
        fixed = []
        if self.kl_weight is not None:
            fixed.append(projection_of(reference_of(models), batch))
        weights = batch.per_token["weights"]
        inputs = self.sampling.scorer_inputs(batch)
        if self.clipping is not None and self.clipping.by_sequence:
            inputs = inputs | {"log_probs": self._old_log_probs_by_sequence(policy, batch)}
        total, values = vocabulary_loss(self.score, policy, weights > 0, inputs, fixed)
        reported = {name: Weighted.where(weights > 0, value) for name, value in values.items()}
        return {"policy_loss": Weighted(total, divisor_of(batch)), **reported}

    def score(
        self, logits: Array, token: dict[str, Array], reference: Array | None = None
    ) -> tuple[Array, dict[str, Array]]:
        """Gives the loss of each token in a chunk, and the values that are reported for it."""
        log_probs = self.sampling.log_probs(logits, token)
        values: dict[str, Array] = {}
        if self.clipping is None:
            losses = policy_gradient(log_probs, token["advantages"], reduction="none").total
        else:
            clips = self.clipping.low, self.clipping.high
            losses, values = clipped_objective(log_probs, token["log_probs"], token["advantages"], *clips)

        temperature = self.sampling.temperature
        values |= {"log_prob": log_probs, "entropy": token_entropy(logits / temperature)}
        if self.entropy_weight:
            losses -= self.entropy_weight * values["entropy"]
        if reference is not None:
            values["kl"] = token_kl(logits / temperature, reference / temperature)
        if self.kl_weight:
            losses += self.kl_weight * values["kl"]
        return token["weights"] * losses, values

    def _old_log_probs_by_sequence(self, policy: Projection, batch: Batch) -> Float[Array, "row time"]:
        """Stand-ins for the old log-probabilities, against which each token's ratio is that of its completion.

        A token's gradient is then the ratio times that of its own log-probability. Summed over a completion, that is
        the gradient of the completion's ratio, so the loss stays a sum over tokens, as `vocabulary_loss` needs.
        """
        is_target = batch.per_token["weights"] > 0
        log_probs = _log_probs(self.sampling, policy, batch)
        log_ratios = jnp.where(is_target, log_probs - batch.per_token["log_probs"], 0.0)
        means = sum_by_segment(log_ratios, batch) / jnp.maximum(sum_by_segment(1.0 * is_target, batch), 1)
        return log_probs - means.ravel()[jnp.maximum(batch.tokens.segments - 1, 0)]


@compiled
def scored_log_probs(sampling: Sampling, model: Flat, batch: Batch) -> Float[Array, "row time"]:
    """Each sampled token's log-probability as the loss finds it. In bfloat16, the sampler rounds otherwise."""
    return _log_probs(sampling, projection_of(model.tree, batch), batch)


def _log_probs(sampling: Sampling, policy: Projection, batch: Batch) -> Float[Array, "row time"]:
    def score(logits: Array, token: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        log_probs = sampling.log_probs(logits, token)
        return log_probs, {"log_prob": log_probs}

    is_target = batch.per_token["weights"] > 0
    _, values = vocabulary_loss(score, jax.lax.stop_gradient(policy), is_target, sampling.scorer_inputs(batch))
    return values["log_prob"]
