"""Texar's losses. Each setting of its reduction flags is some arithmetic on a total and a weight."""

import numpy as np
import pytest

from burnish import losses
from tests.golden import array, assert_close, cases

CASES = cases("sequence_losses")

FUNCTIONS = {
    "sequence_sparse_softmax_cross_entropy": losses.cross_entropy,
    "sequence_softmax_cross_entropy": losses.soft_cross_entropy,
    "sequence_sigmoid_cross_entropy": losses.sigmoid_cross_entropy,
    "sequence_entropy_with_logits": losses.entropy,
    "pg_loss_with_log_probs": losses.policy_gradient,
    "pg_loss_with_logits": lambda logits, actions, advantages, **rest: losses.policy_gradient(
        -losses.cross_entropy(logits, actions, reduction="none").total, advantages, **rest
    ),
    "reduce_with_weights": losses.reduce,
}


def loss_of(name, reduction):
    case = CASES[name]
    inputs = {key: array(value) for key, value in case["inputs"].items()}
    given = [
        inputs[key] for key in ("tensor", "log_probs", "logits", "labels", "actions", "advantages") if key in inputs
    ]
    if case["options"].get("time_major"):
        given = [each.swapaxes(0, 1) for each in given]
    return FUNCTIONS[case["options"]["fn"]](
        *given, lengths=inputs.get("sequence_length"), weights=inputs.get("weights"), reduction=reduction
    )


def expected(name):
    return array(CASES[name]["expected"])


def total(name):
    return loss_of(name, "token").total


def row_totals(name):
    return loss_of(name, "sequence").total


def row_means(name):
    return loss_of(name, "sequence").mean


def tokens(name):
    return loss_of(name, "none").total


def mean_row_total(name):
    return row_totals(name).mean()


def mean_row_mean(name):
    return row_means(name).mean()


def positives_and_negatives(name):
    positive, negative = (array(CASES[name]["inputs"][key]) for key in ("pos_logits", "neg_logits"))
    parts = [
        losses.sigmoid_cross_entropy(positive, np.ones(len(positive))).mean,
        losses.sigmoid_cross_entropy(negative, np.zeros(len(negative))).mean,
    ]
    return [sum(parts), *parts]


READINGS = {
    "xent_default": mean_row_total,
    "xent_mean_time_mean_batch": mean_row_mean,
    "xent_sum_time_sum_batch": total,
    "xent_per_sequence_sum": row_totals,
    "xent_per_sequence_mean": row_means,
    "xent_per_token": tokens,
    "xent_per_position_batch_mean": lambda name: tokens(name).mean(0),
    "xent_time_major_per_token": lambda name: tokens(name).T,
    "xent_empty_row_default": mean_row_total,
    "xent_extreme_logits": tokens,
    "soft_label_xent_default": mean_row_total,
    "sigmoid_xent_rank3_default": lambda name: tokens(name).mean(2).sum(1).mean(),
    "sigmoid_xent_rank2_default": mean_row_total,
    "binary_sigmoid_pos_neg": positives_and_negatives,
    "entropy_default": mean_row_total,
    "entropy_per_sequence_mean": row_means,
    "pg_logits_batched_default": mean_row_total,
    "pg_logits_batched_mean_time": mean_row_mean,
    "pg_log_probs_single_trajectory": total,
    "weights_default": mean_row_total,
    "weights_per_row_mean": row_means,
    "weights_none_mean": mean_row_mean,
    "weights_rank1": mean_row_total,
}

# How to read each wrong case, and what it should have given.
CORRECTIONS = {
    "xent_empty_row_mean_time": (row_means, np.nan_to_num(expected("xent_empty_row_mean_time"))),
    "xent_length_exceeds_time": (row_means, expected("xent_per_sequence_mean")),
    "pg_logits_batch_without_batched_flag": (mean_row_total, expected("pg_logits_batched_default")),
    "weights_zero_row": (row_means, np.nan_to_num(expected("weights_zero_row"))),
    "weights_inf_under_zero_weight": (row_totals, np.nan_to_num(expected("weights_inf_under_zero_weight"))),
    "weights_broadcast_mean": (row_means, expected("weights_broadcast_mean") / 3),
}


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "wart" not in case])
def test_matches_texar(name):
    assert_close(READINGS[name](name), expected(name))


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "wart" in case])
def test_is_right_where_texar_is_wrong(name):
    read, right = CORRECTIONS[name]
    assert_close(read(name), right)
