"""What the verbs ask of a recipe, whether it learns from tables or in an environment."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import optax

from burnish.recipe.schema import Recipe
from burnish.training.events import Callback
from burnish.training.state import Job, Metrics, Models, Round, State
from burnish.training.step import Step


@dataclass(frozen=True)
class Training:
    recipe: Recipe
    """With all that was derived filled in, as the run folder keeps it."""
    job: Job
    step: Step
    steps: int
    shapes: Models
    starting_models: Callable[[], Models]
    callbacks: Sequence[Callback] = ()


class Rehearsed:
    """A job whose first round is prepared early, so that what cannot work fails before any folder is touched."""

    def __init__(self, training: Training) -> None:
        self._training, job = training, training.job
        self.evaluate, self.describe, self.export = job.evaluate, job.describe, job.export
        self._first: Round | None = None

    def begin(self) -> State:
        step = self._training.step
        state = step.initial_state(self._training.starting_models())
        self._first = self.prepare(step.with_fixed(state))
        return state

    def prepare(self, state: State) -> Round:
        first, self._first = self._first, None
        return first or self._training.job.prepare(state)


class Runner(Protocol):
    """A recipe with its starting model, or with a trained one."""

    def training(self, optimizer: optax.GradientTransformation | None, resuming: bool = False) -> Training: ...

    def plan(self) -> Any: ...

    def evaluate(self) -> Metrics: ...

    def predict(self, input: Any) -> Iterator[dict[str, Any]]:
        """The input and the model are opened at once, and the rows as they are asked for."""

    def export(self, folder: Path, adapter: bool) -> None: ...
