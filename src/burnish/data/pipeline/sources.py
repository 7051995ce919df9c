"""Where a pipeline starts: a table's rows, with the columns that the user calls numbers read as such."""

import json
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import pydantic

from burnish.data.cells import cell_list, cell_number, cell_text
from burnish.data.pipeline.fields import changed, spelling, spelt
from burnish.data.pipeline.passes import Origin
from burnish.data.pipeline.pipeline import Names, Pipeline, names
from burnish.data.readers import ReadSettings, read_table
from burnish.data.table import Row, Table, Tally
from burnish.data.vocabulary import Vocabulary, learn_vocabulary
from burnish.errors import BurnishError, brief, suggest

logger = logging.getLogger(__name__)

_ENDLESS_SAMPLE = 100_000
_SUSPICIOUSLY_MANY = 1_000_000


def read(
    source: Any,
    *,
    numbers: Names = (),
    integers: Names = (),
    sequences: Names = (),
    endless: bool = False,
    **read_options: Any,
) -> Pipeline:
    """The rows of a file, a glob, a list, a table, an iterable, or a function that returns a fresh iterable.

    Cells of text stay text, unless their column is among `numbers` or `integers`. `sequences` names the columns whose
    first axis is time. The options are a recipe's for reading, such as `delimiter`.
    """
    options = _options(read_options)
    table = _uncached(source, options) if endless and isinstance(source, Iterator) else read_table(source, options)
    kinds = dict.fromkeys(names(numbers), cell_number) | dict.fromkeys(names(integers), _cell_integer)
    timed = dict.fromkeys(names(sequences))

    def typed(row: Row) -> Row:
        keys = {name: spelling(row, name) for name in kinds}
        values = {key: _converted(row, key, kinds[name], name in timed) for name, key in keys.items()}
        return spelt(changed(row, values), [*kinds, *timed])

    def stream(number: int, tally: Tally) -> Iterator[Row]:
        for count, row in enumerate(table.rows(tally), 1):
            if count == _SUSPICIOUSLY_MANY and not (number or endless) and table.fraction_read() is None:
                logger.warning(
                    "%s: %s rows so far. If they have no end, read with endless=True.", table.name, f"{count:,}"
                )
            yield typed(row)

    return Pipeline(stream, Origin(table.name, endless, table.restartable or not endless), timed)


def train_vocabulary(source: Any, field: str, size: int) -> Vocabulary:
    """At most `size` subwords from a field of a pipeline, or of anything that `read` takes.

    Of an endless pipeline it reads the first 100,000 rows.
    """
    if not isinstance(field, str):
        raise BurnishError(f"train_vocabulary takes the name of one field, but got {brief(field)}.")
    pipeline = source if isinstance(source, Pipeline) else read(source)
    rows = islice(pipeline._passes.one(0), _ENDLESS_SAMPLE if pipeline._origin.endless else None)
    return learn_vocabulary((cell_text(row, spelling(row, field)) for row in rows), size)


def _options(given: dict[str, Any]) -> ReadSettings:
    known = ["numbers", "integers", "sequences", "endless", *ReadSettings.model_fields]
    if unknown := [name for name in given if name not in known]:
        raise BurnishError(f'read has no option "{unknown[0]}".{suggest(unknown[0], known)}')
    try:
        return ReadSettings(**given)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise BurnishError(f"read: {first['loc'][0]} is {brief(first['input'])}. {first['msg']}.") from None


def _uncached(items: Iterator[Any], options: ReadSettings) -> Table:
    """The readers would copy an iterator to disk for later passes, which an endless one would fill."""
    surveyed: list[Any] = []
    surveying = True

    def recorded() -> Iterator[Any]:
        for item in items:
            surveyed.append(item)
            yield item

    def rest() -> Iterator[Any]:
        if surveying:
            return chain(surveyed.copy(), recorded())
        return chain((surveyed.pop(0) for _ in range(len(surveyed))), items)

    table = read_table(rest, options)
    surveying = False
    return replace(table, name="the iterator", restartable=False)


def _converted(row: Row, key: str, kind: Callable[[Row, str], float], timed: bool = False) -> Any:
    value = row.values[key]
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):  # JSON may nest, and has one decimal mark whatever the column's.
            value = json.loads(value)
    if isinstance(value, str) and (timed or value.lstrip().startswith("[")):
        # Left whole, "5 101 202" would be one number with spaces between its thousands.
        value = cell_list(row, key, "," if "," in value else None)
    if isinstance(value, list):
        return [_converted(row._replace(values={key: item}), key, kind) for item in value]
    return kind(row, key)


def _cell_integer(row: Row, column: str) -> int:
    try:
        number = cell_number(row, column)
    except BurnishError as error:
        raise BurnishError(f"{error} To give names numbers, use the pipeline's `map` in place of `integers`.") from None
    if not number.is_integer():
        raise BurnishError(f'{row.where}: "{column}" should be a whole number, but is {brief(row.values[column])}.')
    exact = isinstance(value := row.values[column], int) or re.fullmatch(r"\s*[+-]?[0-9]+\s*", str(value))
    return int(value if exact else number)  # A float holds only 15 digits.
