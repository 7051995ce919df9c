"""How rows become prompts, and a prompt with its completion an example: plain, as a chat, or behind an encoder.

This is the one place that knows the difference. The tasks that generate do not.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike

from burnish.data.cells import cell_list
from burnish.data.chat import Message, read_messages
from burnish.data.columns import Columns
from burnish.data.packing import Example
from burnish.data.pairs import bare_ids
from burnish.data.settings import DataSettings
from burnish.data.table import Row
from burnish.data.tokenizer import Ids
from burnish.errors import BurnishError
from burnish.models.loading import Pretrained
from burnish.tasks.continuation import continuation

TRAINED_ON_MESSAGES = "trained_on_messages"
"""An entry of the model's config. Such a model gets plain prompts through its chat template too."""

Given = str | list[Message]
Answer = str | Message


class Asked(NamedTuple):
    """A prompt, before any cut."""

    ids: Ids
    given: Given
    """What its row has: the plain text, or the messages before the answer."""
    where: str


class Turn(NamedTuple):
    prompt: Asked
    completion: Ids
    text: str
    """The completion as its row has it."""


class Prompting:
    def __init__(self, data: DataSettings, pretrained: Pretrained) -> None:
        assert data.max_length is not None
        self.data, self.max_length, self._name = data, data.max_length, pretrained.checkpoint.name
        body = pretrained.shapes.body
        self._start = None if body.encoder is None else np.array([body.start_id], np.int32)
        self.tokenizer = pretrained.tokenizer if self._start is None else pretrained.tokenizer.for_whole_texts()
        """The one that decodes completions."""
        self.chat = data.chat or data.system is not None or pretrained.config.get(TRAINED_ON_MESSAGES, False)
        """Whether plain prompts go through the chat template. Messages always do."""
        if self.chat:
            self._check_chat("data.chat and data.system need", "Remove them")

    def prompts(self, rows: Sequence[Row], columns: Columns) -> list[Asked]:
        """A prompt for each row. That of a conversation stops before the assistant's turn, if one is last."""
        givens = [self._read(row, columns)[0] for row in rows]
        return self._encode(givens, [row.where for row in rows])

    def ask(self, given: Given, where: str) -> Asked:
        if isinstance(given, list):
            self._check_chat(f"{where}: messages need", "Give it plain prompts")
        return self._encode([given], [where])[0]

    def references(self, row: Row, columns: Columns) -> list[Answer]:
        """The answers that a row has for its prompt: its completions, or else its conversation's last turn."""
        if "completion" not in columns:
            return self._read(row, columns)[1]
        column = columns.named.get("completion")
        # Text that looks like a list stays one text, for a model may be learning to write JSON.
        if column is None or not isinstance(row.values.get(column), list | tuple):
            return [columns.text(row, "completion")]
        return list(cell_list(row, column))

    def turns(self, rows: Sequence[Row], columns: Columns) -> list[list[Turn]]:
        """All that each row teaches: each of its completions, or each of the assistant's turns, with its prompt."""
        if "text" in columns:
            return self._texts(rows, columns)
        taught = [self._taught(row, columns) for row in rows]
        places = [row.where for row, own in zip(rows, taught, strict=True) for _ in own]
        prompts = self._encode([given for own in taught for given, _ in own], places)
        answers = [answer for own in taught for _, answer in own]
        turns = map(Turn, prompts, self.completions(prompts, answers), map(text_of, answers))
        return [list(islice(turns, len(own))) for own in taught]

    def completions(self, prompts: Sequence[Asked], answers: Sequence[Answer]) -> list[Ids]:
        """What the model must generate after each prompt to give that answer, up to and with its end token."""
        tokenizer = self.tokenizer
        if self._start is not None:
            return [tokenizer.ended(ids) for ids in tokenizer.encode([text_of(answer) for answer in answers])]
        if not self._chats([prompt.given for prompt in prompts]):
            return tokenizer.encode_completions([text_of(answer) for answer in answers])
        written = [self._written(prompt, answer) for prompt, answer in zip(prompts, answers, strict=True)]
        wholes = bare_ids(tokenizer, [before + text for before, text in written])
        # The ids are those of the whole conversation, unless a token there spans the end of the prompt.
        return [
            tokenizer.ended(whole[len(prompt.ids) :])
            if np.array_equal(whole[: len(prompt.ids)], prompt.ids)
            else tokenizer.encode_completions([text])[0]
            for prompt, whole, (_, text) in zip(prompts, wholes, written, strict=True)
        ]

    def counted(self, prompt: int, completion: int) -> int:
        """The tokens that count against data.max_length, given those of a prompt and of its completion."""
        return prompt + completion if self._start is None else max(prompt, completion)

    def fed(self, prompt: int, completion: int) -> int:
        """The "length" of their record."""
        return self.counted(prompt, completion) - (self._start is None)

    def room_beside(self, tokens: int) -> int:
        """The longest prompt that fits with a completion of that many tokens, and the other way round."""
        return self.max_length - tokens if self._start is None else self.max_length

    def prompt_room(self, max_new_tokens: int) -> int:
        """The longest prompt that leaves room for a whole completion."""
        if self.counted(1, max_new_tokens) > self.max_length:
            fault = "leaves no room for a prompt in" if self._start is None else "is more than"
            raise BurnishError(
                f"max_new_tokens is {max_new_tokens}, which {fault} the {self.max_length} tokens of data.max_length. "
                "Lower the first, or raise the second."
            )
        return self.room_beside(max_new_tokens)

    def cut_prompt(self, ids: Ids, limit: int) -> Ids:
        """A prompt that is continued keeps its end. An encoder's keeps its start, where the instruction is."""
        return (self.tokenizer.cut_prompt if self._start is None else self.tokenizer.cut_text)(ids, limit)

    def cut(self, prompt: Ids, completion: Ids) -> tuple[Ids, Ids]:
        """Both within data.max_length, with as many targets as can be kept."""
        kept = completion[: max(0, self.room_beside(min(len(prompt), len(self.tokenizer.opening) + 1)))]
        return self.cut_prompt(prompt, self.room_beside(len(kept))), kept

    def example(self, prompt: Ids, completion: Ids, weight: ArrayLike = 1.0, **per_target: ArrayLike) -> Example:
        """Its targets are the completion, and they are its last positions."""
        if self._start is None:
            return continuation(prompt, completion, weight, **per_target)
        return replace(continuation(self._start, completion, weight, **per_target), source=prompt)

    def usage(self) -> str:
        """The exact format, for the model card."""
        tokenizer, form = self.tokenizer, self.data.templates.get("prompt", "{prompt}")
        ends = " or ".join(f"`{tokenizer.backend.id_to_token(end)}`" for end in tokenizer.end_ids) or "the length limit"
        exactly = "exactly this form, with each field in braces filled in:\n\n```\n{}\n```\n\n".format
        if self._start is not None:
            return (
                f"The encoder reads a text of {exactly(form)}The tokenizer adds its special tokens. The decoder starts "
                f"from `{tokenizer.spell(self._start)}`, and the completion ends at {ends}."
            )
        following = f"The completion follows at once, with nothing between, and ends at {ends}."
        if not self.chat:
            return f"Prompts have {exactly(form)}{following}"
        rendered = ""
        with suppress(BurnishError):  # The template may ask for more than one turn of a user.
            rendered = f"A single turn of a user then has {exactly(self._rendered(form, 'the model card'))}"
        system = "" if self.data.system is None else ", which begin with the system message below if they have none"
        return (
            "Prompts go through the tokenizer's chat template: call `apply_chat_template` with "
            f"`add_generation_prompt=True` on the messages{system}. Add no special tokens. {rendered}{following}"
        )

    def _read(self, row: Row, columns: Columns) -> tuple[Given, list[Answer]]:
        if "messages" not in columns:
            return columns.text(row, "prompt"), []
        messages = self._messages(row, columns)
        if messages[-1]["role"] != "assistant":
            return messages, []
        if len(messages) == 1:
            raise BurnishError(f"{row.where}: the conversation has only a turn of the assistant. Add what it answers.")
        return messages[:-1], [messages[-1]]

    def _taught(self, row: Row, columns: Columns) -> list[tuple[Given, Answer]]:
        if "messages" not in columns:
            return [(columns.text(row, "prompt"), answer) for answer in self.references(row, columns)]
        messages = self._messages(row, columns)
        # An assistant's greeting that opens a conversation answers nothing, so it is only read.
        return [(messages[:at], each) for at, each in enumerate(messages) if at and each["role"] == "assistant"]

    def _messages(self, row: Row, columns: Columns) -> list[Message]:
        self._check_chat(f"{row.where}: messages need", "Give it plain prompts")
        return read_messages(row, columns)

    def _texts(self, rows: Sequence[Row], columns: Columns) -> list[list[Turn]]:
        if self._start is not None:
            raise BurnishError(
                f"{columns.table.name} is read as whole texts, but {self._name} is an encoder-decoder, which needs a "
                "prompt for its encoder and a completion for its decoder. Give both, or use a causal model."
            )
        texts = [columns.text(row, "text") for row in rows]
        encoded = map(self.tokenizer.ended, self.tokenizer.encode_prompts(texts))
        # A text is the completion of its own first token.
        return [
            [Turn(Asked(ids[:1], "", row.where), ids[1:], text)]
            for row, text, ids in zip(rows, texts, encoded, strict=True)
        ]

    def _chats(self, givens: Sequence[Given]) -> bool:
        return self.chat or any(isinstance(given, list) for given in givens)

    def _encode(self, givens: Sequence[Given], places: Sequence[str]) -> list[Asked]:
        if self._chats(givens):
            # The template writes all the special tokens itself.
            encoded = bare_ids(self.tokenizer, list(map(self._rendered, givens, places)))
        else:
            encode = self.tokenizer.encode_prompts if self._start is None else self.tokenizer.encode
            encoded = encode(list(map(str, givens)))
        for where, ids in zip(places, encoded, strict=True):
            if not len(ids):
                raise BurnishError(f"{where}: the prompt is empty, and this model has no start token to begin from.")
        return list(map(Asked, encoded, givens, places))

    def _conversation(self, given: Given) -> list[Message]:
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
        if self.data.system is None or messages[0]["role"] in ("system", "developer"):
            return messages
        return [{"role": "system", "content": self.data.system}, *messages]

    def _rendered(self, given: Given, where: str) -> str:
        assert self.tokenizer.template is not None
        return self.tokenizer.template.prompt(self._conversation(given), where)

    def _written(self, prompt: Asked, answer: Answer) -> tuple[str, str]:
        """The prompt and the answer as the chat template writes them, with nothing after the turn's end token."""
        tokenizer, template = self.tokenizer, self.tokenizer.template
        assert template is not None
        reply = {"role": "assistant", "content": answer} if isinstance(answer, str) else answer
        text = template.answer(self._conversation(prompt.given), reply, prompt.where)
        ends = [
            tokenizer.backend.id_to_token(end) for end in (tokenizer.turn_end, *tokenizer.end_ids) if end is not None
        ]
        end = next((end for end in ends if end and end in text), None)
        text = text.removesuffix(template.closing) if end is None else text[: text.rindex(end)] + end
        return self._rendered(prompt.given, prompt.where), text

    def _check_chat(self, subject: str, way_out: str) -> None:
        if self._start is not None or self.tokenizer.template is None:
            lack = "has no chat template" if self._start is None else "is an encoder-decoder"
            raise BurnishError(
                f"{subject} a causal model with a chat template, but {self._name} {lack}. {way_out}, and write the "
                "format with data.templates.prompt; or use a model that was tuned for chat."
            )


def text_of(answer: Answer) -> str:
    return answer if isinstance(answer, str) else answer["content"]
