"""The one type of conversation that every task reads, and a prompt, which is such a conversation or a plain text.

`exchanges.py` makes these from rows in any of the usual forms, and `chat_encoding.py` turns them into tokens.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from burnish.data.table import Tally

THOUGHT = "reasoning_content"

Message = dict[str, Any]
"""A message in OpenAI's spelling, which is also what chat templates and reward functions get.

It has a "role" and a "content", both text. The assistant's may have a `THOUGHT`, a "weight" in the loss, and
"tool_calls", each like {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}. Any other key is left
for the chat template.
"""


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()
    """The tools on offer, each like {"type": "function", "function": {"name": ..., "parameters": JSON schema}}."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Variables for the chat template, such as enable_thinking."""
    plain_prompt: str | None = field(default=None, compare=False)
    """The row's prompt, where that is a text and only the columns beside it make this a conversation."""

    def before(self, index: int) -> "Conversation":
        return replace(self, messages=self.messages[:index])

    def then(self, *messages: Message) -> "Conversation":
        return replace(self, messages=[*self.messages, *messages])

    @property
    def has_system(self) -> bool:
        return len(self.messages) > 0 and self.messages[0]["role"] in ("system", "developer")

    def with_system(self, text: str) -> "Conversation":
        return replace(self, messages=[message("system", text), *self.messages])


Prompt = str | Conversation
Answer = str | Message


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def as_conversation(prompt: Prompt) -> Conversation:
    """A plain prompt is a user's turn."""
    return Conversation([message("user", prompt)]) if isinstance(prompt, str) else prompt


def as_message(answer: Answer) -> Message:
    return message("assistant", answer) if isinstance(answer, str) else answer


def text_of(answer: Answer) -> str:
    return answer if isinstance(answer, str) else answer["content"]


def weight_of(answer: Answer) -> float:
    return 1.0 if isinstance(answer, str) else answer.get("weight", 1.0)


def text_or_messages(prompt: Prompt) -> str | list[Message]:
    """A prompt as reward functions and samples.jsonl get it."""
    if isinstance(prompt, str):
        return prompt
    return list(prompt.messages) if prompt.plain_prompt is None else prompt.plain_prompt


def prompt_to_json(prompt: Prompt) -> str:
    """A prompt as a record keeps it."""
    return json.dumps(prompt if isinstance(prompt, str) else vars(prompt), default=str)


def prompt_from_json(text: str) -> Prompt:
    stored = json.loads(text)
    return stored if isinstance(stored, str) else Conversation(**stored)


class Remarks:
    """What the user is told of one row. Each kind of remark is counted once, however many of its turns give cause."""

    __slots__ = ("_made", "_tally", "where")

    def __init__(self, where: str, tally: Tally) -> None:
        self.where = where
        self._tally = tally
        self._made: tuple[str, ...] = ()

    def count(self, what: str) -> None:
        if self._is_new(what):
            self._tally[what] += 1

    def warn(self, what: str, advice: str) -> None:
        if self._is_new(what):
            self._tally.warn(what, self.where, advice)

    def _is_new(self, what: str) -> bool:
        if what in self._made:
            return False
        self._made += (what,)
        return True
