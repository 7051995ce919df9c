"""Burnish fine-tunes sequence models from labels or from rewards, on JAX.

Public names load on first use, so that `import burnish` does not import JAX.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "BurnishError": "burnish.errors",
    "Callback": "burnish.training.events",
    "Event": "burnish.training.events",
    "Objective": "burnish.recipe.objective",
    "Progress": "burnish.recipe.notebook",
    "Trainer": "burnish.recipe.trainer",
    "export": "burnish.recipe.verbs",
    "plan": "burnish.recipe.verbs",
    "load_weights": "burnish.recipe.own_weights",
    "report": "burnish.recipe.verbs",
    "train": "burnish.recipe.verbs",
    "evaluate": "burnish.recipe.verbs",
    "predict": "burnish.recipe.verbs",
}
_MODULES = ("data", "learner", "losses", "nn")

__all__ = sorted([*_HOMES, *_MODULES])


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"burnish.{name}")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'burnish' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
