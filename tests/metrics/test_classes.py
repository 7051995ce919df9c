import pytest

from burnish.metrics.classes import ClassCounts


def test_scores_worked_on_paper():
    counts = ClassCounts()
    for predicted, true in [({0}, {0}), ({0}, {0, 1}), ({0, 5}, {1}), ({1}, {1}), (set(), set())]:
        counts.add(predicted, true)
    # Class 0 has precision 2/3 and recall 1; class 1 has 1 and 1/3; class 5 is only ever wrong.
    assert counts.macro_f1 == pytest.approx((4 / 5 + 1 / 2 + 0) / 3)
    assert (counts.accuracy, counts.micro_f1) == pytest.approx((3 / 5, 3 / 5))
