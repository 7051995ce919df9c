"""Cross-entropies in which each class has a weight, as PyTorch defines them. Each is a sum and a weight."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike

from burnish.losses.supervised import sigmoid_cross_entropy, soft_cross_entropy
from burnish.losses.weighted import Weighted, cell_weights


def class_weighted_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, class_weights: Sequence[float], weights: ArrayLike, label_smoothing: float
) -> Weighted:
    """-Σ w[c] p[c] log softmax(logits)[c], over the sum of w[label]. p is the smoothed target."""
    by_class = jnp.asarray(class_weights, jnp.float32)
    one_hot = jax.nn.one_hot(labels, len(by_class))
    smoothed = (1 - label_smoothing) * one_hot + label_smoothing / len(by_class)
    total = soft_cross_entropy(logits, by_class * smoothed, weights=weights).total
    return Weighted(total, jnp.sum(by_class[jnp.asarray(labels)] * jnp.asarray(weights)))


def positive_weighted_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, positive_weights: Sequence[float], weights: ArrayLike
) -> Weighted:
    """-w y log sigmoid(x) - (1 - y) log sigmoid(-x), over the number of cells. w is `positive_weights`."""
    labels = jnp.asarray(labels)
    plain = cell_weights(labels.shape, None, weights)
    on_yes = plain * labels * jnp.asarray(positive_weights, jnp.float32)
    on_no = plain * (1 - labels)
    yes = sigmoid_cross_entropy(logits, jnp.ones_like(labels), weights=on_yes)
    no = sigmoid_cross_entropy(logits, jnp.zeros_like(labels), weights=on_no)
    return Weighted(yes.total + no.total, plain.sum())
