"""Numbers written as text. 1,234 means two things, so a column's first values settle its decimal mark."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_IN_DOUBT = "?"
_ASK = 'If it is a number, set data.decimal to its decimal mark, "." or ",".'


def _pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?P<gap>[{thousands} '])\d{{3}}(?:(?P=gap)\d{{3}})*"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?", re.ASCII)


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_LIST = re.compile(r"\d+(?:, ?\d+)+")


def readings(text: str) -> dict[str, float]:
    """The value of the text under each decimal mark that makes it a number."""
    if not text.isascii():
        # Full-width digits and no-break spaces. NFKC on the whole would also turn a superscript into a digit.
        text = "".join(unicodedata.normalize("NFKC", c) if c >= "\uff00" or c.isspace() else c for c in text)
        text = text.replace("\u2212", "-").replace("\u2019", "'")
    text = text.strip()
    return {
        mark: float((text.replace(match["gap"], "") if match["gap"] else text).replace(mark, "."))
        for mark, pattern in _PATTERNS.items()
        if (match := pattern.fullmatch(text))
    }


def read_number(text: str, mark: str | None) -> float:
    """Raises a ValueError with advice, if there is any. With no mark known, a point is the decimal mark."""
    found = readings(text)
    if mark in found:
        return found[mark]
    if not found:
        raise ValueError("")
    if mark in _PATTERNS:
        raise ValueError(f'The decimal mark of this column is "{mark}". Mend the value, or set data.decimal.')
    if "." in found and (len(set(found.values())) == 1 or (mark is None and "," not in text)):
        return found["."]
    raise ValueError(f"It can be read in more than one way. {_ASK}")


def decimal_marks(head: Sequence[Mapping[str, Any]], columns: Iterable[str], semicolons: bool) -> dict[str, str]:
    """The decimal mark of each column whose first values prove it, or cast doubt on the point."""
    marks = {}
    for column in columns:
        texts = [value for row in head if isinstance(value := row.get(column), str) and len(value) < 64]
        marks[column] = _proven_mark(texts, semicolons)
    # Where commas may be decimal marks, 1.234 may be a thousand and more.
    doubt = semicolons or "," in marks.values()
    return {column: mark or _IN_DOUBT for column, mark in marks.items() if mark or doubt}


def _proven_mark(texts: list[str], semicolons: bool) -> str | None:
    found = [readings(text) for text in texts]
    points = sum(set(values) == {"."} for values in found)
    commas = sum(set(values) == {","} for values in found)
    if not commas:
        return "." if points else None
    # 4,27 is more likely two labels where most rows have no comma, or where some read 4,9,27.
    lists = any(not values and _LIST.fullmatch(text) for text, values in zip(texts, found, strict=True))
    usual = semicolons or 2 * sum("," in text for text in texts) > sum(map(bool, found))
    return "," if usual and not points and not lists else _IN_DOUBT
