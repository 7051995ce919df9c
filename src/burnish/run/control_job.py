"""An agent in an environment: its job for the loop, its plan, and its use after training."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax

from burnish.control.agent import Agent
from burnish.control.folder import check_fits, describe
from burnish.control.task import Control
from burnish.data.dataset import chunks
from burnish.data.readers import read_table
from burnish.data.table import Table, Tally, warn_of_changes
from burnish.errors import BurnishError, listing
from burnish.learner.learner import Learner
from burnish.models.tensors import Dtype
from burnish.nn.layer import describe_model
from burnish.recipe.schema import Recipe, effective_keys
from burnish.rl.symptoms import Symptoms
from burnish.run.lifecycle import Training
from burnish.run.own_weights import export_weights, load_weights
from burnish.run.trained_model import TrainedModel
from burnish.training.folder import MODEL_FOLDER, RunFolder
from burnish.training.loop import Course
from burnish.training.state import MODEL, Calibration, Evaluation, Sample
from burnish.training.step import Learning, Step
from burnish.weights import weights_in_role, weights_of, with_weights

_OBSERVATION_COLUMN = "observation"
_ROWS_AT_ONCE = 256


class ControlJob:
    """`Control` collects rollouts and plays episodes. This adds what the loop needs to save an agent."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self.prepare = control.prepare
        self.evaluate = control.evaluate

    def preview(self, model: Any) -> Sequence[Sample]:
        return []

    def describe(self, folder: Path) -> None:
        describe(self._control, folder)

    def export(self, model: Agent, folder: Path, calibration: Calibration | None = None) -> None:
        self.describe(folder)
        export_weights(model, folder)


def build_control_training(recipe: Recipe, optimizer: optax.GradientTransformation | None) -> Training:
    control = Control(recipe)
    learner = _build_learner(control, recipe, optimizer)
    pinned_optimizer = recipe.optimizer.pinned(control.rounds * control.updates_per_round)
    stored = recipe.model_copy(update={"optimizer": pinned_optimizer})
    return Training(
        job=ControlJob(control),
        step=Step({MODEL: Learning(learner)}),
        course=Course(control.rounds, recipe.train, recipe.checkpoint, recipe.eval.at_start),
        shapes={MODEL: control.untrained},
        starting_models=lambda: {MODEL: _starting_agent(control, recipe)},
        keys=effective_keys(stored),
        recipe_text=stored.toml(),
        callbacks=[Symptoms()],
    )


@dataclass(frozen=True, kw_only=True)
class ControlPlan:
    recipe: Recipe
    observations: str
    actions: str
    time_limit: int | None
    network: str
    steps: int
    updates_per_step: int
    batch_size: int
    parameters: int
    trainable: int


def plan_control(recipe: Recipe) -> ControlPlan:
    control = Control(recipe)
    weights = weights_in_role(_starting_agent(control, recipe), "trained")
    learner = _build_learner(control, recipe, None)
    return ControlPlan(
        recipe=recipe,
        observations=str(control.environments.observations.space),
        actions=str(control.environments.actions.space),
        time_limit=control.environments.time_limit,
        network=describe_model(control.untrained.actor),
        steps=control.rounds,
        updates_per_step=control.updates_per_round,
        batch_size=control.minibatch_size,
        parameters=sum(weight.size for weight in weights.values()),
        trainable=sum(weights[name].size for name in learner.trainable),
    )


class ControlInference:
    """A recipe's starting agent, or a run's trained one."""

    def __init__(self, recipe: Recipe, trained: TrainedModel | None) -> None:
        self._recipe = recipe
        self._trained = trained
        self._control = Control(recipe)

    def evaluate(self) -> Evaluation:
        return self._control.evaluate({MODEL: self._agent})

    def load(self) -> None:
        _ = self._agent

    def read(self, input: Any) -> Table:
        return read_table(input, keep_blank_rows=True)

    def predict(self, input: Any) -> Iterator[dict[str, Any]]:
        table = self.read(input)
        agent = self._agent
        if _OBSERVATION_COLUMN not in table.columns:
            raise BurnishError(
                f'{table.name} has the columns {listing(table.columns)}, but needs "{_OBSERVATION_COLUMN}".'
            )

        def actions() -> Iterator[dict[str, Any]]:
            tally = Tally()
            for rows in chunks(table.rows(tally), _ROWS_AT_ONCE):
                yield from self._control.predict(agent, rows, _OBSERVATION_COLUMN)
            warn_of_changes(table, tally)

        return actions()

    def export(self, folder: Path, adapter: bool, dtype: Dtype) -> None:
        if dtype != "float32":
            raise BurnishError(f"An agent is exported in float32 only, and not in {dtype}. Remove --dtype.")
        ControlJob(self._control).export(self._agent, folder)

    def export_gguf(self, folder: Path, dtype: str) -> None:
        raise BurnishError("GGUF is a format for language models, and this run trained an agent. Remove --gguf.")

    @cached_property
    def _agent(self) -> Agent:
        trained = self._trained
        if trained is None:
            return _starting_agent(self._control, self._recipe)
        if trained.step is None:
            return _exported_agent(self._control, trained.description)
        check_fits(self._control, trained.description)
        return trained.folder.checkpoints.exported_model(trained.step, self._control.untrained)


def _build_learner(control: Control, recipe: Recipe, optimizer: optax.GradientTransformation | None) -> Learner:
    control.check_training()
    return Learner(
        recipe.optimizer,
        weights_in_role(control.untrained, "trained"),
        steps=control.rounds * control.updates_per_round,
        seed=recipe.seed,
        hidden_size=control.untrained.action_head.weight.value.shape[1],
        optimizer=optimizer,
    )


def _starting_agent(control: Control, recipe: Recipe) -> Agent:
    if recipe.model.name:
        return _exported_agent(control, Path(recipe.model.name))
    # The step reuses the memory of the weights that it is given, so it gets a copy.
    return with_weights(control.untrained, jax.tree.map(jnp.copy, weights_of(control.untrained)))


def _exported_agent(control: Control, folder: Path) -> Agent:
    """The folder is an export, or a run that has one."""
    if RunFolder(folder).holds_run:
        folder /= MODEL_FOLDER
    check_fits(control, folder)
    return load_weights(control.untrained, folder)
