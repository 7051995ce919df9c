"""Choosing, for each label of a multi-label classifier, the probability above which it applies.

A rare label seldom reaches 0.5, even where the model ranks its rows first, so its best F1 lies at a lower threshold.
But the best threshold for a handful of rows is mostly luck. So a label's threshold t maximises

    n * F1(t) + 5 * macro F1(t) - 0.1 * |logit(t)|

where n rows have the label, and macro F1(t) is that of giving t to every label. A common label follows its own F1, and
one that no row has gets the threshold that suits all labels together. The last term keeps t near 0.5 where little is
gained by leaving it.

Throughout, `logits` and `true` have the shape [row, label].
"""

import numpy as np

from burnish.noise import fold

USUAL_THRESHOLD = 0.5

# Even steps in the logit, from 0.0025 to 0.9975. They are rounded here, so that what is stored is what was scored.
_CANDIDATES = np.round(1 / (1 + np.exp(-np.arange(-60, 61) / 10)), 4)
# As how many of a label's own rows the F1 of all labels counts.
_SHARED_ROWS = 5
_COST_OF_A_LOGIT = 0.1
# A row within about so many logits of a threshold counts in part on each side, so that no single row decides.
_SOFTNESS = 0.2
# Logits are counted in bins around these values, so that the work does not grow with rows times candidates.
_BIN_CENTRES = np.arange(-160, 161) / 20
_FOLDS = 10


def above(logits: np.ndarray, thresholds: np.ndarray | float) -> np.ndarray:
    """Whether the sigmoid of each logit is above its label's threshold."""
    return logits > _logit(thresholds)


def choose_thresholds(logits: np.ndarray, true: np.ndarray) -> np.ndarray:
    return _best_thresholds(_histograms(logits, true))


def cross_fitted_decisions(logits: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Which labels apply to each row, by thresholds that were chosen without it, as they are for a new row."""
    # Dealing in a hashed order keeps a file whose labels come in a cycle from having one label in one fold.
    order = np.argsort(fold(0, "folds", np.arange(len(logits))), kind="stable")
    of_all_rows = _histograms(logits, true)
    decisions = np.zeros(logits.shape, bool)
    for start in range(_FOLDS):
        rows = order[start::_FOLDS]
        of_other_rows = of_all_rows - _histograms(logits[rows], true[rows])
        decisions[rows] = above(logits[rows], _best_thresholds(of_other_rows))
    return decisions


def _histograms(logits: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Counts of rows, as [whether the row has the label, label, bin of its logit]."""
    edges = (_BIN_CENTRES[:-1] + _BIN_CENTRES[1:]) / 2
    label_count = logits.shape[1]
    counts = np.zeros((2, label_count, len(_BIN_CENTRES)))
    for label in range(label_count):
        bins = np.searchsorted(edges, logits[:, label])
        has_label = true[:, label]
        counts[0, label] = np.bincount(bins[~has_label], minlength=len(_BIN_CENTRES))
        counts[1, label] = np.bincount(bins[has_label], minlength=len(_BIN_CENTRES))
    return counts


def _best_thresholds(histograms: np.ndarray) -> np.ndarray:
    negatives, positives = histograms
    support = positives.sum(axis=1, keepdims=True)
    is_seen = support[:, 0] > 0
    if not is_seen.any():
        return np.full(len(support), USUAL_THRESHOLD)

    cutoffs = _logit(_CANDIDATES)
    share_above = 1 / (1 + np.exp((cutoffs - _BIN_CENTRES[:, None]) / _SOFTNESS))  # [bin, candidate]
    true_positives = positives @ share_above
    predicted = true_positives + negatives @ share_above
    f1 = 2 * true_positives / (predicted + support)
    macro_f1 = f1[is_seen].mean(axis=0)

    merit = support * f1 + _SHARED_ROWS * macro_f1 - _COST_OF_A_LOGIT * np.abs(cutoffs)
    return _CANDIDATES[merit.argmax(axis=1)]


def _logit(probabilities: np.ndarray | float) -> np.ndarray:
    with np.errstate(divide="ignore"):  # A threshold of 0 always applies, and one of 1 never does.
        return np.log(probabilities) - np.log(1 - probabilities)
