"""Gemma 4's text model.

It has Gemma 3's blocks, with plain gains in their norms, normalised values, and a scalar on each block's result. The
layers with full attention have larger heads, and turn only a part of each. The small sizes give each block embeddings
of its own, and their last layers borrow the keys and values of earlier ones. The large sizes use keys as values,
and one has a mixture of experts beside each feed-forward network.
"""

from dataclasses import dataclass, replace
from typing import Any

from burnish.errors import BurnishError, brief
from burnish.models.decoder import (
    FULL,
    SLIDING,
    DecoderConfig,
    attention,
    decoder_body,
    decoder_family,
    feed_forward,
    full_every,
    head_norms,
    layer_name,
    norm,
    read_layer_types,
    with_head,
)
from burnish.models.family import Config
from burnish.models.gemma2 import GEMMA_DEFAULTS, read_gemma
from burnish.models.model import HeadKind, Model
from burnish.models.rope import OlderSpelling, rope_parameters_by_type, rotary_of
from burnish.transformer.borrowed_attention import BorrowingAttention
from burnish.transformer.dense_and_experts import DenseAndExperts
from burnish.transformer.experts import Experts
from burnish.transformer.layer_embeddings import EmbeddingGate, LayerEmbeddings
from burnish.transformer.positions import Rotary
from burnish.transformer.primitives import Linear, Table
from burnish.transformer.routing import Router
from burnish.transformer.sublayer import Block, Sublayer
from burnish.weights import Weight, changed

_DEFAULTS = GEMMA_DEFAULTS | {"vocab_size": 262144, "num_hidden_layers": 30, "max_position_embeddings": 131072}
_USUAL_ROPE = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
_ROTARY_SPELLINGS = {
    FULL: OlderSpelling("rope_theta", 1_000_000.0, is_scaled=False),
    SLIDING: OlderSpelling("rope_theta", 10_000.0, is_scaled=False),
}
_PER_LAYER_KEYS = ("head_dim", "num_key_value_heads")


@dataclass(frozen=True)
class MixtureConfig:
    count: int
    chosen: int
    inner_width: int


@dataclass(frozen=True, kw_only=True)
class Gemma4Config:
    decoder: DecoderConfig
    layer_types: list[str]
    by_type: dict[str, DecoderConfig]
    """For each type of layer, `decoder` with the heads that it has."""
    window: int
    keys_are_values: bool
    """In the layers with full attention."""
    first_borrower: int
    """From this layer on, each uses the keys and values of the last layer of its type before this one."""
    borrowers_inner_width: int
    layer_embedding_width: int
    """0 for a model without per-layer embeddings."""
    layer_embedding_rows: int
    mixture: MixtureConfig | None

    def lends(self, index: int) -> bool:
        layer_type = self.layer_types[index]
        is_last_owner = (
            index < self.first_borrower and layer_type not in self.layer_types[index + 1 : self.first_borrower]
        )
        return is_last_owner and layer_type in self.layer_types[self.first_borrower :]


def _read(config: Config) -> Gemma4Config:
    config = config.with_defaults(_DEFAULTS)
    config.require("use_bidirectional_attention", "vision")  # Text is causal with that too.
    decoder = replace(read_gemma(config), norms_from_one=False)
    # Transformers gives the last layer full attention, whatever the config says.
    layer_types = [*read_layer_types(config, full_every(6, decoder.layer_count))[:-1], FULL]
    keys_are_values = config.get("attention_k_eq_v", False)
    return Gemma4Config(
        decoder=decoder,
        layer_types=layer_types,
        by_type=_read_heads(config, decoder, layer_types, keys_are_values),
        window=config.get("sliding_window", 512),
        keys_are_values=keys_are_values,
        first_borrower=_read_first_borrower(config, layer_types),
        borrowers_inner_width=decoder.inner_width * (2 if config.get("use_double_wide_mlp", False) else 1),
        layer_embedding_width=config.get("hidden_size_per_layer_input", 256),
        # Every token needs a row, so the table grows with the word embeddings.
        layer_embedding_rows=max(config.get("vocab_size_per_layer_input", 262144), decoder.vocabulary_size),
        mixture=_read_mixture(config) if config.get("enable_moe_block", False) else None,
    )


def _read_mixture(config: Config) -> MixtureConfig:
    count = config.get("num_experts", 0)
    chosen = config.get("top_k_experts", 0)
    inner_width = config.get("moe_intermediate_size", 0)
    if not 1 <= chosen <= count or inner_width < 1:
        raise BurnishError(
            f"{config.model_name}: config.json sets enable_moe_block, with num_experts {count}, top_k_experts {chosen} "
            f"and moe_intermediate_size {inner_width}; wanted all three above 0, and no more chosen than there are."
        )
    return MixtureConfig(count, chosen, inner_width)


def _read_heads(
    config: Config, decoder: DecoderConfig, layer_types: list[str], keys_are_values: bool
) -> dict[str, DecoderConfig]:
    """The first releases have keys for the layers with full attention. Later ones save `per_layer_config` instead."""

    def with_heads(stated: Config, size_key: str, usual_size: int, count_key: str) -> DecoderConfig:
        count = stated.head_count(count_key, decoder.key_value_heads, divides=decoder.heads)
        return replace(decoder, head_size=stated.get(size_key, usual_size), key_value_heads=count)

    per_layer = _read_per_layer(config, decoder.layer_count)
    if "per_layer_config" not in config.values:
        full = with_heads(config, "global_head_dim", 512, "num_global_key_value_heads")
        if not keys_are_values:
            full = replace(full, key_value_heads=decoder.key_value_heads)
        return {FULL: full, SLIDING: decoder}

    by_type: dict[str, DecoderConfig] = {}
    for index, layer_type in enumerate(layer_types):
        stated = Config(config.model_name, per_layer.get(index, {}))
        own = with_heads(stated, "head_dim", decoder.head_size, "num_key_value_heads")
        if by_type.setdefault(layer_type, own) != own:
            raise BurnishError(
                f"{config.model_name}: per_layer_config in config.json gives layer {index} other heads than the "
                f"{layer_type} layers before it. All layers of a type must have the same."
            )
    return {SLIDING: decoder} | by_type


def _read_per_layer(config: Config, layer_count: int) -> dict[int, dict[str, Any]]:
    per_layer = {}
    for index, entries in config.get("per_layer_config", {}).items():
        is_layer = str(index).isdecimal() and int(index) < layer_count
        if not is_layer or not isinstance(entries, dict) or any(key not in _PER_LAYER_KEYS for key in entries):
            raise BurnishError(
                f"{config.model_name}: config.json sets per_layer_config to {brief(entries)} for layer {index}, which "
                f"Burnish does not implement. It implements {' and '.join(_PER_LAYER_KEYS)}, for layers 0 to "
                f"{layer_count - 1}."
            )
        per_layer[int(index)] = entries
    return per_layer


def _read_first_borrower(config: Config, layer_types: list[str]) -> int:
    borrowers = config.get("num_kv_shared_layers", 0)
    most = len(layer_types) - 1 - max(map(layer_types.index, layer_types))
    if not 0 <= borrowers <= most:
        raise BurnishError(
            f"{config.model_name}: num_kv_shared_layers in config.json is {borrowers}; wanted 0 to {most}, so that a "
            "layer of each type has keys and values of its own."
        )
    return len(layer_types) - borrowers


def gemma4_rope_parameters(config: Config) -> dict[str, dict[str, Any]]:
    """By the type of layer."""
    stated = replace(config, values={**config.values, "rope_parameters": config.get("rope_parameters", _USUAL_ROPE)})
    return rope_parameters_by_type(stated, _ROTARY_SPELLINGS)


def _read_rotaries(config: Config, gemma: Gemma4Config) -> dict[str, Rotary]:
    config.require("rope_scaling", None)
    config.require("partial_rotary_factor", None)
    return {
        layer_type: rotary_of(config, parameters, gemma.by_type[layer_type].head_size)
        for layer_type, parameters in gemma4_rope_parameters(config).items()
    }


def _attention(gemma: Gemma4Config, index: int) -> Sublayer:
    name = layer_name(index)
    layer_type = gemma.layer_types[index]
    decoder = gemma.by_type[layer_type]
    norms = head_norms(decoder, f"{name}.self_attn")
    usual = attention(decoder, f"{name}.self_attn")
    options: dict[str, Any] = {
        "scale": 1.0,  # The norms of the queries and keys have learnt it.
        "rotary": list(_ROTARY_SPELLINGS).index(layer_type),
        "window": gemma.window if layer_type == SLIDING else None,
    }
    input_norm = norm(decoder, f"{name}.input_layernorm")
    output_norm = norm(decoder, f"{name}.post_attention_layernorm")

    if index >= gemma.first_borrower:
        borrower = BorrowingAttention(
            inputs=usual.inputs[:1],
            output=usual.output,
            heads=usual.heads,
            dropout=usual.dropout,
            query_norm=norms[0],
            borrowed_heads=usual.groups,
            **options,
        )
        return Sublayer(borrower, input_norm, output_norm=output_norm, reads=layer_type)

    if gemma.keys_are_values and layer_type == FULL:
        options["inputs"] = usual.inputs[:2]
    lends = gemma.lends(index)
    owner = changed(usual, norms=norms, value_norm_epsilon=decoder.norm_epsilon, lends=lends, **options)
    return Sublayer(owner, input_norm, output_norm=output_norm, writes=layer_type if lends else None)


def _feed_forward(gemma: Gemma4Config, index: int) -> Sublayer:
    name = layer_name(index)
    decoder = gemma.decoder
    if index >= gemma.first_borrower:
        decoder = replace(decoder, inner_width=gemma.borrowers_inner_width)
    dense = feed_forward(decoder, f"{name}.mlp")
    input_norm = norm(decoder, f"{name}.pre_feedforward_layernorm")
    output_norm = norm(decoder, f"{name}.post_feedforward_layernorm")
    mixture = gemma.mixture
    if mixture is None:
        return Sublayer(dense, input_norm, output_norm=output_norm)

    matrix = Weight(f"{name}.router.proj.weight", (mixture.count, decoder.width), (None, "embed"), decoder.deviation)
    router_gain = Weight(f"{name}.router.scale", (decoder.width,), (None,), "ones")
    both = DenseAndExperts(
        dense=dense,
        dense_norms=(input_norm, norm(decoder, f"{name}.post_feedforward_layernorm_1")),
        # Transformers has no balance loss for this family.
        router=Router(matrix, mixture.chosen, normalised=True, balance_coefficient=0.0),
        router_norm=changed(input_norm, weight=router_gain),
        experts=Experts(
            f"{name}.experts", mixture.count, decoder.width, mixture.inner_width, decoder.activation, decoder.deviation
        ),
        expert_norms=(
            norm(decoder, f"{name}.pre_feedforward_layernorm_2"),
            norm(decoder, f"{name}.post_feedforward_layernorm_2"),
        ),
        expert_scales=Weight(f"{name}.router.per_expert_scale", (mixture.count,), (None,), "ones"),
    )
    return Sublayer(both, None, output_norm=output_norm)


def _embedding_gate(gemma: Gemma4Config, index: int) -> Sublayer:
    name = layer_name(index)
    decoder = gemma.decoder
    size = gemma.layer_embedding_width
    gate = Linear(f"{name}.per_layer_input_gate", decoder.width, size, ("embed", None), decoder.deviation, bias=False)
    output = Linear(f"{name}.per_layer_projection", size, decoder.width, (None, "embed"), decoder.deviation, bias=False)
    output_norm = norm(decoder, f"{name}.post_per_layer_input_norm")
    return Sublayer(EmbeddingGate(gate, output, decoder.activation), None, output_norm=output_norm, reads=index)


def _block(gemma: Gemma4Config, index: int) -> Block:
    block = [_attention(gemma, index), _feed_forward(gemma, index)]
    if gemma.layer_embedding_width:
        block.append(_embedding_gate(gemma, index))
    # Transformers holds it as a buffer, so no optimizer moves it.
    scalar = Weight(f"{layer_name(index)}.layer_scalar", (1,), (None,), "ones", role="statistic")
    return [*block[:-1], changed(block[-1], sum_scale=scalar)]


def _layer_embeddings(gemma: Gemma4Config) -> LayerEmbeddings:
    decoder = gemma.decoder
    size = decoder.layer_count * gemma.layer_embedding_width
    return LayerEmbeddings(
        Table("model.embed_tokens_per_layer", gemma.layer_embedding_rows, size, decoder.deviation, "vocab"),
        Linear("model.per_layer_model_projection", decoder.width, size, ("embed", None), decoder.deviation, bias=False),
        norm(decoder, "model.per_layer_projection_norm", gemma.layer_embedding_width),
    )


def _build(config: Config, head: HeadKind) -> Model:
    config = config.with_defaults(_DEFAULTS)
    gemma = _read(config)
    decoder = gemma.decoder
    blocks = [_block(gemma, index) for index in range(decoder.layer_count)]
    rotaries = _read_rotaries(config, gemma)
    body = decoder_body(decoder, blocks, list(rotaries.values()), embedding_scale=decoder.width**0.5)
    if gemma.layer_embedding_width:
        body = changed(body, layer_embeddings=_layer_embeddings(gemma))
    return with_head(config, body, head, cap=config.optional("final_logit_softcapping", 0.0))


def _export_entries(config: Config) -> dict[str, Any]:
    """The size of a table that may have grown, and the heads in the spelling that every release reads."""
    gemma = _read(config)
    full = gemma.by_type[FULL]
    return {
        "vocab_size_per_layer_input": gemma.layer_embedding_rows,
        "global_head_dim": full.head_size,
        "num_global_key_value_heads": full.key_value_heads,
    }


def _unread_names(config: Config) -> list[str]:
    """Published checkpoints have these in the layers that borrow too, and some releases of vLLM insist on them."""
    layer_count = config.with_defaults(_DEFAULTS).get("num_hidden_layers", 0)
    borrowers = range(layer_count - config.get("num_kv_shared_layers", 0), layer_count)
    parts = ("k_proj", "v_proj", "k_norm")
    return [f"{layer_name(index)}.self_attn.{part}.weight" for index in borrowers for part in parts]


GEMMA4 = replace(decoder_family("Gemma4", _build, ["generation"], _export_entries), unread_names=_unread_names)
