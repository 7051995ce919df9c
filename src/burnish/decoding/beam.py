"""Beam search, as one compiled loop. It finds what Transformers finds with its default, early_stopping=False.

A completion's score is its log-probability over length ** length_penalty. The length counts the end token and not the
prompt.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from burnish.decoding.steps import narrowed, next_logits, read_prompts
from burnish.mesh.layout import compiled
from burnish.models.model import LanguageModel
from burnish.nn.transformer import Cache


@dataclass(frozen=True)
class Beam:
    beams: int = 4
    length_penalty: float = 1.0


class _Texts(NamedTuple):
    """Completions of each prompt, the best first. A place that holds none has a score of minus infinity."""

    ids: Int[Array, "prompt beam time"]
    log_probs: Float[Array, "prompt beam time"]
    lengths: Int[Array, "prompt beam"]
    scores: Float[Array, "prompt beam"]

    def at(self, places: Int[Array, "prompt place"]) -> "_Texts":
        return jax.tree.map(lambda array: array[jnp.arange(len(places))[:, None], places], self)


class _Progress(NamedTuple):
    time: Array
    cache: Cache
    growing: _Texts
    """Scored by their log-probability alone."""
    parents: Int[Array, "prompt beam"]
    """Which beam's row of the cache each one continues."""
    finished: _Texts
    settled: Bool[Array, " prompt"]


@compiled
def search(
    beam: Beam,
    limit: int,
    end_ids: tuple[int, ...],
    model: LanguageModel,
    prompts: Int[Array, "prompt time"],
    prompt_lengths: Int[Array, " prompt"],
) -> tuple[Array, Array, Array, Array]:
    """For each prompt's best completion: its ids, its length, its tokens' log-probabilities and whether it ended."""
    count, beams = len(prompts), beam.beams

    def ends(tokens: Array) -> Array:
        return jnp.isin(tokens, jnp.array(end_ids, jnp.int32))

    def choose(now: _Progress, hidden: Array) -> _Progress:
        logits = next_logits(model, hidden)
        # A beam can pass on no more than its likeliest few tokens, even if every end token is among them.
        offered = min(beams + len(end_ids), logits.shape[-1])
        largest, tokens = jax.lax.top_k(logits, offered)
        log_probs = (largest - jax.nn.logsumexp(logits, -1, keepdims=True)).reshape(count, -1)
        tokens, totals = tokens.reshape(count, -1), jnp.repeat(now.growing.scores, offered, 1) + log_probs

        def extended(scores: Array) -> tuple[_Texts, Array]:
            scores, places = jax.lax.top_k(scores, beams)
            old = now.growing.at(places // offered)
            ids = old.ids.at[:, :, now.time].set(jnp.take_along_axis(tokens, places, 1))
            own = old.log_probs.at[:, :, now.time].set(jnp.take_along_axis(log_probs, places, 1))
            return _Texts(ids, own, old.lengths + 1, scores), places // offered

        time = now.time + 1
        penalty = time.astype(jnp.float32) ** beam.length_penalty
        # Only the best few may finish, and as many as there are beams go on whatever finishes.
        (best, _), (growing, parents) = extended(totals), extended(jnp.where(ends(tokens), -jnp.inf, totals))
        finishing = (ends(best.ids[:, :, now.time]) | (time == limit)) & ~now.settled[:, None]
        best = best._replace(scores=jnp.where(finishing, best.scores / penalty, -jnp.inf))
        both = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), now.finished, best)
        finished = both.at(jax.lax.top_k(both.scores, beams)[1])
        # Transformers' guess that nothing better will come: it scores a growing beam at its present length.
        hopeless = growing.scores[:, 0] / penalty <= finished.scores[:, -1]
        return _Progress(time, now.cache, growing, parents, finished, now.settled | hopeless)

    def advance(now: _Progress) -> _Progress:
        cache = now.cache.select(now.parents)
        hidden, cache = model.body.step(now.growing.ids[:, :, now.time - 1].ravel(), cache)
        return choose(now._replace(cache=cache), hidden)

    model = narrowed(model)
    hidden, cache = read_prompts(model, prompts, prompt_lengths, limit, beams)
    zeros = jnp.zeros((count, beams, limit), jnp.int32)
    none = _Texts(zeros, zeros.astype(jnp.float32), zeros[..., 0], jnp.full((count, beams), -jnp.inf, jnp.float32))
    one = none._replace(scores=none.scores.at[:, 0].set(0))
    start = _Progress(jnp.zeros((), jnp.int32), cache, one, zeros[..., 0], none, prompt_lengths == 0)
    end = jax.lax.while_loop(lambda now: (now.time < limit) & ~now.settled.all(), advance, choose(start, hidden))
    ids, log_probs, lengths, _ = (array[:, 0] for array in end.finished)
    return ids, lengths, log_probs, ends(ids[jnp.arange(count), lengths - 1])
