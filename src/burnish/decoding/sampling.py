"""The distribution that tokens are drawn from, and the draw.

Decoding and the losses that score its samples both get the distribution from `Sampling`, so they cannot disagree.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from burnish.data.packing import Batch
from burnish.decoding.constraints import NO_TOKEN, penalised
from burnish.losses.softmax import log_probability
from burnish.noise import fold, uniform
from burnish.transformer.attend import AttentionMask

_BLOCK_SIZE = 256
# A float32 between 0 and 1 has its two highest bits clear.
_PROBABILITY_BITS = 30


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    """It comes before `logits`. A decoder applies it among its `Constraints`, and a scorer in `log_probs`."""

    @property
    def filters(self) -> bool:
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0

    def logits(
        self, raw: Float[Array, "row vocab"], keep: Int[Array, " row"] | None = None
    ) -> Float[Array, "row vocab"]:
        """The logits after the temperature, top-k, top-p and min-p. A token that is filtered out gets minus infinity.

        A scorer passes the sampled tokens as `keep`: rounding must not push one of them just outside the filter.
        """
        logits = raw / self.temperature
        vocabulary_size = logits.shape[-1]
        filtered = jax.lax.stop_gradient(logits)
        uses_top_k = 0 < self.top_k < vocabulary_size
        if not self.filters:
            return logits

        if uses_top_k:
            top_logits, _ = jax.lax.top_k(filtered, self.top_k)
            filtered = jnp.where(filtered >= top_logits.min(-1, keepdims=True), filtered, -jnp.inf)
        if self.top_p < 1:
            probabilities = jax.nn.softmax(filtered)
            filtered = jnp.where(probabilities >= _nucleus_threshold(probabilities, self.top_p), filtered, -jnp.inf)
        if self.min_p > 0:
            filtered = jnp.where(filtered >= filtered.max(-1, keepdims=True) + math.log(self.min_p), filtered, -jnp.inf)
        allowed = filtered != -jnp.inf
        if keep is not None:
            allowed |= jnp.arange(vocabulary_size)[None, :] == keep[:, None]
        return jnp.where(allowed, logits, -jnp.inf)

    def scorer_inputs(self, batch: Batch) -> dict[str, Array]:
        """What `log_probs` reads of each token: the batch's own arrays, and for a penalty the tokens up to it."""
        if self.repetition_penalty == 1:
            return batch.per_token
        tokens = batch.tokens
        mask = AttentionMask(
            query_segments=tokens.segments,
            key_segments=tokens.segments,
            query_positions=tokens.positions,
            key_positions=tokens.positions,
            start=jnp.zeros(1, jnp.int32),
            causal=True,
            reach=tokens.reach,
        )
        return batch.per_token | {"history": jnp.where(mask.visible(), tokens.ids[:, None, :], NO_TOKEN)}

    def log_probs(self, raw: Float[Array, "token vocab"], token: dict[str, Array]) -> Float[Array, " token"]:
        """The log-probability with which each of a chunk's targets was drawn."""
        if self.repetition_penalty != 1:
            raw = penalised(raw, token["history"], self.repetition_penalty)
        return log_probability(self.logits(raw, keep=token["targets"]), token["targets"])


def _nucleus_threshold(probabilities: Float[Array, "row vocab"], top_p: float) -> Float[Array, "row 1"]:
    """The largest threshold such that the tokens at or above it hold `top_p` (Holtzman et al. 2020).

    It is found one bit at a time, since positive floats order as their bits do. Sorting the vocabulary is far slower.
    """

    def try_next_bit(index: Array, bits: Array) -> Array:
        raised = bits | (1 << (_PROBABILITY_BITS - 1 - index))
        threshold = jax.lax.bitcast_convert_type(raised, jnp.float32)
        mass = jnp.sum(jnp.where(probabilities >= threshold, probabilities, 0.0), axis=-1, keepdims=True)
        return jnp.where(mass >= top_p, raised, bits)

    no_bits = jnp.zeros((len(probabilities), 1), jnp.int32)
    bits = jax.lax.fori_loop(0, _PROBABILITY_BITS, try_next_bit, no_bits)
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


def draw(logits: Float[Array, "row vocab"], keys: UInt32[Array, " row"]) -> Int[Array, " row"]:
    """Samples one token a row: first a block of the vocabulary, and then a token within that.

    That takes two random numbers a row, where Gumbel noise takes one for each token of the vocabulary.
    """
    rows, vocabulary_size = logits.shape
    masses = jnp.exp(logits - logits.max(-1, keepdims=True))

    # The last block may be short. Padding the vocabulary for it would copy all the masses.
    whole_blocks = vocabulary_size // _BLOCK_SIZE
    last_start = whole_blocks * _BLOCK_SIZE
    whole_block_masses = masses[:, :last_start].reshape(rows, whole_blocks, _BLOCK_SIZE).sum(-1)
    last_block_mass = masses[:, last_start:].sum(-1, keepdims=True)
    block_masses = jnp.concatenate([whole_block_masses, last_block_mass], axis=1)
    block_start = _BLOCK_SIZE * _inverse_cdf(block_masses, uniform(fold(keys, "block")))

    block_tokens = block_start[:, None] + jnp.arange(_BLOCK_SIZE)[None, :]
    token_masses = jnp.take_along_axis(masses, block_tokens, 1, mode="fill", fill_value=0)
    return block_start + _inverse_cdf(token_masses, uniform(fold(keys, "token")))


def _inverse_cdf(masses: Float[Array, "row choice"], fraction: Float[Array, " row"]) -> Int[Array, " row"]:
    """The first choice at which the running sum of the masses passes `fraction` of their total."""
    cumulative = jnp.cumsum(masses, axis=-1)
    # Rounding must never select a choice that has no mass. If it leaves none, the heaviest is taken.
    passed = (cumulative > fraction[:, None] * cumulative[:, -1:]) & (masses > 0)
    return jnp.where(passed.any(-1), passed.argmax(-1), masses.argmax(-1))
