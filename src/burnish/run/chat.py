"""A conversation with a model, for `burnish chat`: its history, and each reply as it is written.

A reply is an episode of reward tuning with one sample, so it has the run's template, system message and tools.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import Protocol

from burnish.data.conversation import THOUGHT, Conversation, Message, Remarks, message
from burnish.data.settings import template_fields, with_fields_as
from burnish.data.table import Row, Tally
from burnish.data.thoughts import split_thought
from burnish.data.tokenizer import Ids
from burnish.errors import BurnishError
from burnish.mesh.layout import Layout
from burnish.models.model import Model
from burnish.recipe.keys import Keys, flatten
from burnish.recipe.reading import Overrides, Source, as_keys, is_stored_recipe, read_recipe
from burnish.rl.episode import Environment, Episode, Prompt
from burnish.run.inference import TaskInference, open_for_inference
from burnish.run.setup import head_of
from burnish.tasks.episodes import Player, player_for
from burnish.tasks.generating import row_keys
from burnish.tasks.prompting import Prompting

logger = logging.getLogger(__name__)

_WHERE = "The conversation"
_USUAL_NEW_TOKENS = 512


class Screen(Protocol):
    def write(self, text: str) -> None:
        """Shows the next piece of a reply. It is called for each token, and may raise `Stopped`."""

    def tools_answered(self, answers: Sequence[Message]) -> None: ...


class Stopped(Exception):
    """Ends a reply where it is."""


@dataclass
class Speaker:
    """A model, with the conversation that it has had."""

    model: Model
    player: Player
    prompt_form: str
    """How a user's text becomes a prompt."""
    seed: int
    history: list[Message] = field(default_factory=list)
    environments: dict[int, Environment] | None = None
    """A conversation is one episode to its environment."""
    replies: int = 0

    def forget(self) -> None:
        self.history = []
        self.environments = None

    def reply(self, text: str, screen: Screen) -> bool:
        """Writes a reply on the screen, and says whether it ended by itself. A stopped one stays in the history."""
        prompt = self._prompt(with_fields_as(self.prompt_form, text))
        if self.environments is None:
            (prompt,), self.environments = self.player.with_environments([prompt], own_rows=range(1))
        stream = _Stream(self.player, screen)
        keys = row_keys(self.seed, self.replies, 1)
        self.replies += 1
        try:
            (episode,) = self.player.play(
                self.model, [prompt], keys, None, watcher=stream, environments=self.environments
            )
        except Stopped:
            self._remember(prompt, [message("assistant", stream.shown)])
            return True
        stream.finish(episode)
        self._remember(prompt, episode.turns)
        return episode.ended

    def _prompt(self, text: str) -> Prompt:
        """The oldest exchanges give way when the conversation outgrows the model."""
        prompting = self.player.prompting
        room = prompting.prompt_room(self.player.decoder.max_new_tokens)
        history = self.history
        while True:
            asked = Conversation([*history, message("user", text)], self.player.tools) if prompting.chat else text
            (encoded,) = prompting.encode_prompts([(asked, Remarks(_WHERE, Tally()))])
            if len(encoded.ids) <= room or not history:
                break
            history = list(dropwhile(lambda turn: turn["role"] != "user", history[1:]))
        if len(history) < len(self.history) or len(encoded.ids) > room:
            logger.warning("The model reads at most %d tokens, so the start of the conversation is left out.", room)
        return Prompt(prompting.cut_prompt(encoded.ids, room), asked, Row({}, _WHERE))

    def _remember(self, prompt: Prompt, turns: Sequence[Message]) -> None:
        if isinstance(prompt.raw, Conversation):
            self.history = [*prompt.raw.messages, *map(_as_history, turns[:-1]), _as_history(turns[-1], is_last=True)]


def _as_history(turn: Message, is_last: bool = False) -> Message:
    """Models are trained without the thoughts of earlier turns, and templates refuse a call that has no answer."""
    if turn["role"] != "assistant":
        return turn
    left_out = (THOUGHT, "tool_calls") if is_last else (THOUGHT,)
    _, answer = split_thought(turn["content"])
    return {key: value for key, value in turn.items() if key not in left_out} | {"content": answer}


def _may_be_empty_thought(text: str) -> bool:
    """Decoding drops one, so its start must not be shown."""
    squashed = "".join(text.split())
    return "<think></think>".startswith(squashed) or "</think>".startswith(squashed)


class _Stream:
    """Turns a turn's tokens, as they come, into pieces of text that will not change."""

    def __init__(self, player: Player, screen: Screen) -> None:
        self._player = player
        self._screen = screen
        self.shown = ""
        """Of the present turn."""

    def drew(self, turn: Ids) -> None:
        (text,) = self._player.prompting.texts_of([turn], self._player.decoder)
        settled = text.rstrip("\ufffd")  # A character may lie across several tokens.
        self._show("" if _may_be_empty_thought(settled) else settled)

    def tools_answered(self, answers: Sequence[Message]) -> None:
        self.shown = ""
        self._screen.tools_answered(answers)

    def finish(self, episode: Episode) -> None:
        """Shows what was held back, or all of a reply that beam search gives at once."""
        with suppress(Stopped):
            if not episode.text.startswith(self.shown.rstrip()) and not episode.turns[-1].get("tool_calls"):
                self.shown = ""  # Later tokens have changed how the earlier ones are spelt.
                self._screen.write("\n")
            self._show(episode.text)

    def _show(self, text: str) -> None:
        piece = text.removeprefix(self.shown) if text.startswith(self.shown) else ""
        self.shown += piece
        self._screen.write(piece)


def open_chat(source: Source, overrides: Overrides, compare: bool) -> tuple[Callable[[], list[Speaker]], Layout]:
    """Gives what loads the speakers, and the layout to call it in. With `compare`, the starting model speaks first."""
    given = as_keys(overrides)
    keys = _keys_for_chat(source, given)
    recipe = read_recipe(source, keys)
    if head_of(recipe) != "generation":
        raise BurnishError(f"A model for the task {recipe.task} writes no text to chat with. Use `burnish predict`.")
    form = recipe.data.templates.get("prompt", "{prompt}")
    if len(set(template_fields(form))) > 1:
        raise BurnishError(
            "data.templates.prompt has several fields, but a chat has one text a turn. Pass data.templates.prompt= "
            "to unset it, and type the whole prompt."
        )
    inference, layout = open_for_inference(source, keys)
    assert isinstance(inference, TaskInference)
    if compare and inference.trained is None:
        raise BurnishError("--compare sets a run's model beside the one that it began as, so it needs a run folder.")

    def load() -> list[Speaker]:
        setup = inference.for_prediction
        data = setup.recipe.data
        # A run says how it was asked. Any other model is asked as its makers meant, unless the recipe says otherwise.
        chat_is_unstated = inference.trained is None and "chat" not in recipe.data.model_fields_set
        if chat_is_unstated and setup.pretrained.tokenizer.template is not None:
            data = data.model_copy(update={"chat": True})
        prompting = Prompting(data, setup.pretrained)
        decode = setup.recipe.decode
        if "decode.max_new_tokens" not in flatten(given):
            longest = max(decode.max_new_tokens or 0, min(_USUAL_NEW_TOKENS, prompting.max_length // 2))
            decode = decode.model_copy(update={"max_new_tokens": longest})
        player = player_for(setup.recipe.env, prompting, decode)
        models = [inference.starting_model, inference.model] if compare else [inference.model]
        return [Speaker(model, player, form, recipe.seed) for model in models]

    return load, layout


def _keys_for_chat(source: Source, given: Keys) -> Keys:
    """A chat may be as long as the model allows, however short the rows of training were."""
    keys: Keys = {}
    if is_stored_recipe(source):
        keys["data.max_length"] = None
    if any(key.startswith("env.") for key in given):
        keys["task"] = "reward-tuning"
    elif source is None:
        keys["task"] = "text-generation"
    return keys | given
