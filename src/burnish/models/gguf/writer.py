"""Writing the GGUF file: the `gguf` package writes all that describes it, and the tensors follow a block at a time."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from burnish.errors import BurnishError
from burnish.models.export import merged_tensors
from burnish.models.gguf.conversion import Conversion, GgufTensor
from burnish.models.gguf.vocabulary import Vocabulary
from burnish.models.model import Model
from burnish.models.tensors import rounded_to

GgufDtype = Literal["float16", "bfloat16", "q8_0", "float32"]

GGUF_FILE = "model.gguf"

_TENSOR_TYPES: dict[GgufDtype, str] = {"float16": "F16", "bfloat16": "BF16", "q8_0": "Q8_0", "float32": "F32"}
_FILE_TYPES: dict[GgufDtype, str] = {
    "float16": "MOSTLY_F16",
    "bfloat16": "MOSTLY_BF16",
    "q8_0": "MOSTLY_Q8_0",
    "float32": "ALL_F32",
}
_Q8_0_BLOCK = 32
_Q8_0_LARGEST = 127 * 65504
"""A block's scale is a float16."""


def write_gguf(path: Path, conversion: Conversion, vocabulary: Vocabulary, model: Model, dtype: GgufDtype) -> None:
    """Writes `model`, with its adapters merged."""
    import gguf  # No other command needs it.

    writer = gguf.GGUFWriter(path, conversion.architecture)
    writer.add_type("model")
    writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES[dtype]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    settings = {f"{conversion.architecture}.{key}": value for key, value in conversion.settings.items()}
    _add_entries(writer, settings | vocabulary.entries)
    for name, tensor in conversion.tensors.items():
        tensor_type = gguf.GGMLQuantizationType[_TENSOR_TYPES[_dtype_of(tensor, dtype)]]
        byte_count = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, tensor_type))
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), byte_count, raw_dtype=tensor_type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()

    # The package takes each tensor whole, and a table of embeddings can be gigabytes.
    weights = merged_tensors(model)
    with path.open("ab") as file:
        writer.write_padding(file, file.tell())
        for name, tensor in conversion.tensors.items():
            for block in tensor.blocks(weights):
                file.write(_encoded(block, _dtype_of(tensor, dtype), name).view(np.uint8).data)
            writer.write_padding(file, file.tell())


def _add_entries(writer: Any, entries: Mapping[str, Any]) -> None:
    adders = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in entries.items():
        adders[type(value)](key, value)


def _dtype_of(tensor: GgufTensor, asked: GgufDtype) -> GgufDtype:
    if tensor.keeps_float32:
        return "float32"
    if asked == "q8_0" and tensor.shape[-1] % _Q8_0_BLOCK != 0:  # A block cannot span two rows.
        return "float16"
    return asked


def _encoded(block: np.ndarray, dtype: GgufDtype, name: str) -> np.ndarray:
    import gguf

    if not np.isfinite(block).all():
        raise BurnishError(f"The export failed: {name} holds numbers that are not finite. Export an earlier --step.")
    if dtype != "q8_0":
        return rounded_to(block, dtype, name)
    if np.abs(block).max() > _Q8_0_LARGEST:
        raise BurnishError(f"The export failed: {name} holds numbers too large for q8_0. Export in bfloat16.")
    return gguf.quantize(np.ascontiguousarray(block), gguf.GGMLQuantizationType.Q8_0)
