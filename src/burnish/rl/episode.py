"""An episode: all that follows one prompt. Without tools that is one completion, and with them several turns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from burnish.data import conversation
from burnish.data.conversation import Message
from burnish.data.table import Row
from burnish.data.tokenizer import Ids
from burnish.threads import Worker


class Prompt(NamedTuple):
    ids: Ids
    raw: conversation.Prompt
    """The text or the conversation, as rewards get it."""
    row: Row
    """The row's other columns."""
    references: Sequence[str] = ()


class Environment(NamedTuple):
    instance: Any
    """The object of the user's class."""
    worker: Worker
    """The thread in which it was made, and in which its methods run."""


@dataclass(frozen=True, kw_only=True)
class ToolUse:
    turns: Sequence[Message]
    """The assistant's and the tools' messages that follow the prompt."""
    calls: int
    """How many calls were answered."""
    failures: Sequence[str]
    """How each of those that failed did."""
    environment: Environment | None = None
    """Only the host that scores the episode has it."""


@dataclass(frozen=True, kw_only=True)
class Episode:
    prompt: Prompt
    ids: Ids
    """All tokens after the prompt, the tools' answers among them."""
    drawn: Bool[np.ndarray, " token"]
    """Which of them are the model's own."""
    log_probs: Float[np.ndarray, " own_token"]
    """The log-probability of each of its own, from the sampler."""
    text: str
    """The model's last turn."""
    ended: bool
    """False if it ran into the limit on length or on turns."""
    opened: str = ""
    """The tag with which a thought was begun for the model, if `text` never ends it."""
    tool_use: ToolUse | None = None

    @property
    def own_ids(self) -> Ids:
        return self.ids[self.drawn]

    @property
    def turns(self) -> list[Message]:
        """What follows the prompt, as TRL gives it to a reward. Without tools, a thought stays in the content."""
        if self.tool_use is None:
            return [conversation.message("assistant", self.text)]
        return list(self.tool_use.turns)

    def described(self) -> dict[str, Any]:
        """The entries that a prediction and a logged sample both have."""
        if self.tool_use is None:
            return {"completion": self.text}
        asked = conversation.as_conversation(self.prompt.raw)
        return {"completion": self.text, "messages": [*asked.messages, *self.turns]}
