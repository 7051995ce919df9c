"""Choosing weights by name."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from burnish.errors import BurnishError, listing

# Tables with a row for each token or position, and the output layers that mirror them, as Transformers names them.
_EMBEDDING = re.compile(
    r"embed|(^|\.)(wte|wpe|shared|lm_head|vocab_projector|predictions\.decoder|relative_attention_bias)(\.|$)"
)


def matching(patterns: str | Iterable[str], names: Iterable[str], key: str) -> list[str]:
    """The names, in their order, in which a search finds any of the patterns. Each pattern must find one."""
    names = list(names)
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        try:
            search = re.compile(pattern).search
        except re.error as error:
            raise BurnishError(f'{key}: "{pattern}" is not a regular expression: {error}.') from None
        if not (hits := set(filter(search, names))):
            raise BurnishError(
                f'{key}: the pattern "{pattern}" matches no parameter. It is a regular expression, '
                f"searched for in these names: {listing(names, 8)}."
            )
        found |= hits
    return [name for name in names if name in found]


def is_embedding(name: str) -> bool:
    return _EMBEDDING.search(name) is not None


def is_hidden_matrix(name: str, weight: Any) -> bool:
    return weight.ndim > 1 and not is_embedding(name)


def by_name(tree: Any) -> dict[str, Any]:
    """The leaves of any pytree, each named by its path joined with dots."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def map_named(function: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """`jax.tree.map`, with the leaf's name as the first argument."""
    return jax.tree.map_with_path(lambda path, *leaves: function(_name(path), *leaves), tree, *rest)


def _name(path: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator=".")
