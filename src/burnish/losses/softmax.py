"""What a loss over the vocabulary needs of each token's softmax, in as few passes over the logits as can be.

These equal `cross_entropy`, `entropy` and `kl_divergence` with no reduction. They leave out the masking and the checks
of those, and state their derivatives, which then fuse into one pass. A chunk of logits is too large for any cache, so
each pass counts. Logits must be finite, except in `log_probability`.

In the derivatives, z is the logits, dz their tangent, p = softmax(z), and E the expectation under p.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Logits = Float[Array, "token vocab"]
ByToken = Float[Array, " token"]


class _Softmax:
    """The parts of a softmax. XLA computes them once, however many of the functions below get the same logits."""

    def __init__(self, logits: Logits) -> None:
        self.shifted = logits - logits.max(-1, keepdims=True)
        self.exponentials = jnp.exp(self.shifted)
        self.total = self.exponentials.sum(-1)
        self.log_total = jnp.log(self.total)

    def expectation(self, values: Logits) -> ByToken:
        return jnp.sum(self.exponentials * values, -1) / self.total


@jax.custom_jvp
def log_probability(logits: Logits, targets: Int[Array, " token"]) -> ByToken:
    """log p[target]. Logits of minus infinity are allowed, except at the targets. A target out of range gives NaN."""
    target_logits = jnp.take_along_axis(logits, targets[:, None], -1, mode="fill", fill_value=jnp.nan)[:, 0]
    return target_logits - logits.max(-1) - _Softmax(logits).log_total


@log_probability.defjvp
def _log_probability_jvp(primals: tuple[Logits, Array], tangents: tuple[Logits, Array]) -> tuple[ByToken, ByToken]:
    """The derivative is dz[target] - E[dz]."""
    logits, targets = primals
    logits_tangent, _ = tangents
    is_target = jnp.arange(logits.shape[-1])[None, :] == targets[:, None]
    at_target = jnp.where(is_target, logits_tangent, 0.0).sum(-1)
    tangent = at_target - _Softmax(logits).expectation(logits_tangent)
    return log_probability(logits, targets), tangent


def smoothed_cross_entropy(logits: Logits, targets: Int[Array, " token"], smoothing: float) -> ByToken:
    """-log p[target], where `smoothing` is the share of the target that is spread over all tokens."""
    losses = -log_probability(logits, targets)
    if not smoothing:
        return losses
    return (1 - smoothing) * losses - smoothing * jax.nn.log_softmax(logits).mean(-1)


@jax.custom_jvp
def token_entropy(logits: Logits) -> ByToken:
    """-Σ p log p, in nats."""
    softmax = _Softmax(logits)
    return softmax.log_total - softmax.expectation(softmax.shifted)


@token_entropy.defjvp
def _entropy_jvp(primals: tuple[Logits], tangents: tuple[Logits]) -> tuple[ByToken, ByToken]:
    """The derivative is -E[(z - E[z]) dz]."""
    (logits,) = primals
    (logits_tangent,) = tangents
    softmax = _Softmax(logits)
    centred = softmax.shifted - softmax.expectation(softmax.shifted)[:, None]
    return token_entropy(logits), -softmax.expectation(centred * logits_tangent)


@jax.custom_jvp
def token_kl(logits: Logits, reference: Logits) -> ByToken:
    """Σ p (log p - log q), where q is the reference's distribution, which gets no gradient."""
    p = _Softmax(logits)
    q = _Softmax(reference)
    kl = p.expectation(p.shifted - q.shifted) - (p.log_total - q.log_total)
    return jnp.maximum(kl, 0.0)  # The floor only removes rounding error.


@token_kl.defjvp
def _kl_jvp(primals: tuple[Logits, Logits], tangents: tuple[Logits, Logits]) -> tuple[ByToken, ByToken]:
    """The derivative is E[(g - E[g]) dz], where g is the gap between z and the reference's logits."""
    logits, reference = primals
    logits_tangent, _ = tangents
    p = _Softmax(logits)
    q = _Softmax(reference)
    gaps = p.shifted - q.shifted
    centred = gaps - p.expectation(gaps)[:, None]
    return token_kl(logits, reference), p.expectation(centred * logits_tangent)


@jax.custom_jvp
def token_forward_kl(logits: Logits, teacher: Logits) -> ByToken:
    """Σ q (log q - log p), where q is the teacher's distribution, which gets no gradient."""
    return token_kl(teacher, logits)


@token_forward_kl.defjvp
def _forward_kl_jvp(primals: tuple[Logits, Logits], tangents: tuple[Logits, Logits]) -> tuple[ByToken, ByToken]:
    """The derivative is E[dz] less the same expectation under the teacher's distribution."""
    logits, teacher = primals
    logits_tangent, _ = tangents
    tangent = _Softmax(logits).expectation(logits_tangent) - _Softmax(teacher).expectation(logits_tangent)
    return token_forward_kl(logits, teacher), tangent
