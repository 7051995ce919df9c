"""Typed views of a row's cells. The task says what a column is; nothing is guessed from how a value looks."""

import ast
import datetime
import json
import math
import re
import warnings
from decimal import Decimal
from typing import Any

from burnish.data.readers.numbers import read_number
from burnish.data.table import Row
from burnish.errors import BurnishError, brief

_STRING = re.compile(r"""(['"])(?:\\.|(?!\1).)*+\1""")
_LIST = re.compile(r"""\s*\[\s*(['"\d.-].*)?\]\s*""", re.DOTALL)


def cell(row: Row, column: str) -> Any:
    value = row.values.get(column)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        raise BurnishError(f'{row.where}: "{column}" has no value.')
    return value


def cell_text(row: Row, column: str) -> str:
    """The cell as text. An empty cell of a CSV file or a sheet is the empty text."""
    return _text(cell(row, column), row, column)


def cell_number(row: Row, column: str) -> float:
    value = cell(row, column)
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal):
        raise BurnishError(f'{row.where}: "{column}" should be a number, but is {brief(value)}.')
    if isinstance(value, str) and not value.strip():
        raise BurnishError(f'{row.where}: "{column}" has no value.')
    try:
        number = read_number(value, row.decimal_marks.get(column)) if isinstance(value, str) else float(value)
    except OverflowError:
        number = math.inf
    except ValueError as error:
        raise BurnishError(
            f'{row.where}: "{column}" should be a number, but is {brief(value)}. {error}'.strip()
        ) from None
    if not math.isfinite(number):
        raise BurnishError(f'{row.where}: "{column}" should be a finite number, but is {brief(value)}.')
    return number


def cell_numbers(row: Row, column: str) -> list[float]:
    """The numbers in a list, or else the cell's one number."""
    if not holds_list(row, column):
        return [cell_number(row, column)]
    value = cell(row, column)
    items = _list_literal(value.strip(), row, column) if isinstance(value, str) else value
    return [cell_number(Row({column: item}, row.where), column) for item in items or ()]


def holds_list(row: Row, column: str) -> bool:
    """Whether the cell is a list, or one written in JSON or Python. "[deleted]" is neither."""
    value = cell(row, column)
    return isinstance(value, list | tuple) or (isinstance(value, str) and _LIST.fullmatch(value) is not None)


def cell_list(row: Row, column: str, separator: str | None = ",") -> list[str]:
    """The cell's items as text: from a list, from a list written in JSON or Python, or from separated text.

    A separator of None splits at white space. An empty cell is the empty list.
    """
    value = cell(row, column)
    if isinstance(value, float) and not value.is_integer() and separator == ",":
        raise BurnishError(
            f'{row.where}: "{column}" should be a list, but is the number {value}. '
            "A spreadsheet may have taken its comma for a decimal mark: format the column as text."
        )
    if not isinstance(value, list | tuple):
        text = _text(value, row, column).strip()
        if (value := _list_literal(text, row, column)) is None:
            return [item for part in text.split(separator) if (item := part.strip())]
    return [_text(item, row, column, f"item {at} of ") for at, item in enumerate(value, 1)]


def literal(text: str) -> Any:
    """The value that a text spells in JSON, or in Python as pandas writes it. None if it spells none."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    # NumPy prints ['a' 'b'], which Python would read as the one item "ab".
    if not re.search(r"\0\s*\0", _STRING.sub("\0", text)):
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(text.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            pass
    return None


def _list_literal(text: str, row: Row, column: str) -> list[Any] | None:
    if not (text.startswith("[") and text.endswith("]")):
        return None
    if (value := literal(text)) is not None:
        return list(value)
    if text[1:].lstrip()[0] in "'\"0123456789" or text.count("[") == text.count("]") == 1:
        raise BurnishError(
            f'{row.where}: "{column}" is in brackets, but is not a list in JSON or Python: {brief(text)}. '
            'Write it as ["a", "b"].'
        )
    return None  # Text that happens to start and end with brackets, such as "[NAME] met [NAME]".


def _text(value: Any, row: Row, column: str, part: str = "") -> str:
    if isinstance(value, str):
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError as error:
                raise BurnishError(
                    f'{row.where}: {part}"{column}" holds half of a character, {value[error.start]!a}, '
                    "as is left when an emoji is cut in two. Remove it."
                ) from None
        return value
    if isinstance(value, float) and math.isfinite(value):
        return str(int(value)) if value.is_integer() else repr(value)
    if isinstance(value, int | Decimal | datetime.date | datetime.time) and not isinstance(value, bool):
        return str(value)
    raise BurnishError(f'{row.where}: {part}"{column}" should be text, but is {brief(value)}.')
