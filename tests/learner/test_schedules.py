import numpy as np
import pytest
from pydantic import ValidationError

from burnish.errors import BurnishError
from burnish.learner import OptimizerSettings, build_schedule
from burnish.learner.schedules import FACTORS, SCHEMES
from tests.golden import cases

CASES = cases("schedules")


def golden_rates(name):
    options = {key.removeprefix("learning_rate_"): value for key, value in CASES[name]["options"].items()}
    schedule = options["schedule"]
    rate = options.get("constant", 1.0) if "constant" in schedule else 1.0
    if schedule == "legacy":
        # The original scales the rate by the optimizer's name. Here the user does.
        rate = options["learning_rate"] * (0.002 if options["optimizer"] == "adam" else 1)
    settings = OptimizerSettings(
        schedule=schedule,
        learning_rate=rate,
        warmup_steps=options.get("warmup_steps", 100),
        decay_steps=options.get("decay_steps", 5000),
        decay_rate=options.get("decay_rate", 1.0),
        staircase=options.get("decay_staircase", False),
        decay_scheme=options.get("decay_scheme", "none"),
        cycle_steps=options.get("cosine_cycle_steps"),
        boundaries=options.get("boundaries", []),
        multiples=options.get("multiples", []),
        min_learning_rate=options.get("minimum", 0.0),
    )
    rates = build_schedule(
        settings,
        options.get("train_steps", 250000),
        hidden_size=options.get("hidden_size", 64),
        calls_per_update=options.get("optimizer_multistep_accumulate_steps", 1),
    )
    return [float(rates(step)) for step in CASES[name]["inputs"]["steps"]]


def rates_of(steps, **keys):
    schedule = build_schedule(OptimizerSettings(learning_rate=1.0, **keys), steps, hidden_size=16)
    return [float(schedule(step)) for step in range(steps)]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "wart" not in case])
def test_rates_equal_those_of_tensor2tensor(name):
    expected = CASES[name]["expected"]
    if isinstance(expected, dict):
        with pytest.raises((BurnishError, ValidationError)):
            golden_rates(name)
    else:
        np.testing.assert_allclose(golden_rates(name), expected, rtol=1e-5, atol=1e-7 if "cos" in name else 0)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("single_cycle_cos_decay_past_end", [0, 0, 0, 0]),
        ("minimum_is_ignored", [3e-5, 0.0013975425, 3e-5]),
        ("legacy_cyclelinear10x", [0.01, 3.3, 1.8, 0.3]),
    ],
)
def test_the_faults_of_the_original_are_mended(name, expected):
    np.testing.assert_allclose(golden_rates(name), expected, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"schedule": "decay_every"}, [1, 1, 0.5, 0.5, 0.25, 0.25]),
        ({"schedule": "two_constants", "switch_step": 2}, [1, 1, 0.1, 0.1, 0.1, 0.1]),
        ({"schedule": "cosine_decay", "warmup_steps": 1, "cycle_steps": 2}, [1, 1, 0.5, 1, 0.5, 1]),
        ({"schedule": "constant", "replicas": 4}, [0.5] * 6),
    ],
)
def test_cases_worked_on_paper(keys, expected):
    np.testing.assert_allclose(rates_of(6, **keys), expected, atol=1e-6)


def test_the_default_schedule_fits_the_run():
    assert rates_of(1) == [1]
    np.testing.assert_allclose(rates_of(4), [1, 0.75, 0.5, 0.25])
    np.testing.assert_allclose(rates_of(20), [0, 0.5, *np.arange(18, 0, -1) / 18], rtol=1e-6)


def test_every_factor_gives_a_usable_rate_without_a_warmup():
    choices = [{"schedule": name} for name in FACTORS] + [{"schedule": "legacy", "decay_scheme": s} for s in SCHEMES]
    for keys in choices:
        assert all(0 < rate < np.inf for rate in rates_of(3, **keys)), keys


def test_a_factor_that_needs_the_hidden_size_says_so():
    with pytest.raises(BurnishError, match="needs the hidden size"):
        build_schedule(OptimizerSettings(schedule="rsqrt_hidden_size"), 10)
