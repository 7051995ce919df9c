"""llama.cpp's names and layouts for the layers that decoders are built of.

It goes by the kind of each layer, and knows no family. A `Style` says the little in which architectures differ here.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from burnish.models.gguf.conversion import Change, Conversion
from burnish.transformer.borrowed_attention import BorrowingAttention
from burnish.transformer.convolution import CausalConvolution, GatedConvolution
from burnish.transformer.delta_net import GatedDeltaNet
from burnish.transformer.dense_and_experts import DenseAndExperts
from burnish.transformer.experts import Experts, Mixture
from burnish.transformer.feed_forward import FeedForward
from burnish.transformer.primitives import Linear
from burnish.transformer.routing import Router
from burnish.transformer.sublayer import Block

SILU = ("silu", "swish")
TANH_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")


@dataclass(frozen=True, kw_only=True)
class Style:
    activations: tuple[str, ...] = SILU
    """The names of the one function that the architecture has in its feed-forward layers."""
    activation_key: str = "hidden_act"
    has_biases: bool = False
    """Whether llama.cpp reads the biases that the family can have."""
    turns_neighbours: bool = False
    """Whether its rotary embeddings pair each feature with the next, where ours pair the two halves of a head."""
    feed_forward_norm: str = "ffn_norm"
    final_norm: str = "output_norm"


def add_layers(conversion: Conversion, style: Style) -> None:
    """Adds the tensors that any decoder has, and the sizes that llama.cpp needs to find them."""
    body = conversion.model.body
    conversion.add("token_embd.weight", body.embeddings.words.weight)
    for index, block in enumerate(body.layers.blocks):
        _BlockConversion(conversion, style, f"blk.{index}").add(block)
    conversion.add_norm(style.final_norm, body.layers.final_norm)
    if conversion.model.head.table is not None:
        conversion.add("output.weight", conversion.model.head.table)
    conversion.settings |= _sizes(conversion)


def _sizes(conversion: Conversion) -> dict[str, Any]:
    body = conversion.model.body
    conversion.require(bool(conversion.attentions), "layer_types", "needs at least one layer of attention")
    attention = conversion.attentions[-1]
    norm = body.layers.final_norm
    assert norm is not None
    epsilon_key = "attention.layer_norm_rms_epsilon" if norm.rms else "attention.layer_norm_epsilon"
    return {
        "vocab_size": body.embeddings.words.rows,
        "context_length": body.max_length,
        "embedding_length": body.width,
        "block_count": len(body.layers.blocks),
        "feed_forward_length": _one_or_each([_inner_width(block[1].layer) for block in body.layers.blocks]),
        "attention.head_count": attention.heads,
        "attention.head_count_kv": _one_or_each([each.groups for each in conversion.attentions]),
        "attention.key_length": attention.features,
        "attention.value_length": attention.features,
        epsilon_key: float(norm.epsilon),
    }


def _one_or_each(by_layer: list[int]) -> int | list[int]:
    return by_layer[0] if len(set(by_layer)) == 1 else by_layer


def _inner_width(layer: Any) -> int:
    if isinstance(layer, DenseAndExperts):
        return _inner_width(layer.dense)
    down = layer.experts.down if isinstance(layer, Mixture) else layer.down.weight
    return down.value.shape[-1]


@dataclass(frozen=True)
class _BlockConversion:
    conversion: Conversion
    style: Style
    prefix: str

    def add(self, block: Block) -> None:
        mixer, feed_forward = block[:2]
        self._norm("attn_norm", mixer.norm)
        self._mixer(mixer.layer)
        self._norm("post_attention_norm", mixer.output_norm)
        self._norm(self.style.feed_forward_norm, feed_forward.norm)
        self._feed_forward(feed_forward.layer)
        self._norm("post_ffw_norm", feed_forward.output_norm)

    def _mixer(self, layer: Any) -> None:
        if isinstance(layer, GatedDeltaNet):
            self._delta_net(layer)
        elif isinstance(layer, GatedConvolution):
            self._linear("shortconv.in_proj", layer.input)
            self._convolution("shortconv.conv", layer.convolution)
            self._linear("shortconv.out_proj", layer.output)
        elif isinstance(layer, BorrowingAttention):
            self._linear("attn_q", layer.inputs[0])
            self._norm("attn_q_norm", layer.query_norm)
            self._linear("attn_output", layer.output)
        else:
            self._attention(layer)

    def _attention(self, layer: Any) -> None:
        if len(layer.inputs) == 1:
            self._linear("attn_qkv", layer.inputs[0])
        else:
            interleave = partial(_interleaved, head_size=layer.features) if self.style.turns_neighbours else None
            self._linear("attn_q", layer.inputs[0], interleave)
            self._linear("attn_k", layer.inputs[1], interleave)
        if len(layer.inputs) == 3:
            self._linear("attn_v", layer.inputs[2])
        if layer.norms is not None:
            self._norm("attn_q_norm", layer.norms[0])
            self._norm("attn_k_norm", layer.norms[1])
        self._linear("attn_output", layer.output)

    def _delta_net(self, layer: GatedDeltaNet) -> None:
        value_width = layer.gate.outputs
        key_width = (layer.input.outputs - value_width) // 2
        self.conversion.require(
            key_width // layer.key_heads == value_width // layer.heads,
            "linear_value_head_dim",
            "gives a linear layer's values the size of its keys",
        )
        # Our value heads that share a key are neighbours. In llama.cpp, value head i has key i modulo their number.
        heads = np.arange(layer.heads).reshape(layer.key_heads, -1).T.ravel()
        values = np.arange(value_width).reshape(layer.heads, -1)[heads].ravel()
        channels = np.concatenate([np.arange(2 * key_width), 2 * key_width + values])

        self._linear("attn_qkv", layer.input, lambda matrix: matrix[channels])
        self._convolution("ssm_conv1d", layer.convolution, channels)
        self._linear("attn_gate", layer.gate, lambda matrix: matrix[values])
        self._linear("ssm_beta", layer.rate, lambda matrix: matrix[heads])
        self._linear("ssm_alpha", layer.time_step, lambda matrix: matrix[heads])
        self.conversion.add(f"{self.prefix}.ssm_dt.bias", layer.time_step_bias, lambda bias: bias[heads])
        self.conversion.add(f"{self.prefix}.ssm_a", layer.log_speed, lambda logs: -np.exp(logs[heads]))
        self._norm("ssm_norm", layer.norm)
        self._linear("ssm_out", layer.output, lambda matrix: matrix[:, values])
        self.conversion.settings |= {
            "ssm.conv_kernel": layer.convolution.weight.value.shape[-1],
            "ssm.state_size": value_width // layer.heads,
            "ssm.inner_size": value_width,
            "ssm.group_count": layer.key_heads,
            "ssm.time_step_rank": layer.heads,
        }

    def _convolution(self, name: str, layer: CausalConvolution, order: np.ndarray | slice = slice(None)) -> None:
        channels, _, taps = layer.weight.value.shape
        self.conversion.add(
            f"{self.prefix}.{name}.weight",
            layer.weight,
            lambda kernels: kernels[order, 0],
            shape=(channels, taps),
            keeps_float32=True,  # llama.cpp convolves in no other type.
        )

    def _feed_forward(self, layer: Any) -> None:
        if isinstance(layer, Mixture):
            self._mixture(layer.router, layer.experts)
        elif isinstance(layer, DenseAndExperts):
            self._dense_and_experts(layer)
        else:
            self._dense(layer)

    def _dense(self, layer: FeedForward) -> None:
        self._check_activation(layer.activation)
        if layer.gate is not None:
            self._linear("ffn_gate", layer.gate)
        self._linear("ffn_up", layer.up)
        self._linear("ffn_down", layer.down)

    def _mixture(self, router: Router, experts: Experts) -> None:
        self._check_activation(experts.activation)
        self.conversion.require(router.normalised, "norm_topk_prob", "always normalises the chosen experts' shares")
        count, width, inner_width = experts.down.value.shape
        add_half = partial(self.conversion.add, shape=(count, inner_width, width), in_blocks=True)
        # A rounded router would now and then choose other experts.
        self.conversion.add(f"{self.prefix}.ffn_gate_inp.weight", router.weight, keeps_float32=True)
        add_half(f"{self.prefix}.ffn_gate_exps.weight", experts.gate_up, lambda stack: stack[:, :inner_width])
        add_half(f"{self.prefix}.ffn_up_exps.weight", experts.gate_up, lambda stack: stack[:, inner_width:])
        self.conversion.add(f"{self.prefix}.ffn_down_exps.weight", experts.down)
        self.conversion.settings |= {
            "expert_count": count,
            "expert_used_count": router.chosen,
            "expert_feed_forward_length": inner_width,
        }

    def _dense_and_experts(self, layer: DenseAndExperts) -> None:
        self._norm("ffn_norm", layer.dense_norms[0])
        self._dense(layer.dense)
        self._norm("post_ffw_norm_1", layer.dense_norms[1])
        self._norm("pre_ffw_norm_2", layer.expert_norms[0])
        self._mixture(layer.router, layer.experts)
        self._norm("post_ffw_norm_2", layer.expert_norms[1])
        self.conversion.add(f"{self.prefix}.ffn_gate_inp.scale", layer.router_norm.weight)
        self.conversion.add(f"{self.prefix}.ffn_down_exps.scale", layer.expert_scales)

    def _check_activation(self, activation: str) -> None:
        theirs = f"always has the activation {self.style.activations[0]}, and not {activation}"
        self.conversion.require(activation in self.style.activations, self.style.activation_key, theirs)

    def _linear(self, name: str, linear: Linear, change: Change | None = None) -> None:
        self.conversion.add(f"{self.prefix}.{name}.weight", linear.weight, change)
        if linear.bias is not None and self.style.has_biases:
            self.conversion.add(f"{self.prefix}.{name}.bias", linear.bias, change)

    def _norm(self, name: str, norm: Any) -> None:
        self.conversion.add_norm(f"{self.prefix}.{name}", norm)


def _interleaved(rows: np.ndarray, head_size: int) -> np.ndarray:
    """Reorders each head's outputs so that feature i and feature i + half become neighbours."""
    halves = rows.reshape(-1, 2, head_size // 2, *rows.shape[1:])
    return halves.swapaxes(1, 2).reshape(rows.shape)
