"""A loss and its data, as a Python user states them, and the job that the Trainer's loop makes of them.

`Objective` is the public statement. `LossFunction` wraps the user's function in the form that the step calls, and
`ObjectiveJob` chooses the objective and the batch of each update, and evaluates.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from burnish.data import mixing
from burnish.data.settings import MixSettings, ShareSettings
from burnish.errors import BurnishError, brief, listing, suggest
from burnish.losses import Weighted
from burnish.mesh.hosts import on_first
from burnish.mesh.layout import active, named, whole
from burnish.mesh.products import Precision
from burnish.mesh.programs import Compiled
from burnish.nn.scope import open_scope
from burnish.noise import fold
from burnish.run.batches import Batches, TrainingData
from burnish.run.own_weights import export_weights
from burnish.training.state import MODEL, Calibration, Evaluation, Measured, Models, Round, Sample, State, Update
from burnish.training.step import means, total
from burnish.weights import Flat, Weights, weights_in_role, with_weights

UserLoss = Callable[..., Any]

# What the log writes beside the terms.
_LOGGED_NAMES = ("step", "seconds", "examples", "skipped", "learning_rate", "grad_norm", "grad_scale", "weight_norm")


@dataclass(frozen=True)
class Objective:
    """Something to learn. Several may share a model, and each then has a learner of its own."""

    loss: UserLoss
    """f(model, batch), giving a `Weighted`, a scalar, or a dictionary of them. With a `key` parameter it also gets
    a JAX random key in training, and None in evaluation."""
    data: TrainingData
    """Batches, which are used in turn and over again; a pipeline; or a function from a batch's number to the batch."""
    _: KW_ONLY
    name: str = "task"
    optimizer: Mapping[str, Any] | optax.GradientTransformation = field(default_factory=dict)
    """The keys of a recipe's [optimizer], or any Optax optimizer."""
    coefficients: Mapping[str, float] | None = None
    """The factor of each term that is minimised; others are only logged. Default: the term "loss" if there is one,
    and otherwise all terms, each with 1."""
    weight: float = 1.0
    final_weight: float | None = None
    steps: int | None = None
    mask: Sequence[str] = ()
    """`weight`, `final_weight`, `steps` and `mask` mean what they do for a recipe's [[data.source]]."""


@dataclass(frozen=True, eq=False)
class LossFunction:
    """A user's loss or metric, in the form that the step calls.

    No two are equal, so each Trainer compiles its own: what the function reads from outside may have changed.
    """

    function: UserLoss
    name: str = "loss"
    """The name of its term, if it gives one and not a dictionary."""
    precision: Precision | None = None
    remat: bool = False
    """The layers of `burnish.nn` find this and `precision` in their scope."""

    def __post_init__(self) -> None:
        try:
            inspect.signature(self.function).bind_partial("model", "batch")
        except TypeError:
            raise BurnishError(
                f"{self.description} should be a function of a model and a batch, but is {brief(self.function)}."
            ) from None

    @property
    def description(self) -> str:
        """How an error begins that is about this function."""
        return "The loss" if self.name == "loss" else f'The metric "{self.name}"'

    def __call__(self, models: Models, batch_and_seed: tuple[Any, Any]) -> Measured:
        batch, seed = batch_and_seed
        return self.measure(models[MODEL], batch, seed, carried={})

    def measure(self, model: Any, batch: Any, seed: Any, carried: Weights) -> Measured:
        """The terms of one batch, and the statistics that layers recorded. Without a seed it is an evaluation."""
        key = None if seed is None else jax.random.key(seed)
        if seed is None:
            model = eqx.nn.inference_mode(model)
        examples = examples_in(batch)
        if active():
            batch = _split_over_devices(batch, examples)

        with open_scope(seed, carried, self.precision, self.remat) as scope:
            result = self._call(model, batch, key)
        if not isinstance(result, Mapping):
            result = {self.name: result}
        terms = {name: _as_weighted(name, term, examples) for name, term in result.items()}
        return Measured(terms, scope.recorded)

    def rehearse(self, model: Any, batch: Any, seed: int | None = 0) -> Mapping[str, Weighted]:
        """`measure`, for a caller that is tracing. The batch stays concrete, so that layers can check its values."""
        with jax.ensure_compile_time_eval():
            arrays = jax.tree.map(lambda leaf: jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf, batch)
        return self.measure(model, arrays, seed, carried={}).terms

    def term_names(self, model: Any, batch: Any, seed: int | None) -> list[str]:
        """The names of the terms, from a call that computes nothing. It refuses a loss that could not be trained."""

        def terms_of(weights: Weights) -> Mapping[str, Weighted]:
            return self.rehearse(with_weights(model, weights), batch, seed)

        program, shapes = jax.make_jaxpr(terms_of, return_shape=True)(weights_in_role(model, "trained"))
        if seed is not None and not _reads_an_input(program.jaxpr):
            raise BurnishError(
                "The loss reads no weight of the model that it is given, so nothing would be learnt. "
                "Call its first argument, and not a model from outside the function."
            )
        for name in shapes:
            if name in _LOGGED_NAMES:
                raise BurnishError(
                    f'{self.description} gives "{name}", which is a name that the log uses. Choose another.'
                )
        return list(shapes)

    def _call(self, model: Any, batch: Any, key: Any) -> Any:
        """Calls the user's function, and explains its two commonest failures."""
        # The function may change the batch that it is given.
        fields = list(batch) if isinstance(batch, Mapping) else []
        try:
            if "key" in inspect.signature(self.function).parameters:
                return self.function(model, batch, key=key)
            return self.function(model, batch)
        except KeyError as error:
            if not fields or not error.args or error.args[0] in fields:
                raise
            hint = suggest(str(error.args[0]), map(str, fields))
            raise BurnishError(
                f"{self.description} asked for {error}, which the batch lacks.{hint} "
                "A pipeline leaves text out of its batches: name a column in read's `numbers` or `integers`."
            ) from error
        except jax.errors.JAXTypeError as error:
            raise BurnishError(
                f"{self.description} is compiled, so it cannot give an array to NumPy, to float() or to an `if`. "
                "Use jax.numpy, and jnp.where for a choice."
            ) from error


def examples_in(batch: Any) -> int:
    """The commonest size of a first axis. A field such as the classes' weights has no row for each example."""
    sizes = Counter(len(leaf) for leaf in jax.tree.leaves(batch) if np.ndim(leaf))
    if not sizes:
        return 1
    commonest, _ = sizes.most_common(1)[0]
    return commonest


def _split_over_devices(batch: Any, examples: int) -> Any:
    def split(leaf: Any) -> Any:
        has_a_row_for_each_example = np.shape(leaf)[:1] == (examples,)
        return named(leaf, "batch") if has_a_row_for_each_example else leaf

    return jax.tree.map(split, batch)


def _as_weighted(name: str, term: Any, examples: int) -> Weighted:
    if isinstance(term, Weighted):
        return term
    if not isinstance(term, jax.Array | float | int) or jnp.ndim(term) != 0:
        raise BurnishError(f'The term "{name}" should be a Weighted or a scalar, but is {brief(term)}.')
    # A scalar is taken as its batch's mean, so that a short last batch counts for less.
    return Weighted(jnp.asarray(term) * examples, jnp.asarray(float(examples)))


def _reads_an_input(jaxpr: Any) -> bool:
    operands = [operand for equation in jaxpr.eqns for operand in equation.invars]
    # Literals have no hash, so variables are compared by identity.
    read = {id(variable) for variable in (*operands, *jaxpr.outvars)}
    return any(id(variable) in read for variable in jaxpr.invars)


def coefficients_of(objective: Objective, term_names: Sequence[str]) -> dict[str, float]:
    """The factor of each term that the objective minimises."""
    if objective.coefficients is not None:
        coefficients = dict(objective.coefficients)
    elif "loss" in term_names:
        coefficients = {"loss": 1.0}
    else:
        coefficients = dict.fromkeys(term_names, 1.0)
    if not coefficients:
        raise BurnishError(f'The objective "{objective.name}" has no term to minimise. Give one a coefficient.')
    if unknown := [name for name in coefficients if name not in term_names]:
        raise BurnishError(f"There is a coefficient for {listing(unknown)}, but the loss gives {listing(term_names)}.")
    return coefficients


@dataclass(frozen=True, kw_only=True)
class CheckedObjective:
    """An objective whose loss has been tried on the model."""

    given: Objective
    loss: LossFunction
    batches: Batches
    share: ShareSettings
    coefficients: Mapping[str, float]
    only: frozenset[str] | None = None
    """The weights that its mask lets it change, if it has a mask."""

    @property
    def name(self) -> str:
        return self.given.name


@dataclass(frozen=True, kw_only=True)
class ObjectiveJob:
    objectives: Sequence[CheckedObjective]
    mix: MixSettings
    seed: int
    held_out: Mapping[str, Callable[[], Iterable[Any]]]
    """For each evaluation set, a function that makes one pass over it. A single set has the empty name."""
    metrics: Sequence[LossFunction]

    def prepare(self, state: State) -> Round:
        shares = [objective.share for objective in self.objectives]
        objective = self.objectives[mixing.choose(self.mix, shares, self.seed, state.step)]
        if len(self.objectives) > 1:
            source = objective.name
            batch_number = state.progress.totals.get(f"source/{source}/steps", 0)
        else:
            source = None
            batch_number = state.step
        batch = objective.batches.at(batch_number)
        seed = np.asarray(fold(self.seed, "update", state.step))
        update = Update([(objective.loss, (batch, seed))], objective.coefficients, objective.name, objective.only)
        return Round([update], counts={"examples": examples_in(batch)}, source=source)

    def evaluate(self, models: Models) -> Evaluation | None:
        if not self.held_out:
            return None
        all_scores: dict[str, float] = {}
        for set_name, batches in self.held_out.items():
            objective = self._objective_that_scores(set_name)
            scores = _score_set([objective.loss, *self.metrics], models[MODEL], batches())
            scores["loss"] = sum(factor * scores.get(term, 0.0) for term, factor in objective.coefficients.items())
            prefix = f"{set_name}/" if set_name else ""
            all_scores |= {prefix + name: score for name, score in scores.items()}
        return Evaluation(all_scores)

    def check_evaluation(self, model: Any) -> None:
        """Tries each set's first batch, so that a mistake shows before the training and not after it."""
        for set_name, batches in self.held_out.items():
            batch = next(iter(batches()))
            loss = self._objective_that_scores(set_name).loss
            taken = {"loss", *loss.term_names(model, batch, seed=None)}
            for metric in self.metrics:
                names = metric.term_names(model, batch, seed=None)
                if repeated := taken.intersection(names):
                    raise BurnishError(
                        f'The loss or another metric gives "{min(repeated)}" already. Rename the metric.'
                    )
                taken.update(names)

    def preview(self, model: Any) -> Sequence[Sample]:
        return []

    def describe(self, folder: Path) -> None:
        """A user's model is described by their own code, so the folder stays empty."""
        on_first(folder.mkdir)(parents=True, exist_ok=True)

    def export(self, model: Any, folder: Path, calibration: Calibration | None = None) -> None:
        export_weights(model, folder)

    def _objective_that_scores(self, set_name: str) -> CheckedObjective:
        for objective in self.objectives:
            if objective.name == set_name:
                return objective
        return self.objectives[0]


def _score_set(functions: Sequence[LossFunction], model: Any, batches: Iterable[Any]) -> dict[str, float]:
    """One pass over a set. Carried states start fresh and pass from batch to batch, outside the model."""
    flat_model = Flat.of(model)
    terms = []
    examples = 0
    carried: Weights = {}
    for batch in batches:
        results = [_score_batch(function, flat_model, Flat.of(batch), carried) for function in functions]
        terms += [result.terms for result in results]
        examples += examples_in(batch)
        # Where several functions ran a layer, the state that the first of them left is carried on.
        for result in reversed(results):
            carried = carried | result.statistics
    return means(total(terms)) | {"examples": examples}


@Compiled
def _score_batch(function: LossFunction, model: Flat, batch: Flat, carried: Weights) -> Measured:
    return whole(function.measure(model.tree, batch.tree, None, carried))
