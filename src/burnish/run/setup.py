"""From a recipe to its model, its task and its data. Training, planning and inference all begin with `set_up`."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from burnish.data import mixing
from burnish.data.cache import prepare
from burnish.data.columns import KEEP, WEIGHT, Columns, Form, bind, normalized
from burnish.data.dataset import Dataset, Record, Stream
from burnish.data.exchanges import BESIDE_MESSAGES
from burnish.data.held_out import HeldOut, describe_held_out, split_as_before
from burnish.data.packing import LengthBuckets
from burnish.data.paths import is_path
from burnish.data.readers import ReadSettings
from burnish.data.settings import DataSettings
from burnish.data.table import Row, Table, Tally
from burnish.data.template_choice import with_chosen_template
from burnish.data.unknown_tokens import UnknownTokens, count_unknown, warn_if_many
from burnish.data.unused import count_unused
from burnish.decoding.generation_config import GenerationConfig
from burnish.errors import BurnishError
from burnish.hub import open_checkpoint
from burnish.learner.learner import Learner
from burnish.learner.settings import OptimizerSettings
from burnish.mesh import hosts
from burnish.mesh.layout import on_cpu
from burnish.mesh.products import Precision, has_bfloat16
from burnish.models.export import write_description
from burnish.models.loading import Pretrained, open_pretrained
from burnish.models.lora import StartingWeights, trained_weights
from burnish.models.model import HeadKind, Model
from burnish.models.peft_config import open_adapter
from burnish.recipe.inputs import Inputs
from burnish.recipe.keys import FROM_PYTHON
from burnish.recipe.schema import Recipe
from burnish.run.defaults import with_usual_length, with_usual_rate
from burnish.run.lora_setup import warn_if_it_cannot_stop, with_adapter_keys, with_row_rate, with_trained_tokens
from burnish.run.output_files import check_output_folder
from burnish.tasks.table import kind_of
from burnish.tasks.task import Task, TaskKind
from burnish.training.state import MODEL, REFERENCE, Evaluation, Models
from burnish.training.step import Learning
from burnish.transformer.splitting import check_divides
from burnish.weights import changing_weights, initialised, with_weights

_MICRO_BATCH_TOKENS_ON_CPU = 2048
_MICRO_BATCH_TOKENS_ON_ACCELERATOR = 8192
_USUAL_NEW_TOKENS = 64
_USUAL_TOKENS_OF_AN_EPISODE = 256


@dataclass(frozen=True)
class Setup:
    """A recipe with its model's defaults filled in, that model's description, and its task. No weight is loaded."""

    recipe: Recipe
    pretrained: Pretrained
    task: Task
    inputs: Inputs
    stored_split: HeldOut | None = None
    """What `data.eval_share` held out of the run that is resumed or evaluated. None draws a share."""

    # The data

    def training_columns(self, data: DataSettings) -> Columns:
        return self.interpreted(_bind_training(self.inputs, data, self.task.reader.forms))

    def evaluation_columns(self) -> Columns | None:
        data = self.recipe.data
        if data.eval is None:
            return None
        table = self.inputs.table(data.eval, data)
        stated = {role: column for role, column in data.columns.items() if _serves_evaluation(role, column, table)}
        settings = data.model_copy(update={"columns": stated})
        columns = bind(table, self.task.reader.eval_forms, settings)
        weight_columns = [column for column in columns.unused if normalized(column) == WEIGHT]
        return self.interpreted(columns.with_advice(dict.fromkeys(weight_columns)))

    def interpreted(self, columns: Columns) -> Columns:
        return _task_kind(self.recipe).interpreted(columns, self.recipe, self.pretrained)

    def encode(self, rows: Sequence[Row], columns: Columns, tally: Tally) -> list[Record]:
        reader = self.task.reader
        drop_incomplete = self.recipe.data.missing == "drop"
        rows = columns.complete(rows, reader.needed, drop_incomplete, tally)
        rows = columns.wanted(rows, tally)
        count_unused(rows, columns, tally)
        return reader.encode(rows, columns, tally) if rows else []

    def training_data(self, data: DataSettings) -> Dataset | Stream:
        """The records of one source, whose settings `sources_of` gives."""
        if data.endless:
            assert data.max_length is not None
            return Stream(self.training_columns(data), self.encode, data.max_length)
        if data.eval_share:
            training, _ = self._split
            return training
        return self._encoded(self.training_columns(data), data.limit)

    def evaluation_data(self) -> Dataset | None:
        if columns := self.evaluation_columns():
            return self._encoded(columns, self.recipe.data.eval_limit)
        if self.recipe.data.eval_share:
            _, held_out = self._split
            return held_out
        return None

    @cached_property
    def _split(self) -> tuple[Dataset, Dataset]:
        data = self.recipe.data
        assert data.eval_share is not None
        columns = self.training_columns(data)
        whole = self._encoded(columns, data.limit)
        if self.stored_split is None:
            return whole.split(data.eval_share, self.recipe.seed, data.eval_limit)
        return split_as_before(whole, columns, self.stored_split)

    def describe_split(self) -> HeldOut | None:
        """The held-out share as a run stores it, or None if the recipe has none."""
        data = self.recipe.data
        if self.stored_split is not None or data.eval is not None or not data.eval_share:
            return self.stored_split
        _, held_out = self._split
        return describe_held_out(held_out, self.training_columns(data))

    def _encoded(self, columns: Columns, limit: int | None) -> Dataset:
        """A table's records, from the cache on disk if they were made before with the same settings."""
        data = self.recipe.data
        reading = data.model_dump(include={"max_length", "too_long", "missing", "literal", *ReadSettings.model_fields})
        cache_key = [self.recipe.task, reading, self.pretrained.tokenizer.digest, self.task.reader.cache_key]
        dataset = prepare(columns, self.encode, limit, data.cache, cache_key)
        warn_if_many(self.unknown_tokens(dataset), columns)
        return dataset

    def unknown_tokens(self, dataset: Dataset) -> UnknownTokens | None:
        return count_unknown(dataset, self.task.reader.token_fields, self.pretrained.tokenizer)

    def with_length_for(self, examples: int) -> "Setup":
        """With the default length of training for so many examples, unless the recipe has a length."""
        return replace(self, recipe=with_usual_length(self.recipe, _task_kind(self.recipe), examples))

    # The shapes of micro-batches

    def training_buckets(self, lengths: np.ndarray, parts: int = 8, brief: bool = True) -> LengthBuckets:
        packed_lengths = self.task.objective.packed_lengths(lengths)
        return self.buckets(packed_lengths, self.recipe.train.batch_size, parts, brief)

    def buckets(self, lengths: np.ndarray, examples: int, parts: int = 8, brief: bool = True) -> LengthBuckets:
        assert self.recipe.train.micro_batch_tokens is not None
        return LengthBuckets.for_lengths(lengths, examples, self.recipe.train.micro_batch_tokens, parts, brief)

    def with_micro_batch(self, tokens: int) -> "Setup":
        """The task stays as it is, since it takes its budget from the buckets that it is given."""
        return replace(self, recipe=self.recipe.with_keys("train", micro_batch_tokens=tokens))

    # The models

    def configured(self, entries: Mapping[str, Any]) -> "Setup":
        """The same with other entries in the model's config, such as a calibration. None removes an entry."""
        if all(self.pretrained.config.values.get(key) == value for key, value in entries.items()):
            return self
        pretrained = self.pretrained.configured(entries)
        return replace(self, pretrained=pretrained, task=_task_kind(self.recipe).build(self.recipe, pretrained))

    @property
    def shapes(self) -> Models:
        """The models that a run trains, without their values."""
        model = self.pretrained.shapes
        companions = {name: companion.build(model) for name, companion in self.task.objective.companions.items()}
        return {MODEL: model} | companions

    def starting_models(self) -> Models:
        model = self.pretrained.load()
        if start := self.task.objective.start:
            model = start(model)
        models = {MODEL: model}
        for name, companion in self.task.objective.companions.items():
            # An update overwrites a trained weight's array, so only the frozen ones can be shared.
            copy = with_weights(model, jax.tree.map(jnp.copy, changing_weights(model)))
            models[name] = initialised(companion.build(copy), self.recipe.seed)
        return models

    def fixed_models(self, load: Callable[[Pretrained], Model]) -> Models:
        """The models that a run reads and never trains. `load` gives a model with its weights, or with their shapes."""
        objective = self.task.objective
        models: dict[str, Any] = {name: load(open_model()) for name, open_model in objective.fixed.items()}
        in_evaluation = objective.evaluates_with_reference and self.recipe.evaluates
        if objective.trains_with_reference or in_evaluation:
            models[REFERENCE] = reference_for(self.pretrained, load)
        return models

    def learnings(self, steps: int, optimizer: optax.GradientTransformation | None = None) -> Mapping[str, Learning]:
        """A learner for the model, and one for each companion. `optimizer` is the user's own, for the model."""
        shapes = self.shapes
        seed = self.recipe.seed
        weights = trained_weights(shapes[MODEL])
        settings = self.recipe.optimizer.resolved(steps)
        learner = Learner(
            with_row_rate(settings, weights) if optimizer is None else settings,
            weights,
            steps=steps,
            seed=seed,
            hidden_size=shapes[MODEL].body.width,
            optimizer=optimizer,
        )
        learnings = {MODEL: Learning(learner)}
        for name, companion in self.task.objective.companions.items():
            settings = OptimizerSettings(learning_rate=companion.learning_rate, schedule="constant")
            learnings[name] = Learning(Learner(settings, trained_weights(shapes[name]), steps=steps, seed=seed), name)
        return learnings

    def evaluate(self, models: Models, dataset: Dataset, in_training: bool = False) -> Evaluation:
        buckets = self.buckets(dataset.lengths, self.recipe.eval.batch_size)
        if in_training and self.task.calibrate is not None:
            return self.task.calibrate(models, dataset, buckets)
        return self.task.evaluate(models, dataset, buckets)

    def check_training(self) -> None:
        """Refuses settings that would do for evaluation or prediction, but not for training."""
        if check := _task_kind(self.recipe).check_training:
            check(self.recipe, self.pretrained)
        check_divides({name: open_model().shapes for name, open_model in self.task.objective.fixed.items()})
        self._check_storage_applies()
        warn_if_it_cannot_stop(self.pretrained)
        self.fetch_description()

    def _check_storage_applies(self) -> None:
        if self.recipe.model.storage is None or self.pretrained.storages:
            return
        has_classifier = any(reward.classifier for reward in self.recipe.reward)
        if not has_classifier and not self.fixed_models(lambda pretrained: pretrained.shapes):
            raise BurnishError(
                "The recipe key model.storage would be ignored, because it applies to frozen weights, and this run "
                "trains all of its own. Add lora.rank=16 to train adapters on a frozen base, or remove it."
            )

    def fetch_description(self) -> None:
        """Asks the Hub now for each file that an export copies, so that no save can fail for want of the network."""
        if self.pretrained.checkpoint.commit or self.pretrained.tokenizer_checkpoint.commit:
            with tempfile.TemporaryDirectory() as folder:
                write_description(self.pretrained, Path(folder))


def set_up(
    recipe: Recipe,
    inputs: Inputs,
    trained: Path | None = None,
    merged: bool = False,
    sample_rows: int | None = None,
    resuming: bool = False,
) -> Setup:
    """With `trained`, that model folder stands in for the starting model. If `merged`, its weights hold its adapter.

    With `sample_rows`, the head is made for only so many rows of each source.
    """
    if isinstance(recipe.data.cache, str):
        check_output_folder(recipe.data.cache, "data.cache")
    kind = _task_kind(recipe)
    if trained is None:
        pretrained = starting_model(recipe)
        recipe = with_adapter_keys(recipe, pretrained)
    else:
        pretrained = _trained_model(recipe, trained, merged)
    if not merged:
        pretrained = replace(pretrained, lora=recipe.lora, critic=recipe.critic_outputs)

    data = recipe.data
    tokenizer = with_chosen_template(
        pretrained.tokenizer, pretrained.tokenizer_checkpoint, data.chat_template, data.template_options
    )
    pretrained = replace(pretrained, tokenizer=tokenizer)

    recipe = _with_model_defaults(recipe, pretrained)
    recipe = with_usual_rate(recipe, kind, pretrained.shapes.body.width)
    if trained is None:
        pretrained = kind.configure(recipe, pretrained, partial(_bind_sources, inputs, recipe, pretrained, sample_rows))
    recipe, pretrained = with_trained_tokens(recipe, pretrained, is_new_run=trained is None and not resuming)
    return Setup(recipe, pretrained, kind.build(recipe, pretrained), inputs)


def starting_model(recipe: Recipe) -> Pretrained:
    """The recipe's model as it is before training. It has adapters only if `model.name` is one."""
    model = recipe.model
    head = _task_kind(recipe).head_for(recipe)
    is_random = model.weights == "random"  # A vision or audio model would mean nothing to a new text model.
    pretrained = open_pretrained(
        model.name, head, model.revision, model.dropout, model.config, model.base, model.base_revision, is_random
    )
    pretrained = pretrained.with_tokens(model.add_tokens)
    drawn = replace(pretrained, seed=recipe.seed, random=is_random, word_vectors=model.word_vectors)
    return _with_arithmetic(drawn, recipe)


def _trained_model(recipe: Recipe, folder: Path, merged: bool) -> Pretrained:
    """A run's model, or a checkpoint's description of it. Either has the added tokens already."""
    model = recipe.model
    pretrained = open_pretrained(str(folder), _task_kind(recipe).head_for(recipe), dropout=model.dropout)
    if not merged:
        pretrained = replace(pretrained, added_tokens=tuple(model.add_tokens))
    if not merged and model.base is not None:
        adapter = open_adapter(open_checkpoint(model.name, model.revision), model.base, model.base_revision)
        pretrained = replace(pretrained, adapter=adapter)
    return _with_arithmetic(pretrained, recipe)


def reference_for(start: Pretrained, load: Callable[[Pretrained], Model]) -> Model | StartingWeights:
    """What the losses need of the starting model. With LoRA, that leaves out the frozen weights of the policy."""
    if start.lora is None:
        return load(replace(start, frozen=True))
    return StartingWeights.of(load(replace(start, only_trained=True)))


def head_of(recipe: Recipe) -> HeadKind | None:
    """None for an agent."""
    return None if recipe.is_control else _task_kind(recipe).head_for(recipe)


def sources_of(data: DataSettings) -> dict[str | None, DataSettings]:
    """The settings of each source of training data, by its name. The one source of a plain run has no name."""
    if not data.source:
        return {None: data}
    mixing.check_mix(data, data.source)
    named: dict[str | None, DataSettings] = {source.name: data.of_source(source) for source in data.source}
    if len(named) < len(data.source):
        raise BurnishError("Two data sources have the same name. Give each a name of its own.")
    return named


def usual_precision() -> Precision:
    return "bfloat16" if has_bfloat16() else "float32"


def with_common_precision(recipe: Recipe) -> Recipe:
    """Hosts must compile the same programs, so the default is bfloat16 only if all of them have it."""
    if recipe.train.precision is not None:
        return recipe
    usual_on_hosts = hosts.gather(usual_precision())
    return recipe.with_keys("train", precision="float32" if "float32" in usual_on_hosts else "bfloat16")


def _serves_evaluation(role: str, column: str | list[str], table: Table) -> bool:
    """Evaluation counts every row once, so it takes no weights. Its file may also do without marks and a system."""
    if role in (KEEP, *BESIDE_MESSAGES) and isinstance(column, str):
        return is_path(column, table) or normalized(column) in map(normalized, table.columns)
    return role != WEIGHT


def _task_kind(recipe: Recipe) -> TaskKind:
    kind = kind_of(recipe.task)
    assert isinstance(kind, TaskKind)
    return kind


def _with_arithmetic(pretrained: Pretrained, recipe: Recipe) -> Pretrained:
    precision = recipe.train.precision or usual_precision()
    return replace(pretrained, precision=precision, remat=recipe.train.remat, storage=recipe.model.storage)


def _with_model_defaults(recipe: Recipe, pretrained: Pretrained) -> Recipe:
    """Fills in the keys whose defaults depend on the checkpoint or on the device. A run stores them, and keeps them."""
    positions = pretrained.shapes.body.max_length
    max_length = recipe.data.max_length or pretrained.usual_length
    if max_length > positions:
        limit = f"{recipe.model.name} has only {positions} positions"
        # Under LongRoPE the config states more positions than Burnish allows, so the plain limit would look wrong.
        if pretrained.config.values.get("original_max_position_embeddings") == positions:
            limit = f"Burnish runs {recipe.model.name} only within its original_max_position_embeddings of {positions}"
        raise BurnishError(f"data.max_length is {max_length}, but {limit}. Lower it.")
    sources = [
        source.with_unset(name=_source_name(source.train, index)) for index, source in enumerate(recipe.data.source)
    ]
    budget = _MICRO_BATCH_TOKENS_ON_CPU if on_cpu() else _MICRO_BATCH_TOKENS_ON_ACCELERATOR
    usual_new_tokens = _USUAL_TOKENS_OF_AN_EPISODE if recipe.env.has_tools else _USUAL_NEW_TOKENS
    new_tokens = max(1, min(usual_new_tokens, max_length // 2))

    named = pretrained.checkpoint if pretrained.adapter is None else pretrained.adapter.checkpoint
    recipe = recipe.with_keys("model", revision=named.commit or recipe.model.revision)
    recipe = recipe.with_keys("data", max_length=max_length, source=sources)
    template = pretrained.tokenizer.template
    if template is not None and template.writes_date and "data.template_date" not in recipe.idle_keys():
        recipe = recipe.with_keys("data", template_date=recipe.data.template_date or template.today.isoformat())
    stated = GenerationConfig.of(pretrained)
    stated.warn_of_what_is_not_followed(pretrained.checkpoint.name)
    eval_decode = stated.under(recipe.eval.decode, max_length).with_unset(max_new_tokens=new_tokens)
    recipe = recipe.with_keys("eval", decode=eval_decode)
    train = recipe.train.with_unset(micro_batch_tokens=budget, precision=pretrained.precision)
    decode = stated.under(recipe.decode, max_length).with_unset(max_new_tokens=new_tokens)
    return recipe.model_copy(update={"train": train, "decode": decode})


def _source_name(table: str, index: int) -> str:
    """A file's name without its extensions. Rows from Python have only their place in the list."""
    if table.startswith(FROM_PYTHON):
        return str(index)
    return Path(table).name.partition(".")[0]


def _bind_sources(
    inputs: Inputs, recipe: Recipe, pretrained: Pretrained, sample_rows: int | None, forms: Sequence[Form]
) -> list[Columns]:
    sources = [source for source in sources_of(recipe.data).values() if source.train is not None]
    bound = [_bind_training(inputs, source, forms) for source in sources]
    interpreted = [_task_kind(recipe).interpreted(columns, recipe, pretrained) for columns in bound]
    return interpreted if sample_rows is None else [columns.sample(sample_rows) for columns in interpreted]


def _bind_training(inputs: Inputs, data: DataSettings, forms: Sequence[Form]) -> Columns:
    if data.train is None:
        raise BurnishError("The recipe needs data.train. Set it in the file, or pass data.train=FILE.")
    return bind(inputs.table(data.train, data), forms, data)
