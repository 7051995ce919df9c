"""Composable ops from rows to batches, for models that are trained from Python."""

from burnish.data.pipeline.pipeline import Pipeline, mix
from burnish.data.pipeline.sources import read, train_vocabulary

__all__ = ["Pipeline", "mix", "read", "train_vocabulary"]
