"""A user's Python function as a reward."""

import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import Any

from burnish.data.table import Row
from burnish.errors import BurnishError, listing
from burnish.rl.rewards import Completions, Scores
from burnish.rl.timeout import TimedOut, call_within
from burnish.usercode import describe_failure

_ROLES = ("prompts", "completions")


class FunctionReward:
    memory, on_devices = 0, False

    def __init__(self, name: str, function: Callable[..., Any], timeout: float | None = None) -> None:
        self.name, self.function, self.timeout = name, function, timeout
        self.signature = inspect.signature(function)
        # By name if it uses our names out of their usual places, as rewards written for TRL do. Otherwise by position.
        names = list(self.signature.parameters)
        self.by_name = any(role in names and names.index(role) != at for at, role in enumerate(_ROLES))
        try:
            self.taken = {} if self.by_name else self.signature.bind_partial([], []).arguments
        except TypeError:
            raise BurnishError(
                f'The reward "{name}" must take (prompts, completions, **columns), but takes {self.signature}.'
            ) from None

    def check(self, rows: Sequence[Row]) -> None:
        positional, named = self._arguments(Completions([], [], rows))
        try:
            self.signature.bind(*positional, **named)
        except TypeError as error:
            offered = listing(dict.fromkeys(name for row in rows for name in row.values)) or "none"
            raise BurnishError(
                f'The reward "{self.name}" is {error}. The other columns of {rows[0].where}: {offered}.'
            ) from None

    def __call__(self, completions: Completions) -> Scores:
        positional, named = self._arguments(completions)
        try:
            # Standard output is for results, such as the JSON of an evaluation.
            with redirect_stdout(sys.stderr):
                return Scores(call_within(self.timeout, lambda: self.function(*positional, **named)))
        except TimedOut:
            raise BurnishError(
                f'The reward "{self.name}" did not return within its timeout of {self.timeout:g} seconds. '
                "Find what it waits for, or raise its timeout."
            ) from None
        except (Exception, SystemExit) as error:
            raise BurnishError(f'The reward "{self.name}" raised {describe_failure(error, self.function)}') from error

    def _arguments(self, completions: Completions) -> tuple[list[Any], dict[str, Any]]:
        """It gets every column if it has **columns, and otherwise those that it names. `tokens` it must name."""
        parameters, rows = self.signature.parameters, completions.rows
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        names = dict.fromkeys(name for row in rows for name in row.values if name not in self.taken)
        offered: dict[str, list[Any]] = {name: [row.values.get(name) for row in rows] for name in names}
        if "tokens" in parameters and "tokens" not in offered:
            offered["tokens"] = [list(map(completions.spell, ids[:, None])) for ids in completions.ids]
        texts: list[Any] = [list(completions.prompts), list(completions.texts)]
        if self.by_name:
            offered, texts = offered | dict(zip(_ROLES, texts, strict=True)), []
        return texts, {name: values for name, values in offered.items() if takes_all or name in parameters}
