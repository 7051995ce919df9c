from decimal import Decimal

import numpy as np
import pytest

from burnish.rl.metric_reward import MetricReward, final_number
from burnish.rl.rewards import Completions


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("So 3 + 4 = 7.\n#### 1,234,000", "1234000"),
        ("It costs $1,250.50.", "1250.5"),
        ("from 5 to -3", "-3"),
        ("a loss of −$40", "-40"),
        ("pages 10-12", "12"),
        ("the digits 1,2,34", "34"),
        ("about .5", "0.5"),
        ("no number", None),
    ],
)
def test_the_final_number_is_read_by_value(text, number):
    assert final_number(text) == (number and Decimal(number))


@pytest.mark.parametrize(
    ("metric", "pattern", "expected"),
    [
        ("final-number", None, [1, 0, 0]),
        ("exact_match", None, [0, 1, 0]),
        ("rougeL", None, [0.5, 1, 0.5]),
        ("regex", r"\d$", [1, 0, 1]),
        ("length", None, [0.25, 0.5, 1]),
    ],
)
def test_metrics_on_paper(metric, pattern, expected):
    texts, references = ["got 18.0", "none", "it is 7"], [["no", "18"], ["none"], ["it was 8 or is"]]
    completions = Completions([""] * 3, texts, [], references, ids=[np.zeros(size) for size in (2, 4, 8)])
    assert MetricReward(metric, pattern, 8)(completions).values == pytest.approx(expected)
