"""The families that can be written as GGUF.

llama.cpp has code of its own for each architecture, in which much is fixed that a config can change. A family's
function here refuses a model that departs from that code, and adds the settings that the code reads.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from burnish.errors import listing
from burnish.models.decoder import FULL, SLIDING
from burnish.models.gemma4 import gemma4_rope_parameters
from burnish.models.gguf import rope
from burnish.models.gguf.conversion import Conversion, refusal
from burnish.models.gguf.layers import TANH_GELU, Style, add_layers
from burnish.models.loading import Pretrained
from burnish.models.model import USES
from burnish.transformer.attention import MultiHead
from burnish.transformer.experts import Mixture
from burnish.transformer.layer_embeddings import EmbeddingGate
from burnish.weights import declared


def _gpt2(conversion: Conversion) -> None:
    attention = conversion.attentions[0]
    is_scaled = math.isclose(attention.scale, attention.features**-0.5)
    conversion.require(is_scaled, "scale_attn_weights", "always scales attention by the size of a head")
    conversion.require(attention.own_scale is None, "scale_attn_by_inverse_layer_idx", "scales all layers alike")
    positions = conversion.model.body.embeddings.positions
    assert positions is not None
    conversion.add("position_embd.weight", positions.weight, keeps_float32=True)


def _llama(conversion: Conversion) -> None:
    _require_no_window(conversion)
    rope.add_rope(conversion, rope.WITH_DIVISORS)


def _ministral3(conversion: Conversion) -> None:
    _llama(conversion)
    growth = conversion.model.body.layers.rotaries[0].query_growth
    assert growth is not None
    beta, length = growth
    # One key holds the length for both YaRN and the growth of the queries.
    yarn_length = conversion.settings.setdefault("rope.scaling.original_context_length", length)
    conversion.require(yarn_length == length, "original_max_position_embeddings", "has only one such length")
    conversion.settings["attention.temperature_scale"] = float(beta)


def _granite(conversion: Conversion) -> None:
    _llama(conversion)
    model = conversion.model
    conversion.settings |= {
        "attention.scale": float(conversion.attentions[0].scale),
        "embedding_scale": float(model.body.embeddings.scale),
        "residual_scale": float(model.body.layers.sublayers[0].scale),
        "logit_scale": 1 / model.head.scale,
    }


def _smollm3(conversion: Conversion) -> None:
    _require_no_window(conversion)
    lacks_positions = [attention.rotary is None for attention in conversion.attentions]
    conversion.require(_is_every(4, lacks_positions), "no_rope_layers", "leaves positions out of every fourth layer")
    rope.add_rope(conversion, rope.COMPUTED)


def _qwen2(conversion: Conversion) -> None:
    _require_heads_fill_width(conversion)
    _qwen3(conversion)


def _qwen3(conversion: Conversion) -> None:
    _require_no_window(conversion)
    rope.add_rope(conversion, rope.COMPUTED)


def _qwen3_moe(conversion: Conversion) -> None:
    all_have_experts = all(isinstance(block[1].layer, Mixture) for block in conversion.model.body.layers.blocks)
    conversion.require(all_have_experts, "mlp_only_layers or decoder_sparse_step", "has experts in every layer")
    _qwen3(conversion)


def _qwen3_5(conversion: Conversion) -> None:
    attends = [isinstance(mixer, MultiHead) for mixer in conversion.mixers]
    period = attends.index(True) + 1
    conversion.require(_is_every(period, attends), "layer_types", "has full attention at even intervals")
    conversion.settings["full_attention_interval"] = period
    rope.add_rope(conversion, rope.COMPUTED)
    # Time, height and width take the pairs in turn. Text has one position on all three, but none on a fourth axis.
    pairs = range(len(conversion.model.body.layers.rotaries[0].frequencies))
    conversion.settings["rope.dimension_sections"] = [len(pairs[0::3]), len(pairs[1::3]), len(pairs[2::3]), 0]


def _lfm2(conversion: Conversion) -> None:
    _require_heads_fill_width(conversion)
    rope.add_rope(conversion, rope.COMPUTED)
    # llama.cpp knows a convolution by its having no heads.
    groups = [mixer.groups if isinstance(mixer, MultiHead) else 0 for mixer in conversion.mixers]
    conversion.settings["attention.head_count_kv"] = groups
    conversion.settings["shortconv.l_cache"] = conversion.pretrained.config.get("conv_L_cache", 3)


def _phi3(conversion: Conversion) -> None:
    _require_no_window(conversion)
    _require_heads_fill_width(conversion)
    parameters = rope.stated_rope(conversion)
    rope.add_base(conversion, parameters)
    if parameters["rope_type"] == "default":
        return
    # llama.cpp takes the long factors for every text once its context is set large. Only the short ones were trained.
    body = conversion.model.body
    short_factors = rope.divisors(body.layers.rotaries[0], parameters)
    conversion.add_vector("rope_factors_short.weight", short_factors)
    conversion.add_vector("rope_factors_long.weight", short_factors)
    conversion.settings["rope.scaling.original_context_length"] = body.max_length
    conversion.settings["rope.scaling.attn_factor"] = float(body.layers.rotaries[0].gain)


def _olmo3(conversion: Conversion) -> None:
    _require_heads_fill_width(conversion)
    _add_window(conversion, period=4)
    by_type = rope.stated_rope(conversion)
    rope.add_rope(conversion, rope.COMPUTED, by_type[FULL])
    rope.require_rope_type(conversion, by_type[SLIDING], rope.PLAIN)
    has_one_base = by_type[SLIDING]["rope_theta"] == by_type[FULL]["rope_theta"]
    conversion.require(has_one_base, "rope_theta", "has one for all layers")
    if conversion.model.head.table is None:  # This architecture cannot tie its head.
        conversion.add("output.weight", conversion.model.body.embeddings.words.weight)


def _gemma2(conversion: Conversion) -> None:
    head = conversion.model.head
    attention_cap = conversion.attentions[0].cap
    conversion.require(head.table is None, "tie_word_embeddings", "always ties the head")
    conversion.require(attention_cap is not None, "attn_logit_softcapping", "always caps the scores")
    conversion.require(head.cap is not None, "final_logit_softcapping", "always caps the logits")
    _require_gemma_scale(conversion, layers_of_27b=46)
    _add_window(conversion, period=2)
    rope.add_rope(conversion, rope.PLAIN)
    conversion.settings["attn_logit_softcapping"] = float(attention_cap)
    conversion.settings["final_logit_softcapping"] = float(head.cap)


def _gemma3(conversion: Conversion) -> None:
    _require_gemma_scale(conversion, layers_of_27b=62)
    _add_window(conversion, period=6)
    by_type = rope.stated_rope(conversion)
    rope.add_rope(conversion, (*rope.PLAIN, "linear"), by_type[FULL])
    rope.require_rope_type(conversion, by_type[SLIDING], rope.PLAIN)
    conversion.settings["rope.freq_base_swa"] = float(by_type[SLIDING]["rope_theta"])
    conversion.settings["final_logit_softcapping"] = float(conversion.model.head.cap or 0)


def _gemma4(conversion: Conversion) -> None:
    slides = [attention.window is not None for attention in conversion.attentions]
    conversion.require(any(slides), "layer_types", "needs at least one sliding layer")
    sliding = conversion.attentions[slides.index(True)]
    borrowers = conversion.pretrained.config.get("num_kv_shared_layers", 0)
    if borrowers:
        last_owners = slides[:-borrowers][-2:]
        theirs = "borrows from a sliding and then a full layer, just before the first that shares"
        conversion.require(last_owners == [True, False], "num_kv_shared_layers", theirs)

    by_type = gemma4_rope_parameters(conversion.pretrained.config)
    rope.require_rope_type(conversion, by_type[FULL], (*rope.PLAIN, "linear", "proportional"))
    rope.require_rope_type(conversion, by_type[SLIDING], rope.PLAIN)
    rope.add_base(conversion, by_type[FULL])
    conversion.add_vector("rope_freqs.weight", rope.divisors(conversion.model.body.layers.rotaries[0], by_type[FULL]))
    conversion.settings |= {
        "attention.sliding_window": sliding.window,
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": borrowers,
        "attention.key_length_swa": sliding.features,
        "attention.value_length_swa": sliding.features,
        "rope.dimension_count_swa": sliding.features,
        "rope.freq_base_swa": float(by_type[SLIDING]["rope_theta"]),
        "final_logit_softcapping": float(conversion.model.head.cap or 0),
    }
    for index, block in enumerate(conversion.model.body.layers.blocks):
        assert block[-1].sum_scale is not None
        conversion.add(f"blk.{index}.layer_output_scale.weight", block[-1].sum_scale)
    _add_layer_embeddings(conversion)


def _add_layer_embeddings(conversion: Conversion) -> None:
    body = conversion.model.body
    embeddings = body.layer_embeddings
    if embeddings is None:
        conversion.settings["embedding_length_per_layer_input"] = 0
        return
    has_same_rows = embeddings.table.rows == body.embeddings.words.rows
    conversion.require(has_same_rows, "vocab_size_per_layer_input", "has one size of vocabulary")
    conversion.settings["embedding_length_per_layer_input"] = embeddings.norm.weight.value.shape[0]
    conversion.add("per_layer_token_embd.weight", embeddings.table.weight)
    conversion.add("per_layer_model_proj.weight", embeddings.projection.weight)
    conversion.add_norm("per_layer_proj_norm", embeddings.norm)
    for index, block in enumerate(body.layers.blocks):
        gate = block[-1].layer
        assert isinstance(gate, EmbeddingGate)
        conversion.add(f"blk.{index}.inp_gate.weight", gate.gate.weight)
        conversion.add(f"blk.{index}.proj.weight", gate.output.weight)
        conversion.add_norm(f"blk.{index}.post_norm", block[-1].output_norm)


def _require_no_window(conversion: Conversion) -> None:
    """A window that spans the whole context hides nothing."""
    max_length = conversion.model.body.max_length
    sees_all = all(attention.window is None or attention.window >= max_length for attention in conversion.attentions)
    conversion.require(sees_all, "sliding_window", "lets every layer see the whole context")


def _add_window(conversion: Conversion, period: int) -> None:
    is_full = [attention.window is None for attention in conversion.attentions]
    conversion.require(_is_every(period, is_full), "layer_types", f"has full attention in the last of {period} layers")
    conversion.settings["attention.sliding_window"] = conversion.attentions[0].window


def _is_every(period: int, by_layer: list[bool]) -> bool:
    return by_layer == [(index + 1) % period == 0 for index in range(len(by_layer))]


def _require_heads_fill_width(conversion: Conversion) -> None:
    attention = conversion.attentions[0]
    fills = attention.heads * attention.features == conversion.model.body.width
    conversion.require(fills, "head_dim", "divides the hidden size among the heads")


def _require_gemma_scale(conversion: Conversion, layers_of_27b: int) -> None:
    """llama.cpp reads no scale. It knows the largest Gemma, which has another, by its number of layers."""
    attention = conversion.attentions[0]
    scalar = attention.features
    if len(conversion.attentions) == layers_of_27b:
        scalar = conversion.model.body.width // attention.heads
    conversion.require(math.isclose(attention.scale, scalar**-0.5), "query_pre_attn_scalar", f"takes {scalar}")


class Architecture(NamedTuple):
    name: str
    """As llama.cpp has it."""
    style: Style
    complete: Callable[[Conversion], None]
    """Refuses and adds what is the family's own, once the usual layers are in."""


_LLAMA = Style(turns_neighbours=True, has_biases=True)
_GEMMA = Style(activations=TANH_GELU, activation_key="hidden_activation")
_GPT2 = Style(activations=TANH_GELU, activation_key="activation_function", has_biases=True)

ARCHITECTURES: dict[str, Architecture] = {
    "gpt2": Architecture("gpt2", _GPT2, _gpt2),
    "llama": Architecture("llama", _LLAMA, _llama),
    "mistral": Architecture("llama", _LLAMA, _llama),
    "mixtral": Architecture("llama", _LLAMA, _llama),
    "ministral3": Architecture("mistral3", _LLAMA, _ministral3),
    "granite": Architecture("granite", _LLAMA, _granite),
    "smollm3": Architecture("smollm3", Style(turns_neighbours=True), _smollm3),
    "qwen2": Architecture("qwen2", Style(has_biases=True), _qwen2),
    "qwen3": Architecture("qwen3", Style(), _qwen3),
    "qwen3_moe": Architecture("qwen3moe", Style(), _qwen3_moe),
    "qwen3_5_text": Architecture("qwen35", Style(feed_forward_norm="post_attention_norm"), _qwen3_5),
    "lfm2": Architecture("lfm2", Style(final_norm="token_embd_norm"), _lfm2),
    "phi3": Architecture("phi3", Style(), _phi3),
    "olmo3": Architecture("olmo2", Style(), _olmo3),
    "gemma2": Architecture("gemma2", _GEMMA, _gemma2),
    "gemma3_text": Architecture("gemma3", _GEMMA, _gemma3),
    "gemma4_text": Architecture("gemma4", _GEMMA, _gemma4),
}
"""Every family that can be written, by the `model_type` of its config.json."""


def conversion_of(pretrained: Pretrained) -> Conversion:
    """Refuses a model that llama.cpp would not compute as Burnish does. It reads no weight."""
    model_type = pretrained.config.get("model_type", "")
    if model_type not in ARCHITECTURES:
        offered = listing(ARCHITECTURES, len(ARCHITECTURES))
        raise refusal(f'its family is "{model_type}", and only these can be: {offered}')
    if pretrained.head != "generation":
        raise refusal(f"it was trained to {USES[pretrained.head]}, and only a model that generates text can be")

    architecture = ARCHITECTURES[model_type]
    # PPO's value head serves training only.
    conversion = Conversion(replace(pretrained, critic=0), architecture.name)
    add_layers(conversion, architecture.style)
    architecture.complete(conversion)
    for weight in declared(conversion.model):
        if weight.name not in conversion.sources:
            raise refusal(f'for a "{model_type}" model, llama.cpp has no place for {weight.name}')
    return conversion
