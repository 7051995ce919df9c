import math

import numpy as np
import pytest

from burnish.data.mixing import check_mix, choose, probabilities
from burnish.data.settings import MixSettings, ShareSettings
from burnish.errors import BurnishError


def test_constant_weights_are_followed_and_a_zero_weight_is_never_drawn():
    shares = [ShareSettings(weight=weight) for weight in (0, 3, 1, 0)]
    counts = np.bincount([choose(MixSettings(), shares, 0, step) for step in range(4000)], minlength=4)
    assert counts[0] == counts[3] == 0
    assert counts[1] / 4000 == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize(("mix", "first"), [("exponential", 1 + 2 / math.e), ("sigmoid", 1 + 5 / math.e)])
def test_scheduled_weights_move_to_their_final_values(mix, first):
    shares = [ShareSettings(weight=3, final_weight=1), ShareSettings(weight=0.5, final_weight=1)]
    second = 1 - 0.5 / math.e if mix == "exponential" else 1
    settings = MixSettings(mix=mix, mix_rate=0.1)
    assert probabilities(settings, shares, 10)[0] == pytest.approx(first / (first + second))
    assert probabilities(settings, shares, 10**6) == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize(
    ("mix", "order"), [("round-robin", [0, 1, 2, 0, 1, 2, 0]), ("sequential", [0, 0, 1, 2, 2, 2, 2])]
)
def test_ordered_mixes_are_functions_of_the_step(mix, order):
    shares = [ShareSettings(steps=2), ShareSettings(steps=1), ShareSettings(steps=1)]
    assert [choose(MixSettings(mix=mix), shares, 5, step) for step in reversed(range(7))] == order[::-1]


@pytest.mark.parametrize("mix", ["sequential", "exponential"])
def test_a_mix_that_lacks_its_numbers_is_refused(mix):
    with pytest.raises(BurnishError, match=mix):
        check_mix(MixSettings(mix=mix), [ShareSettings(), ShareSettings()])
