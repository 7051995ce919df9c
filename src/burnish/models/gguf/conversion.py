"""What a GGUF file will hold of a model: its settings, and how each tensor is made of the model's weights."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from burnish.errors import BurnishError
from burnish.models.loading import Pretrained
from burnish.models.lora import without_adapters
from burnish.models.model import Model
from burnish.models.tensors import Tensor, blocks_of
from burnish.transformer.attention import MultiHead
from burnish.transformer.primitives import Norm
from burnish.weights import Weight

Change = Callable[[np.ndarray], np.ndarray]


def refusal(reason: str) -> BurnishError:
    return BurnishError(
        f"The model cannot be written as GGUF: {reason}. Export it without --gguf, for Transformers or vLLM."
    )


@dataclass(frozen=True)
class GgufTensor:
    shape: tuple[int, ...]
    blocks: Callable[[Mapping[str, Tensor]], Iterator[np.ndarray]]
    """From the model's weights by name to the tensor's numbers in float32, in blocks along its first axis."""
    keeps_float32: bool


@dataclass
class Conversion:
    """A family's function fills it in, from the model's shapes alone."""

    pretrained: Pretrained
    architecture: str
    """llama.cpp's name for the code that will run the model."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The file has the architecture's name before each key. A value's Python type decides its type there."""
    tensors: dict[str, GgufTensor] = field(default_factory=dict)
    sources: set[str] = field(default_factory=set)
    """The names of the weights that have a place in the file."""

    @cached_property
    def model(self) -> Model:
        return without_adapters(self.pretrained.shapes)

    @property
    def mixers(self) -> list[Any]:
        """The first layer of each block: attention, or what takes its place."""
        return [block[0].layer for block in self.model.body.layers.blocks]

    @property
    def attentions(self) -> list[Any]:
        return [mixer for mixer in self.mixers if isinstance(mixer, MultiHead)]

    def require(self, holds: bool, key: str, theirs: str) -> None:
        """Refuses an option that llama.cpp would ignore. `key` is the config's, and `theirs` what happens instead."""
        if not holds:
            model_type = self.pretrained.config.get("model_type", "")
            raise refusal(f'llama.cpp would not follow {key} in its config. For a "{model_type}" model, it {theirs}')

    def add(
        self,
        name: str,
        weight: Weight,
        change: Change | None = None,
        *,
        shape: tuple[int, ...] | None = None,
        in_blocks: bool = False,
        keeps_float32: bool = False,
    ) -> None:
        """`change` gets the whole weight, or with `in_blocks` a part at a time. `shape` is that of the result."""

        def blocks(weights: Mapping[str, Tensor]) -> Iterator[np.ndarray]:
            # Both Burnish and llama.cpp hold a matrix as [outputs, inputs], GPT-2's too.
            parts = blocks_of(weights[weight.name], transposed=False)
            if change is None:
                yield from parts
            elif in_blocks:
                yield from map(change, parts)
            else:
                yield change(np.concatenate(list(parts)))

        shape = shape or tuple(weight.value.shape)
        # llama.cpp adds and multiplies by vectors in float32 only.
        self.tensors[name] = GgufTensor(shape, blocks, keeps_float32 or len(shape) == 1)
        self.sources.add(weight.name)

    def add_norm(self, name: str, norm: Norm | None) -> None:
        if norm is None:
            return
        # In llama.cpp, a norm's weight is always its whole gain.
        self.add(f"{name}.weight", norm.weight, _plus_one if norm.from_one else None)
        if norm.bias is not None:
            self.add(f"{name}.bias", norm.bias)

    def add_vector(self, name: str, values: np.ndarray) -> None:
        """For numbers that follow from the config, and are no weight."""
        vector = values.astype(np.float32)
        self.tensors[name] = GgufTensor(vector.shape, lambda weights: iter([vector]), keeps_float32=True)


def _plus_one(weight: np.ndarray) -> np.ndarray:
    return weight + 1
