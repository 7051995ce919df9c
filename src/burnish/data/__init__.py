"""From a user's file to batches: pipelines for Python users, and beneath them what recipes read and pack with.

Public names load on first use, so that reading a file does not import JAX.
"""

from typing import TYPE_CHECKING

from burnish.lazy import on_first_use

if TYPE_CHECKING:
    from burnish.data.pipeline import Pipeline, mix, read, train_vocabulary
    from burnish.data.vocabulary import Vocabulary
else:
    __getattr__, __dir__ = on_first_use(
        __name__,
        {
            "burnish.data.pipeline": ["Pipeline", "mix", "read", "train_vocabulary"],
            "burnish.data.vocabulary": ["Vocabulary"],
        },
    )

__all__ = ["Pipeline", "Vocabulary", "mix", "read", "train_vocabulary"]
