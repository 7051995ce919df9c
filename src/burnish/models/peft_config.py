"""Opening a PEFT adapter: its config, which must be plain LoRA, and the base that it goes onto.

The tensors in its file, and not `target_modules`, say which layers it changes. `peft_tensors.py` reads those.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from burnish.errors import BurnishError, brief
from burnish.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, WEIGHTS, WEIGHTS_INDEX, Checkpoint, open_checkpoint
from burnish.models.family import LABEL_THRESHOLDS
from burnish.models.lora import Factors
from burnish.models.tensors import read_tensor

# The keys that are followed, each with the types of its values.
_FOLLOWED: dict[str, Any] = {
    "base_model_name_or_path": str,
    "revision": str,
    "r": int,
    "lora_alpha": int | float,
    "lora_dropout": int | float,
    "use_rslora": bool,
    "rank_pattern": dict,
    "alpha_pattern": dict,
    "modules_to_save": list,
    "trainable_token_indices": list | dict,
    "ensure_weight_tying": bool,
}
# The tensors show what these chose, or they do not change what a trained adapter computes.
_WITHOUT_EFFECT = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("modules_to_tie", "target_modules_to_tie", "task_type", "auto_mapping", "inference_mode", "peft_version"),
    *("megatron_core", "qalora_group_size", "runtime_config", "eva_config"),
}
# Any other key must be unset, or have one of these values. Other initialisations, such as PiSSA, change the base.
_IMPLEMENTED = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
_PEFT_DEFAULT_RANK = 8
_PEFT_DEFAULT_ALPHA = 8


@dataclass(frozen=True)
class PeftAdapter:
    checkpoint: Checkpoint
    entries: Mapping[str, Any]
    """Those of its config that are not null."""
    base: Checkpoint

    @property
    def rank(self) -> int:
        return self.entries.get("r", _PEFT_DEFAULT_RANK)

    @property
    def alpha(self) -> float:
        return self.entries.get("lora_alpha", _PEFT_DEFAULT_ALPHA)

    @property
    def dropout(self) -> float:
        return float(self.entries.get("lora_dropout", 0.0))

    @property
    def base_name(self) -> str:
        """A name that finds the base from any working folder, in PEFT too, which knows nothing of run folders."""
        return self.base.name if self.base.commit else str(self.base.folder.absolute())

    @property
    def model_config(self) -> dict[str, Any]:
        """Its own config.json, which may hold labels, or else its base's. The type of the weights is the base's."""
        # The base's thresholds were chosen for its own weights.
        of_base = {key: value for key, value in self.base.json(CONFIG).items() if key != LABEL_THRESHOLDS}
        types = ("dtype", "torch_dtype")
        own = {key: value for key, value in (self.checkpoint.json(CONFIG) or of_base).items() if key not in types}
        return own | {key: of_base[key] for key in types if key in of_base}

    def checkpoint_with(self, filenames: Iterable[str]) -> Checkpoint:
        """Its own if it has any of these files, and otherwise its base."""
        if any(self.checkpoint.file(filename) for filename in filenames):
            return replace(self.checkpoint, base=self.base)
        return self.base

    def factors_of(self, module: str) -> Factors:
        rank = self._by_pattern("rank_pattern", module, self.rank)
        alpha = self._by_pattern("alpha_pattern", module, self.alpha)
        if rank < 1:
            raise BurnishError(f"{self.checkpoint.name}: {ADAPTER_CONFIG} gives {module} the rank {rank}.")
        return Factors(rank, alpha / (rank**0.5 if self.entries.get("use_rslora") else rank))

    def _by_pattern(self, key: str, module: str, default: Any) -> Any:
        """As in PEFT, the first pattern that matches the end of the name decides."""
        for pattern, value in self.entries.get(key, {}).items():
            try:
                matches = re.fullmatch(rf"(.*\.)?({pattern})", module)
            except re.error as error:
                raise BurnishError(f'{self.checkpoint.name}: "{pattern}" in {key} is no pattern: {error}.') from None
            if matches:
                return value
        return default

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of each tensor, by its name in the file."""
        try:
            with safe_open(self._path, "numpy") as file:
                return {name: tuple(file.get_slice(name).get_shape()) for name in list(file.keys())}
        except SafetensorError as error:
            raise BurnishError(f"{self._path} is damaged or cut short ({error}). Fetch or save it again.") from None

    def read(self, name: str) -> np.ndarray:
        return read_tensor(self._path, name)

    @property
    def _path(self) -> Path:
        path = self.checkpoint.file(ADAPTER_WEIGHTS)
        if path is None:
            raise BurnishError(
                f"{self.checkpoint.name} has an {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS}. Burnish reads safetensors "
                "only, because pickled weights can run code. Load it in PEFT and call save_pretrained to convert it."
            )
        return path


def open_adapter(checkpoint: Checkpoint, base: str | None, base_revision: str | None) -> PeftAdapter | None:
    """The adapter that a checkpoint is, or None. `base` and `base_revision` replace those that it names."""
    if not checkpoint.rare_file(ADAPTER_CONFIG):
        if base is not None or base_revision is not None:
            raise BurnishError(
                f"{checkpoint.name} has no {ADAPTER_CONFIG}, and only an adapter has a base. "
                "Unset model.base and model.base_revision."
            )
        return None
    entries = {key: value for key, value in checkpoint.json(ADAPTER_CONFIG).items() if value is not None}
    _check_entries(checkpoint.name, entries)

    if base is None:
        if _has_weights(checkpoint):  # Transformers too puts an adapter onto the weights beside it.
            return PeftAdapter(checkpoint, entries, checkpoint)
        base = entries.get("base_model_name_or_path")
    if not base:
        raise BurnishError(f"The adapter {checkpoint.name} does not name its base. Name it with model.base=NAME.")
    if base_revision is None and base == entries.get("base_model_name_or_path"):
        base_revision = entries.get("revision")
    return PeftAdapter(checkpoint, entries, _open_base(checkpoint.name, base, base_revision))


def _open_base(adapter_name: str, name: str, revision: str | None) -> Checkpoint:
    is_folder = Path(name).expanduser().is_dir()  # A local copy of a base has no revisions.
    try:
        base = open_checkpoint(name, None if is_folder else revision)
        if base.rare_file(ADAPTER_CONFIG) and not _has_weights(base):
            raise BurnishError(f"{name} is itself an adapter.")
    except BurnishError as error:
        raise BurnishError(
            f"The adapter {adapter_name} needs its base, {name}. {error} Point at the base with model.base=NAME."
        ) from None
    return base


def _has_weights(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.file(CONFIG) and (checkpoint.file(WEIGHTS_INDEX) or checkpoint.file(WEIGHTS)))


def _check_entries(name: str, entries: Mapping[str, Any]) -> None:
    # The type comes first, since each other kind of adapter has keys of its own.
    for key, value in {"peft_type": "unset", **entries}.items():
        if key in _FOLLOWED:
            if not isinstance(value, _FOLLOWED[key]):
                raise BurnishError(f"{name}: {key} in {ADAPTER_CONFIG} is {brief(value)}, which is of the wrong type.")
        elif value and key not in _WITHOUT_EFFECT and value not in _IMPLEMENTED.get(key, ()):
            raise BurnishError(
                f"{name}: {ADAPTER_CONFIG} sets {key} to {brief(value)}, which Burnish does not implement. "
                "Merge the adapter with PEFT's merge_and_unload, and name the merged model."
            )
