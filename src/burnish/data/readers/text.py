"""From bytes to lines, and the formats that are only lines: plain text and CoNLL."""

import codecs
import io
import logging
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain

from burnish.data.readers.header import is_usual_name, names_columns
from burnish.data.readers.source import EMPTY, MAX_ROW, File, Records, too_long
from burnish.data.table import Tally
from burnish.errors import BurnishError, brief

logger = logging.getLogger(__name__)

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
# What other code pages look like as Windows-1252: whole words of accents, or a symbol inside a word.
_NOT_WESTERN = re.compile(
    "[\xa1-\xff]{4}|[\xc0-\xff]{3}|[\u0192\u201a\u02c6]|[a-z][\u201e\u2020\u2021\u2030\u017d\u0160\u0178\xa1-\xa6\xb3\xb9][a-z]"
)
# Latin letters and typographers' marks that were read as UTF-8, which Windows-1252 text hardly gives by chance.
_SURELY_UTF8 = re.compile("[\xa0-\xff\u2010-\u2026]")
_NOT_TEXT = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0|PAR1\x15|%PDF-|\x28\xb5\x2f\xfd|(?s:.{257})ustar ? ?\0": (
        'Unpack it if it is an archive; if it is a workbook or Parquet, set data.format to "excel" or "parquet"'
    ),
    rb"\{\\rtf1": "It is Rich Text: save it as plain text",
    rb"version https://git-lfs": "It is a Git LFS pointer: fetch the file with git lfs pull",
}
_ASK = 'Save the file as UTF-8, or name its encoding, as in data.encoding="cp1251".'
JSON_START = r'\[?\s*\{\s*"[^"]*"\s*:'
_NUMBERED = re.compile(r"\d+([-.]\d+)?[ \t]+\S+[ \t]+\S")
_CONLL_COMMENT = re.compile(r"# ?(\w[\w.: ]* = |newdoc\b|newpar\b)")


def _encoding(file: File, start: bytes) -> str | None:
    """The encoding that the settings or the first bytes give. None leaves UTF-8 and Windows-1252."""
    if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
        return marked
    for signature, advice in _NOT_TEXT.items():
        if re.match(signature, start):
            raise BurnishError(f"{file.name} is not text. {advice}.")
    if file.options.encoding:
        return file.options.encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(len(start) // 16, 4 * min(even, odd), 1):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def pieces(file: File, size: int) -> Iterator[str]:
    """The lines with their ends, a line longer than `size` in several pieces.

    The first line that is not ASCII chooses between UTF-8 and Windows-1252, however late it comes, so the file need
    not be read twice. A later line that contradicts it is an error.
    """
    with file.open() as stream:
        chosen = _encoding(file, stream.read(4096))
        stream.seek(0)
        western, line = False, 1
        text = io.TextIOWrapper(stream, chosen or "utf-8", "surrogateescape", newline="")
        try:
            for piece in iter(partial(text.readline, size), ""):
                if not piece.isascii():
                    bad = _UNDECODED.search(piece)
                    if western or (bad and not chosen):
                        piece, western = _as_western(file, piece, line), True
                    elif bad:
                        raise BurnishError(
                            f"{file.name}, line {line}, character {bad.start() + 1}: "
                            f"the byte {ord(bad[0]) - 0xDC00:#x} is not {chosen} text. {_ASK}"
                        )
                    chosen = chosen or "utf-8"
                    piece = piece.lstrip("\ufeff")  # Files that were joined keep a mark each.
                if piece:
                    line += piece[-1] in "\r\n"
                    yield piece
        except UnicodeError:
            raise BurnishError(f"{file.name}, line {line} or soon after: not {chosen} text. {_ASK}") from None


def _as_western(file: File, piece: str, line: int) -> str:
    text = piece.encode("utf-8", "surrogateescape").decode("cp1252", "surrogateescape")
    if not (bad := _UNDECODED.search(piece)):
        raise BurnishError(f"{file.name}, line {line}: is UTF-8, but earlier lines are not. {_ASK}")
    if _UNDECODED.search(text) or _NOT_WESTERN.search(text) or _SURELY_UTF8.search(piece):
        raise BurnishError(
            f"{file.name}, line {line}, character {bad.start() + 1}: is neither UTF-8 nor likely Windows-1252. {_ASK}"
        )
    if "encoding" not in file.warned:
        file.warned.add("encoding")
        logger.warning(
            "%s is not UTF-8. Read as Windows-1252, line %d has %s. If that is wrong, set data.encoding.",
            file.name,
            line,
            brief(text[max(bad.start() - 15, 0) : bad.start() + 15].strip()),
        )
    return text


def lines(file: File) -> Iterator[str]:
    for number, line in enumerate(pieces(file, MAX_ROW + 3), 1):
        if len(line) > MAX_ROW and len(line.rstrip("\r\n")) > MAX_ROW:
            raise too_long(f"{file.name}, line {number}")
        yield line


def look_ahead(stream: Iterator[str], count: int) -> list[str]:
    """Takes `count` lines, or fewer if they are very long."""
    head, size = [], 0
    for line in stream:
        head.append(line)
        size += len(line)
        if len(head) == count or size > MAX_ROW:
            break
    return head


def read_text(file: File, tally: Tally) -> Records:
    stream = lines(file)
    head = look_ahead(stream, 1)
    if not file.options.format and head and (other := _other_format(head[0])):
        raise BurnishError(
            f"{file.name}, line 1: {brief(head[0].strip())} looks like the start of a table. "
            f'Set data.format to "{other}" if it is, or else to "text".'
        )
    for number, line in enumerate(chain(head, stream), 1):
        if line.isspace():
            tally[EMPTY] += 1
        else:
            yield {"text": line.rstrip("\r\n")}, f"{file.name}, line {number}"


def _other_format(line: str) -> str | None:
    # Excel's "Text" and "Unicode Text" are tables with the ending .txt.
    if "\t" in line and any(map(is_usual_name, line.split("\t"))):
        return "tsv"
    if re.match(JSON_START, line):
        return "jsonl"
    cells = re.split("[,;|]", line)
    return "csv" if names_columns(cells) and all(len(cell.split()) <= 2 for cell in cells) else None


def read_conll(file: File, tally: Tally) -> Records:
    """A token a line, after its number if all have one, and its tag last; in CoNLL-U, its part of speech."""
    stream = lines(file)
    head = look_ahead(stream, 200)
    words = [line for line in head if not line.isspace() and not line.startswith(("#", "-DOCSTART-"))]
    numbered = bool(words) and all(map(_NUMBERED.match, words))
    tokens: list[str] = []
    tags: list[str] = []
    width = first = size = 0
    for number, line in enumerate(chain(head, stream, ["\n"]), 1):
        if line.isspace():
            if tokens:
                yield {"tokens": tokens, "tags": tags}, f"{file.name}, line {first}"
                tokens, tags, size = [], [], 0
            continue
        comment = line.startswith("#") if numbered else "\t" not in line and _CONLL_COMMENT.match(line)
        if comment or line.startswith("-DOCSTART-"):
            tally["skipped as a comment or a document mark"] += 1
            continue
        line = line.rstrip()
        fields = [part.strip(" ") for part in line.split("\t")] if "\t" in line else re.findall("[^ ]+", line)
        width = width or max(len(fields), 2)
        if len(fields) != width or not fields[0]:
            raise BurnishError(
                f"{file.name}, line {number}: should have {width} fields, the token first and its tag last, "
                f"but is {brief(line)}."
            )
        if numbered and width > 2:
            if re.fullmatch(r"\d+[-.]\d+", fields[0]):
                tally["skipped as a range of words or an empty node"] += 1
                continue
            fields = [fields[1], fields[3 if width == 10 else -1]]
        first, size = first if tokens else number, size + len(line)
        if size > MAX_ROW:
            raise too_long(f"{file.name}, line {first}")
        tokens.append(fields[0])
        tags.append(fields[-1])
