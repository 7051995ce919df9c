"""Reading and writing safetensors weights, whole or sharded. Nothing else is ever read: pickles can run code."""

import json
from collections.abc import Container, Mapping
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from jaxtyping import ArrayLike
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from burnish.errors import BurnishError
from burnish.hub import WEIGHTS, WEIGHTS_INDEX, Checkpoint
from burnish.mesh.hosts import on_first
from burnish.mesh.layout import fetch

SHARD_BYTES = 2**31


def weight_files(checkpoint: Checkpoint) -> list[Path]:
    if whole := checkpoint.file(WEIGHTS):
        return [whole]
    shards = sorted(set(checkpoint.json(WEIGHTS_INDEX).get("weight_map", {}).values()))
    if not shards:
        raise BurnishError(
            f"{checkpoint.name} has no {WEIGHTS}. Burnish reads safetensors only, because pickled weights such as "
            "pytorch_model.bin can run code. Load the model in Transformers and call save_pretrained to convert it, "
            'or start from nothing with model.weights="random".'
        )
    paths = []
    for shard in shards:
        path = checkpoint.file(shard) if Path(shard).name == shard else None
        if path is None:
            raise BurnishError(f"{checkpoint.name}: {WEIGHTS_INDEX} names {shard}, which is not beside it.")
        paths.append(path)
    return paths


def list_tensors(checkpoint: Checkpoint) -> dict[str, Path]:
    """The file that holds each tensor."""
    homes = {}
    for path in weight_files(checkpoint):
        try:
            with safe_open(path, "numpy") as file:
                homes.update(dict.fromkeys(file.keys(), path))
        except SafetensorError as error:
            raise BurnishError(f"{path} is damaged or cut short ({error}). Fetch or save it again.") from None
    return homes


def read_tensor(path: Path, name: str) -> np.ndarray:
    # Opened for each tensor, so that the pages of the whole file are never resident beside the model.
    with safe_open(path, "numpy") as file:
        return file.get_tensor(name)


def write_tensors(
    folder: Path, tensors: Mapping[str, ArrayLike], shard_bytes: int = SHARD_BYTES, transposed: Container[str] = ()
) -> None:
    """Only one file's tensors leave their devices at a time."""
    sizes = {name: np.size(tensor) * 4 for name, tensor in tensors.items()}
    shards: list[list[str]] = [[]]
    for name, size in sizes.items():
        if shards[-1] and sum(sizes[other] for other in shards[-1]) + size > shard_bytes:
            shards.append([])
        shards[-1].append(name)
    homes = {}
    for number, shard in enumerate(shards, 1):
        filename = WEIGHTS if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_file(folder / filename, {name: tensors[name] for name in shard}, transposed)
        homes.update(dict.fromkeys(shard, filename))
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": homes}
        on_first((folder / WEIGHTS_INDEX).write_text)(json.dumps(index, indent=2))


def write_file(path: Path, tensors: Mapping[str, ArrayLike], transposed: Container[str] = ()) -> None:
    fetched = ((name, fetch(tensor)) for name, tensor in tensors.items())
    # safetensors writes an array's buffer as it lies, which scrambles one that is not contiguous.
    _save(path, {name: np.ascontiguousarray(a.T if name in transposed else a, np.float32) for name, a in fetched})


@on_first
def _save(path: Path, arrays: dict[str, np.ndarray]) -> None:
    try:
        save_file(arrays, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # It is written private, whatever the umask.
