"""The turns of a conversation with tools, as tokens: the model's calls are read, and the tools' answers are written.

The conversation so far is never rendered again, since a template may rewrite earlier turns, and a text need not give
back the tokens that were drawn. An answer's tokens are found by rendering it after a made-up call instead.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from burnish.data.call_formats import CALL_FORMATS, Call, CallFormat, MalformedCall
from burnish.data.chat_template import PROBE_QUESTION, REMEDY
from burnish.data.conversation import THOUGHT, Conversation, Message, message
from burnish.data.markers import Markers
from burnish.data.thoughts import split_thought
from burnish.data.tokenizer import Ids, Tokenizer
from burnish.errors import BurnishError, listing

_WHERE = "A made-up exchange with a tool"
_PROBE_WORD = "AnythingAtAll7c1e"
_PROBE_CALL = Call("look_up", {"place": _PROBE_WORD})
_PROBE_RESULT = "Found7c1e"
# What stands for the name of a tool in the answer to a call that could not be read.
_NO_NAME = "unknown"


def assistant_message(thought: str, words: str, calls: Sequence[Call | MalformedCall], first_number: int) -> Message:
    """`first_number` counts the calls of the conversation before these, so that each has an id of its own."""
    turn = message("assistant", words)
    if thought:
        turn[THOUGHT] = thought
    listed = [
        {"id": _call_id(number), "type": "function", "function": call._asdict()}
        for number, call in enumerate(calls, first_number)
        if isinstance(call, Call)
    ]
    return turn | {"tool_calls": listed} if listed else turn


def tool_message(call: Call | MalformedCall, number: int, answer: str) -> Message:
    name = call.name if isinstance(call, Call) else _NO_NAME
    return message("tool", answer) | {"name": name, "tool_call_id": _call_id(number)}


def _call_id(number: int) -> str:
    return f"call{number + 1:05}"  # Mistral's template takes nine letters and digits, and nothing else.


class ToolTurns:
    def __init__(self, tokenizer: Tokenizer, tools: Sequence[Message]) -> None:
        """It refuses a template whose calls cannot be read, or that does not write a tool's answer."""
        assert tokenizer.template is not None
        self._tokenizer = tokenizer
        self._template = tokenizer.template
        self._markers = Markers(tokenizer)
        self.tools = tools
        self._probe = Conversation([PROBE_QUESTION], tools)
        self._format = self._find_format()
        self._check_writes_answers()

    @property
    def marks_of_a_call(self) -> str:
        """A made-up call as the template writes it, or the mark that begins one if the template writes none."""
        return self._written_call if self._template_writes_calls else self._format.opening

    def read(self, turn: str) -> tuple[str, str, list[Call | MalformedCall]]:
        """A turn's thought, its words and its calls. A call within the thought is only a thought."""
        thought, answer = split_thought(turn)
        words, calls = self._format.read(answer, self.tools)
        return thought, words, calls

    def encode_answers(self, answers: Sequence[Message], asked: Conversation) -> Ids:
        """What a model reads between the token that ends its calls and its next turn. `asked` is its prompt."""
        (ids,) = self._markers.encode([self._from_end_of_calls(self._markers.hidden(answers), asked)])
        return ids[1:]  # The model has written the end token itself.

    def _from_end_of_calls(self, answers: Sequence[Message], asked: Conversation) -> str:
        calls = [
            {
                "id": answer["tool_call_id"],
                "type": "function",
                "function": _PROBE_CALL._asdict() | {"name": answer["name"]},
            }
            for answer in answers
        ]
        if not self._template_writes_calls:
            made_up = message("assistant", _PROBE_WORD)
        else:
            made_up = message("assistant", "") | {"tool_calls": calls}
        exchange = replace(self._probe, options=asked.options).then(made_up, *answers)
        whole = self._template.render(exchange, _WHERE, add_generation_prompt=True)
        after_first_call = whole.partition(_PROBE_WORD)[2]
        ends = [after_first_call.index(end) for end in self._end_tokens if end in after_first_call]
        return after_first_call[min(ends) :] if ends else ""

    def _check_writes_answers(self) -> None:
        answer = tool_message(_PROBE_CALL, 0, _PROBE_RESULT)
        if _PROBE_RESULT not in self._from_end_of_calls([answer], self._probe):
            raise BurnishError(
                "Tools need a chat template that writes a tool's answer after one of the model's end tokens, which "
                f"are {listing(self._end_tokens)}. This one does not. {REMEDY}"
            )

    def _find_format(self) -> CallFormat:
        """The one that reads back a call of the template's. Some templates write none, and leave it to the content."""
        if self._template_writes_calls:
            candidates = [each for each in CALL_FORMATS.values() if _PROBE_CALL in each.read(self._written_call)[1]]
        else:
            described = self._template.render(self._probe, _WHERE, add_generation_prompt=True)
            has_token = self._tokenizer.backend.token_to_id
            candidates = [each for each in CALL_FORMATS.values() if each.opening in described]
            candidates += [each for each in CALL_FORMATS.values() if has_token(each.opening) is not None]
        if not candidates:
            raise BurnishError(
                "Tools need a chat template whose calls Burnish can read, as it can those of "
                f"{listing(CALL_FORMATS, len(CALL_FORMATS))}. This one writes none of those. {REMEDY}"
            )
        return candidates[0]

    @property
    def _template_writes_calls(self) -> bool:
        return _PROBE_WORD in self._written_call

    @cached_property
    def _written_call(self) -> str:
        """The turn in which the template writes a made-up call, without its end. It is empty if it writes none."""
        prompt = self._template.render(self._probe, _WHERE, add_generation_prompt=True)
        try:
            whole = self._template.render(self._probe.then(assistant_message("", "", [_PROBE_CALL], 0)), _WHERE)
        except BurnishError:
            return ""
        # Where the two differ before the turn, as in a thought that only the prompt opens, the call still has its mark.
        turn = whole.removeprefix(prompt).rpartition(PROBE_QUESTION["content"])[2]
        before, word, after = turn.partition(_PROBE_WORD)
        for end in self._end_tokens:
            after = after.partition(end)[0]
        return before + word + after

    @cached_property
    def _end_tokens(self) -> list[str]:
        return [token for token in map(self._tokenizer.backend.id_to_token, self._tokenizer.end_ids) if token]
