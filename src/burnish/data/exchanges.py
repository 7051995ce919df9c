"""From a row to its prompt and its answers, in each form that people publish. Every task with prompts reads them here.

    OpenAI, ShareGPT   messages, perhaps beside system, tools and template_options
    TRL                prompt and completion, or prompt, chosen and rejected; each is a text or a list of messages
    Alpaca             an instruction as the prompt, its input, and perhaps system and history
    transcripts        chosen and rejected alone, each a whole text that begins with the prompt

`with_conversations` settles what a table's first rows mean, and `ExchangeReader` then reads one row.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice, takewhile
from typing import Any, NamedTuple

from burnish.data.cells import cell, cell_list, cell_text, truth_of
from burnish.data.column_names import INPUT, by_name, names_of
from burnish.data.columns import KEEP, Columns, normalized
from burnish.data.conversation import (
    Answer,
    Conversation,
    Message,
    Prompt,
    Remarks,
    as_conversation,
    message,
    weight_of,
)
from burnish.data.literals import literal
from burnish.data.messages import MessageReader, holds_messages
from burnish.data.spelt_lists import is_list_of_texts
from burnish.data.table import SURVEYED_ROWS, Row, Tally
from burnish.errors import BurnishError, brief

BESIDE_MESSAGES = ("system", "tools", "template_options")
"""The optional roles of a form with messages."""
BESIDE_PROMPT = (INPUT, "history", *BESIDE_MESSAGES)
"""The optional roles of a form with a prompt."""

_CHAT_ROLES = ("history", *BESIDE_MESSAGES)
_VERDICT_NAMES = ("label", "kto_tag", "desirable", "is_correct", "correct")
_ROWS_PEEKED_AT = 20
_SPEAKER = re.compile(r"(?:^|\n+)(?:### )?(?P<name>Human|User|System|Assistant):")
_NOT_TRAINED = "with turns of weight 0, which are only read"


class Exchange(NamedTuple):
    """An answer, with all that comes before it."""

    prompt: Prompt
    answer: Answer


# What a table's first rows settle


def has_conversations(columns: Columns, is_literal: bool) -> bool:
    """Whether a table holds messages in any role."""
    if "messages" in columns:
        return True
    named = [columns.named[role] for role in ("prompt", "completion", "chosen", "rejected") if role in columns.named]
    cells = _first_cells(columns, named, _ROWS_PEEKED_AT)
    return any(holds_messages(value, spelt=not is_literal) for value in cells)


def with_conversations(columns: Columns, uses_template: bool, is_literal: bool) -> Columns:
    """Reads whole texts that are lists of messages as such. Gives up the roles of a chat where there will be none."""
    if "text" in columns.named:
        column = columns.named["text"]
        cells = _first_cells(columns, [column], _ROWS_PEEKED_AT)
        if any(holds_messages(value, spelt=not is_literal) for value in cells):
            beside = {
                role: name for name in columns.unused for role in BESIDE_MESSAGES if normalized(name) in names_of(role)
            }
            return columns.with_roles(text=None, messages=column, **beside)
        # Alpaca's data also has each row as a whole text, in a format that a chat template replaces.
        parts = by_name(("prompt", "completion", *BESIDE_PROMPT), columns.unused, synonyms=True)
        if uses_template and "prompt" in parts and "completion" in parts:
            return columns.with_roles(text=None, **{role: names[0] for role, names in parts.items()})
    if "text" in columns or uses_template or has_conversations(columns, is_literal):
        return columns

    idle_roles = [role for role in _CHAT_ROLES if role in columns]
    for role in idle_roles:
        if role in columns.templates:
            raise BurnishError(f"data.templates.{role} needs a chat template to go through. Set data.chat=true.")
    advice = (
        "Only a chat template has a place for it. Set data.chat=true, with data.chat_template=chatml for a model that "
        "has none; or write it into the prompt with data.templates.prompt."
    )
    idle_columns = [columns.named[role] for role in idle_roles]
    return columns.with_roles(**dict.fromkeys(idle_roles)).with_advice(dict.fromkeys(idle_columns, advice))


def with_verdicts(columns: Columns) -> Columns:
    """Finds the column that says whether a row's answer is good, as in data for KTO.

    True and false beside an answer say so. 0 and 1, or either beside a whole text, may be classes, and get a warning.
    """
    candidates = [column for column in columns.unused if normalized(column) in _VERDICT_NAMES]
    if KEEP in columns or KEEP in columns.declined:
        return columns.with_advice(dict.fromkeys(candidates))
    for column in candidates:
        cells = [value for value in _first_cells(columns, [column], SURVEYED_ROWS) if value not in (None, "")]
        is_boolean = all(str(value).strip().casefold() in ("true", "false") for value in cells)
        if "text" in columns and not is_boolean:  # It is the text's class.
            columns = columns.with_advice({column: None})
        elif "text" not in columns and cells and is_boolean:
            return columns.with_roles(**{KEEP: column})
        elif all(truth_of(value) is not None for value in cells):
            advice = (
                f"Every row is trained as good. To leave out those where it is 0 or false, set data.columns.{KEEP}="
                f"{column}. If it means something else, set data.columns.{KEEP}=[]."
            )
            columns = columns.with_advice({column: advice})
    return columns


def _first_cells(columns: Columns, names: Sequence[str], rows: int) -> list[Any]:
    return [row.values.get(name) for row in islice(columns.table.rows(Tally()), rows) for name in names]


# Reading one row


class ExchangeReader:
    def __init__(self, row: Row, columns: Columns, tally: Tally, is_literal: bool) -> None:
        self.remarks = Remarks(row.where, tally)
        self._row = row
        self._columns = columns
        self._is_literal = is_literal

    def exchanges(self) -> list[Exchange]:
        """Each answer that is learnt: every turn of the assistant in `messages`, or those of `completion`."""
        if "messages" in self._columns:
            return self._turns_from(1, self._conversation())
        prompt = self._prompt()
        completion = self._messages_in("completion")
        if completion is None:
            return [Exchange(prompt, text) for text in self._completion_texts()]
        asked = as_conversation(prompt)
        return self._turns_from(len(asked.messages), asked.then(*completion))

    def prompt(self) -> Prompt:
        """What a model is asked. A conversation in `messages` stops before the assistant's turn, if one is last."""
        if "messages" not in self._columns:
            return self._prompt()
        conversation = self._conversation()
        if conversation.messages[-1]["role"] != "assistant":
            return conversation
        if len(conversation.messages) == 1:
            raise BurnishError(
                f"{self._row.where}: the conversation has only a turn of the assistant. Add what it answers."
            )
        return conversation.before(-1)

    def references(self) -> list[Answer]:
        """The good answers that the row has for `prompt()`: its completions, or else its conversation's last turn."""
        if "completion" in self._columns:
            completion = self._messages_in("completion")
            if completion is None:
                return list(self._completion_texts())
            if len(completion) > 1:
                self.remarks.count("with several messages in the completion, of which the first is the reference")
            answer = completion[0]
        else:
            answer = self._conversation().messages[-1]
        return [answer] if answer["role"] == "assistant" and weight_of(answer) > 0 else []

    def pair(self, as_chat: bool) -> tuple[Prompt, Answer, Answer]:
        """The prompt, the chosen answer and the rejected one. With `as_chat`, a transcript is split into turns."""
        has_prompt = "prompt" in self._columns or "messages" in self._columns
        if not has_prompt and self._messages_in("chosen") is None:
            return self._pair_of_transcripts(as_chat)
        prompt, chosen = self.side("chosen")
        rejected_prompt, rejected = self.side("rejected")
        if isinstance(prompt, Conversation) or isinstance(rejected_prompt, Conversation):
            prompt = as_conversation(prompt)
            rejected_prompt = as_conversation(rejected_prompt)
        if prompt != rejected_prompt:
            raise BurnishError(
                f"{self._row.where}: the chosen and the rejected conversation differ before their last turn."
            )
        return prompt, chosen, rejected

    def side(self, role: str) -> Exchange:
        """The answer in this role. It may be a conversation, whose earlier turns may repeat the prompt's."""
        where = self._row.where
        asked = self._pair_prompt()
        side = self._messages_in(role)
        if side is None:
            if asked is None:
                raise BurnishError(f"{where}: has no prompt. Name its column with data.columns.prompt=NAME.")
            return Exchange(self._with_context(asked), self._columns.text(self._row, role))

        *earlier_turns, answer = side
        if answer["role"] != "assistant" or (asked is None and not earlier_turns):
            raise BurnishError(f"{where}: the {role} conversation needs a prompt, and then a turn of the assistant.")
        messages = [*self._not_repeated(asked, earlier_turns), *earlier_turns]
        return Exchange(self._with_context(messages), answer)

    # The parts of a row

    def _turns_from(self, start: int, conversation: Conversation) -> list[Exchange]:
        """An assistant's greeting that opens a conversation answers nothing, so `start` is at least 1."""
        messages = conversation.messages
        answered = [index for index in range(start, len(messages)) if messages[index]["role"] == "assistant"]
        learnt = [index for index in answered if weight_of(messages[index]) > 0]
        if len(learnt) < len(answered):
            self.remarks.count(_NOT_TRAINED)
        if learnt and learnt[-1] < len(messages) - 1:
            self.remarks.count("with messages after the last trained turn, which are left out")
        return [Exchange(conversation.before(index), messages[index]) for index in learnt]

    def _conversation(self) -> Conversation:
        return as_conversation(self._with_context(self._messages()))

    def _prompt(self) -> Prompt:
        return self._with_context(self._bare_prompt())

    def _bare_prompt(self) -> str | list[Message]:
        """The role "prompt", followed by the role "input" where the row has one."""
        if "prompt" not in self._columns:  # An environment will write it.
            return ""
        messages = self._messages_in("prompt")
        if messages is not None:
            return messages
        text = self._columns.text(self._row, "prompt")
        if text.startswith("[") and not self._is_literal and is_list_of_texts(text):
            self.remarks.warn(
                "with a list written out as the prompt",
                "It is read as it stands, with its brackets and quotes. If it is meant so, set data.literal=true.",
            )
        given = self._optional_text(INPUT)
        return f"{text}\n\n{given}" if text and given else text or given

    def _completion_texts(self) -> list[str]:
        column = self._columns.named.get("completion")
        # Text that looks like a list stays one text, for a model may be learning to write JSON.
        if column is not None and isinstance(self._row.values.get(column), list | tuple):
            return cell_list(self._row, column)
        return [self._columns.text(self._row, "completion")]

    def _messages(self) -> list[Message]:
        column = self._columns.named.get("messages")
        if column is None:
            return self._reader.messages(self._columns.text(self._row, "messages"), "messages")
        return self._reader.messages(cell(self._row, column), column)

    def _messages_in(self, role: str) -> list[Message] | None:
        """None where the role is plain text."""
        column = self._columns.named.get(role)
        if column is None:
            return None
        value = self._row.values.get(column)
        if not holds_messages(value, spelt=not self._is_literal):
            return None
        messages = self._reader.messages(value, column)
        if isinstance(value, str):
            if role == "completion" and messages[0]["role"] != "assistant":  # The model is to write a chat, in JSON.
                return None
            self.remarks.count(f'with messages spelt in "{column}", which are read as such (see data.literal)')
        return messages

    @property
    def _reader(self) -> MessageReader:
        return MessageReader(self.remarks, self._columns.table.fills_nulls, self._is_literal)

    # What stands beside a prompt or a conversation, in columns of its own

    def _with_context(self, asked: str | list[Message]) -> Prompt:
        columns = self._columns
        if isinstance(asked, list):
            return self._as_conversation(asked)
        if columns.named.keys().isdisjoint(_CHAT_ROLES) and "system" not in columns.templates:
            return asked
        conversation = self._as_conversation([message("user", asked)])
        if conversation == as_conversation(asked):  # This row has nothing in those columns.
            return asked
        return replace(conversation, plain_prompt=asked)

    def _as_conversation(self, messages: list[Message]) -> Conversation:
        conversation = self._with_system(Conversation(self._with_history(messages)))
        if options := self._optional_cell("template_options"):
            column = self._columns.named["template_options"]
            conversation = replace(conversation, options=self._reader.options(options, column))
        if offered := self._optional_cell("tools"):
            tools = self._reader.tools(offered, self._columns.named["tools"])
            if _are_listed_in_system(tools, conversation):
                self.remarks.count("with tools that their system message lists already, and which are not repeated")
            else:
                conversation = replace(conversation, tools=tools)
        return conversation

    def _with_system(self, conversation: Conversation) -> Conversation:
        value = self._optional_cell("system")
        if isinstance(value, list | tuple | Mapping):
            system = self._reader.text(value, self._columns.named["system"])
        else:
            system = self._optional_text("system")
        if not system:
            return conversation
        if not conversation.has_system:
            return conversation.with_system(system)
        if conversation.messages[0]["content"].strip() != system.strip():
            self.remarks.warn(
                "with a system message in the conversation and another in a column",
                "The conversation's own is used. To pass over the column, set data.columns.system=[].",
            )
        return conversation

    def _with_history(self, asked: list[Message]) -> list[Message]:
        """A history is a list of messages, or in Alpaca's form of pairs: an instruction and its response."""
        value = self._optional_cell("history")
        if not value:
            return asked
        column = self._columns.named["history"]
        items = literal(value) if isinstance(value, str) else value
        if holds_messages(items, spelt=False):
            history = self._reader.messages(items, column)
        elif isinstance(items, list | tuple) and all(_is_pair(item) for item in items):
            history = [
                message(role, cell_text(Row({column: text}, self._row.where), column))
                for pair in items
                for role, text in zip(("user", "assistant"), pair, strict=True)
            ]
        else:
            raise BurnishError(
                f'{self._row.where}: "{column}" should be a list of messages, or of pairs such as '
                f'[["Hello", "Hi!"]], but is {brief(value)}. To pass over it, set data.columns.history=[].'
            )
        opening = list(takewhile(lambda turn: turn["role"] in ("system", "developer"), asked))
        return [*opening, *history, *asked[len(opening) :]]

    def _optional_cell(self, role: str) -> Any:
        column = self._columns.named.get(role)
        value = None if column is None else self._row.values.get(column)
        is_blank = isinstance(value, str) and value.strip() in ("", "null")
        is_nan = value != value  # By which pandas means a null.
        return None if is_blank or is_nan else value

    def _optional_text(self, role: str) -> str:
        if role in self._columns.templates or self._optional_cell(role) is not None:
            return self._columns.text(self._row, role)
        return ""

    # Pairs

    def _pair_prompt(self) -> str | list[Message] | None:
        if "messages" not in self._columns:
            return self._prompt_without_chosen() if "prompt" in self._columns else None
        messages = self._messages()
        if "prompt" in self._columns and isinstance(text := self._bare_prompt(), str):
            self._warn_unless_among(text, messages)
        # Tables of pairs often have the whole chosen conversation in `messages`.
        if messages[-1]["role"] == "assistant":
            return messages[:-1] or None
        return messages

    def _prompt_without_chosen(self) -> str | list[Message]:
        """A last turn of the assistant is a part of the prompt, unless it is the chosen answer over again."""
        asked = self._bare_prompt()
        if (
            isinstance(asked, str)
            or len(asked) < 2
            or asked[-1]["role"] != "assistant"
            or "chosen" not in self._columns
        ):
            return asked
        side = self._messages_in("chosen")
        chosen = side[-1]["content"] if side else self._columns.text(self._row, "chosen")
        return asked[:-1] if asked[-1]["content"] == chosen else asked

    def _warn_unless_among(self, prompt: str, turns: Sequence[Message]) -> None:
        if not any(prompt.strip() in turn["content"] for turn in turns):
            self.remarks.warn(
                "with a prompt that is not among the turns of their conversation",
                "The conversation is used as it stands, and the prompt is not.",
            )

    def _not_repeated(self, asked: str | list[Message] | None, earlier_turns: list[Message]) -> list[Message]:
        """What a prompt has before the turns that a side spells out itself."""
        if isinstance(asked, list):
            overlaps = (start for start in range(len(asked)) if asked[start:] == earlier_turns[: len(asked) - start])
            start = next(overlaps, len(asked))
            is_within_side = all(turn in earlier_turns for turn in asked) and len(earlier_turns) >= len(asked)
            return [] if is_within_side else asked[:start]
        if asked is None:
            return []
        if not any(turn["role"] == "user" for turn in earlier_turns):
            return [message("user", asked)]
        self._warn_unless_among(asked, earlier_turns)
        return []

    def _pair_of_transcripts(self, as_chat: bool) -> tuple[Prompt, Answer, Answer]:
        """The prompt is the start that both texts share: to its last "Assistant:", or else to its last whole word."""
        chosen = self._columns.text(self._row, "chosen")
        rejected = self._columns.text(self._row, "rejected")
        shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (these are texts, not paths)
        cues = [match for match in _SPEAKER.finditer(shared) if match["name"] == "Assistant"]
        if cues:
            end = cues[-1].end()
        else:
            end = len(shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)].rstrip())
            if end == 0:
                raise BurnishError(
                    f"{self._row.where}: has no prompt, and its two sides do not begin alike. "
                    "Name the prompt's column with data.columns.prompt=NAME."
                )
            self.remarks.warn(
                "with no prompt but the words that both sides begin with",
                "If a column has the prompt, name it with data.columns.prompt=NAME.",
            )

        prompt = shared[:end]
        turns = _turns_of(prompt[: cues[-1].start()]) if cues and as_chat else []
        if turns:
            if _SPEAKER.search(chosen, end) or _SPEAKER.search(rejected, end):
                self.remarks.warn(
                    "whose transcripts part before their last turn",
                    "All that follows, with its speakers' names, is trained as one turn of the assistant.",
                )
            return self._with_context(turns), chosen[end:].strip(), rejected[end:].strip()
        return self._with_context(prompt), chosen[end:], rejected[end:]


def _are_listed_in_system(tools: Sequence[Mapping[str, Any]], conversation: Conversation) -> bool:
    """Hermes's data has each tool's schema in the system message, and in a column as well."""
    if not tools or not conversation.has_system:
        return False
    system = conversation.messages[0]["content"]
    names = [re.escape(tool["function"]["name"]) for tool in tools]
    return all(re.search(rf"""["']name["']: ?["']{name}["']""", system) for name in names)


def _is_pair(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2


def _turns_of(transcript: str) -> list[Message]:
    """Splits "Human: ... Assistant: ..." into messages. What comes before the first speaker is the system's."""
    preface, *spoken = _SPEAKER.split(transcript)
    messages = [message("system", preface.strip())] if preface.strip() and spoken else []
    for name, text in zip(spoken[::2], spoken[1::2], strict=True):
        role = "user" if name == "Human" else name.lower()
        messages.append(message(role, text.strip()))
    return messages
