"""Which column, or which template of columns, plays each role of a task."""

import json
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from burnish.data.cells import cell_number, cell_text
from burnish.data.settings import DataSettings
from burnish.data.table import Row, Table, Tally
from burnish.errors import BurnishError, listing, suggest

logger = logging.getLogger(__name__)

WEIGHT = "weight"
"""A role that is never guessed: a column of that name may well be about parcels."""

# Names that leave no doubt about the role.
_SYNONYMS = {
    "prompt": ("question", "input", "source"),
    "completion": ("answer", "response", "output", "target", "reference"),
    "text": ("sentence", "content"),
    "label": ("labels", "category", "class", "intent", "sentiment", "target"),
    "target": ("score", "label", "rating", "value"),
    "choices": ("options", "endings"),
    "messages": ("conversations", "conversation"),
    "tokens": ("words",),
    "tags": ("ner_tags", "labels"),
    "answers": ("answer",),
    "query": ("question", "anchor"),
    "reply": ("answer", "positive", "response", "passage", "document"),
}
# These count as much as the role's own name, or a reading that left them out would be found first.
_OTHER_NAMES = {
    "context": ("premise", "passage", "article"),
    "negative": ("negatives", "hard_negative", "hard_negatives"),
}
# Beside one of these, as in Alpaca's and SQuAD's columns, a synonym holds only a part of the role.
_RIVALS = {"prompt": ("instruction", "context")}
_PAIRS = (
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "passage"),
    *(
        (f"{stem}{first}", f"{stem}{second}")
        for stem in ("sentence", "text", "question")
        for first, second in (("1", "2"), ("_1", "_2"), ("_a", "_b"))
    ),
)
_CHOICE = re.compile(r"(choice|option|ending)_?(\d+|[a-h])")
_NEGATIVE = re.compile(r"(hard_)?negative_?\d+")
_SEVERAL = ("target", "choices", "negative")
# Rows may do without these, unless a task says otherwise.
_OPTIONAL = ("completion", "negative", "answer_start")
_SERIAL = re.compile(r"(.*_)?(id|idx|index|uuid|no|number|row)|unnamed.*|#?")
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")


@dataclass(frozen=True)
class Form:
    """A set of roles that a task can work from."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()

    @property
    def roles(self) -> tuple[str, ...]:
        return self.required + self.optional


@dataclass(frozen=True)
class Columns:
    table: Table
    named: Mapping[str, str]
    templates: Mapping[str, str]
    listed: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The roles that several columns play together."""

    def __contains__(self, role: str) -> bool:
        return role in self.named or role in self.templates or role in self.listed

    def of(self, role: str) -> Sequence[str]:
        """The columns that play a role."""
        return [self.named[role]] if role in self.named else self.listed.get(role, ())

    def text(self, row: Row, role: str) -> str:
        if role in self.named:
            return cell_text(row, self.named[role])

        def fill(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0][0]  # A doubled brace.
            return cell_text(row, find_column(row.where, self.table.columns, match[1], role))

        return _FIELD.sub(fill, self.templates[role])

    def weight(self, row: Row) -> float:
        """How much the row counts in training."""
        if WEIGHT not in self.named:
            return 1.0
        if (weight := cell_number(row, self.named[WEIGHT])) < 0:
            raise BurnishError(
                f'{row.where}: the weight in "{self.named[WEIGHT]}" is {weight:g}. It must be 0 or more.'
            )
        return weight

    def complete(self, rows: Sequence[Row], roles: Sequence[str], drop: bool, tally: Tally) -> list[Row]:
        """The rows with no null where a value is read. In a file without nulls, `roles` may not be empty either."""
        absent: dict[str, tuple[str | None, ...]] = {}
        for role in (*self.named, *self.templates):
            if role in roles or role not in _OPTIONAL:
                absent |= dict.fromkeys(self.of(role) or _fields(self.table, role, self.templates[role]), (None,))
        for role in (*roles, WEIGHT):
            absent |= dict.fromkeys(self.of(role), (None,) if self.table.has_nulls else (None, ""))
        kept = []
        for row in rows:
            column = next((column for column, gaps in absent.items() if row.values.get(column) in gaps), None)
            if column is None:
                kept.append(row)
            elif drop:
                tally["dropped with a missing value"] += 1
            else:
                raise BurnishError(f'{row.where}: "{column}" has no value. Fill it in, or set data.missing="drop".')
        return kept

    def describe(self) -> str:
        parts = [f'{role} = "{column}"' for role, column in self.named.items()]
        parts += [f"{role} = {json.dumps(columns, ensure_ascii=False)}" for role, columns in self.listed.items()]
        return ", ".join(parts + [f"{role} = {template!r}" for role, template in self.templates.items()])


def find_column(where: str, columns: Collection[str], name: str, purpose: str) -> str:
    """The column of that name, letter case and spacing aside."""
    if (found := _lookup(columns, name)) is None:
        raise BurnishError(
            f'{where} has no column "{name}", which the recipe names for {purpose}.{suggest(name, columns)}'
        )
    return found


def _fields(table: Table, role: str, template: str) -> list[str]:
    """The columns that a template reads."""
    names = [match[1] for match in _FIELD.finditer(template) if match[1] is not None]
    return [find_column(table.name, table.columns, name, f"the template of {role}") for name in names]


def _lookup(columns: Collection[str], name: str) -> str | None:
    if name in columns:
        return name
    matches = [column for column in columns if _plain(column) == _plain(name)]
    return matches[0] if len(matches) == 1 else None


def _plain(name: str) -> str:
    return "_".join(name.casefold().split())


def _several(names: str | Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def for_prediction(table: Table, forms: Sequence[Form], trained: Sequence[Form], settings: DataSettings) -> Columns:
    """Like `bind`, but the roles that only training has are passed over, and a column that is gone is sought anew."""
    spare = {role for form in trained for role in form.roles} - {role for form in forms for role in form.roles}
    named = {role: column for role, column in settings.columns.items() if role not in spare}
    gone = {role: at for role, at in named.items() if not all(_lookup(table.columns, each) for each in _several(at))}
    own = {
        "columns": {role: column for role, column in named.items() if role not in gone},
        "templates": {role: template for role, template in settings.templates.items() if role not in spare},
    }
    answers = {name for role in spare - {"text"} for name in (role, *_SYNONYMS.get(role, ()))}
    answers |= {_plain(name) for role in spare for name in _several(settings.columns.get(role, []))}
    columns = bind(table, forms, settings.model_copy(update=own), unlikely=answers)
    if gone:
        logger.warning(
            "%s has no column %s, so it is read with %s.", table.name, listing(gone.values()), columns.describe()
        )
    return columns


def bind(table: Table, forms: Sequence[Form], settings: DataSettings, unlikely: Collection[str] = ()) -> Columns:
    """Finds the one way in which the table fills one of the forms. A guess prefers other columns to `unlikely` ones."""
    roles = list(dict.fromkeys(role for form in forms for role in form.roles))
    _check_roles(settings, roles)
    templates = dict(settings.templates)
    given = {
        role: [find_column(table.name, table.columns, name, role) for name in _several(names)]
        for role, names in settings.columns.items()
    }
    taken = {column for columns in given.values() for column in columns}
    taken.update(column for role, template in templates.items() for column in _fields(table, role, template))
    free = [column for column in table.columns if column not in taken]
    open_forms = [form for form in forms if {*given, *templates} <= set(form.roles)]

    for boldness in range(3):
        readings = []
        for form in open_forms:
            sought = [role for role in form.roles if role not in {*given, *templates, WEIGHT}]
            found = by_name(sought, free, synonyms=boldness >= 1)
            if boldness >= 2:
                found |= _last([role for role in sought if role in form.required], found, free, roles, unlikely)
            found = given | found
            if all(role in found or role in templates for role in form.required):
                named = {role: columns[0] for role, columns in found.items() if len(columns) == 1}
                listed = {role: columns for role, columns in found.items() if role not in named}
                readings.append(Columns(table, named, templates, listed))
        if len(readings) == 1:
            return readings[0]
        if readings:
            choices = "; or ".join(reading.describe() for reading in readings)
            raise BurnishError(f"{table.name} can be read in several ways: {choices}. Choose with data.columns.")
    wanted = ", or ".join(" and ".join(form.required) for form in open_forms or forms)
    required = (open_forms or forms)[0].required
    known = {*given, *templates, *by_name(required, free, synonyms=True)}
    example = next((role for role in reversed(required) if role not in known), required[-1])
    template = f'"data.templates.{example}={{ONE}}: {{ANOTHER}}"'
    joining = f", or join several with {template}" if example in ("prompt", "text") else ""
    raise BurnishError(
        f"{table.name} has the columns {listing(table.columns)}, but this task needs {wanted}. "
        f"Say which column is which, as in data.columns.{example}=NAME{joining}."
    )


def _check_roles(settings: DataSettings, roles: Sequence[str]) -> None:
    for role in [*settings.columns, *settings.templates]:
        if role not in roles:
            raise BurnishError(f'"{role}" is not a column role of this task.{suggest(role, roles)}')
        if role in settings.columns and role in settings.templates:
            raise BurnishError(f"The role {role} has both a column and a template. Keep one.")
        if role in settings.templates and role in ("target", "choices", WEIGHT):
            raise BurnishError(f"The role {role} is not a text, so it cannot have a template. Use data.columns.")
    for role, names in settings.columns.items():
        count = len(_several(names))
        if count != 1 and role not in _SEVERAL:
            raise BurnishError(f"data.columns.{role} lists {count} columns, but takes one. A template can join texts.")
        if not count or len(set(_several(names))) < count:
            raise BurnishError(f"data.columns.{role} is {names}, but should list one or more columns, each once.")


def by_name(wanted: Sequence[str], free: Sequence[str], synonyms: bool) -> dict[str, list[str]]:
    """Columns for the roles, by their own names and by the usual names of pairs and choices; or by synonyms too."""
    by_plain = {_plain(column): column for column in free}
    found = {role: [by_plain[role]] for role in wanted if role in by_plain}
    pairs = [pair for pair in _PAIRS if set(pair) <= set(by_plain)]
    if len(pairs) == 1 and {"text", "text_pair"} <= set(wanted) - set(found):
        found |= {"text": [by_plain[pairs[0][0]]], "text_pair": [by_plain[pairs[0][1]]]}
    choices = [match for name in by_plain if (match := _CHOICE.fullmatch(name))]
    if "choices" in set(wanted) - set(found) and len(choices) > 1 and len({match[1] for match in choices}) == 1:
        found["choices"] = [by_plain[match[0]] for match in sorted(choices, key=lambda match: match[2].zfill(9))]
    if "negative" in set(wanted) - set(found) and (numbered := list(filter(_NEGATIVE.fullmatch, by_plain))):
        found["negative"] = [by_plain[name] for name in numbered]
    for role in wanted:
        plain = synonyms and by_plain.keys().isdisjoint(_RIVALS.get(role, ()))
        names = _OTHER_NAMES.get(role, ()) + (_SYNONYMS.get(role, ()) if plain else ())
        matches = [column for column in free if _plain(column) in names and [column] not in found.values()]
        if role not in found and len(matches) == 1:
            found[role] = matches
    return found


def _last(
    required: list[str], found: Mapping[str, list[str]], free: list[str], roles: list[str], unlikely: Collection[str]
) -> dict[str, list[str]]:
    """The one column that is left, for the one role that is."""
    lacking = [role for role in required if role not in found]
    if lacking == ["messages"]:  # A conversation is never the column that happens to be left.
        return {}
    left = [column for column in free if not any(column in columns for columns in found.values())]
    left = [column for column in left if _plain(column) not in unlikely] or left
    if len(lacking) == len(left) == 1 and _plain(left[0]) not in roles and not _SERIAL.fullmatch(_plain(left[0])):
        return {lacking[0]: left}
    return {}
