import numpy as np
import pytest

from burnish.metrics.regression import mean_squared_error, spearman


def test_scores_worked_on_paper_with_a_tie_and_a_constant_target():
    predicted, true = np.array([[1.0, 1], [2, 2], [9, 3]]), np.array([[1.0, 2], [1, 2], [5, 2]])
    assert mean_squared_error(predicted, true) == pytest.approx((0 + 1 + 16 + 1 + 0 + 1) / 6)
    assert spearman(predicted, true) == pytest.approx((3**0.5 / 2 + 0) / 2)
