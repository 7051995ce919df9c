import numpy as np
import pytest

from burnish.metrics.classes import ClassCounts, commonest_counts


def test_scores_worked_on_paper():
    counts = ClassCounts()
    for predicted, true in [({0}, {0}), ({0}, {0, 1}), ({0, 5}, {1}), ({1}, {1}), (set(), set())]:
        counts.add(predicted, true)
    # Class 0 has precision 2/3 and recall 1; class 1 has 1 and 1/3; class 5 is only ever wrong.
    assert counts.macro_f1 == pytest.approx((4 / 5 + 1 / 2 + 0) / 3)
    assert (counts.accuracy, counts.micro_f1) == pytest.approx((3 / 5, 3 / 5))


def test_the_commonest_answer_is_a_whole_list_and_not_the_commonest_label():
    counts = commonest_counts(np.array([[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 1, 0], [1, 0, 0, 1]]))
    assert (counts.accuracy, counts.macro_f1) == pytest.approx((2 / 5, (4 / 7) / 4))
