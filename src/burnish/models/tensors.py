"""Reading and writing safetensors weights, whole or sharded. Nothing else is ever read: pickles can run code.

A tensor is written in blocks of rows, so the memory that writing takes does not grow with the model.
"""

import json
import math
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import jax
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from jaxtyping import Array
from safetensors import SafetensorError, safe_open

from burnish.errors import BurnishError
from burnish.hub import WEIGHTS, WEIGHTS_INDEX, Checkpoint
from burnish.mesh.compiler import OPTIONS
from burnish.mesh.hosts import on_first
from burnish.mesh.layout import fetch
from burnish.transformer.storage import rows_of
from burnish.weights import Quantised

Dtype = Literal["float32", "bfloat16", "float16"]

SHARD_BYTES = 2**31
BLOCK_NUMBERS = 2**22
_FEW_NUMBERS = 2**16
_CHUNK_BYTES = 2**24
_NAMES_IN_HEADER: dict[Dtype, str] = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}


@dataclass(frozen=True)
class Computed:
    """A tensor that is never whole, such as a weight with its adapter merged."""

    shape: tuple[int, ...]
    rows: Callable[[Any], Array]
    """From the ids of rows to those rows."""


@dataclass(frozen=True)
class Copied:
    """A tensor that goes from one file to another as bytes, so that it keeps its type, whatever that is."""

    path: Path
    type_name: str
    """As a file's header spells it."""
    shape: tuple[int, ...]
    start: int
    byte_count: int

    def chunks(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(self.start)
            for done in range(0, self.byte_count, _CHUNK_BYTES):
                yield file.read(min(_CHUNK_BYTES, self.byte_count - done))


Tensor = Array | np.ndarray | Quantised | Computed | Copied


def weight_files(checkpoint: Checkpoint) -> list[Path]:
    """The one file of weights, or all its shards. Those of a Hub repository are downloaded here."""
    if whole := checkpoint.file(WEIGHTS):
        return [whole]
    weight_map = checkpoint.json(WEIGHTS_INDEX).get("weight_map", {})
    shards = sorted(set(weight_map.values()))
    if not shards:
        raise BurnishError(
            f"{checkpoint.name} has no {checkpoint.subfolder}{WEIGHTS}. Burnish reads safetensors only, because "
            "pickled weights such as pytorch_model.bin can run code. Load the model in Transformers and call "
            'save_pretrained to convert it, or start from nothing with model.weights="random".'
        )
    paths = []
    for shard in shards:
        # An index must not be able to point outside its folder.
        is_bare_name = Path(shard).name == shard
        path = checkpoint.file(shard) if is_bare_name else None
        if path is None:
            raise BurnishError(f"{checkpoint.name}: {WEIGHTS_INDEX} names {shard}, which is not beside it.")
        paths.append(path)
    return paths


def list_tensors(checkpoint: Checkpoint) -> dict[str, Path]:
    """The name of each tensor, with the file that holds it."""
    files = {}
    for path in weight_files(checkpoint):
        try:
            with safe_open(path, "numpy") as file:
                files.update(dict.fromkeys(file.keys(), path))
        except SafetensorError as error:
            raise BurnishError(f"{path} is damaged or cut short ({error}). Fetch or save it again.") from None
    return files


def list_copies(checkpoint: Checkpoint) -> dict[str, Copied]:
    """Where the bytes of each tensor lie, which the safetensors library does not tell. It has checked the headers."""
    copies = {}
    for path in dict.fromkeys(list_tensors(checkpoint).values()):
        with path.open("rb") as file:
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            after_header = file.tell()
        entries.pop("__metadata__", None)
        for name, entry in entries.items():
            start, stop = entry["data_offsets"]
            copies[name] = Copied(path, entry["dtype"], tuple(entry["shape"]), after_header + start, stop - start)
    return copies


def read_tensor(path: Path, name: str) -> np.ndarray:
    # The file is opened for each tensor, so that all its pages are never resident beside the model.
    with safe_open(path, "numpy") as file:
        return file.get_tensor(name)


def read_rows(path: Path, name: str, start: int, stop: int) -> np.ndarray:
    # Mapped pages count as resident until the file is closed, so it is opened for each block.
    with safe_open(path, "numpy") as file:
        return file.get_slice(name)[start:stop]


def stored_shape(tensor: Tensor, transposed: bool) -> tuple[int, ...]:
    """The shape that a file gives the tensor. A scalar is a vector of one there."""
    if isinstance(tensor, Copied):
        return tensor.shape
    shape = tuple(tensor.shape) or (1,)
    return shape[::-1] if transposed else shape


def bytes_of(tensor: Tensor, dtype: Dtype) -> int:
    """In a file. The tensor may be a shape."""
    if isinstance(tensor, Copied):
        return tensor.byte_count
    return math.prod(tensor.shape) * np.dtype(dtype).itemsize


def blocks_of(tensor: Tensor, transposed: bool) -> Iterator[np.ndarray]:
    """The tensor's rows in float32, in blocks. Every host must take them all, since all help to gather them."""
    assert not isinstance(tensor, Copied)
    if transposed:
        # Only GPT-2's matrices are, and the largest of them is 40 MB.
        yield np.concatenate(list(blocks_of(tensor, transposed=False))).T
        return
    if isinstance(tensor, Computed):
        rows = tensor.rows
    elif isinstance(tensor, Quantised) or (isinstance(tensor, jax.Array) and tensor.size > _FEW_NUMBERS):
        # JAX keeps the host's copy of a fetched array for as long as the array, so a weight is not fetched itself.
        rows = partial(_rows_of, tensor)
    else:
        yield np.atleast_1d(fetch(tensor)).astype(np.float32, copy=False)
        return

    count, *row_shape = tensor.shape
    rows_in_block = max(1, BLOCK_NUMBERS // math.prod(row_shape))
    for start in range(0, count, rows_in_block):
        yield fetch(rows(np.arange(start, min(start + rows_in_block, count), dtype=np.int32)))


_rows_of = jax.jit(rows_of, compiler_options=OPTIONS)


def write_tensors(
    folder: Path,
    tensors: Mapping[str, Tensor],
    shard_bytes: int = SHARD_BYTES,
    transposed: Container[str] = (),
    dtype: Dtype = "float32",
) -> None:
    """Writes one file, or shards and their index."""
    sizes = {name: bytes_of(tensor, dtype) for name, tensor in tensors.items()}
    shards = _split_into_shards(sizes, shard_bytes)
    if len(shards) == 1:
        write_file(folder / WEIGHTS, tensors, transposed, dtype)
        return

    weight_map = {}
    for number, names in enumerate(shards, 1):
        filename = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_file(folder / filename, {name: tensors[name] for name in names}, transposed, dtype)
        weight_map.update(dict.fromkeys(names, filename))
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
    on_first((folder / WEIGHTS_INDEX).write_text)(json.dumps(index, indent=2))


def _split_into_shards(sizes: Mapping[str, int], shard_bytes: int) -> list[list[str]]:
    """Groups the names in their order. A tensor larger than a shard gets one to itself."""
    shards: list[list[str]] = [[]]
    filled = 0
    for name, size in sizes.items():
        if shards[-1] and filled + size > shard_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += size
    return shards


def write_file(
    path: Path, tensors: Mapping[str, Tensor], transposed: Container[str] = (), dtype: Dtype = "float32"
) -> None:
    """Every host must call it, since all help to gather the tensors, but only the first writes."""
    # A reader that maps the file needs each tensor aligned for its type, so the widest types come first.
    tensors = dict(sorted(tensors.items(), key=lambda item: -_bytes_a_number(item[1], dtype)))
    on_first(path.write_bytes)(_header(tensors, transposed, dtype))
    for name, tensor in tensors.items():
        if isinstance(tensor, Copied):
            _append_copy(path, tensor)
            continue
        for block in blocks_of(tensor, name in transposed):
            _append(path, rounded_to(block, dtype, name))


def _bytes_a_number(tensor: Tensor, dtype: Dtype) -> int:
    return bytes_of(tensor, dtype) // max(1, math.prod(tensor.shape))


def _header(tensors: Mapping[str, Tensor], transposed: Container[str], dtype: Dtype) -> bytes:
    """All of a file before its numbers: the length of a JSON object, and that object, which says where each tensor is.

    The safetensors library cannot stream. It needs all of a file's tensors in memory before it writes the first.
    """
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, tensor in tensors.items():
        stop = start + bytes_of(tensor, dtype)
        shape = stored_shape(tensor, name in transposed)
        type_name = tensor.type_name if isinstance(tensor, Copied) else _NAMES_IN_HEADER[dtype]
        entries[name] = {"dtype": type_name, "shape": shape, "data_offsets": [start, stop]}
        start = stop
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # Readers that map the file need its numbers aligned.
    return len(text).to_bytes(8, "little") + text


def rounded_to(block: np.ndarray, dtype: Dtype, name: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        rounded = np.ascontiguousarray(block, dtype)
    if dtype == "float16":
        overflowed = block[np.isinf(rounded) & np.isfinite(block)]
        if overflowed.size:
            raise BurnishError(
                f"The export failed: {name} holds {overflowed[0]:g}, but float16 ends at 65504. "
                "Export in bfloat16, which is as small and has the range of float32."
            )
    return rounded


@on_first
def _append(path: Path, block: np.ndarray) -> None:
    with path.open("ab") as file:
        file.write(block.view(np.uint8).data)


@on_first
def _append_copy(path: Path, tensor: Copied) -> None:
    with path.open("ab") as file:
        file.writelines(tensor.chunks())
