"""A recipe, as a request to the lifecycle."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import optax

from burnish.errors import BurnishError
from burnish.mesh import hosts
from burnish.mesh.cluster import open_layout
from burnish.mesh.layout import Layout
from burnish.recipe.inputs import Inputs, file_digests
from burnish.recipe.keys import Keys
from burnish.recipe.reading import Overrides, Source, read_with_inputs
from burnish.recipe.schema import Recipe, effective_keys
from burnish.recipe.validation import validate
from burnish.run.base_model import open_base
from burnish.run.control_job import build_control_training
from burnish.run.lifecycle import Training, check_selection
from burnish.run.output_files import files_named_by, paths_read
from burnish.run.task_job import build_task_training
from burnish.tasks.table import kind_of
from burnish.tasks.task import task_name
from burnish.training.folder import RunFolder

_LENGTH_KEYS = {"train.steps", "train.epochs"}


@dataclass(frozen=True)
class RecipeRequest:
    recipe: Recipe
    inputs: Inputs
    optimizer: optax.GradientTransformation | None
    """The user's own, in place of the recipe's."""
    folder: RunFolder
    layout: Layout
    given: frozenset[str]

    @staticmethod
    def read(source: Source, overrides: Overrides, optimizer: optax.GradientTransformation | None) -> "RecipeRequest":
        recipe, inputs = read_with_inputs(source, overrides)
        assert recipe.out is not None
        folder = RunFolder(Path(recipe.out))
        return RecipeRequest(recipe, inputs, optimizer, folder, layout_for(recipe), _given_keys(recipe))

    @property
    def keys(self) -> Keys:
        return effective_keys(self.recipe)

    @property
    def notes(self) -> Mapping[str, Any]:
        metric = kind_of(self.recipe.task).metric
        return {"folder": str(self.folder.path), "own_optimizer": self.optimizer is not None, "metric": metric}

    def digests(self) -> dict[str, str]:
        keys = self.keys
        self._check_inputs_survive(keys)
        data = self.recipe.data
        return file_digests(keys) | self.inputs.table_digests(keys, data, data.endless)

    def with_defaults(self, stored: Keys) -> Keys:
        if not self._has_task_of(stored):
            return stored
        return effective_keys(validate(stored, Recipe))

    def resuming(self, derived: Keys) -> "RecipeRequest":
        manifest = self.folder.manifest()
        if manifest.get("own_optimizer", False) != (self.optimizer is not None):
            had = "its recipe's optimizer" if self.optimizer else "an optimizer from Python. Pass `optimizer` again"
            raise BurnishError(f"Cannot resume: the run in {self.folder.path} has {had}.")
        if not self._has_task_of(manifest["settings"]):
            return self  # The comparison of keys refuses it, and names the task.
        if self.recipe.model.name != manifest["settings"].get("model.name"):  # A local copy has no revision.
            derived = {key: value for key, value in derived.items() if key != "model.revision"}
        kept = {key: value for key, value in derived.items() if key not in self.given}
        if self.given & _LENGTH_KEYS:
            kept = {key: value for key, value in kept.items() if key not in _LENGTH_KEYS}
        return replace(self, recipe=validate(self.keys | kept, Recipe))

    def build(self, resuming: bool) -> Training:
        recipe = self.recipe
        if resuming and recipe.data.endless and self.folder.checkpoints.steps():
            self.inputs.check_restartable()
        check_selection(recipe.train, recipe.checkpoint, recipe.evaluates)
        if recipe.is_control:
            return build_control_training(recipe, self.optimizer)
        if resuming and (base := self.folder.base()):
            with hosts.each_alone():
                open_base(base, recipe, to_train=True)
        held_out = self.folder.held_out() if resuming else None
        training = build_task_training(recipe, self.inputs, self.optimizer, resuming, held_out)
        if base_name := training.keys.get("model.base"):  # Only opening an adapter has shown what its base is.
            self._check_inputs_survive({"model.base": base_name})
        return training

    def _has_task_of(self, stored: Keys) -> bool:
        return task_name(stored.get("task", "")) == task_name(self.recipe.task)

    def _check_inputs_survive(self, keys: Keys) -> None:
        read = [file for path in paths_read(keys) for file in files_named_by(path)]
        for path in read:
            if self.folder.owns(path):
                raise BurnishError(
                    f"The run would replace {path}, which it reads. Choose another folder with out=FOLDER."
                )


def _given_keys(recipe: Recipe) -> frozenset[str]:
    """The defaults of decoding and of the rate are not among them, since the checkpoint decides those."""
    tables = {"decode": recipe.decode, "eval.decode": recipe.eval.decode}
    left_out = {
        f"{name}.{key}" for name, table in tables.items() for key, _ in table if key not in table.model_fields_set
    }
    if "learning_rate" not in recipe.optimizer.model_fields_set:
        left_out.add("optimizer.learning_rate")
    return frozenset(effective_keys(recipe).keys() - left_out)


def layout_for(recipe: Recipe) -> Layout:
    """Joins the recipe's other hosts, and lays its mesh over the devices. An agent stays on one device."""
    if recipe.is_control:
        return Layout.of(recipe.mesh, 1)
    return open_layout(recipe.mesh)
