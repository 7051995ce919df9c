"""Opening a model to evaluate, predict with or export: a recipe's starting model, or a run's trained one."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Protocol

import jax

from burnish.data.columns import for_prediction
from burnish.data.dataset import Dataset, chunks
from burnish.data.readers import read_table
from burnish.data.table import Table, Tally, warn_of_changes
from burnish.errors import BurnishError
from burnish.hub import Checkpoint
from burnish.mesh import hosts
from burnish.mesh.cluster import join
from burnish.mesh.layout import Layout, on_cpu
from burnish.mesh.settings import MeshSettings
from burnish.models.family import LABEL_THRESHOLDS
from burnish.models.gguf.writer import GgufDtype
from burnish.models.model import Model
from burnish.models.peft_export import needs_base
from burnish.models.tensors import Dtype
from burnish.models.wrappers import is_wrapped
from burnish.recipe.inputs import Inputs, file_digests
from burnish.recipe.reading import (
    Overrides,
    Source,
    is_stored_recipe,
    keys_set_by,
    read_recipe,
    read_with_inputs,
    run_folder_of,
)
from burnish.recipe.schema import Recipe, effective_keys
from burnish.run import exports
from burnish.run.base_model import POINT_WITH_FLAG, base_key, check_starting_adapter, open_base, with_other_weights
from burnish.run.control_job import ControlInference
from burnish.run.recipe_request import layout_for
from burnish.run.setup import Setup, head_of, set_up, starting_model
from burnish.run.trained_model import TrainedModel, find_trained, in_storage
from burnish.tasks.task import task_name
from burnish.training.compilation import keep_compiled_programs
from burnish.training.folder import RECIPE, RunFolder
from burnish.training.state import MODEL, REFERENCE, Evaluation, Models
from burnish.transformer.splitting import check_divides

logger = logging.getLogger(__name__)

# A checkpoint's adapters are rebuilt from these keys.
_LAYOUT_OF_ADAPTERS = ("lora.rank", "lora.alpha", "lora.targets", "lora.also_train", "lora.tokens")


class Inference(Protocol):
    """What can be done with a model without training it. Its weights are loaded only when one of these is called."""

    def evaluate(self) -> Evaluation: ...

    def load(self) -> None:
        """Loads what `predict` needs, which it then keeps."""

    def read(self, input: Any) -> Table:
        """The rows that `predict` would read, each of which gets one prediction."""

    def predict(self, input: Any) -> Iterator[dict[str, Any]]:
        """The input and the model are opened at once, and the rows are read as predictions are asked for."""

    def export(self, folder: Path, adapter: bool, dtype: Dtype) -> None: ...

    def export_gguf(self, folder: Path, dtype: GgufDtype) -> None: ...


def open_for_inference(source: Source, overrides: Overrides) -> tuple[Inference, Layout]:
    """A run folder stands for its trained model, and any other recipe for its starting model."""
    recipe, inputs = read_with_inputs(source, overrides)
    folder = run_folder_of(source)
    asks_for_storage = _asks_for("model.storage", recipe.model.storage, source, overrides)
    if folder is None:
        _warn_if_trained(source, recipe)
        trained = None
        layout = layout_for(recipe)
    else:
        stored = read_recipe(source)
        _check_same_model(folder, stored, recipe)
        recipe = _with_trained_template(recipe, stored)
        trained = _trained_to_use(folder, recipe, asks_for_storage)
        if trained.step is not None:
            _check_unchanged(_LAYOUT_OF_ADAPTERS, folder, stored, recipe)
            check_starting_adapter(folder, recipe)
        layout = _layout_at_hand(recipe, stored)
    if on_cpu() and not _asks_for("train.precision", recipe.train.precision, source, overrides):
        # Scores and predictions are then those of the export in Transformers.
        recipe = recipe.with_keys("train", precision="float32")
    return _inference(recipe, inputs, trained, asks_for_storage), layout


def open_for_export(
    run: str | os.PathLike[str], step: int | None, adapter: bool, base: str | os.PathLike[str] | None
) -> tuple[Inference, Layout | None]:
    """`base` says where the run's base lies now."""
    folder = run_folder_of(run)
    if folder is None:
        raise BurnishError(f"There is no run folder at {run}.")
    stored = read_recipe(run)
    if adapter and not _has_adapter(folder, stored):
        raise BurnishError(f"The run in {run} was trained without [lora], so it has no adapter.")
    recipe = _with_trained_template(stored, stored)
    trained = find_trained(folder, step)

    base_recipe = recipe
    if base is not None:
        if trained.base is None and not is_wrapped(Checkpoint(str(run), trained.description)):
            raise BurnishError(f"The run in {run} holds all of its weights itself, so it needs no base. Remove --base.")
        base_recipe = read_recipe(run, {base_key(stored): base})
    if base is not None and trained.base is not None:
        check_starting_adapter(folder, recipe)
        open_base(trained.base, base_recipe, POINT_WITH_FLAG)
        if recipe.model.base is not None:
            recipe = recipe.with_keys("model", base=base_recipe.model.base)
        elif recipe.model.revision is None:  # An export goes on naming a Hub id, which serves others too.
            recipe = recipe.with_keys("model", name=base_recipe.model.name)

    if adapter or trained.is_adapter_folder:
        trained = trained.in_checkpoint()
    elif trained.step is None and trained.base is not None:
        # The base is then held in its storage type, where the model folder would be read in float32.
        with suppress(BurnishError):
            trained = _on_base(trained, base_recipe)
    if trained.step is not None and trained.base is not None:
        check_starting_adapter(folder, recipe)
        if not adapter or recipe.model.base is not None:  # A starting adapter is opened together with its base.
            open_base(trained.base, base_recipe, POINT_WITH_FLAG)

    inference = _inference(recipe, Inputs(), trained, base_recipe=base_recipe)
    if recipe.is_control:
        return inference, None
    # Fully sharded over this host's devices, none of them needs room for the whole model.
    devices = jax.local_devices()
    return inference, Layout.of(MeshSettings(shape=f"fsdp:{len(devices)}"), 0).on(devices)


def _inference(
    recipe: Recipe,
    inputs: Inputs,
    trained: TrainedModel | None,
    asks_for_storage: bool = False,
    base_recipe: Recipe | None = None,
) -> Inference:
    keep_compiled_programs()
    if recipe.is_control:
        return ControlInference(recipe, trained)
    return TaskInference(recipe, inputs, trained, asks_for_storage, base_recipe or recipe)


def _has_adapter(folder: RunFolder, stored: Recipe) -> bool:
    return stored.lora is not None or folder.base() is not None


def _trained_to_use(folder: RunFolder, recipe: Recipe, asks_for_storage: bool) -> TrainedModel:
    """`model.storage` applies to a LoRA run's base. To quantise its merged model would give one that nobody trained."""
    trained = find_trained(folder)
    if trained.is_adapter_folder:
        return trained.in_checkpoint()
    if trained.step is not None or recipe.model.storage is None or not _has_adapter(folder, recipe):
        return trained
    try:
        return _on_base(trained, recipe)
    except BurnishError as error:
        if asks_for_storage:
            raise
        logger.warning("%s For now the merged model is used, in float32.", error)
        return trained


def _on_base(trained: TrainedModel, recipe: Recipe) -> TrainedModel:
    """A finished LoRA run's model as its base and its adapter. It raises unless both are at hand."""
    apart = trained.in_checkpoint()
    if apart.base is not None:
        check_starting_adapter(apart.folder, recipe)
        open_base(apart.base, recipe)
    return apart


def _with_trained_template(recipe: Recipe, stored: Recipe) -> Recipe:
    """A run's model holds the chat template that it was trained with, so the file that it came from may be gone."""
    if recipe.data.chat_template is None or recipe.data.chat_template != stored.data.chat_template:
        return recipe
    return recipe.with_keys("data", chat_template=None, chat=True)


def _warn_if_trained(source: Source, recipe: Recipe) -> None:
    out = RunFolder(Path(recipe.out or "."))
    if not isinstance(source, Mapping | None) and out.holds_run:
        logger.warning("A recipe stands for its starting model. For the trained one, name %s instead.", out.path)


def _check_same_model(folder: RunFolder, stored: Recipe, asked: Recipe) -> None:
    """Overrides may change how a run's model is used, but not which model it is."""
    # A model that generates can serve any task that does. Other heads mean what their own task taught them.
    serves_task = task_name(asked.task) == task_name(stored.task) or head_of(asked) == "generation"
    if not serves_task or head_of(asked) != head_of(stored):
        raise BurnishError(
            f"The model in {folder.path} was trained for {stored.task}, and cannot be read as another kind. "
            f"To start from it, use model.name={folder.path}."
        )
    _check_unchanged(["model.add_tokens"], folder, stored, asked)
    name = asked.model.name
    if name == stored.model.name:
        return
    if stored.model.base is None and (base := folder.base()):
        open_base(base, asked)
        return
    stored_digest = folder.manifest()["contents"].get("model.name", "")
    if file_digests({"model.name": name}).get("model.name") != stored_digest:
        raise BurnishError(
            f"A run folder stands for its own trained model, which began as {stored.model.name or 'random weights'}. "
            f"To use {name or 'random weights'} with the run's settings, "
            f"name {folder.path / RECIPE} in place of the folder."
        )


def _check_unchanged(keys: Iterable[str], folder: RunFolder, stored: Recipe, asked: Recipe) -> None:
    stored_keys = effective_keys(stored)
    asked_keys = effective_keys(asked)
    for key in keys:
        if stored_keys.get(key) != asked_keys.get(key):
            raise BurnishError(f"The model in {folder.path} was trained with another {key}. Remove that override.")


def _layout_at_hand(recipe: Recipe, stored: Recipe) -> Layout:
    """The mesh that a run trained on is passed over where its devices are missing, so the folder opens anywhere."""
    mesh = recipe.mesh
    if recipe.is_control or mesh.shape is None or mesh.shape != stored.mesh.shape:
        return layout_for(recipe)
    join(mesh)
    trained_on = Layout.of(mesh, 0)
    devices = len(hosts.devices())
    if trained_on.devices in (1, devices):
        return layout_for(recipe)
    split_weights = any(dimension != "batch" for dimension, _ in trained_on.rules)
    shape = f"fsdp:{devices}" if split_weights else None  # A model that was split may not fit one device.
    return layout_for(recipe.with_keys("mesh", shape=shape, layout=None))


def _asks_for(key: str, value: Any, source: Source, overrides: Overrides) -> bool:
    """A run's stored recipe states the precision and the storage that it trained with, which is no request."""
    if is_stored_recipe(source):
        return key in keys_set_by(Inputs().lift(overrides))
    return value is not None


def _held_out_by(folder: RunFolder, setup: Setup) -> Dataset:
    """The examples that a run did not train on. A share that was drawn anew would hold some that it did."""
    stored = read_recipe(folder.path)
    asked = setup.recipe.data
    if stored.data.eval is not None or asked.eval_share != stored.data.eval_share:
        held = f"a share of {stored.data.eval_share}" if stored.data.eval_share else "nothing"
        raise BurnishError(
            f"The run in {folder.path} held out {held}, so data.eval_share={asked.eval_share} would score rows that "
            "it trained on. Remove that, or name other rows with data.eval=FILE."
        )
    if split := folder.held_out():
        setup = replace(setup, stored_split=split)
    else:
        _check_same_draw(folder, stored, setup)
        recipe = setup.recipe.with_keys("data", eval_limit=stored.data.eval_limit)
        setup = replace(setup, recipe=recipe.model_copy(update={"seed": stored.seed}))
    held_out = setup.evaluation_data()
    assert held_out is not None and held_out.chosen is not None
    return replace(held_out, chosen=held_out.chosen[: asked.eval_limit])


def _check_same_draw(folder: RunFolder, stored: Recipe, setup: Setup) -> None:
    """For a run that did not store its share. Its seed draws the same one only from the very same records."""
    asked = setup.recipe
    harmless = {"train", "cache", "eval_limit"}
    stored_data = _with_trained_template(stored, stored).data.model_dump(exclude=harmless)
    has_same_settings = asked.task == stored.task and asked.data.model_dump(exclude=harmless) == stored_data
    digests = setup.inputs.table_digests(effective_keys(asked), asked.data, endless=False)
    if not has_same_settings or digests.get("data.train") != folder.manifest()["contents"].get("data.train"):
        raise BurnishError(
            f"The run in {folder.path} does not list the rows that it held out, and data.train or its settings have "
            "changed since. Put them back, or name other rows with data.eval=FILE."
        )


def _warn_if_rows_chose_thresholds(folder: RunFolder, setup: Setup) -> None:
    if LABEL_THRESHOLDS not in setup.pretrained.config.values:
        return
    data = setup.recipe.data
    if data.eval is not None:  # Otherwise the rows are the share that the run held out.
        digests = setup.inputs.table_digests({"data.eval": data.eval}, data, endless=False)
        if digests["data.eval"] != folder.manifest()["contents"].get("data.eval"):
            return
    logger.warning(
        "The model's thresholds were chosen on these rows, so f1 is higher than it will be on new ones. "
        "The eval/f1 that the run logged is free of that."
    )


@dataclass(frozen=True)
class TaskInference:
    """For a task that has a checkpoint and tables."""

    recipe: Recipe
    inputs: Inputs
    trained: TrainedModel | None
    asks_for_storage: bool
    """Whether `model.storage` is meant for trained weights too, and not only for those that were frozen in training."""
    base_recipe: Recipe
    """The recipe, with the place where the starting model lies now."""

    def evaluate(self) -> Evaluation:
        setup = self._set_up(self.recipe)
        check_divides(setup.shapes)
        if self.trained is not None and self.recipe.data.eval_share and self.recipe.data.eval is None:
            dataset: Dataset | None = _held_out_by(self.trained.folder, setup)
        else:
            dataset = setup.evaluation_data()
        if dataset is None:
            raise BurnishError("There is nothing to evaluate on. Pass data.eval=FILE, or train with data.eval_share.")
        if self.trained is not None:
            _warn_if_rows_chose_thresholds(self.trained.folder, setup)
        load_start = cache(partial(self._load_starting_model, setup))
        models = {name: open_model().load() for name, open_model in setup.task.objective.fixed.items()}
        models |= self._load_models(setup, load_start)
        if setup.task.objective.evaluates_with_reference:
            models[REFERENCE] = load_start()
        return setup.evaluate(models, dataset)

    @cached_property
    def for_prediction(self) -> Setup:
        recipe = self.recipe
        if recipe.data.too_long == "drop":  # Each row needs its output.
            recipe = recipe.with_keys("data", too_long="cut")
        setup = self._set_up(recipe)
        check_divides(setup.shapes)
        return setup

    @cached_property
    def model(self) -> Model:
        return self._load_model(self.for_prediction, lambda: self.starting_model)

    @cached_property
    def starting_model(self) -> Model:
        return self._load_starting_model(self.for_prediction)

    def load(self) -> None:
        _ = self.model

    def read(self, input: Any) -> Table:
        return read_table(input, self.recipe.data, keep_blank_rows=True)

    def predict(self, input: Any) -> Iterator[dict[str, Any]]:
        setup = self.for_prediction
        predictor = setup.task.predictor
        table = self.read(input)
        columns = for_prediction(table, predictor.forms, setup.task.reader.forms, setup.recipe.data)
        columns = setup.interpreted(columns)
        model = self.model

        def predictions() -> Iterator[dict[str, Any]]:
            tally = Tally()
            batches = chunks(columns.rows(tally), setup.recipe.eval.batch_size)
            yield from predictor.predict(model, batches, columns, tally)
            warn_of_changes(table, tally)

        return predictions()

    def export(self, folder: Path, adapter: bool, dtype: Dtype) -> None:
        setup = self._set_up(self.recipe)
        if adapter:
            assert self.trained is not None
            base = self._load_starting_model(setup, POINT_WITH_FLAG) if needs_base(setup.pretrained) else None
            exports.write_adapter(setup, self.trained.read(setup.pretrained.shapes, base), folder, dtype)
        else:
            assert self.trained is not None
            setup = replace(setup, pretrained=with_other_weights(setup.pretrained, self.trained, self.base_recipe))
            model = self._load_model(setup, partial(self._load_starting_model, setup))
            exports.write_model(setup, model, folder, dtype)

    def export_gguf(self, folder: Path, dtype: GgufDtype) -> None:
        setup = self._set_up(self.recipe)
        load_model = partial(self._load_model, setup, partial(self._load_starting_model, setup))
        exports.write_for_llama_cpp(setup, load_model, folder, dtype)

    def _set_up(self, recipe: Recipe) -> Setup:
        if self.trained is not None:
            setup = set_up(recipe, self.inputs, self.trained.description, merged=self.trained.step is None)
            return setup.configured(self.trained.calibration())
        setup = set_up(recipe, self.inputs)
        with suppress(BurnishError):  # Nothing here needs those files, but the model can then be trained offline too.
            setup.fetch_description()
        return replace(setup, pretrained=replace(setup.pretrained, frozen=True))

    def _load_starting_model(self, setup: Setup, how_to_point: str | None = None) -> Model:
        """It is the reference of a task that has one, and its arrays are the frozen weights of a LoRA checkpoint."""
        base = None
        if self.trained is not None:
            check_starting_adapter(self.trained.folder, self.base_recipe)
            base = self.trained.base
        recipe = self.base_recipe
        pretrained = starting_model(recipe) if base is None else open_base(base, recipe, how_to_point)
        return replace(pretrained, embedder=setup.pretrained.embedder, frozen=True).load()

    def _load_model(self, setup: Setup, load_start: Callable[[], Model]) -> Model:
        trained = self.trained
        if trained is None:
            return setup.pretrained.load()
        pretrained = replace(setup.pretrained, frozen=True)
        if not self.asks_for_storage:
            pretrained = replace(pretrained, storage=None)
        if trained.step is None:
            return pretrained.load()

        # The checkpoint has the value head of the run's own task, whichever task it is used for now.
        pretrained = replace(pretrained, critic=read_recipe(trained.folder.path).critic_outputs)
        if trained.base is None:
            return in_storage(trained.read(pretrained.shapes, base=None), pretrained)
        return trained.read(pretrained.shapes, load_start())

    def _load_models(self, setup: Setup, load_start: Callable[[], Model]) -> Models:
        """The model and its companions. Only checkpoints hold a trained companion."""
        if self.trained is None:
            return setup.starting_models()
        models = {MODEL: self._load_model(setup, load_start)}
        for name, companion in setup.task.objective.companions.items():
            checkpoint = self.trained.in_checkpoint()
            base = None if checkpoint.base is None else load_start()
            # A merged model no longer says which adapters and token rows it was trained with.
            as_trained = set_up(self.recipe, self.inputs, checkpoint.description).pretrained.shapes
            models[name] = checkpoint.read(companion.build(as_trained), base, name)
        return models
