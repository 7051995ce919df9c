"""Plays the episodes of reward tuning: one completion for each sample, or with tools, turn after turn.

With tools, `_Exchanges` is the decoding loop's `Replier`. It reads the calls of each turn that ends, starts them in the
background, and later gives the loop the tokens of their answers. Of several hosts, each runs the calls of the episodes
that it will score, and tells the others the answers.
"""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import groupby
from typing import Protocol

import numpy as np
from jaxtyping import ArrayLike

from burnish.data.call_formats import Call, MalformedCall
from burnish.data.conversation import Conversation, Message, Remarks, as_conversation, text_or_messages
from burnish.data.table import Row, Tally
from burnish.data.tokenizer import Ids
from burnish.data.tool_turns import ToolTurns, assistant_message, tool_message
from burnish.decoding.generate import Decoder
from burnish.decoding.settings import DecodeSettings
from burnish.decoding.token_loop import Generation
from burnish.errors import BurnishError, brief
from burnish.mesh import hosts
from burnish.models.model import Model
from burnish.rl.env_settings import EnvSettings
from burnish.rl.episode import Environment, Episode, Prompt, ToolUse
from burnish.rl.toolbox import ToolAnswer, Toolbox
from burnish.tasks.prompting import Prompting

logger = logging.getLogger(__name__)

LoadToolbox = Callable[[], Toolbox]
"""Runs the user's files when first called. Export never calls it, so it works without them."""


class Watcher(Protocol):
    """Follows a single episode while it is played."""

    def drew(self, turn: Ids) -> None:
        """Gets the present turn, each time that it has grown."""

    def tools_answered(self, answers: Sequence[Message]) -> None: ...


def player_for(env: EnvSettings, prompting: Prompting, decode: DecodeSettings) -> "Player":
    if env.has_tools and decode.strategy == "beam":
        raise BurnishError('Beam search cannot wait for a tool. Use the strategy "greedy" or "sample".')
    load_toolbox = cache(partial(Toolbox, env)) if env.has_tools else None
    return Player(prompting.decoder(decode), prompting, load_toolbox, env.max_turns)


@dataclass(frozen=True)
class Player:
    decoder: Decoder
    prompting: Prompting
    load_toolbox: LoadToolbox | None
    """None where there are no tools."""
    max_turns: int

    def play(
        self,
        model: Model,
        prompts: Sequence[Prompt],
        keys: np.ndarray,
        capacity: int | None,
        greedy: ArrayLike = False,
        watcher: Watcher | None = None,
        environments: dict[int, Environment] | None = None,
    ) -> list[Episode]:
        """An episode for each key, those of one prompt side by side. `keys`, `capacity` and `greedy` are `Decoder`'s.

        `environments`, by their rows, go on from an earlier episode. Without them, each episode gets a new one.
        """
        watch = None if watcher is None else watcher.drew
        samples = keys.shape[1]
        repeated = [prompt for prompt in prompts for _ in range(samples)]
        if self.load_toolbox is None:
            generation = self.decoder(model, [prompt.ids for prompt in prompts], keys, greedy, capacity, watch=watch)
            return self._single_turns(repeated, generation)

        own_groups = hosts.own_share(len(prompts))
        own_rows = range(own_groups.start * samples, own_groups.stop * samples)
        if environments is None:
            repeated, environments = self.with_environments(repeated, own_rows)
        exchanges = _Exchanges(self, repeated, environments, own_rows, watcher)

        ids = [prompt.ids for prompt in repeated]
        if all(np.array_equal(ids[row], ids[row - row % samples]) for row in range(len(ids))):
            ids = ids[::samples]
        else:  # The environments have told the samples of one row different things.
            greedy = np.broadcast_to(greedy, keys.shape).reshape(-1, 1)
            keys = keys.reshape(-1, 1)
            capacity = None if capacity is None else capacity * samples
        return exchanges.episodes(self.decoder(model, ids, keys, greedy, capacity, exchanges, watch))

    @property
    def tools(self) -> Sequence[Message]:
        """Their schemas, for the prompts. It refuses a chat template that cannot serve them."""
        return () if self.load_toolbox is None else self.tool_turns.tools

    @cached_property
    def tool_turns(self) -> ToolTurns:
        assert self.load_toolbox is not None
        tool_turns = ToolTurns(self.prompting.chat_tokenizer, self.load_toolbox().schemas)
        for text in self.decoder.stop.texts:
            if text in tool_turns.marks_of_a_call:
                raise BurnishError(
                    f"decode.stop has {brief(text)}, which is a part of every call, so no call would be answered. "
                    "Remove it: a turn with calls ends with the model's end token, and the tools then answer."
                )
        return tool_turns

    def check(self, prompt: Prompt) -> None:
        if self.load_toolbox is not None:
            self.load_toolbox().check(_whole_row(prompt))

    def _single_turns(self, prompts: Sequence[Prompt], generation: Generation) -> list[Episode]:
        all_ids = generation.completions()
        texts = self.prompting.texts_of(all_ids, self.decoder)
        return [
            Episode(
                prompt=prompt,
                ids=ids,
                drawn=generation.drawn[row, : len(ids)],
                log_probs=generation.log_probs[row, : len(ids)],
                text=text,
                ended=bool(generation.ended[row]),
                opened=self.prompting.thought_opened(prompt.ids, ids),
            )
            for row, (prompt, ids, text) in enumerate(zip(prompts, all_ids, texts, strict=True))
        ]

    def with_environments(
        self, prompts: Sequence[Prompt], own_rows: range
    ) -> tuple[list[Prompt], dict[int, Environment]]:
        """Makes this host's environments, by their rows. What one returns from `reset` joins its prompt."""
        toolbox = None if self.load_toolbox is None else self.load_toolbox()
        if toolbox is None or toolbox.environment_class is None:
            return list(prompts), {}
        with hosts.each_alone():
            made = {row: toolbox.new_environment(_whole_row(prompts[row])) for row in own_rows}
        gathered = hosts.gather([observation for _, observation in made.values()])
        observations = [observation for of_host in gathered for observation in of_host]
        observed = [self._observed(*pair) for pair in zip(prompts, observations, strict=True)]
        return observed, {row: environment for row, (environment, _) in made.items()}

    def _observed(self, prompt: Prompt, observation: str) -> Prompt:
        """As in TRL, the observation continues the last message, with nothing between."""
        asked = as_conversation(prompt.raw)
        last = asked.messages[-1]
        if not observation and not last["content"]:
            raise BurnishError(
                f"{prompt.row.where}: has no prompt, and the environment's reset gave no text. "
                "Return one, or name the prompt's column with data.columns.prompt=NAME."
            )
        if not observation:
            return prompt
        plain = None if asked.plain_prompt is None else asked.plain_prompt + observation
        asked = replace(asked.before(-1).then(last | {"content": last["content"] + observation}), plain_prompt=plain)

        (encoded,) = self.prompting.encode_prompts([(asked, Remarks(prompt.row.where, Tally()))])
        room = self.prompting.prompt_room(self.decoder.max_new_tokens)
        if len(encoded.ids) > room:
            logger.warning(
                "%s: with what the environment adds, the prompt has %d tokens, and loses all but its last %d. "
                "Raise data.max_length.",
                prompt.row.where,
                len(encoded.ids),
                room,
            )
        return prompt._replace(ids=self.prompting.cut_prompt(encoded.ids, room), raw=asked)


def _whole_row(prompt: Prompt) -> Row:
    """What an environment's `reset` is offered."""
    return Row({"prompt": text_or_messages(prompt.raw)} | dict(prompt.row.values), prompt.row.where)


@dataclass
class _Exchange:
    """One episode, while it is played."""

    prompt: Prompt
    read_last: Ids
    """What the model read before its present turn: the prompt, or the answers to its calls."""
    pending: list[Call | MalformedCall] = field(default_factory=list)
    """The calls that are being answered."""
    answers_by_turn: list[list[Message]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @property
    def call_count(self) -> int:
        return sum(map(len, self.answers_by_turn))

    @property
    def asked(self) -> Conversation:
        return as_conversation(self.prompt.raw)


class _Exchanges:
    def __init__(
        self,
        player: Player,
        prompts: Sequence[Prompt],
        environments: dict[int, Environment],
        own_rows: range,
        watcher: Watcher | None,
    ) -> None:
        assert player.load_toolbox is not None
        self._player = player
        self._toolbox = player.load_toolbox()
        self._exchanges = [_Exchange(prompt, prompt.ids) for prompt in prompts]
        self._environments = environments
        self._own_rows = own_rows
        self._watcher = watcher
        self._running: dict[int, Future[list[ToolAnswer]]] = {}

    def hear(self, row: int, turn: Ids) -> bool:
        exchange = self._exchanges[row]
        is_last_turn = len(exchange.answers_by_turn) + 1 >= self._player.max_turns
        _, _, calls = self._read(exchange.read_last, turn)
        if is_last_turn or not calls:
            return False
        exchange.pending = calls
        if row in self._own_rows:
            self._running[row] = self._toolbox.start(calls, self._environments.get(row))
        return True

    def replies(self, rows: Sequence[int]) -> list[Ids]:
        own_answers = [self._running.pop(row).result() for row in rows if row in self._own_rows]
        # The rows are in order, and so are the hosts' shares of them.
        all_answers = [answers for of_host in hosts.gather(own_answers) for answers in of_host]
        for row, answers in zip(rows, all_answers, strict=True):
            exchange = self._exchanges[row]
            numbered = enumerate(zip(exchange.pending, answers, strict=True), exchange.call_count)
            messages = [tool_message(call, number, text) for number, (call, (text, _)) in numbered]
            exchange.answers_by_turn.append(messages)
            if self._watcher is not None:
                self._watcher.tools_answered(messages)
            exchange.failures += [failure for _, failure in answers if failure is not None]
            exchange.read_last = self._player.tool_turns.encode_answers(messages, exchange.asked)
        return [self._exchanges[row].read_last for row in rows]

    def episodes(self, generation: Generation) -> list[Episode]:
        return [self._episode(row, generation) for row in range(len(self._exchanges))]

    def _episode(self, row: int, generation: Generation) -> Episode:
        exchange = self._exchanges[row]
        length = generation.lengths[row]
        ids = generation.ids[row, :length]
        drawn = generation.drawn[row, :length]
        # The prompt, and then the model's turns and the answers by turns. An answer that did not fit is not there.
        stretches = [exchange.prompt.ids, *(ids[list(places)] for _, places in groupby(range(length), drawn.item))]

        turns: list[Message] = []
        call_count = 0
        for index, (before, turn) in enumerate(zip(stretches[::2], stretches[1::2], strict=True)):
            if index > 0:
                turns += exchange.answers_by_turn[index - 1]
            thought, words, calls = self._read(before, turn)
            turns.append(assistant_message(thought, words, calls, call_count))
            call_count += len(calls)

        prompting = self._player.prompting
        (text,) = prompting.texts_of([turn], self._player.decoder)
        return Episode(
            prompt=exchange.prompt,
            ids=ids,
            drawn=drawn,
            log_probs=generation.log_probs[row, :length][drawn],
            # A call that was never answered is no answer to the user.
            text=words if calls else text,
            opened="" if calls else prompting.thought_opened(before, turn),
            ended=bool(generation.ended[row]) and not calls,
            tool_use=ToolUse(
                turns=turns,
                calls=exchange.call_count,
                failures=exchange.failures,
                environment=self._environments.get(row),
            ),
        )

    def _read(self, before: Ids, turn: Ids) -> tuple[str, str, list[Call | MalformedCall]]:
        prompting = self._player.prompting
        (text,) = prompting.texts_of([turn], self._player.decoder)
        return self._player.tool_turns.read(prompting.thought_opened(before, turn) + text)
