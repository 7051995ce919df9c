"""What every loss promises about masks, weights and its arguments."""

import jax
import numpy as np
import pytest

from burnish import losses

RANDOM = np.random.default_rng(0)
LOGITS, OTHER = RANDOM.normal(size=(2, 3, 4, 5)).astype(np.float32)
SHARES = RANDOM.dirichlet(np.ones(5), (3, 4)).astype(np.float32)
LENGTHS = np.array([4, 2, 0])
REAL = np.arange(4)[None, :] < LENGTHS[:, None]

ARGUMENTS = {
    losses.cross_entropy: (LOGITS, RANDOM.integers(5, size=(3, 4))),
    losses.soft_cross_entropy: (LOGITS, SHARES),
    losses.sigmoid_cross_entropy: (LOGITS, SHARES),
    losses.entropy: (LOGITS,),
    losses.squared_error: (LOGITS, OTHER),
    losses.kl_divergence: (LOGITS, OTHER),
    losses.policy_gradient: (LOGITS[..., 0], OTHER[..., 0]),
    losses.reduce: (LOGITS,),
}


@pytest.fixture(scope="module", params=ARGUMENTS, ids=lambda loss: loss.__name__)
def loss(request):
    return request.param


@pytest.fixture(scope="module")
def differentiated(loss):
    """(arguments, lengths, weights) -> the mean, and its gradient for each argument that holds floats."""

    @jax.jit
    def run(arguments, lengths, weights):
        def mean(arguments):
            return loss(*arguments, lengths=lengths, weights=weights).mean

        value, gradients = jax.value_and_grad(mean, allow_int=True)(arguments)
        return value, [each for each in gradients if each.dtype == np.float32]

    return run


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_what_is_masked_reaches_neither_loss_nor_gradient(loss, differentiated, poison):
    poisoned = tuple(each.copy() for each in ARGUMENTS[loss])
    for each in poisoned:
        each[~REAL] = poison if each.dtype.kind == "f" else 99
    ones = np.ones((3, 4), np.float32)
    clean, clean_gradients = differentiated(ARGUMENTS[loss], LENGTHS, ones)
    assert np.isfinite(clean) and np.any(clean_gradients[0][REAL]) and not np.any(clean_gradients[0][~REAL])
    for lengths, weights in ((LENGTHS, ones), (np.full(3, 4), ones * REAL)):
        value, gradients = differentiated(poisoned, lengths, weights)
        assert value == clean
        np.testing.assert_allclose(gradients, clean_gradients, rtol=0, equal_nan=False)


def test_no_target_gives_zero_loss_and_zero_gradient(loss, differentiated):
    value, gradients = differentiated(ARGUMENTS[loss], np.zeros(3, int), np.ones((3, 4), np.float32))
    assert value == 0
    assert not np.any(gradients)


def test_a_weight_for_each_row_scales_that_row(loss):
    weights = np.array([2.0, 0.5, 1.0])
    rows = loss(*ARGUMENTS[loss], lengths=LENGTHS, reduction="sequence")
    whole = loss(*ARGUMENTS[loss], lengths=LENGTHS, weights=weights)
    assert whole.mean == pytest.approx(np.dot(weights, rows.total) / np.dot(weights, rows.weight), rel=1e-5)


def test_a_loss_leaves_its_arguments_as_they_were(loss):
    given = [*(each.copy() for each in ARGUMENTS[loss]), LENGTHS.copy(), np.array([2.0, 0.0, 1.0])]
    if loss is losses.cross_entropy:
        given[1][0, 0] = -100
    before = [each.copy() for each in given]
    loss(*given[:-2], lengths=given[-2], weights=given[-1])
    np.testing.assert_equal(given, before)


@pytest.mark.parametrize("function", [losses.roll, losses.discounted_returns])
def test_rolls_and_returns_leave_their_arguments_as_they_were(function):
    given = [LOGITS[..., 0].copy(), LENGTHS.copy()]
    function(*given)
    np.testing.assert_equal(given, [LOGITS[..., 0], LENGTHS])
