"""CSV and TSV: finds the delimiter and, for tabs, whether quotes enclose fields or are text."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from burnish.data.readers.header import MAX_TITLE_LINES, Line, heads_one_column, named_rows, names_columns
from burnish.data.readers.source import MAX_ROW, File, Records, too_long
from burnish.data.readers.text import JSON_START, lines, look_ahead
from burnish.data.table import Tally
from burnish.errors import BurnishError

_DELIMITERS = ",\t;|"
_ENCLOSED = re.compile(r'"(?:[^"]|"")*+"')
_SEP_LINE = re.compile(r'"?sep=([^"\r\n])"?\s*', re.IGNORECASE)
_BARE_COMMA = re.compile(r"(?<!\d),|,(?!\d)")
_NO_TABLE = {
    r"```": "a Markdown code fence. Remove it, and the one at the end",
    r"\|.*\n\|[ :]*-+[ :]*\|": "the start of a Markdown table. Save it as CSV",
    r"(?i)\s*<(!doctype html|html)\b": "the start of a web page. Download the file itself",
    JSON_START: 'JSON. Set data.format to "jsonl"',
}
_ADVICE = " Put a field that holds the delimiter in double quotes, or set data.delimiter, data.quoting or data.header."


def read_delimited(file: File, tally: Tally, usual: str) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    # A line break inside quotes reads the same after the file has passed through Windows.
    stream = (line.replace("\r\n", "\n") for line in lines(file))
    head = look_ahead(stream, 200)
    delimiter = file.options.delimiter
    for start, what in _NO_TABLE.items():
        if not delimiter and re.match(start, "".join(head[:2])):
            raise BurnishError(f"{file.name}, line 1: is {what}.")
    if head and (hint := _SEP_LINE.fullmatch(head[0])):  # Excel's own way to name the delimiter.
        delimiter, head[0] = delimiter or hint[1], "\n"
    table = head[(file.options.header or 1) - 1 :]
    delimiter = delimiter or _delimiter(file, table, usual)
    file.semicolons = delimiter == ";"
    if file.options.quoting is False:
        grid = _split(chain(head, stream), delimiter, 1)
    elif file.options.quoting is None and delimiter == "\t":
        grid = _tabs(file, chain(head, stream))
    else:
        grid = _quoted(file, chain(head, stream), delimiter, 1, _spaced(table, delimiter))
    return named_rows(file, grid, tally, advice=_ADVICE)


def _delimiter(file: File, head: list[str], usual: str) -> str:
    """The one that splits the most lines into the same number of fields."""
    scores = {}
    for delimiter in _DELIMITERS:
        scores[delimiter] = 0
        spaced = _spaced(head, delimiter)
        grids = [list(csv.reader(head, delimiter=delimiter, skipinitialspace=spaced))] if _fits(head) else []
        if delimiter in ("\t", usual) or not grids:  # A stray quote must not hide the delimiter.
            grids.append([cells for _, cells in _split(iter(head), delimiter, 1)])
        for grid in grids:
            widths = Counter(len(cells) for cells in grid if "".join(cells).strip())
            count = max((count for width, count in widths.items() if width > 1), default=0)
            likely = delimiter == usual or (2 * count >= widths.total() and not heads_one_column(list(enumerate(grid))))
            # In shares, since the two ways to split count lines differently.
            scores[delimiter] = max(scores[delimiter], 1000 * count // widths.total() if count and likely else 0)
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if not scores[best[0]]:
        return usual
    if "\t" in best:
        return "\t"
    if best == [",", ";"] and 2 * sum(bool(_BARE_COMMA.search(line)) for line in head) < len(head):
        return ";"  # The commas are decimal marks.
    if len(best) > 1:
        raise BurnishError(
            f"{file.name}: its fields could be separated by {best[0]!r} or {best[1]!r}. Set data.delimiter."
        )
    return best[0]


def _fits(head: list[str]) -> bool:
    """Whether no field of these lines can pass the parser's limit, however they are quoted."""
    return sum(map(len, head)) <= MAX_ROW


def _spaced(head: list[str], delimiter: str) -> bool:
    """Whether the file was typed with a space after each delimiter, going by its likely header."""
    split = [line.strip() for line in head[:MAX_TITLE_LINES] if delimiter in line]
    first = next(chain((line for line in split if names_columns(line.split(delimiter))), split), "")
    return delimiter != " " and first.count(delimiter) == first.count(delimiter + " ") > 0


def _split(stream: Iterator[str], delimiter: str, start: int) -> Iterator[Line]:
    return ((number, line.rstrip("\r\n").split(delimiter)) for number, line in enumerate(stream, start))


def _quoted(file: File, stream: Iterator[str], delimiter: str, start: int, spaced: bool = False) -> Iterator[Line]:
    reader = csv.reader(stream, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    number = start
    try:
        for cells in reader:
            following = start + reader.line_num
            if following > number + 1 and sum(map(len, cells)) > MAX_ROW:
                raise too_long(f"{file.name}, line {number}")
            yield number, cells
            number = following
    except csv.Error as error:
        if "expected after" in str(error):
            cause = f"text follows a closing quote on line {start + reader.line_num - 1}"
        else:
            cause = (
                "a quote is never closed"
                if "end of data" in str(error)
                else f"no closing quote in {MAX_ROW:,} characters"
            )
        raise BurnishError(
            f"{file.name}, line {number}: broken quoting: {cause}. Double each quote inside a quoted field, "
            "or set data.quoting=false if quotes are ordinary text."
        ) from None


def _tabs(file: File, stream: Iterator[str]) -> Iterator[Line]:
    """Both conventions agree up to the first quote, so the lines from there on decide."""
    for number, line in enumerate(stream, 1):
        if '"' in line:
            break
        yield number, line.rstrip("\r\n").split("\t")
    else:
        return
    ahead = [line, *look_ahead(stream, 5000)]
    if not _uses_quoting(ahead):
        yield from _split(chain(ahead, stream), "\t", number)
        return
    for start, cells in _quoted(file, chain(ahead, stream), "\t", number):
        joined = "\t".join(cells)
        if "\n" in joined or "\r" in joined:
            parts = [part for part in re.split("[\r\n]", joined) if part]
            if all(part.count("\t") == len(cells) - 1 for part in parts):
                raise BurnishError(
                    f"{file.name}, line {start}: a quote opens here and closes on a later line, yet each of those "
                    "lines is a whole row. Set data.quoting=false if quotes are ordinary text, or true to join them."
                )
        yield start, cells


def _uses_quoting(ahead: list[str]) -> bool:
    # A program that quotes leaves no bare quote, but does leave halves of the fields that hold tabs or line breaks.
    with suppress(csv.Error):
        for cells in csv.reader(ahead, delimiter="\t", strict=True):
            if any(mark in cell for cell in cells for mark in "\t\r\n"):
                return True
    fields = [field for line in ahead if '"' in line for field in line.rstrip("\r\n").split("\t") if '"' in field]
    enclosed = [field for field in fields if _ENCLOSED.fullmatch(field)]
    bare = len(fields) - len(enclosed)
    return not bare or sum('""' in field[1:-1] for field in enclosed) > bare
