import jax
import numpy as np
import pytest

from burnish.errors import BurnishError
from burnish.losses import length_mask, roll
from tests.golden import array, cases

CASES = cases("varlength_roll")
REFUSED = {
    "too_few_shifts": "one shift for each of 3",
    "too_many_shifts": "one shift for each of 3",
    "rank3_axis0": "axis",
}


def rolled(name, function=roll):
    case = CASES[name]
    return function(array(case["inputs"]["input"]), array(case["inputs"]["shift"]), case["options"]["axis"])


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "wart" not in case and name not in REFUSED])
def test_roll_matches_texar(name):
    compiled = jax.jit(roll, static_argnums=2)
    np.testing.assert_array_equal(rolled(name, compiled), array(CASES[name]["expected"]), strict=True)


@pytest.mark.parametrize("name", REFUSED)
def test_roll_refuses_a_wrong_count_of_shifts_and_the_axis_of_rows(name):
    with pytest.raises(BurnishError, match=REFUSED[name]):
        rolled(name)


def test_roll_takes_axis_minus_one_for_the_last():
    inputs = CASES["rank3_axis_minus1"]["inputs"]
    right = [np.roll(row, shift, -1) for row, shift in zip(inputs["input"], inputs["shift"], strict=True)]
    np.testing.assert_array_equal(rolled("rank3_axis_minus1"), right)


def test_length_mask_takes_empty_and_overlong_rows():
    assert length_mask([3, 0, 9], 5).astype(int).tolist() == [[1, 1, 1, 0, 0], [0] * 5, [1] * 5]
