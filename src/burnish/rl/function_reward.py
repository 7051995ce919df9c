"""A user's Python function as a reward: the arguments that it gets. `usercode.py` makes the call.

Beside its own form, f(prompts, completions, **columns), it serves those that functions written for TRL have.
"""

import inspect
from collections.abc import Callable, Sequence
from copy import deepcopy
from inspect import Parameter
from typing import Any, Literal

from burnish import threads, usercode
from burnish.data.conversation import as_conversation, text_or_messages
from burnish.data.table import Row
from burnish.errors import BurnishError, listing
from burnish.rl.rewards import Completions, Scores
from burnish.supervision import Timeout

Form = Literal["text", "messages"]

_FIRST_PARAMETERS = ("prompts", "completions")
_ARGUMENTS_OF_TRL = ("completion_ids", "environments", "trainer_state", "log_metric", "log_extra")


class FunctionReward:
    model_bytes = 0
    runs_on_mesh = False

    def __init__(
        self, name: str, function: Callable[..., Any], timeout: float | None = None, form: Form | None = None
    ) -> None:
        self._name = name
        self._function = function
        self._form = form
        self._timeout = None
        if timeout is not None:
            message = (
                f'The reward "{name}" did not return within its timeout of {timeout:g} seconds. '
                "Find what it waits for, or raise its timeout."
            )
            self._timeout = Timeout(timeout, message)
        self._signature = inspect.signature(function)
        self._takes_keywords = _is_written_for_keywords(self._signature)
        """Whether the prompts and completions are passed by name, and not by position."""
        self._filled_by_position = set() if self._takes_keywords else self._first_two_parameters()

    def check(self, rows: Sequence[Row]) -> None:
        positional, named = self._arguments(Completions(prompts=[], texts=[], rows=rows), Scores([], 0, {}, {}))
        try:
            self._signature.bind(*positional, **named)
        except TypeError as error:
            columns = listing(_column_names(rows)) or "none"
            raise BurnishError(
                f'The reward "{self._name}" is {error}. The other columns of {rows[0].where}: {columns}.'
            ) from None

    def __call__(self, completions: Completions) -> Scores:
        logged = Scores([], figures={}, notes={})
        positional, named = self._arguments(completions, logged)

        def score() -> Any:
            return threads.awaited(self._function(*positional, **named))

        try:
            values = usercode.call(score, f'The reward "{self._name}" raised', self._function, self._timeout)
        except BurnishError as error:
            if self._form is None and _shows_other_form(error.__cause__):
                advice = 'If it was written for TRL, give its [[reward]] table form = "messages", or form = "text".'
                raise BurnishError(f"{error}. {advice}") from error.__cause__
            raise
        return logged._replace(values=values)

    def _first_two_parameters(self) -> set[str]:
        try:
            return set(self._signature.bind_partial([], []).arguments)
        except TypeError:
            raise BurnishError(
                f'The reward "{self._name}" must take (prompts, completions, **columns), but takes {self._signature}.'
            ) from None

    def _arguments(self, completions: Completions, logged: Scores) -> tuple[list[Any], dict[str, Any]]:
        """The function gets every column if it has **columns, and otherwise those that it names."""
        parameters = self._signature.parameters
        named: dict[str, Any] = {}
        for column in _column_names(completions.rows):
            if column not in self._filled_by_position:
                named[column] = [row.values.get(column) for row in completions.rows]
        # Spelling each token takes time, so only a function that names them gets the tokens.
        if "tokens" in parameters and "tokens" not in named:
            named["tokens"] = [[completions.spell(token) for token in ids[:, None]] for ids in completions.ids]

        # It gets copies, so that what it changes in place reaches neither another reward nor the log.
        positional, named = deepcopy((self._prompts_and_completions(completions), named))
        # Without a form, **columns holds nothing but columns, so that a function may go through all of them.
        for name, value in _arguments_of_trl(completions, logged).items():
            if name in parameters or self._form is not None:
                named.setdefault(name, value)
        if self._takes_keywords:
            named |= dict(zip(_FIRST_PARAMETERS, positional, strict=True))
            positional = []
        return positional, usercode.taken_by(self._function, named)

    def _prompts_and_completions(self, completions: Completions) -> list[Any]:
        if self._form == "messages":
            prompts = [list(as_conversation(prompt).messages) for prompt in completions.prompts]
            return [prompts, [episode.turns for episode in completions.episodes]]
        return [list(map(text_or_messages, completions.prompts)), list(completions.texts)]


def _arguments_of_trl(completions: Completions, logged: Scores) -> dict[str, Any]:
    def log_metric(name: str, value: float) -> None:
        logged.figures.setdefault(str(name), []).append(float(value))

    def log_extra(column: str, values: Sequence[Any]) -> None:
        if len(values) != len(completions.texts):
            raise ValueError(f"log_extra needs {len(completions.texts)} values, one a completion, not {len(values)}")
        logged.notes[str(column)] = [value if isinstance(value, int | float | None) else str(value) for value in values]

    return {
        "completion_ids": [episode.ids.tolist() for episode in completions.episodes],
        "environments": [each and each.instance for each in completions.environments],
        "trainer_state": completions.trainer_state,
        "log_metric": log_metric,
        "log_extra": log_extra,
    }


def _is_written_for_keywords(signature: inspect.Signature) -> bool:
    """TRL passes everything by name, so its rewards may have `prompts` and `completions` anywhere, or not at all."""
    names = list(signature.parameters)
    has_moved = any(name in names and names.index(name) != place for place, name in enumerate(_FIRST_PARAMETERS))
    first_kinds = [parameter.kind for parameter in signature.parameters.values()][:2]
    lacks_room = Parameter.VAR_KEYWORD in first_kinds and Parameter.VAR_POSITIONAL not in first_kinds
    return has_moved or lacks_room or any(name in _ARGUMENTS_OF_TRL for name in names[:2])


def _shows_other_form(error: BaseException | None) -> bool:
    """Whether a function has taken a text for a list of messages, or looked for an argument of TRL's."""
    if isinstance(error, KeyError):
        return any(key in _ARGUMENTS_OF_TRL for key in error.args)
    return any(sign in str(error) for sign in ("string indices", "string index", "'str' object has no attribute 'get'"))


def _column_names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.values))
