"""What the verbs ask of a recipe, whether it learns from tables or in an environment."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import optax

from burnish.recipe.schema import Recipe
from burnish.training.events import Callback
from burnish.training.state import Job, Metrics, Models, State
from burnish.training.step import Step


@dataclass(frozen=True)
class Training:
    recipe: Recipe
    """With all that was derived filled in, as the run folder keeps it."""
    job: Job
    step: Step
    steps: int
    shapes: Models
    begin: Callable[[], State]
    """The first state. It prepares the first round too, so that what cannot work fails before a folder changes."""
    callbacks: Sequence[Callback] = ()


class Runner(Protocol):
    """A recipe with its starting model, or with a trained one."""

    def training(self, optimizer: optax.GradientTransformation | None, resuming: bool = False) -> Training: ...

    def plan(self) -> Any: ...

    def evaluate(self) -> Metrics: ...

    def predict(self, input: Any) -> Iterator[dict[str, Any]]:
        """The input and the model are opened at once, and the rows as they are asked for."""

    def export(self, folder: Path, adapter: bool) -> None: ...
