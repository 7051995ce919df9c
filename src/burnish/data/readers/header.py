"""From a grid of cells, out of a CSV file or a sheet, to named rows: finds the header below any title."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from typing import Any

from burnish.data.readers.numbers import readings
from burnish.data.readers.source import EMPTY, File, Records
from burnish.data.table import Tally
from burnish.errors import BurnishError, brief

# The number of a line, and its cells.
Line = tuple[int, list[Any]]

_USUAL_NAME = re.compile(
    r"(id|idx|text|text.pair|sentence|content|review|title|label|class|category|intent|sentiment|score|target|source"
    r"|prompt|completion|question|answer|context|input|output|response|instruction|query|reply|chosen|rejected"
    r"|premise|hypothesis|choice|message|token|tag|name)s?[ _]?\d?",
    re.IGNORECASE,
)
_TOTALS = frozenset(
    form + end
    for word in ("total", "totals", "grand total", "sum")
    for form in (word.title(), word.upper(), word.capitalize())
    for end in ("", ":")
)
_HEAD_LINES = 200
MAX_TITLE_LINES = 20


def is_usual_name(cell: Any) -> bool:
    return isinstance(cell, str) and bool(_USUAL_NAME.fullmatch(cell.strip()))


def names_columns(cells: list[Any]) -> bool:
    """Whether two of the cells are different usual names, as few rows of data are."""
    return len({cell.strip().casefold() for cell in cells if is_usual_name(cell)}) >= 2


def _filled(cell: Any) -> bool:
    return not isinstance(cell, str) or bool(cell.strip())


def _is_number(cell: Any) -> bool:
    return not isinstance(cell, str) or bool(readings(cell[:64]))


def _could_be_name(cell: Any) -> bool:
    if not _filled(cell):
        return True
    return not _is_number(cell) and len(cell.split()) <= 5 and not re.search(r"[.!?:]\s*$|\d[-/:.]\d", cell)


def heads_one_column(head: list[Line]) -> bool:
    """Whether the first line is the name of the only column, and no title, whatever the commas below suggest."""
    if len(head) < 2 or len(head[0][1]) != 1 or not any(map(_filled, head[1][1])):
        return False
    word = str(head[0][1][0]).strip()
    return (is_usual_name(word) or (word.isidentifier() and word.islower())) and not any(map(is_usual_name, head[1][1]))


def _find_header(file: File, unit: str, head: list[Line], rows: list[Line]) -> Line:
    """`rows` are the lines of `head` that are not empty."""
    if heads_one_column(head):
        return rows[0]
    body = rows[len(rows) // 2 :]
    counts = Counter(at for _, cells in body for at, cell in enumerate(cells) if _filled(cell))
    needed = {at for at, count in counts.items() if 2 * count > len(body)}
    if len(needed) > 1 and all(re.fullmatch(r"\d+(\.0)?", str(cells[0])) for _, cells in body):
        needed.discard(0)  # pandas leaves its index without a name.
    top = rows[:MAX_TITLE_LINES]
    full = [row for row in top if all(at < len(row[1]) and _filled(row[1][at]) for at in needed)]
    header = full[0] if full else rows[0]
    # A header that lacks a name is still the header, and a note as wide as the table is still a note.
    named = next((row for row in top if names_columns(row[1])), None)
    after_gap = {below[0] for above, below in pairwise(head) if not any(map(_filled, above[1]))}
    if named and named is not header:
        header = _likelier(f"{file.name}, {unit}", header, named, rows, after_gap)
    elif not any(map(is_usual_name, header[1])):
        names = [row for row in full if row[0] in after_gap and all(map(_could_be_name, row[1]))]
        if names and (not all(map(_could_be_name, header[1])) or any(map(is_usual_name, names[0][1]))):
            header = names[0]
    below = [cells for number, cells in rows if number > header[0] and cells != header[1]]
    if cause := _why_data(header[1], below):
        raise BurnishError(
            f"{file.name}, {unit} {header[0]}: this looks like data, not like the names of columns: {cause}. "
            f"Set data.header to the number of the {unit} that has the names, or to 0 if none does: "
            "the columns are then named 1, 2 and so on."
        )
    return header


def _likelier(place: str, first: Line, named: Line, rows: list[Line], after_gap: set[int]) -> Line:
    """The header, of the first row that is as wide as the table and another that has usual names."""
    at = rows.index(named)
    set_off = named[0] in after_gap and not any(number in after_gap for number, _ in rows[at + 1 : at + 2])
    # "Reviews, May" is a title that its comma has split.
    spaced = [any(str(cell).startswith(" ") for cell in cells[1:]) for _, cells in (first, named)]
    if named[0] > first[0] and not names_columns(first[1]) and (set_off or spaced == [True, False]):
        return named
    if any(map(is_usual_name, first[1])):
        return first
    if named[0] < first[0] or rows[at - 1] is first or not all(map(_could_be_name, first[1])):
        return named
    raise BurnishError(
        f"{place}s {first[0]} and {named[0]}: either could be the header, {brief(first[1])} or {brief(named[1])}. "
        "Set data.header to the number of the one that is."
    )


def _why_data(cells: list[Any], below: list[list[Any]]) -> str | None:
    if sum(map(is_usual_name, cells)) >= min(2, len(cells)):
        return None
    trusted = any(map(is_usual_name, cells))
    for at, cell in enumerate(cells):
        if not _filled(cell):
            continue
        column = [row[at] for row in below if at < len(row)]
        if cell in column and not (trusted and all(map(_could_be_name, cells))):
            return f"{brief(cell)} comes again in its column"
        if not trusted and _is_number(cell):
            return f"{brief(cell)} is a number"
    # A survey's questions make long names too, but seldom all of them, and not above cells as long.
    for at, cell in enumerate(cells):
        words = len(str(cell).split())
        sentence = words > 5 or (words > 1 and str(cell).rstrip()[-1] in ".!?")
        if sentence and not trusted and any(len(str(row[at]).split()) > 2 for row in below if at < len(row)):
            return f"{brief(cell)} is a sentence"
    return None


def _names(where: str, cells: list[Any], below: list[list[Any]]) -> list[str]:
    """Columns with no name are called by their position. Those at the end that are empty too are left out."""
    names = [str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip() for cell in cells]
    while names and not names[-1] and not any(_filled(cell) for row in below for cell in row[len(names) - 1 :]):
        names.pop()
    names = [name or str(at) for at, name in enumerate(names, 1)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise BurnishError(
            f'{where}: two columns are named "{twice[0]}". Rename one, or set data.header to the right line.'
        )
    return names


def named_rows(file: File, grid: Iterator[Line], tally: Tally, unit: str = "line", advice: str = "") -> Records:
    head = list(islice(grid, _HEAD_LINES + (file.options.header or 0)))
    rows = [row for row in head if any(map(_filled, row[1]))]
    if not rows:
        if any(any(map(_filled, cells)) for _, cells in grid):
            raise BurnishError(f"{file.name} starts with {len(head)} empty {unit}s. Remove them, or set data.header.")
        return
    if file.options.header is None:
        start, header = _find_header(file, unit, head, rows)
    elif file.options.header == 0:
        start, header = 0, [""] * len(rows[0][1])
    elif (start := file.options.header) not in dict(rows):
        raise BurnishError(f"{file.name}: data.header is {start}, but no row starts on that {unit}.")
    else:
        header = dict(rows)[start]
    if titles := sum(number < start for number, _ in rows):
        tally["skipped above the header"] += titles
    below = [cells for number, cells in rows if number > start]
    names = _names(f"{file.name}, {unit} {start}", header, below)
    width, prefix = len(names), f"{file.name}, {unit} "
    padded = {len(header), *(length for length, _ in Counter(map(len, below)).most_common(1))}
    totals = None
    for number, cells in chain((row for row in head if row[0] > start), grid):
        first = cells[0] if cells else ""
        if (not first or (isinstance(first, str) and first.isspace())) and not any(map(_filled, cells)):
            tally[EMPTY] += 1
            continue
        if width > 1 and cells == header:
            tally["dropped as a repeat of the header"] += 1
            continue
        if len(cells) != width and (len(cells) < width or len(cells) not in padded or any(map(_filled, cells[width:]))):
            if len(cells) > width:
                fault = f"field {width + 1} is {brief(cells[width])}"
            else:
                fault = f'"{names[len(cells)]}" is missing'
            raise BurnishError(
                f"{prefix}{number}: has {len(cells)} fields, but the header has {width}: {fault}.{advice}"
            )
        if totals:  # It was not the last row, so it was data.
            yield totals
            totals = None
        record = dict(zip(names, cells, strict=False)), f"{prefix}{number}"
        if first in _TOTALS and _adds_up(cells, below):
            totals = record
        else:
            yield record
    if totals:
        tally["dropped as a row of totals"] += 1


def _adds_up(cells: list[Any], others: list[list[Any]]) -> bool:
    """Whether the row holds only numbers, one of them new to its column, unlike the word "Total" with a label."""
    filled = [(at, cell) for at, cell in enumerate(cells) if at and _filled(cell)]
    return all(_is_number(cell) for _, cell in filled) and any(
        all(row[at : at + 1] != [cell] for row in others if row != cells) for at, cell in filled
    )
