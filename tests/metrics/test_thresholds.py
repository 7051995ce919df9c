import numpy as np
import pytest

from burnish.metrics.classes import ClassCounts
from burnish.metrics.thresholds import above, choose_thresholds, cross_fitted_decisions


def drawn(rows, shares, seed, separation=2.0):
    """The logits of a calibrated model, and the labels."""
    random = np.random.default_rng(seed)
    shares = np.array(shares)
    true = random.random((rows, len(shares))) < shares
    evidence = random.normal(size=true.shape) + separation * true
    return np.log(shares / (1 - shares)) + separation * evidence - separation**2 / 2, true


def macro_f1(chosen, true):
    return ClassCounts.of(chosen, true).macro_f1


def test_a_calibrated_label_with_many_rows_gets_half_of_its_best_f1():
    """That is the best threshold in theory."""
    logits, true = drawn(20_000, [0.3, 0.03], seed=0)
    for label, threshold in enumerate(choose_thresholds(logits, true)):
        f1 = macro_f1(above(logits[:, [label]], threshold), true[:, [label]])
        assert threshold == pytest.approx(f1 / 2, abs=0.05)


def test_a_label_with_no_rows_or_one_lucky_row_stays_with_the_others():
    logits, true = drawn(2000, [0.1] * 8, seed=0)
    logits[:, :2] = -7
    true[:, :2] = False
    logits[0, 1], true[0, 1] = -5, True  # Alone, it would ask for a threshold under 0.007.
    unseen, lucky, *others = choose_thresholds(logits, true)
    assert min(others) <= unseen <= max(others) and lucky == pytest.approx(unseen, abs=0.05)


def test_thresholds_stay_at_a_half_where_nothing_speaks_for_others():
    true = np.array([[True, False], [False, True]])
    assert choose_thresholds(np.where(true, 9.0, -4.0), true).tolist() == [0.5, 0.5]
    assert choose_thresholds(np.ones((2, 2)), np.zeros((2, 2), bool)).tolist() == [0.5, 0.5]
    assert cross_fitted_decisions(np.array([[0.1, -0.1]]), true[:1]).tolist() == [[True, False]]


def test_with_a_row_in_each_fold_cross_fitting_is_leaving_one_out():
    logits, true = drawn(10, [0.3] * 20, seed=1, separation=1.0)
    chosen = [choose_thresholds(np.delete(logits, row, 0), np.delete(true, row, 0)) for row in range(10)]
    decisions = cross_fitted_decisions(logits, true)
    np.testing.assert_array_equal(decisions, above(logits, np.array(chosen)))
    assert (decisions != above(logits, choose_thresholds(logits, true))).any()


def test_the_cross_fitted_score_is_that_of_new_rows_and_the_fitted_one_is_higher():
    shares = [0.03] * 100
    logits, true = drawn(1000, shares, seed=0)
    new_logits, new_true = drawn(5000, shares, seed=1)
    thresholds = choose_thresholds(logits, true)
    on_new_rows = macro_f1(above(new_logits, thresholds), new_true)
    cross_fitted = macro_f1(cross_fitted_decisions(logits, true), true)
    assert cross_fitted == pytest.approx(on_new_rows, abs=0.02)
    assert macro_f1(above(logits, thresholds), true) > cross_fitted + 0.015
    assert on_new_rows > macro_f1(new_logits > 0, new_true) + 0.05
