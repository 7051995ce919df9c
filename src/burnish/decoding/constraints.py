"""Tokens that a completion must have or may not have at a place, whatever the model prefers.

They are those of Transformers' logits processors, in the same order. Every strategy applies them.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

Scores = Float[Array, "row vocab"]
"""Logits or log-probabilities."""

NO_TOKEN = -1


@dataclass(frozen=True, kw_only=True)
class Constraints:
    first_id: int | None = None
    """Every completion begins with it."""
    last_ids: tuple[int, ...] = ()
    """If there are any, one of them takes the last place of a completion that runs into the limit."""
    min_new_tokens: int = 0
    """So many tokens come before any end token."""
    no_repeat_ngram_size: int = 0
    """No run of so many tokens comes twice, in the completion and what the decoder read before it."""
    repetition_penalty: float = 1.0
    """Above 1, it makes each token of that same history less likely."""

    def __call__(
        self,
        scores: Scores,
        end_ids: tuple[int, ...],
        context: Int[Array, "row place"],
        completions: Int[Array, "row time"],
        time: Int[Array, " #row"],
    ) -> Scores:
        """The scores of the token at `time`: minus infinity for a forbidden one, and 0 for a forced one.

        The others keep theirs, so beam search does not share out a forbidden token's probability among them.
        """
        tokens = jnp.arange(scores.shape[-1])[None, :]

        def one_of(ids: tuple[int, ...]) -> Array:
            return jnp.isin(tokens, jnp.array(ids, jnp.int32))

        def forced(ids: tuple[int, ...]) -> Array:
            return jnp.where(one_of(ids), 0.0, -jnp.inf)

        time = jnp.broadcast_to(time, len(scores))[:, None]
        written = jnp.where(jnp.arange(completions.shape[1])[None, :] < time, completions, NO_TOKEN)
        history = jnp.concatenate([context, written], axis=1)
        if self.repetition_penalty != 1:
            scores = penalised(scores, history, self.repetition_penalty)
        if self.no_repeat_ngram_size:
            scores = _without_repeats(scores, history, context.shape[1] + time, self.no_repeat_ngram_size)
        if self.min_new_tokens:
            scores = jnp.where(one_of(end_ids) & (time < self.min_new_tokens), -jnp.inf, scores)
        if self.first_id is not None:
            scores = jnp.where(time == 0, forced((self.first_id,)), scores)
        if self.last_ids:
            scores = jnp.where(time == completions.shape[1] - 1, forced(self.last_ids), scores)
        return scores

    def context(
        self, ids: Int[np.ndarray, "prompt place"], lengths: Int[np.ndarray, " prompt"]
    ) -> Int[np.ndarray, "prompt place"]:
        """What the decoder has read, padded on the left, as `__call__` takes it. It is empty unless it is needed."""
        if not self.no_repeat_ngram_size and self.repetition_penalty == 1:
            return ids[:, :0]
        width = ids.shape[1]
        places = np.arange(width)[None, :] - (width - lengths[:, None])
        return np.where(places >= 0, np.take_along_axis(ids, np.maximum(places, 0), axis=1), NO_TOKEN)


def penalised(scores: Scores, history: Int[Array, "row place"], penalty: float) -> Scores:
    """Divides a history's positive scores by the penalty, and multiplies its negative ones (Keskar et al. 2019)."""
    rows, past_vocabulary = scores.shape
    places = jnp.arange(rows)[:, None], jnp.where(history == NO_TOKEN, past_vocabulary, history)
    has_come = jnp.zeros(scores.shape, bool).at[places].set(True, mode="drop")
    return jnp.where(has_come, jnp.where(scores < 0, scores * penalty, scores / penalty), scores)


def _without_repeats(
    scores: Scores, history: Int[Array, "row place"], length: Int[Array, "row 1"], size: int
) -> Scores:
    """Forbids each token that would end an n-gram which the first `length` places of its row's history hold."""
    rows, places = history.shape
    # With this padding, the n-gram that ends at a place of the history starts at the same place of `padded`.
    padded = jnp.pad(history, ((0, 0), (size - 1, 0)), constant_values=NO_TOKEN)
    latest = jnp.take_along_axis(padded, length + jnp.arange(size - 1)[None, :], axis=1)
    would_repeat = (jnp.arange(places)[None, :] < length) & (padded[:, :places] != NO_TOKEN)
    for offset in range(size - 1):
        would_repeat &= padded[:, offset : offset + places] == latest[:, offset, None]
    past_vocabulary = scores.shape[-1]
    forbidden = jnp.where(would_repeat, history, past_vocabulary)
    return scores.at[jnp.arange(rows)[:, None], forbidden].set(-jnp.inf, mode="drop")
