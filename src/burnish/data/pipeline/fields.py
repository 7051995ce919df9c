"""A row's fields as arrays. Whatever is wrong with one is reported with the row's file and line."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from burnish.data.columns import find_column
from burnish.data.table import Row
from burnish.errors import BurnishError, brief, suggest


def value_of(row: Row, name: str) -> Any:
    if name not in row.values:
        raise _no_field(row, name)
    return row.values[name]


def spelling(row: Row, name: str) -> str:
    """The row's own name for a field, which may differ in letter case and spacing."""
    with suppress(BurnishError):  # Its message speaks of a recipe.
        return find_column(row.where, row.values, name, "a pipeline")
    raise _no_field(row, name)


def _no_field(row: Row, name: str) -> BurnishError:
    return BurnishError(f'{row.where}: has no field "{name}".{suggest(name, row.values)}')


def spelt(row: Row, names: Iterable[str]) -> Row:
    """The row, with these fields under the names that the user gave."""
    if renamed := {spelling(row, name): name for name in names if name not in row.values}:
        return row._replace(values={renamed.get(key, key): value for key, value in row.values.items()})
    return row


def changed(row: Row, values: dict[str, Any]) -> Row:
    return row._replace(values={**row.values, **values})


def numeric(value: Any) -> np.ndarray | None:
    """The value as an array, or None if it is text or anything else that no array of numbers holds."""
    if value is None or isinstance(value, str):
        return None
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    return array if array.dtype.kind in "biuf" else None


def array_of(row: Row, name: str) -> np.ndarray:
    if (array := numeric(value := value_of(row, name))) is None:
        raise BurnishError(
            f'{row.where}: "{name}" should be a number or an array of numbers, but is {brief(value)}. '
            "Name it in read's `numbers`, tokenize it, or remove it with `map`."
        )
    return array


def sequence_of(row: Row, name: str) -> np.ndarray:
    if not (array := array_of(row, name)).ndim:
        raise BurnishError(f'{row.where}: "{name}" should be a sequence, but is {brief(row.values[name])}.')
    return array


def length_of(row: Row, names: Iterable[str]) -> int:
    return max(len(sequence_of(row, name)) for name in names)


def narrowed(array: np.ndarray, rows: Iterable[Row], name: str) -> np.ndarray:
    """In the 32 bits that JAX computes in, which would otherwise wrap a large integer round without a word."""
    if array.dtype.itemsize <= 4:
        return array
    if array.dtype.kind == "f":
        return array.astype(np.float32)
    if ((small := array.astype(np.int32)) != array).any():
        row = next(row for row in rows if np.any(array_of(row, name).astype(np.int32) != array_of(row, name)))
        raise BurnishError(
            f'{row.where}: "{name}" is {brief(row.values[name])}, which does not fit in 32 bits. '
            "Name it in read's `numbers`, or remove it with `map`."
        )
    return small
