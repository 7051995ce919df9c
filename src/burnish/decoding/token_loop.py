"""The loop of greedy decoding and sampling. It runs on the host, a token at a time.

Each row has its own length. With a `Replier`, a row that ends its turn may wait for a reply, such as a tool's answer,
read it on its own cache, and go on. What a row has drawn is never tokenised again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from burnish.data.packing import power_of_two
from burnish.data.tokenizer import Ids
from burnish.decoding.constraints import Constraints
from burnish.decoding.sampling import Sampling, draw
from burnish.decoding.steps import Logits, padded_width, read_prompts, read_tokens, select_rows, shared_length
from burnish.decoding.stop import StopTexts
from burnish.losses.softmax import log_probability
from burnish.mesh.layout import ways
from burnish.mesh.programs import Compiled, compiled
from burnish.noise import fold
from burnish.weights import Flat

# Below so many rows on a device, a step is bound by reading the weights, and fewer are no faster.
_FEWEST_ROWS = 8
# With fewer steps left, dropping the rows that have ended would not repay a copy of the cache.
_FEWEST_STEPS = 8
# Reading replies costs the same however few rows have one. So it waits until so many rows wait for each that draws.
_WAITING_FOR_EACH_DRAWING = 3
# Shorter replies are padded to this, so that they share one compiled program.
_NARROWEST_REPLIES = 16

Rows = Int[np.ndarray, " row"]
"""Indices of rows."""


class Generation(NamedTuple):
    """A completion in each row, without its prompt."""

    ids: Int[np.ndarray, "row time"]
    """They are zero past a row's length."""
    lengths: Int[np.ndarray, " row"]
    """A length counts the end token, if one came, and any replies."""
    log_probs: Float[np.ndarray, "row time"]
    """They are those of the distribution that was sampled, after temperature and filters, even in greedy rows."""
    ended: Bool[np.ndarray, " row"]
    """It is false for a row that ran into `max_new_tokens`."""
    drawn: Bool[np.ndarray, "row time"]
    """It is true at the model's own tokens, and false at those of a reply."""

    def completions(self) -> list[Ids]:
        return [ids[:length] for ids, length in zip(self.ids, self.lengths, strict=True)]


class Replier(Protocol):
    """The other side of a conversation, such as tools."""

    def hear(self, row: int, turn: Ids) -> bool:
        """Takes a turn that a row has ended, and says at once whether a reply will come. Work on it may begin."""

    def replies(self, rows: Sequence[int]) -> list[Ids]:
        """Waits for the tokens that each of these rows is to read next."""


@dataclass(frozen=True, kw_only=True)
class TokenLoop:
    max_new_tokens: int
    end_ids: tuple[int, ...]
    sampling: Sampling | None
    constraints: Constraints
    stop: StopTexts
    replier: Replier | None
    watch: Callable[[Ids], None] | None
    """It is given the first row's present turn, each time that has grown."""

    def __call__(
        self,
        model: Flat,
        prompts: Int[np.ndarray, "prompt time"],
        prompt_lengths: Int[np.ndarray, " prompt"],
        context: Int[np.ndarray, "prompt place"],
        keys: UInt32[np.ndarray, " row"],
        is_greedy: Bool[np.ndarray, " row"],
    ) -> Generation:
        samples = len(keys) // len(prompts)
        state = _State(self.max_new_tokens, is_padding=prompt_lengths.repeat(samples) == 0)
        cached = np.arange(len(keys))

        shared = shared_length(model, prompts, prompt_lengths)
        as_beams = False  # A compiled function takes no keywords.
        logits, cache = read_prompts(model, prompts, prompt_lengths, self.max_new_tokens, samples, as_beams, shared)
        while True:
            lengths = state.lengths[cached]
            if self.constraints != Constraints():
                row_context = context[cached // samples]
                logits = _constrain(self.constraints, self.end_ids, logits, row_context, state.ids[cached], lengths)
            # On a CPU, finding the largest logit takes a tenth of a step, so it is left out where no row needs it.
            step_greedy = is_greedy[cached] if is_greedy.any() else None
            tokens, log_probs = jax.device_get(_choose(self.sampling, logits, fold(keys[cached], lengths), step_greedy))

            # The cache may hold rows that wait or have ended. What is drawn for those is thrown away.
            is_drawing = state.is_drawing[cached]
            state.append(cached[is_drawing], tokens[is_drawing], log_probs[is_drawing])
            if self.watch is not None and is_drawing[0]:
                self.watch(state.turn(cached[0]))
            self._end_turns(state, cached[is_drawing], tokens[is_drawing])
            self._take_replies(state)
            is_live = state.is_drawing | state.is_waiting
            if not is_live.any():
                return Generation(state.ids, state.lengths, state.log_probs, state.ended, state.drawn)

            steps_left = self.max_new_tokens - int(state.lengths[is_live].min())
            kept = _rows_to_keep(~is_live[cached], steps_left)
            if kept.size < len(cached):
                cache = select_rows(cache, kept)
                cached = np.take_along_axis(cached.reshape(len(kept), -1), kept, axis=1).ravel()
            logits, cache = read_tokens(model, cache, *state.take_unread(cached))

    def _end_turns(self, state: "_State", rows: Rows, tokens: Ids) -> None:
        """Finds which of these rows have ended with the token just drawn, and which of those wait for a reply."""
        has_end_token = np.isin(tokens, self.end_ids)
        state.ended[rows[has_end_token]] = True
        if self.stop.texts:
            state.ended[rows] |= [self.stop.is_reached(state.turn(row)) for row in rows]
        if self.replier is not None:
            for row in rows[has_end_token]:
                state.is_waiting[row] = state.has_room(row, 1) and self.replier.hear(int(row), state.turn(row))

    def _take_replies(self, state: "_State") -> None:
        """The moment follows from the tokens alone, and never from a reply's speed, so a run can be repeated."""
        waiting = np.flatnonzero(state.is_waiting).tolist()
        if not waiting or len(waiting) < _WAITING_FOR_EACH_DRAWING * state.is_drawing.sum():
            return
        assert self.replier is not None
        for row, reply in zip(waiting, self.replier.replies(waiting), strict=True):
            state.is_waiting[row] = False
            if state.has_room(row, len(reply)):
                state.begin_turn(row, reply)


class _State:
    """What each row has so far."""

    def __init__(self, max_new_tokens: int, is_padding: Bool[np.ndarray, " row"]) -> None:
        count = len(is_padding)
        self._max_new_tokens = max_new_tokens
        self.ids = np.zeros((count, max_new_tokens), np.int32)
        self.log_probs = np.zeros((count, max_new_tokens), np.float32)
        self.drawn = np.zeros((count, max_new_tokens), bool)
        self.lengths = np.zeros(count, np.int32)
        self.ended = is_padding
        """Whether a row's latest turn has ended."""
        self.is_waiting = np.zeros(count, bool)
        self._turn_starts = np.zeros(count, np.int32)
        self._read_lengths = np.zeros(count, np.int32)
        """How many of a row's tokens its cache holds."""

    @property
    def is_drawing(self) -> Bool[np.ndarray, " row"]:
        return ~self.ended & (self.lengths < self._max_new_tokens)

    def turn(self, row: int) -> Ids:
        return self.ids[row, self._turn_starts[row] : self.lengths[row]]

    def has_room(self, row: int, reply_length: int) -> bool:
        """Whether a reply of this length would leave the row a token to draw."""
        return self.lengths[row] + reply_length < self._max_new_tokens

    def append(self, rows: Rows, tokens: Ids, log_probs: Float[np.ndarray, " row"]) -> None:
        places = rows, self.lengths[rows]
        self.ids[places] = tokens
        self.log_probs[places] = log_probs
        self.drawn[places] = True
        self.lengths[rows] += 1

    def begin_turn(self, row: int, reply: Ids) -> None:
        start = self.lengths[row]
        self.ids[row, start : start + len(reply)] = reply
        self.lengths[row] += len(reply)
        self._turn_starts[row] = self.lengths[row]
        self.ended[row] = False

    def take_unread(self, rows: Rows) -> tuple[Int[np.ndarray, "row time"], Int[np.ndarray, " row"]]:
        """The tokens that each row must read before it draws again, padded on the right, and their numbers."""
        starts = self._read_lengths[rows]
        counts = np.where(self.is_drawing[rows], self.lengths[rows] - starts, 0)
        self._read_lengths[rows] += counts
        most = int(counts.max())
        width = 1 if most == 1 else padded_width(most, _NARROWEST_REPLIES, _NARROWEST_REPLIES * 2)
        places = np.minimum(starts[:, None] + np.arange(width), self._max_new_tokens - 1)
        return self.ids[rows[:, None], places], counts


def _rows_to_keep(ended: Bool[np.ndarray, " row"], steps_left: int) -> Int[np.ndarray, "device kept"]:
    """Which of each device's own rows stay in the cache: all of them, unless half or more can go.

    Each number of rows is compiled, so rows that have ended fill up those that go on to a power of two.
    """
    ended_by_device = ended.reshape(ways("batch"), -1)
    active_first = np.argsort(ended_by_device, axis=1, kind="stable")
    most_active = int((~ended_by_device).sum(1).max())
    kept_count = power_of_two(max(_FEWEST_ROWS, most_active))
    if 2 * kept_count > ended_by_device.shape[1] or steps_left < _FEWEST_STEPS:
        return active_first
    return active_first[:, :kept_count]


@Compiled
def _constrain(
    constraints: Constraints,
    end_ids: tuple[int, ...],
    logits: Logits,
    context: Int[Array, "row place"],
    completions: Int[Array, "row time"],
    lengths: Int[Array, " row"],
) -> Logits:
    return constraints(logits, end_ids, context, completions, lengths)


@compiled
def _choose(
    sampling: Sampling | None, logits: Logits, keys: UInt32[Array, " row"], is_greedy: Bool[Array, " row"] | None
) -> tuple[Int[Array, " row"], Float[Array, " row"]]:
    """Each row's next token, and its log-probability."""
    filtered = (sampling or Sampling()).logits(logits)
    if sampling is None:
        tokens = logits.argmax(-1)
    elif is_greedy is None:
        tokens = draw(filtered, keys)
    else:
        tokens = jnp.where(is_greedy, logits.argmax(-1), draw(filtered, keys))
    return tokens, log_probability(filtered, tokens)
