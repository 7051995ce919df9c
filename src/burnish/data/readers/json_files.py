"""JSON Lines, and JSON documents read an item at a time: arrays, arrays inside an object, and SQuAD."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from burnish.data.readers.source import EMPTY, MAX_NESTING, MAX_ROW, File, Records, too_long
from burnish.data.readers.text import lines, pieces
from burnish.data.table import Tally
from burnish.errors import BurnishError, brief, listing

_SPACE = re.compile(r"[ \t\r\n]*")
_CHUNK = 2**13
_LIST_KEYS = ("data", "rows", "records", "items", "examples")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        raise ValueError(f'the key "{Counter(key for key, _ in pairs).most_common(1)[0][0]}" comes twice')
    return values


_decode = json.JSONDecoder(object_pairs_hook=_object).raw_decode


def _too_deep(where: str) -> BurnishError:
    return BurnishError(f"{where}: the JSON is nested deeper than the limit of {MAX_NESTING} levels.")


def _check_depth(value: Any, text: str, where: str) -> None:
    if text.count("[") + text.count("{") <= MAX_NESTING:
        return
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if not (level := [item for item in level if isinstance(item, list | dict)]):
            return
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
    raise _too_deep(where)


def _values(value: Any, where: str) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, str):
        return {"text": value}
    raise BurnishError(f"{where}: a row should be a JSON object or a string, but is {brief(value)}.")


def read_json_lines(file: File, tally: Tally) -> Records:
    started = False
    for number, line in enumerate(lines(file), 1):
        if not (text := line.strip()):
            tally[EMPTY] += 1
            continue
        if not started and (text[0] == "[" or text == "{"):  # A whole document under the wrong ending.
            yield from read_json(file, tally)
            return
        started, where = True, f"{file.name}, line {number}"
        try:
            value, end = _decode(text)
            if end < len(text):
                raise json.JSONDecodeError("text follows the value", text, end)
        except json.JSONDecodeError as error:
            column = error.pos + line.index(text[0]) + 1
            raise BurnishError(f"{where}, character {column}: not valid JSON ({_cause(error)}).") from None
        except ValueError as error:
            raise BurnishError(f"{where}: not valid JSON ({error}).") from None
        except RecursionError:
            raise _too_deep(where) from None
        if end > 2 * MAX_NESTING:
            _check_depth(value, text, where)
        yield _values(value, where), where


def _cause(error: json.JSONDecodeError) -> str:
    rest = error.doc[error.pos : error.pos + 20].strip()
    return f"{error.msg.removesuffix(' at')} at {brief(rest) if rest else 'the end'}"


class _Cursor:
    """A window onto a JSON document, which moves on a value at a time."""

    def __init__(self, file: File) -> None:
        self.name, self.pieces = file.name, pieces(file, _CHUNK)
        self.text, self.at, self.line, self.column = "", 0, 1, 1

    @property
    def where(self) -> str:
        return f"{self.name}, line {self.line}"

    def _extend(self) -> bool:
        """Doubles what is ahead, so that a long value is parsed a few times only."""
        parts, size = [self.text[self.at :]], 0
        for piece in self.pieces:
            parts.append(piece)
            if (size := size + len(piece)) >= max(_CHUNK, len(parts[0])):
                break
        self.text, self.at = "".join(parts), 0
        return size > 0

    def _move(self, end: int) -> None:
        if breaks := self.text.count("\n", self.at, end):
            self.line, self.column = self.line + breaks, end - self.text.rindex("\n", self.at, end)
        else:
            self.column += end - self.at
        self.at = end

    def _invalid(self, cause: str) -> BurnishError:
        return BurnishError(f"{self.where}, character {self.column}: not valid JSON ({cause}).")

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            space = _SPACE.match(self.text, self.at)
            if space and space.end() > self.at:
                self._move(space.end())
            if self.at < len(self.text) or not self._extend():
                return self.text[self.at : self.at + 1]

    def take(self, allowed: str) -> str:
        if not (found := self.peek()) or found not in allowed:
            wanted = " or ".join(map(repr, allowed))
            raise self._invalid(f"expected {wanted}, but found {repr(found) if found else 'the end of the file'}")
        self._move(self.at + 1)
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            ahead, failure = len(self.text) - self.at, None
            try:
                value, end = _decode(self.text, self.at)
            except json.JSONDecodeError as error:
                failure, end = error, len(self.text) if error.msg.startswith("Unterminated") else error.pos
            except ValueError as error:
                raise self._invalid(str(error)) from None
            except RecursionError:
                raise _too_deep(self.where) from None
            length = end - self.at
            if length > MAX_ROW:
                raise too_long(self.where)
            offset = failure.pos - self.at if failure else 0
            # Near the window's edge, a fault or a number's end may be only the edge.
            if ahead - length < 16 and self._extend():
                continue
            if failure:
                self._move(self.at + offset)
                raise self._invalid(_cause(failure))
            if length > 2 * MAX_NESTING:
                _check_depth(value, self.text[self.at : self.at + length], self.where)
            self._move(self.at + length)
            return value

    def members(self, opening: str, closing: str) -> Iterator[None]:
        """Stops before each member of an array or an object, which the caller then reads."""
        self.take(opening)
        if self.peek() == closing:
            self.take(closing)
            return
        yield
        while self.take("," + closing) == ",":
            yield

    def finish(self) -> None:
        if self.peek():
            raise self._invalid("text follows the end of the document")


def read_json(file: File, tally: Tally) -> Records:
    cursor = _Cursor(file)
    if cursor.peek() == "[":
        yield from _items(cursor)
        cursor.finish()
    elif cursor.peek() == "{" and _is_one_value(file):
        yield from _wrapped(_Cursor(file))
    else:
        cursor = _Cursor(file)
        while cursor.peek():
            where = cursor.where
            yield _values(cursor.value(), where), where


def _is_one_value(file: File) -> bool:
    cursor = _Cursor(file)
    try:
        cursor.value()
    except BurnishError:
        return True  # Too long for a row, or broken: reading it as a document will tell which.
    return not cursor.peek()


def _items(cursor: _Cursor) -> Records:
    for number, _ in enumerate(cursor.members("[", "]"), 1):
        cursor.peek()
        where = f"{cursor.where}, item {number}"
        values = _values(cursor.value(), where)
        paragraphs = values.get("paragraphs")
        if isinstance(paragraphs, list) and any(isinstance(part, dict) and "qas" in part for part in paragraphs):
            yield from _questions(values, where)
        else:
            yield values, where


def _wrapped(cursor: _Cursor) -> Records:
    """The rows of a document that is one object."""
    others, found = {}, None
    for _ in cursor.members("{", "}"):
        if cursor.peek() != '"':
            cursor.take('"')
        key = cursor.value()
        cursor.take(":")
        if key in _LIST_KEYS and cursor.peek() == "[":
            if found:
                raise BurnishError(f'{cursor.where}: both "{found}" and "{key}" could hold the rows. Keep one.')
            found = key
            yield from _items(cursor)
        else:
            others[key] = cursor.value()
    cursor.finish()
    if found:
        return
    first = next(iter(others.values()), None)
    # pandas writes {column: {index: value}} unless told otherwise.
    if not all(isinstance(v, dict) and v.keys() == first.keys() and all(map(str.isdigit, v)) for v in others.values()):  # type: ignore[union-attr]
        raise BurnishError(
            f"{cursor.name} is one JSON object, with the keys {listing(others)}. The rows should be an array, alone "
            'or under "data". If the object is the only row, put it on one line and set data.format to "jsonl".'
        )
    for index in first or ():
        yield {column: values[index] for column, values in others.items()}, f"{cursor.name}, index {index}"


def _questions(article: dict[str, Any], where: str) -> Records:
    for number, paragraph in enumerate(article["paragraphs"], 1):
        place = f"{where}, paragraph {number}"
        context = _member(paragraph, "context", str, place)
        for at, question in enumerate(_member(paragraph, "qas", list, place), 1):
            here = f"{place}, question {at}"
            text = _member(question, "question", str, here)
            answers = _member(question, "answers", list, here) if "answers" in question else []
            values = {"id": question.get("id"), "title": article.get("title", ""), "context": context, "question": text}
            values["answers"] = {
                "text": [_member(answer, "text", str, here) for answer in answers],
                "answer_start": [_member(answer, "answer_start", int, here) for answer in answers],
            }
            yield values, here


def _member(holder: Any, key: str, kind: type, where: str) -> Any:
    value = holder.get(key) if isinstance(holder, dict) else None
    if kind is int and isinstance(value, float | str) and re.fullmatch(r"-?\d{1,15}(\.0)?", str(value)):
        return int(float(value))
    if type(value) is not kind:
        wanted = {str: "text", list: "a list", int: "a whole number"}[kind]
        raise BurnishError(
            f'{where}: SQuAD\'s "{key}" should be {wanted}, but is {"missing" if value is None else brief(value)}.'
        )
    return value
