"""A loss over the vocabulary that never holds logits of shape [batch, time, vocabulary].

Only target positions are projected, a chunk at a time, in a loop that runs as many chunks as are filled. The gradient
is taken inside that loop, so no logits are kept or computed twice.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from burnish.mesh.layout import named, ways
from burnish.mesh.products import product

# (logits, the chunk's inputs, logits of each fixed projection) -> (loss of each token, other values of each token)
Score = Callable[..., tuple[Array, dict[str, Array]]]


def chunk_size(precision: DTypeLike) -> int:
    """Targets at a time. Each chunk reads the table and adds to its gradient, so faster products need larger ones."""
    return 128 if jnp.dtype(precision) == jnp.float32 else 1024


class Projection(NamedTuple):
    """Logits, not yet computed."""

    hidden: Float[Array, "*token embed"]
    table: Float[Array, "vocab embed"]
    bias: Float[Array, " vocab"] | None = None

    def logits(self) -> Float[Array, "*token vocab"]:
        """In float32, from a product in the precision of the hidden states."""
        table = self.table.astype(self.hidden.dtype)
        logits = product("...e,ve->...v", self.hidden, table, jnp.float32)
        return logits if self.bias is None else logits + jnp.broadcast_to(self.bias, logits.shape)


def vocabulary_loss(
    score: Score,
    projection: Projection,
    targeted: Bool[Array, "*token"],
    inputs: dict[str, Array],
    fixed: Sequence[Projection] = (),
    chunk: int | None = None,
) -> tuple[Float[Array, ""], dict[str, Array]]:
    """The sum of `score`'s losses over the targeted tokens, and its other values for each token (zero elsewhere).

    Only the sum has a gradient, and only with respect to `projection`. `score` must not close over traced arrays.
    """

    # Each device finds the targets among its own rows, and adds up its own gradient of the table.
    parts = 1 if len(targeted) % ways("batch") else ways("batch")

    def flat(array: Array) -> Array:
        return named(jnp.reshape(array, (parts, -1, *array.shape[targeted.ndim :])), "batch")

    def of_part(hidden: list[Array], own: Array, inputs: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        first, *others = (each._replace(hidden=its) for each, its in zip(projections, hidden, strict=True))
        return _loss(score, size, first, (own, inputs, others, filled))

    projections, size = [projection, *fixed], min(chunk or chunk_size(projection.hidden.dtype), targeted.size // parts)
    filled = -(-flat(targeted).sum(1).max() // size)
    arrays = jax.tree.map(flat, ([each.hidden for each in projections], targeted, inputs))
    totals, values = jax.vmap(of_part)(*arrays) if parts > 1 else of_part(*jax.tree.map(itemgetter(0), arrays))
    total = totals.sum()
    return total, {name: jax.lax.stop_gradient(value).reshape(targeted.shape) for name, value in values.items()}


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _loss(score: Score, chunk: int, projection: Projection, constants: Any) -> tuple[Array, dict[str, Array]]:
    return _scan(score, chunk, projection, constants, wanted=())[0]


def _forward(score: Score, chunk: int, projection: Any, constants: Any) -> tuple[Any, dict[str, Array]]:
    # A frozen table is not perturbed, which saves a third of the arithmetic.
    wanted = [name for name, part in projection._asdict().items() if part is not None and part.perturbed]
    values = jax.custom_derivatives.custom_vjp_primal_tree_values
    return _scan(score, chunk, values(projection), values(constants), wanted)


def _backward(score: Score, chunk: int, gradients: dict[str, Array], cotangents: Any) -> tuple[Any, None]:
    scale = cotangents[0]
    if isinstance(scale, jax.custom_derivatives.SymbolicZero):
        return None, None
    scaled: dict[str, Any] = {name: (scale * part).astype(part.dtype) for name, part in gradients.items()}
    return Projection._make(scaled.get(name) for name in Projection._fields), None


_loss.defvjp(_forward, _backward, symbolic_zeros=True)


def _scan(
    score: Score, chunk: int, projection: Projection, constants: Any, wanted: Sequence[str]
) -> tuple[tuple[Array, dict[str, Array]], dict[str, Array]]:
    targeted, inputs, fixed, filled = constants
    count = len(targeted)
    # Places past the last target hold an index out of range: they read zeros and write nothing.
    slots, own = -(-count // chunk) * chunk, jnp.arange(count)
    places = _put(count + jnp.arange(slots), jnp.where(targeted, jnp.cumsum(targeted) - 1, slots + own), own)

    def scored(parts: dict[str, Array], at: Array) -> tuple[Array, dict[str, Array]]:
        own = projection._replace(hidden=_take(projection.hidden, at))._replace(**parts)
        others = [each._replace(hidden=_take(each.hidden, at)).logits() for each in fixed]
        losses, values = score(own.logits(), jax.tree.map(lambda array: _take(array, at), inputs), *others)
        return jnp.sum(jnp.where(at < count, losses, 0.0)), values

    def add_chunk(index: Array, carry: Any) -> Any:
        (total, values), gradients = carry
        at = jax.lax.dynamic_slice_in_dim(places, index * chunk, chunk)
        parts = {name: getattr(projection, name) for name in wanted}
        if "hidden" in parts:
            parts["hidden"] = _take(projection.hidden, at)
        (loss, new_values), new = jax.value_and_grad(scored, has_aux=True)(parts, at)
        values = {name: _put(values[name], at, value) for name, value in new_values.items()}
        gradients = {
            name: _put(old, at, new[name]) if name == "hidden" else old + new[name] for name, old in gradients.items()
        }
        return (total + loss, values), gradients

    shapes = jax.eval_shape(scored, {}, places[:chunk])[1]
    values = {name: jnp.zeros(count, shape.dtype) for name, shape in shapes.items()}
    gradients = {name: jnp.zeros_like(getattr(projection, name)) for name in wanted}
    return jax.lax.fori_loop(0, filled, add_chunk, ((jnp.zeros((), jnp.float32), values), gradients))


def _take(array: Array, at: Array) -> Array:
    return jnp.asarray(array).at[at].get(mode="fill", fill_value=0)


def _put(array: Array, at: Array, values: Array) -> Array:
    # A GPU would sort indices that might repeat.
    return array.at[at].set(values, mode="drop", unique_indices=True)
