import jax
import numpy as np
import pytest

from burnish.errors import BurnishError
from burnish.losses import Weighted, cross_entropy, entropy, reduce, sigmoid_cross_entropy, squared_error


@pytest.mark.parametrize(
    ("predictions", "targets"), [([[1], [2], [3]], [1, 2, 3]), ([1, 2, 3], [[1], [2], [3]]), ([[2]], [2])]
)
def test_a_column_meets_a_vector_row_by_row(predictions, targets):
    loss = squared_error(predictions, targets)
    assert (loss.total, loss.weight) == (0, len(targets))


def test_whole_number_targets_do_not_round_the_predictions():
    assert squared_error([[1.5], [2.0], [3.0]], [1, 2, 3]).total == 0.25


def test_a_label_past_the_last_class_is_nan_in_compiled_code():
    assert np.isnan(jax.jit(cross_entropy)(np.zeros((1, 3)), np.array([3])).mean)


def test_sigmoid_loss_ignores_negative_labels_and_takes_extreme_logits():
    loss = sigmoid_cross_entropy([1000.0, 1000.0, np.nan], [1, 0, -100])
    assert (loss.total, loss.weight) == (1000, 2)


def test_an_impossible_class_adds_no_entropy_and_no_nan():
    value, gradient = jax.jit(jax.value_and_grad(lambda logits: entropy(logits).mean))(np.array([[0, 0, -np.inf]]))
    assert value == pytest.approx(np.log(2))
    np.testing.assert_allclose(gradient, 0, atol=1e-7)


def test_parts_add_up_to_the_mean_of_the_whole_and_not_a_mean_of_means():
    assert (Weighted.where([1, 0, 0], [8, 0, 0]) + Weighted.where([1, 1, 1], [0, 0, 0])).mean == 2


def test_row_weights_stay_with_rows_when_rows_equal_columns():
    assert reduce([[1, 2], [3, 4]], weights=[1, 0]).total == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: squared_error(np.zeros((3, 2)), np.zeros(2)), r"\(3, 2\) do not match targets of shape \(2,\)"),
        (lambda: cross_entropy(np.zeros((3, 2)), np.zeros(3)), "whole-number labels"),
        (lambda: cross_entropy(np.zeros((3, 2)), [0, 1]), r"labels of shape \(3,\)"),
        (lambda: reduce(np.zeros((3, 2)), lengths=[1, 1]), "one length a row"),
        (lambda: reduce(np.zeros((3, 2)), weights=[1, 1]), "leading axes"),
        (lambda: reduce(np.zeros((3, 2)), reduction="mean"), "not 'mean'"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(call, message):
    with pytest.raises(BurnishError, match=message):
        call()
