"""The way into decoding, and the compiled loop for greedy decoding and sampling. No gradient passes through it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from burnish.data.packing import power_of_two
from burnish.data.tokenizer import Ids
from burnish.decoding.beam import Beam, search
from burnish.decoding.sampling import Sampling, draw
from burnish.decoding.settings import DecodeSettings
from burnish.decoding.steps import narrowed, next_logits, read_prompts
from burnish.errors import BurnishError
from burnish.mesh.layout import compiled, ways
from burnish.models.model import LanguageModel
from burnish.nn.noise import fold
from burnish.nn.transformer import Cache


class Generation(NamedTuple):
    ids: Int[np.ndarray, "row time"]
    """Zero past a row's length."""
    lengths: Int[np.ndarray, " row"]
    """Counts the end token, if one came."""
    log_probs: Float[np.ndarray, "row time"]
    """Under the distribution sampled, after temperature and filters. Greedy rows are scored under the same one."""
    ended: Bool[np.ndarray, " row"]
    """False for a row that ran into the limit."""

    def completions(self) -> list[Ids]:
        return [ids[:length] for ids, length in zip(self.ids, self.lengths, strict=True)]


@dataclass(frozen=True)
class Decoder:
    max_new_tokens: int
    end_ids: tuple[int, ...]
    sampling: Sampling | None = None
    beam: Beam | None = None
    """With neither, it decodes greedily."""

    @staticmethod
    def of(settings: DecodeSettings, end_ids: tuple[int, ...]) -> "Decoder":
        assert settings.max_new_tokens is not None
        return Decoder(
            settings.max_new_tokens,
            end_ids,
            Sampling(settings.temperature, settings.top_k, settings.top_p) if settings.strategy == "sample" else None,
            Beam(settings.beams, settings.length_penalty) if settings.strategy == "beam" else None,
        )

    def __call__(
        self,
        model: LanguageModel,
        prompts: Sequence[Ids],
        keys: UInt32[np.ndarray, "prompt sample"],
        greedy: ArrayLike = False,
        capacity: int | None = None,
    ) -> Generation:
        """One completion for each key, those of one prompt side by side. A prompt is read once for all of them.

        `greedy` marks the samples of each prompt that take the likeliest token instead. The prompts are filled up to
        `capacity`, so that a short batch needs no compilation of its own. Beam search gives each key of a prompt
        the one best completion.
        """
        lengths = np.array([len(prompt) for prompt in prompts])
        room = model.body.max_length - self.max_new_tokens
        if lengths.min() < 1 or lengths.max() > room:
            raise BurnishError(
                f"A prompt needs between 1 and {room} tokens, to leave {self.max_new_tokens} of the model's "
                f"{model.body.max_length} positions for its completion, but got {lengths.min()} to {lengths.max()}."
            )
        count, samples = keys.shape
        spare = max(capacity or count, count) - count
        spare += -(count + spare) % ways("batch")
        width = _width(int(lengths.max()), room)
        ids = np.zeros((count + spare, width), np.int32)
        for row, prompt in zip(ids, prompts, strict=False):
            row[width - len(prompt) :] = prompt
        padded_keys = np.pad(keys, ((0, spare), (0, 0)))
        takes_likeliest = np.broadcast_to(greedy, padded_keys.shape).ravel()
        inputs = (ids, np.pad(lengths, (0, spare)), padded_keys.ravel(), takes_likeliest)
        outputs = self._run(model, *inputs)
        return Generation(*(np.asarray(output)[: count * samples] for output in outputs))

    def _run(self, model: LanguageModel, prompts: Any, lengths: Any, keys: Any, greedy: Any) -> Sequence[Array]:
        if self.beam is None:
            return _generate(self, model, prompts, lengths, keys, greedy)
        best = search(self.beam, self.max_new_tokens, self.end_ids, model, prompts, lengths)
        return [output.repeat(len(keys) // len(prompts), axis=0) for output in best]


def _width(longest: int, room: int) -> int:
    return min(max(8, power_of_two(longest)), room)


class _Progress(NamedTuple):
    time: Array
    hidden: Array
    cache: Cache
    ids: Array
    lengths: Array
    log_probs: Array
    ended: Array


@compiled
def _generate(
    decoder: Decoder,
    model: LanguageModel,
    prompts: Int[Array, "prompt time"],
    prompt_lengths: Int[Array, " prompt"],
    keys: UInt32[Array, " row"],
    greedy: Bool[Array, " row"],
) -> tuple[Array, Array, Array, Array]:
    rows, samples, limit = len(keys), len(keys) // len(prompts), decoder.max_new_tokens
    model = narrowed(model)
    hidden, cache = read_prompts(model, prompts, prompt_lengths, limit, samples)

    def choose(now: _Progress) -> _Progress:
        logits = next_logits(model, now.hidden)
        log_probs = jax.nn.log_softmax((decoder.sampling or Sampling()).logits(logits))
        if decoder.sampling is None:
            token = logits.argmax(-1)
        else:
            token = draw(log_probs, fold(keys, now.time))
            # On a CPU, finding the largest logit takes a tenth of the step.
            token = jax.lax.cond(greedy.any(), lambda: jnp.where(greedy, logits.argmax(-1), token), lambda: token)
        return now._replace(
            time=now.time + 1,
            ids=now.ids.at[:, now.time].set(jnp.where(now.ended, 0, token)),
            log_probs=now.log_probs.at[:, now.time].set(jnp.where(now.ended, 0.0, log_probs[jnp.arange(rows), token])),
            lengths=jnp.where(now.ended, now.lengths, now.lengths + 1),
            ended=now.ended | jnp.isin(token, jnp.array(decoder.end_ids, jnp.int32)),
        )

    def advance(now: _Progress) -> _Progress:
        hidden, cache = model.body.step(now.ids[:, now.time - 1], now.cache)
        return choose(now._replace(hidden=hidden, cache=cache))

    start = _Progress(
        time=jnp.zeros((), jnp.int32),
        hidden=hidden,
        cache=cache,
        ids=jnp.zeros((rows, limit), jnp.int32),
        lengths=jnp.zeros(rows, jnp.int32),
        log_probs=jnp.zeros((rows, limit), jnp.float32),
        ended=prompt_lengths.repeat(samples) == 0,
    )
    end = jax.lax.while_loop(lambda now: (now.time < limit) & ~now.ended.all(), advance, choose(start))
    return end.ids, end.lengths, end.log_probs, end.ended
