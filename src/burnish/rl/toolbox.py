"""The tools that [env] names, the environment that each episode gets, and the running of a model's calls.

A call that fails is the model's to deal with: the failure becomes the tool's answer. A failure of `reset` or
`get_reward` is the user's, and stops the run as that of a reward does.
"""

import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from burnish import threads, usercode
from burnish.data.call_formats import Call, MalformedCall
from burnish.data.table import Row
from burnish.errors import BurnishError, brief, listing
from burnish.rl.env_settings import EnvSettings
from burnish.rl.episode import Environment
from burnish.rl.rewards import Completions, Scores
from burnish.rl.tools import Schema, Tool

FAILURES = ("malformed", "unknown_tool", "arguments", "exception", "timeout")
"""The ways in which a call can fail, as the log names them."""

_NOT_TOOLS = ("reset", "get_reward")


class ToolAnswer(NamedTuple):
    text: str
    failure: str | None = None
    """One of `FAILURES`."""


class Toolbox:
    def __init__(self, settings: EnvSettings) -> None:
        """Runs the user's files."""
        self._settings = settings
        self.modules: usercode.Modules = {}
        """Each file is run once, so that its tools, its class and its rewards share what it holds."""
        self._tools: dict[str, Tool] = {}
        self._functions: dict[str, Callable[..., Any]] = {}
        for reference in settings.tools or ():
            name = reference.rpartition(":")[2]
            self._functions[name] = usercode.load(reference, "function", inspect.isroutine, self.modules)
            self._add(Tool.of(self._functions[name], name))

        self.environment_class: Any = None
        if settings.name is not None:
            self.environment_class = usercode.load(settings.name, "class", inspect.isclass, self.modules)
            self._add_methods(self.environment_class)

    @property
    def schemas(self) -> list[Schema]:
        return [tool.schema for tool in self._tools.values()]

    def _add(self, tool: Tool) -> None:
        if tool.name in self._tools:
            raise BurnishError(f'[env] has two tools named "{tool.name}", which a model could not tell apart.')
        self._tools[tool.name] = tool

    def _add_methods(self, environment_class: Any) -> None:
        if not callable(getattr(environment_class, "reset", None)):
            raise BurnishError(f"The class {environment_class.__name__} needs a method reset(self, **row).")
        for name, method in inspect.getmembers(environment_class, inspect.isfunction):
            if not name.startswith("_") and name not in _NOT_TOOLS:
                is_static = isinstance(inspect.getattr_static(environment_class, name), staticmethod)
                self._add(Tool.of(method, name, is_method=not is_static))
        if not self._tools:
            raise BurnishError(f"The class {environment_class.__name__} needs a public method for the model to call.")

    # An episode's environment

    def check(self, row: Row) -> None:
        """Refuses, before training, a row that lacks what the environment's `reset` needs."""
        if self.environment_class is None:
            return
        reset = self.environment_class.reset
        try:
            inspect.signature(reset).bind("self", **usercode.taken_by(reset, row.values))
        except TypeError as error:
            raise BurnishError(
                f"{self.environment_class.__name__}.reset cannot be called for {row.where}: {error}. "
                f"It is offered {listing(row.values)}."
            ) from None

    def new_environment(self, row: Row) -> tuple[Environment, str]:
        """An object of the class, reset for this row, and the text that it adds to the prompt."""
        environment_class = self.environment_class
        worker = threads.Worker()

        def make() -> tuple[Any, Any]:
            environment = environment_class(**deepcopy(self._settings.options))
            columns = usercode.taken_by(environment.reset, deepcopy(dict(row.values)))
            return environment, threads.awaited(environment.reset(**columns))

        subject = f"For {row.where}, the environment {environment_class.__name__}"
        with usercode.reporting_failure(f"{subject} raised", environment_class.reset):
            ((environment, observation),) = threads.results_of([worker.start(make)])
        if not isinstance(observation, str | None):
            raise BurnishError(
                f"{subject} gave {brief(observation)} from reset. It must give a text to add to the prompt, or None."
            )
        return Environment(environment, worker), _encodable(observation or "")

    # Calls

    def start(self, calls: Sequence[Call | MalformedCall], environment: Environment | None) -> Future[list[ToolAnswer]]:
        """Runs one turn's calls in the background. An environment has a state, so its calls keep their order."""

        def in_order() -> list[ToolAnswer]:
            return [self._answer(call, environment) for call in calls]

        def side_by_side() -> list[ToolAnswer]:
            started = [threads.start(partial(self._answer, call, None)) for call in calls]
            return [answer.result() for answer in started]

        return threads.start(side_by_side if environment is None else in_order)

    def _answer(self, call: Call | MalformedCall, environment: Environment | None) -> ToolAnswer:
        if isinstance(call, MalformedCall):
            return _failed("malformed", f"the call is malformed: {call.reason}")
        if call.name not in self._tools:
            return _failed("unknown_tool", f"there is no tool {brief(call.name)}. There are: {listing(self._tools)}")
        try:
            arguments = self._tools[call.name].checked(deepcopy(call.arguments))
        except ValueError as error:
            return _failed("arguments", str(error))

        owner, worker = environment or (None, threads.Worker())
        function = self._functions.get(call.name) or getattr(owner, call.name)
        try:
            text = worker.call_within(self._settings.timeout, lambda: str(threads.awaited(function(**arguments))))
        except threads.Overdue:
            return _failed("timeout", f"{call.name} gave no answer within {self._settings.timeout:g} seconds")
        except BaseException as error:
            return _failed("exception", usercode.describe_exception(error))
        return ToolAnswer(_encodable(text))


def _failed(failure: str, reason: str) -> ToolAnswer:
    return ToolAnswer(_encodable(f"Error: {reason}"), failure)


def _encodable(text: str) -> str:
    """Half a surrogate pair, as in a file name that is no UTF-8, cannot be tokenised."""
    return text.encode(errors="replace").decode()


class EnvironmentReward:
    """What each episode's environment gives from `get_reward`, once the episode is over."""

    model_bytes = 0
    runs_on_mesh = False

    def __init__(self, environment_class: Any) -> None:
        self._class = environment_class

    def check(self, rows: Sequence[Row]) -> None:
        """It reads no row."""

    def __call__(self, completions: Completions) -> Scores:
        with usercode.reporting_failure(f"{self._class.__name__}.get_reward raised", self._class.get_reward):
            # One at a time, since the objects may share what their file holds.
            given = [threads.results_of([worker.start(own.get_reward)])[0] for own, worker in completions.environments]
            return Scores(threads.all_awaited(given))
