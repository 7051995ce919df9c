"""What a family's file provides, and the checked view of config.json that it reads.

A family's file reads a `Config` into a typed class of its own, and builds a `Model` from that out of the layers in
`burnish.transformer`. It wraps both steps in a `Family`, which `loading.FAMILIES` lists under its `model_type`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from burnish.errors import BurnishError, brief, listing
from burnish.models.model import HeadKind, Model, vocabulary_head_of
from burnish.transformer.primitives import ACTIVATIONS
from burnish.weights import Weight

TRAINED_ON_ROLES = "trained_on_roles"
"""The entry of a model's config that lists which of its task's optional texts the training rows had."""
LABEL_THRESHOLDS = "label_thresholds"
"""The entry that lists, for each label of a multi-label classifier, the probability above which it applies."""


@dataclass(frozen=True)
class Config:
    """A checkpoint's config.json. Pass its methods the defaults of Transformers, which leaves them out on saving."""

    model_name: str
    values: Mapping[str, Any]
    dropout: float | None = None
    """If set, it replaces every dropout rate."""
    read_keys: set[str] = field(default_factory=set, compare=False)
    """The keys that `get` was asked for, so that a recipe that changes any other can be refused."""

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """Fills in the keys that are absent. A key that is null stays so."""
        return replace(self, values={**defaults, **self.values})

    def get(self, key: str, default: Any) -> Any:
        """The value of a key, or `default` if it is absent or null. The value must have the default's type."""
        self.read_keys.add(key)
        value = self.values.get(key)
        if value is None:
            return default
        wanted_type = int | float if isinstance(default, float) else type(default)
        if not isinstance(value, wanted_type):
            raise BurnishError(f"{self.model_name}: {key} in config.json is {brief(value)}; wanted one like {default}.")
        return value

    def optional(self, key: str, default: Any) -> Any:
        """For a key such as a window or a cap, which null turns off. Only a key that is absent has the default."""
        value = self.get(key, default)
        is_null = key in self.values and self.values[key] is None
        return None if is_null else value or None

    def dropout_rate(self, key: str, default: float) -> float:
        stated = self.get(key, float(default))
        return stated if self.dropout is None else self.dropout

    def head_count(self, key: str, default: int, divides: int = 0) -> int:
        """A number of attention heads. `divides` is what they share out evenly, if anything."""
        heads = self.get(key, default)
        if heads < 1 or divides % heads != 0:
            raise BurnishError(
                f"{self.model_name}: {key} in config.json is {heads}; wanted a positive number that divides {divides}."
            )
        return heads

    def size(self, key: str, default: int) -> int:
        size = self.get(key, default)
        if size < 1:
            raise BurnishError(f"{self.model_name}: {key} in config.json is {size}; wanted a positive number.")
        return size

    def activation(self, key: str, default: str) -> str:
        others = [name for name in ACTIVATIONS if name != default]
        self.require(key, default, *others)
        return self.get(key, default)

    @property
    def labels(self) -> list[str]:
        """The name of each output of a classifier."""
        names = self.get("id2label", {})
        count = len(names) if names else self.get("num_labels", 2)
        return [str(names.get(str(index), f"LABEL_{index}")) for index in range(count)]

    def untied_table(self, name: str, like: Weight, tied_by_default: bool = True) -> Weight | None:
        """The output matrix of a vocabulary head, or None if the config ties it to the word embeddings."""
        if self.get("tie_word_embeddings", tied_by_default):
            return None
        return Weight(name, like.value.shape, like.dims, like.init)

    def require(self, key: str, *implemented: Any) -> None:
        """Refuses an option that would change the model in a way that Burnish does not implement."""
        value = self.values.get(key)
        if value is not None and value not in implemented:
            raise BurnishError(
                f"{self.model_name}: config.json sets {key} to {brief(value)}, which Burnish does not implement. "
                f"It implements {listing(implemented)}."
            )

    def require_shape(self, width: int, heads: int, layer_count: int) -> None:
        """Refuses common keys that contradict a family's own, as hidden_size can n_embd. Transformers obeys those."""
        own_values = {"hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": layer_count}
        for key, own in own_values.items():
            if self.values.get(key, own) != own:
                raise BurnishError(
                    f"{self.model_name}: config.json sets {key} to {brief(self.values[key])}, and to {own} under the "
                    "name that this family has for it. Make them agree."
                )


def _no_entries(config: Config) -> Mapping[str, Any]:
    return {}


def _no_names(config: Config) -> Sequence[str]:
    return ()


@dataclass(frozen=True, kw_only=True)
class Family:
    """One architecture: how to build it, and how its checkpoints name things."""

    build: Callable[[Config, HeadKind], Model]
    """Gives a model whose weights are shapes, named as Transformers saves them."""
    architectures: Mapping[HeadKind, str]
    """The heads that `build` can give, each with its class in Transformers."""
    prefix: str
    """What the names of the body's weights start with. A checkpoint saved without a head lacks it."""
    other_beginnings: Mapping[str, str] = field(default_factory=dict)
    """Further ways in which stored names begin, each with its canonical form. The first that matches counts."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """A second name under which Transformers keeps a weight. Either is read, and both are written."""
    copies: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Further names of a weight that Transformers always ties. A checkpoint may hold any, and none is written."""
    fallbacks: Mapping[str, str] = field(default_factory=dict)
    """For a weight that a checkpoint may lack, the one to copy in its place."""
    optional: tuple[str, ...] = ()
    """Weights that a checkpoint may lack, which then have their initial values."""
    follows_generation_config: bool = False
    """Whether a checkpoint's generation config gives the defaults of decoding."""
    export_entries: Callable[[Config], Mapping[str, Any]] = _no_entries
    """Entries for an export's config.json, so that every release of Transformers reads it alike."""
    unread_names: Callable[[Config], Sequence[str]] = _no_names
    """Tensors that a wrapped checkpoint may hold for its text model, and no layer reads. Its export keeps them."""
    published_as: Mapping[str, str] = field(default_factory=dict)
    """For a piece of weights' names, what published checkpoints have there. Either is read, and that is written."""
    expert_matrices: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each stack of experts, the matrices that published checkpoints hold of each expert in its place."""

    def published(self, name: str) -> str:
        for own, published in self.published_as.items():
            name = name.replace(own, published)
        return name

    def canonical(self, name: str) -> str:
        """A name without the ways in which checkpoints differ: the body's prefix, and TensorFlow's names for a norm."""
        for beginning, meant in {**self.other_beginnings, f"{self.prefix}.": ""}.items():
            if name.startswith(beginning):
                name = meant + name.removeprefix(beginning)
                break
        name = self.published(name)
        return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def untied_names(family: Family, config: Config, kind: HeadKind) -> dict[str, str]:
    """For each weight that the config ties to the vocabulary head, the name that it would have there untied."""
    model = family.build(config, kind)
    head = vocabulary_head_of(model)
    if head is None or head.table is not None:
        return {}
    words_name = model.body.embeddings.words.weight.name
    if "lm_head.weight" in family.copies.get(words_name, ()):  # Such a family cannot be built untied.
        return {words_name: "lm_head.weight"}
    untied_config = replace(config, values={**config.values, "tie_word_embeddings": False})
    untied_head = vocabulary_head_of(family.build(untied_config, kind))
    assert untied_head is not None

    names = {}
    for tied, untied in [(model.body.embeddings.words.weight, untied_head.table), (head.bias, untied_head.bias)]:
        if tied is not None and untied is not None and tied.name != untied.name:
            names[tied.name] = untied.name
    return names
