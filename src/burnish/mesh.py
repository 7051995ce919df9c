"""Logical dimension names, and their mapping to the axes of a device mesh.

Model code names dimensions and never a mesh axis. Outside `Layout.active`, everything stays where it is.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Dim = Literal["batch", "embed", "heads", "mlp", "vocab"] | None


@dataclass(frozen=True)
class Layout:
    mesh: Mesh
    axes: Mapping[Dim, str]

    def sharding(self, dims: tuple[Dim, ...]) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*(self.axes.get(dim) for dim in dims)))

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _layout.set(self)
        try:
            # JAX keys its cache of traces on the mesh, so nothing traced without one is reused.
            with jax.set_mesh(self.mesh):
                yield
        finally:
            _layout.reset(token)


_layout: ContextVar[Layout | None] = ContextVar("layout", default=None)


def named(array: jax.Array, *dims: Dim) -> jax.Array:
    """Names each dimension of an array, so that the active layout can split it."""
    assert len(dims) == array.ndim, (dims, array.shape)
    layout = _layout.get()
    return array if layout is None else jax.lax.with_sharding_constraint(array, layout.sharding(dims))
