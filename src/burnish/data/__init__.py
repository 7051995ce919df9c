"""From a user's file to batches: pipelines for Python users, and beneath them what recipes read and pack with.

Public names load on first use, so that reading a file does not import JAX.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "Pipeline": "burnish.data.pipeline",
    "Vocabulary": "burnish.data.vocabulary",
    "mix": "burnish.data.pipeline",
    "read": "burnish.data.pipeline",
    "train_vocabulary": "burnish.data.pipeline",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'burnish.data' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
