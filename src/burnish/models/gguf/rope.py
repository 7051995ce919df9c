"""Rotary position embeddings in llama.cpp's terms.

It computes plain, linear and YaRN frequencies itself. Some of its architectures also read a vector that divides each
frequency, which can state any other rule.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from burnish.errors import listing
from burnish.models.gguf.conversion import Conversion
from burnish.transformer.positions import Rotary

# "dynamic" changes nothing within the context length.
PLAIN = ("default", "dynamic")
COMPUTED = (*PLAIN, "linear", "yarn")
WITH_DIVISORS = (*COMPUTED, "llama3")

_YARN_CONSTANTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_STANDSTILL = 1e30
"""Divides the frequency of a pair that does not turn."""


def stated_rope(conversion: Conversion) -> dict[str, Any]:
    """The config's `rope_parameters`, with the family's defaults."""
    pretrained = conversion.pretrained
    return pretrained.family.export_entries(pretrained.config)["rope_parameters"]


def require_rope_type(conversion: Conversion, parameters: Mapping[str, Any], offered: Sequence[str]) -> None:
    rope_type = parameters["rope_type"]
    conversion.require(rope_type in offered, f'the rope_type "{rope_type}"', f"has only {listing(offered)} there")


def add_rope(conversion: Conversion, offered: Sequence[str], parameters: Mapping[str, Any] | None = None) -> None:
    """For the body's first rotary. `parameters` are its settings, where the config has some for each type of layer."""
    parameters = parameters or stated_rope(conversion)
    require_rope_type(conversion, parameters, offered)
    add_base(conversion, parameters)
    rotary = conversion.model.body.layers.rotaries[0]
    if parameters["rope_type"] == "linear":
        conversion.settings["rope.scaling.type"] = "linear"
        conversion.settings["rope.scaling.factor"] = float(parameters.get("factor", 1))
    elif parameters["rope_type"] == "yarn":
        _add_yarn(conversion, parameters, rotary)
    elif parameters["rope_type"] not in PLAIN:
        conversion.add_vector("rope_freqs.weight", divisors(rotary, parameters))


def add_base(conversion: Conversion, parameters: Mapping[str, Any]) -> None:
    rotary = conversion.model.body.layers.rotaries[0]
    conversion.settings["rope.dimension_count"] = 2 * len(rotary.frequencies)
    conversion.settings["rope.freq_base"] = float(parameters["rope_theta"])


def divisors(rotary: Rotary, parameters: Mapping[str, Any]) -> np.ndarray:
    """By how much each pair turns more slowly than it would with no scaling."""
    frequencies = np.array(rotary.frequencies)
    plain = float(parameters["rope_theta"]) ** -np.linspace(0, 1, len(frequencies), endpoint=False)
    return np.divide(plain, frequencies, out=np.full_like(plain, _STANDSTILL), where=frequencies > 0)


def _add_yarn(conversion: Conversion, parameters: Mapping[str, Any], rotary: Rotary) -> None:
    for key, theirs in _YARN_CONSTANTS.items():
        conversion.require(parameters.get(key, theirs) == theirs, f"YaRN's {key}", f"always takes {theirs}")
    max_length = conversion.model.body.max_length
    original_length = parameters.get("original_max_position_embeddings", max_length)
    original_length = conversion.pretrained.config.get("original_max_position_embeddings", original_length)
    factor = float(parameters.get("factor", max_length / original_length))
    conversion.require(factor >= 1, "YaRN's factor", "only stretches a context")
    # llama.cpp applies the paper's gain by itself, so the file states only how the config departs from that.
    usual_gain = 1 + 0.1 * math.log(factor)
    conversion.settings |= {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": original_length,
        "rope.scaling.attn_factor": rotary.gain / usual_gain,
    }
