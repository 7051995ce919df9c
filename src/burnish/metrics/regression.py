"""Scores of predicted numbers. With several targets, each is the mean over them."""

import numpy as np
from jaxtyping import Float

Values = Float[np.ndarray, "row target"]


def mean_squared_error(predicted: Values, true: Values) -> float:
    return float(np.mean(np.square(predicted.astype(np.float64) - true)))


def spearman(predicted: Values, true: Values) -> float:
    """The correlation of ranks, with ties sharing theirs. A constant correlates with nothing, and scores 0."""
    from scipy.stats import spearmanr  # Slow to import.

    pairs = zip(predicted.T, true.T, strict=True)
    return float(np.mean([spearmanr(*pair).statistic if all(map(np.ptp, pair)) else 0.0 for pair in pairs]))
