"""Which column, or which template of columns, plays each role of a task.

A task names what it reads by roles, such as "prompt" and "completion", and offers one or more `Form`s of them. `bind`
matches a table's columns to one form, from the recipe's `data.columns` and `data.templates` and then by the columns'
names, which `column_names.py` knows. Where there is doubt it refuses. The task then reads each row through the
resulting `Columns`.
"""

import json
import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from itertools import islice
from typing import Any

from burnish.data.cells import cell_number, cell_text, cell_truth, is_blank, is_null, is_null_or_empty
from burnish.data.column_names import INPUT, ColumnsByRole, by_elimination, by_last_resort, by_name, usual_names
from burnish.data.paths import is_path, with_paths
from burnish.data.settings import TEMPLATE_FIELD, DataSettings, stated_names, template_fields
from burnish.data.table import SURVEYED_ROWS, Row, Table, Tally, normalized
from burnish.errors import BurnishError, brief, listing, suggest

logger = logging.getLogger(__name__)

WEIGHT = "weight"
"""A role that is never guessed: a column of that name may well be about parcels."""
KEEP = "keep"
"""A role whose column is true in the rows to learn from. `bind` never guesses it, for the name says too little."""
SPANS = "spans"
"""A role for entities that are given by their characters, in place of a tag for each word."""
SENTENCE_ID = "sentence_id"
"""A role that says which sentence a word belongs to, in a table that has a word a row."""
RELEVANCE = "relevance"
"""A role that says whether a row's reply is right for its query."""

# A name is too little to go by for these. A task may still find them by what their cells hold.
_ROLES_NOT_GUESSED = (WEIGHT, KEEP, SPANS, SENTENCE_ID, RELEVANCE)
_ROLES_OF_SEVERAL_COLUMNS = ("target", "choices", "negative")
_ROLES_WITHOUT_TEMPLATES = ("target", "choices", "history", "tools", "template_options", *_ROLES_NOT_GUESSED)
# One text may serve every row in these, as a question that is asked of each context.
_ROLES_THAT_MAY_BE_CONSTANT = ("system", "question", "text_pair")
_ROLES_OF_NUMBERS = ("target", WEIGHT, KEEP)
# A row may have no value for these, unless its task asks for one.
_ROLES_THAT_MAY_BE_NULL = (
    "completion",
    "negative",
    "answer_start",
    SENTENCE_ID,
    INPUT,
    "system",
    "history",
    "tools",
    "template_options",
)


@dataclass(frozen=True)
class Form:
    """A set of roles that a task can work from."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    several: tuple[str, ...] = ()
    """Those of its roles that may have a list of columns here, although other tasks give them one."""
    named_only: tuple[str, ...] = ()
    """Those of its roles that never go to a column merely because it is left over."""
    gives_way: bool = False
    """Whether a table that fills another form as well is read in that one."""

    @property
    def roles(self) -> tuple[str, ...]:
        return self.required + self.optional


@dataclass(frozen=True)
class Columns:
    """A table, with what plays each role in it. A role is in at most one of the three mappings."""

    table: Table
    named: Mapping[str, str]
    """The roles that one column plays."""
    templates: Mapping[str, str]
    """The roles whose text is built from columns."""
    listed: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The roles that several columns play together."""
    declined: Collection[str] = ()
    """The optional roles that the recipe gives to no column, with an empty list."""
    advice: Mapping[str, str | None] = field(default_factory=dict)
    """By unused column, a task's own advice for the warning of `data/unused.py`. None silences the warning."""
    unused_go_to: str | None = None
    """What gets the columns that play no role, if anything does."""
    is_sample: bool = False
    """Whether the source goes on after these rows, and so may have labels that they lack."""

    def __contains__(self, role: str) -> bool:
        return role in self.named or role in self.templates or role in self.listed

    def rows(self, tally: Tally) -> Iterator[Row]:
        """The table's rows, each with its number."""
        for number, row in enumerate(self.table.rows(tally), 1):
            yield Row(row.values, row.where, row.decimal_marks, number)

    def first_rows(self) -> list[Row]:
        """The rows from which a task tells what a column holds."""
        return list(islice(self.table.rows(Tally()), SURVEYED_ROWS))

    @cached_property
    def used(self) -> list[str]:
        """The columns that play a role, or that a template names."""
        used = [column for role in (*self.named, *self.listed) for column in self.of(role)]
        for role, template in self.templates.items():
            used += _template_columns(self.table, role, template)
        return used

    @cached_property
    def unused(self) -> list[str]:
        made_from = self.table.made_from
        read = {*self.used, *(made_from[column] for column in self.used if column in made_from)}
        return [column for column in self.table.columns if column not in read and self._is_in_source(column)]

    def _is_in_source(self, column: str) -> bool:
        """False for a column that a conversion made. A path stands for a field that the source has."""
        made_from = self.table.made_from
        return column not in made_from or column.startswith(f"{made_from[column]}.")

    def with_roles(self, **named: str | None) -> "Columns":
        """A copy in which these roles are played by these columns. None takes a role's column away."""
        kept = {role: column for role, column in {**self.named, **named}.items() if column is not None}
        return replace(self, named=kept)

    def with_synonyms_of(self, *roles: str) -> "Columns":
        """Seeks optional roles by their synonyms, which `bind` does not try once a form is filled without them."""
        wanted = [role for role in roles if role not in self.declined]
        found = by_name(wanted, self.unused, synonyms=True)
        return self.with_roles(**{role: names[0] for role, names in found.items()})

    def with_advice(self, advice: Mapping[str, str | None]) -> "Columns":
        return replace(self, advice={**self.advice, **advice})

    def with_rows(self, rows: Callable[[Tally], Iterator[Row]], added: Sequence[str] = ()) -> "Columns":
        """A copy that reads these rows, which may have `added` columns.

        The table keeps its digest, so the rows must follow from its content and from the roles alone.
        """
        return replace(self, table=replace(self.table, columns=(*self.table.columns, *added), rows=rows))

    def sample(self, row_count: int) -> "Columns":
        """A copy that ends after so many rows."""
        rows = self.table.rows
        if next(islice(rows(Tally()), row_count - 1, None), None) is None:
            return self
        return replace(self.with_rows(lambda tally: islice(rows(tally), row_count)), is_sample=True)

    def of(self, role: str) -> Sequence[str]:
        """The columns that play a role. There are none for a template."""
        if role in self.named:
            return [self.named[role]]
        return self.listed.get(role, ())

    def text(self, row: Row, role: str) -> str:
        """The text of the role's column, or its template filled in."""
        if role in self.named:
            return cell_text(row, self.named[role])

        def fill(match: re.Match[str]) -> str:
            name = match["name"]
            if name is None:
                doubled_brace = match[0]
                return doubled_brace[0]
            return cell_text(row, find_column(row.where, self.table.columns, name, role))

        return TEMPLATE_FIELD.sub(fill, self.templates[role])

    def weight(self, row: Row) -> float:
        """How much the row counts in training."""
        if WEIGHT not in self.named:
            return 1.0
        column = self.named[WEIGHT]
        weight = cell_number(row, column)
        if weight < 0:
            raise BurnishError(f'{row.where}: the weight in "{column}" is {weight:g}. It must be 0 or more.')
        return weight

    def complete(self, rows: Sequence[Row], roles: Sequence[str], drop: bool, tally: Tally) -> list[Row]:
        """Applies `data.missing`: a row that lacks a value is dropped or refused. `roles` are those that need one."""
        tests = self._tests_of_missing(roles)
        kept = []
        for row in rows:
            lacking = [column for column, is_missing in tests.items() if is_missing(row.values.get(column))]
            if not lacking:
                kept.append(row)
            elif drop:
                tally["dropped with a missing value"] += 1
            else:
                raise BurnishError(f'{row.where}: "{lacking[0]}" has no value. Fill it in, or set data.missing="drop".')
        return kept

    def wanted(self, rows: Sequence[Row], tally: Tally) -> Sequence[Row]:
        """Leaves out the rows that are marked as not to be learnt."""
        if WEIGHT not in self.named and KEEP not in self.named:
            return rows
        kept = []
        for row in rows:
            if KEEP in self.named and not cell_truth(row, self.named[KEEP]):
                advice = f"If that column means something else, set data.columns.{KEEP}=[]."
                tally.warn(f'dropped because "{self.named[KEEP]}" is false', row.where, advice)
            elif self.weight(row) == 0:
                tally["dropped with a weight of 0"] += 1
            else:
                kept.append(row)
        return kept

    def describe_unused(self) -> str:
        heading = "unused columns" if self.unused_go_to is None else f"columns that only {self.unused_go_to} get"
        return f"{heading}: {', '.join(self.unused)}"

    def describe(self) -> str:
        """The roles as a recipe would state them."""
        parts = [f'{role} = "{column}"' for role, column in self.named.items()]
        parts += [f"{role} = {json.dumps(columns, ensure_ascii=False)}" for role, columns in self.listed.items()]
        parts += [f"{role} = {template!r}" for role, template in self.templates.items()]
        return ", ".join(parts) or "no column in a role"

    def _tests_of_missing(self, needed_roles: Sequence[str]) -> dict[str, Callable[[Any], bool]]:
        """For each column that is read, what tells that a value is missing from it."""
        tests: dict[str, Callable[[Any], bool]] = {}
        for role in (*self.named, *self.templates):
            if role in _ROLES_THAT_MAY_BE_NULL and role not in needed_roles:
                continue
            for column in self.of(role) or _template_columns(self.table, role, self.templates[role]):
                tests[column] = is_null

        # In a file without nulls, an empty cell has to stand for one. A prompt, for example, may still be empty.
        for role in (*needed_roles, WEIGHT, KEEP):
            for column in self.of(role):
                if role in _ROLES_OF_NUMBERS:
                    tests[column] = _lacks_a_number
                else:
                    tests[column] = is_null if self.table.has_nulls else is_null_or_empty
        return tests


def _lacks_a_number(value: Any) -> bool:
    return any(map(is_blank, value)) if isinstance(value, list) else is_blank(value)


class _Guessing(IntEnum):
    """How far a search for columns goes. Each level is tried only if those before it fill no form."""

    OWN_NAMES = 0
    SYNONYMS = 1
    LEFTOVER = 2


def bind(table: Table, forms: Sequence[Form], settings: DataSettings, unlikely: Collection[str] = ()) -> Columns:
    """Finds the one way in which the table fills one of the forms. A guess prefers other columns to `unlikely` ones."""
    all_roles = _roles_of(forms)
    _check_roles(settings, forms)
    _check_templates(table, settings.templates)
    table = with_paths(table, stated_names(settings.columns, settings.templates))
    templates = dict(settings.templates)
    declined = [role for role, names in settings.columns.items() if not _as_list(names)]
    given = {
        role: [find_column(table.name, table.columns, name, role) for name in _as_list(names)]
        for role, names in settings.columns.items()
        if role not in declined
    }
    stated_roles = {*given, *templates}
    possible_forms = [form for form in forms if stated_roles <= set(form.roles)]
    not_sought = {*stated_roles, *declined, *_ROLES_NOT_GUESSED}
    free = _free_columns(table, given, templates)

    def read_as(form: Form, guessing: _Guessing) -> Columns | None:
        sought = [role for role in form.roles if role not in not_sought]
        found = by_name(sought, free, synonyms=guessing >= _Guessing.SYNONYMS)
        lacking = [role for role in form.required if role not in stated_roles and role not in found]
        if guessing >= _Guessing.LEFTOVER:
            guessable = [role for role in lacking if role in sought]
            found |= by_last_resort(guessable, _leftover(free, found))
            still_lacking = [role for role in guessable if role not in found and role not in form.named_only]
            found |= by_elimination(still_lacking, _leftover(free, found), all_roles, unlikely)
        if any(role not in found for role in lacking):
            return None
        return replace(_to_columns(table, given | found, templates), declined=declined)

    for guessing in _Guessing:
        filled = {form: reading for form in possible_forms if (reading := read_as(form, guessing)) is not None}
        readings = [reading for form, reading in filled.items() if not form.gives_way] or list(filled.values())
        if len(readings) == 1:
            return readings[0]
        if readings:
            choices = "; or ".join(reading.describe() for reading in readings)
            raise BurnishError(f"{table.name} can be read in several ways: {choices}. Choose with data.columns.")
    raise _no_reading_error(table, possible_forms or forms, stated_roles, free)


def for_prediction(table: Table, forms: Sequence[Form], trained: Sequence[Form], settings: DataSettings) -> Columns:
    """Like `bind`, with the settings of a run that was trained on the forms `trained`, and perhaps on another file.

    The roles that only training has are passed over, and a column that this table lacks is sought anew.
    """
    training_only = set(_roles_of(trained)) - set(_roles_of(forms))
    templates = {role: template for role, template in settings.templates.items() if role not in training_only}
    present = {}
    absent = []
    for role, names in settings.columns.items():
        if role in training_only:
            continue
        if all(_lookup(table.columns, name) or is_path(name, table) for name in _as_list(names)):
            present[role] = names
        else:
            absent.append(names)

    # The file may still have its answers, which must not be taken for the input. A whole text is no answer.
    answer_names: set[str] = set()
    for role in training_only:
        answer_names.update(normalized(name) for name in _as_list(settings.columns.get(role, [])))
        if role != "text":
            answer_names.update(usual_names(role))

    settings = settings.model_copy(update={"columns": present, "templates": templates})
    columns = bind(table, forms, settings, unlikely=answer_names)
    if absent:
        logger.warning("%s has no column %s, so it is read with %s.", table.name, listing(absent), columns.describe())
    return columns


def find_column(where: str, columns: Collection[str], name: str, purpose: str) -> str:
    """Finds the column of that name, letter case and spacing aside."""
    column = _lookup(columns, name)
    if column is None:
        raise BurnishError(
            f'{where} has no column "{name}", which the recipe names for {purpose}.{suggest(name, columns)}'
        )
    return column


def _leftover(free: Sequence[str], found: ColumnsByRole) -> list[str]:
    return [column for column in free if not any(column in columns for columns in found.values())]


def _check_roles(settings: DataSettings, forms: Sequence[Form]) -> None:
    roles = _roles_of(forms)
    take_several = {*_ROLES_OF_SEVERAL_COLUMNS, *(role for form in forms for role in form.several)}
    for role in [*settings.columns, *settings.templates]:
        if role not in roles:
            raise BurnishError(f'"{role}" is not a column role of this task.{suggest(role, roles)}')
        if role in settings.columns and role in settings.templates:
            raise BurnishError(f"The role {role} has both a column and a template. Keep one.")
        if role in settings.templates and role in _ROLES_WITHOUT_TEMPLATES:
            raise BurnishError(f"The role {role} is not a text, so it cannot have a template. Use data.columns.")
    for role, names in settings.columns.items():
        columns = _as_list(names)
        if len(columns) > 1 and role not in take_several:
            raise BurnishError(
                f"data.columns.{role} lists {len(columns)} columns, but takes one. A template can join texts."
            )
        if len(set(columns)) < len(columns):
            raise BurnishError(f"data.columns.{role} is {names}, but should list each column once.")


def _check_templates(table: Table, templates: Mapping[str, str]) -> None:
    """Refuses a template with no field. It is most often the name of a column, which has lost its braces."""
    for role, template in templates.items():
        if template_fields(template):
            continue
        column = _lookup(table.columns, template)
        if role in _ROLES_THAT_MAY_BE_CONSTANT and column is None and not template.isidentifier():
            continue
        advice = f"Put the name of a column in braces, as in {{{column or table.columns[0]}}}"
        if column is not None:
            advice += f", or set data.columns.{role}={column}"
        raise BurnishError(
            f"data.templates.{role} is {brief(template)}, which has no field, so every row would get that same text. "
            f"{advice}."
        )


def _no_reading_error(table: Table, forms: Sequence[Form], stated_roles: set[str], free: Sequence[str]) -> BurnishError:
    """Says what the task needs, and shows how to name a role that the first form lacks."""
    needs = ", or ".join(" and ".join(form.required) for form in forms)
    required = forms[0].required
    found = by_last_resort(required, free) | by_name(required, free, synonyms=True)
    lacking = [role for role in required if role not in stated_roles and role not in found]
    role = lacking[-1] if lacking else required[-1]

    advice = f"Say which column is which, as in data.columns.{role}=NAME"
    if role in ("prompt", "text"):
        advice += f', or join several with "data.templates.{role}={{ONE}}: {{ANOTHER}}"'
    elif role in forms[0].several:
        advice += f', or list a column of 0 and 1 for each, as in data.columns.{role}=["ONE", "ANOTHER"]'
    return BurnishError(
        f"{table.name} has the columns {listing(table.columns)}, but this task needs {needs}. {advice}."
    )


def _to_columns(table: Table, by_role: ColumnsByRole, templates: Mapping[str, str]) -> Columns:
    named = {role: columns[0] for role, columns in by_role.items() if len(columns) == 1}
    listed = {role: columns for role, columns in by_role.items() if len(columns) != 1}
    return Columns(table, named, templates, listed)


def _free_columns(table: Table, given: ColumnsByRole, templates: Mapping[str, str]) -> list[str]:
    """The columns that the recipe does not use."""
    taken = {column for columns in given.values() for column in columns}
    for role, template in templates.items():
        taken.update(_template_columns(table, role, template))
    taken.update(table.made_from.values())
    taken.update(name for name, source in table.made_from.items() if name.startswith(f"{source}."))
    return [column for column in table.columns if column not in taken]


def _template_columns(table: Table, role: str, template: str) -> list[str]:
    purpose = f"the template of {role}"
    return [find_column(table.name, table.columns, name, purpose) for name in template_fields(template)]


def _roles_of(forms: Sequence[Form]) -> list[str]:
    return list(dict.fromkeys(role for form in forms for role in form.roles))


def _lookup(columns: Collection[str], name: str) -> str | None:
    if name in columns:
        return name
    matches = [column for column in columns if normalized(column) == normalized(name)]
    return matches[0] if len(matches) == 1 else None


def _as_list(names: str | Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names
