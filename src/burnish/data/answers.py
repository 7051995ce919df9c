"""A question's answers, from each form in which files hold them, and their place in the context."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from burnish.data.cells import cell, cell_number, cell_text, literal
from burnish.data.columns import Columns
from burnish.data.table import Row, Tally
from burnish.errors import BurnishError, brief

START = "answer_start"


class Answer(NamedTuple):
    text: str
    start: int | None
    """The character at which the file says that it starts."""


def read_answers(row: Row, columns: Columns) -> list[Answer]:
    """An empty list for a question that its context does not answer."""
    column = columns.named.get("answers", "answers")
    value = cell(row, column) if "answers" in columns.named else columns.text(row, "answers")
    # A context may well hold "[1]", so text that it holds is not taken for a list.
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")) and value not in columns.text(row, "context"):
        value = _literal(value)
    if not any(isinstance(item, Mapping) for item in _listed(value)):
        starts = row.values.get(columns.named[START]) if START in columns.named else None
        value = {"text": value, START: _literal(starts) if isinstance(starts, str) else starts}
    answers = []
    for item in _listed(value):
        if not isinstance(item, Mapping) or "text" not in item:
            raise BurnishError(
                f'{row.where}: "{column}" should be a text, a list of texts, or an object with "text" and "{START}", '
                f"but is {brief(value)}."
            )
        starts = _listed(item.get(START))
        for at, text in enumerate(_listed(item["text"])):
            start = starts[at] if at < len(starts) else None
            own = row._replace(values={column: text, START: start})
            if (text := cell_text(own, column)).strip():
                blank = len(text) - len(text.lstrip())
                answers.append(
                    Answer(text.strip(), None if start in (None, "") else int(cell_number(own, START)) + blank)
                )
    return answers


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _literal(text: str) -> Any:
    """A list or an object that was written into a cell as JSON or Python; any other text as it is."""
    if text.lstrip().startswith(("[", "{")):
        # NumPy prints array(['a', 'b'], dtype=object), and so a table exported by `datasets` can hold that.
        plain = re.sub(r"\barray\((\[.*?\])(,\s*dtype=[^)]*)?\)", r"\1", text.strip(), flags=re.DOTALL)
        if (value := literal(plain)) is not None:
            return value
    return text


def locate(answers: list[Answer], context: str, where: str, tally: Tally) -> tuple[int, int]:
    """The characters of the first answer that the context holds."""
    for text, start in answers:
        if start is not None and start >= 0 and context.startswith(text, start):
            return start, start + len(text)
        places = [match.start() for match in re.finditer(re.escape(text), context)]
        if not places:
            continue
        if start is None:
            # "9" means the number, and not a digit of 1999.
            whole = re.search(rf"(?<!\w){re.escape(text)}(?!\w)", context)
            place = whole.start() if whole else places[0]
        else:
            tally[f"with a wrong {START}, moved to the nearest match"] += 1
            place = min(places, key=lambda each: abs(each - start))
        return place, place + len(text)
    raise BurnishError(
        f"{where}: the answer {brief(answers[0].text)} is not in its context. Copy it from the context letter for "
        "letter, or leave it empty if there is none. For answers in other words, use the task text-generation."
    )
