"""The names that people give their columns, and the guesses at a column's role that `columns.bind` makes from them."""

import re
from collections.abc import Collection, Mapping, Sequence

from burnish.data.table import normalized

INPUT = "input"
"""A role for what an instruction is about, as in Alpaca's data. It is guessed only beside such an instruction."""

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
# These count as much as the role's own name. As mere synonyms they would lose to a reading that left them out.
_ALIASES: dict[str, tuple[str, ...]] = {
    "context": ("premise", "passage", "article"),
    "reply": ("pos", "positives", "positive_passages", "positive_ctxs", "positive_contexts", "pos_docs"),
    "system": ("system_prompt", "system_message"),
    "tools": ("functions",),
    "template_options": ("chat_template_kwargs",),
}
# Names that are tried last, the likeliest first, since a table may have them beside a better one.
_LAST_RESORTS = {
    "label": ("kto_tag", "desirable"),
    "tokens": ("word", "token", "text", "sentence", "content", "data"),
    "tags": ("ner_tag", "ner", "tag", "spans", "entities", "ents", "label", "annotations"),
}
# Beside one of these, as in Alpaca's and SQuAD's columns, a synonym holds only a part of the role.
_RIVALS = {"prompt": ("instruction", "context")}
# Beside an instruction, the usual names of the role "input".
_INPUTS = ("input", "context", "question")
# The usual names of the roles "text" and "text_pair".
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
_NUMBERED_CHOICE = re.compile(r"(?P<stem>choice|option|ending)_?(?P<number>\d+|[a-h])")
_NEGATIVES = re.compile(r"(hard_)?neg(ative)?s?(_?\d+|_(passage|ctx|context|doc|document|text)s?)?")
_ROW_NUMBER = re.compile(r"(.*_)?(id|idx|index|uuid|no|number|row)|unnamed.*|#?")

ColumnsByRole = dict[str, list[str]]


def names_of(role: str) -> tuple[str, ...]:
    """The names of a column that leave no doubt that it is meant for this role."""
    return (role, *_ALIASES.get(role, ()))


def usual_names(role: str) -> tuple[str, ...]:
    """The role's own name, its synonyms and its last resorts."""
    return (role, *_SYNONYMS.get(role, ()), *_LAST_RESORTS.get(role, ()))


def by_name(wanted: Sequence[str], free: Sequence[str], synonyms: bool) -> ColumnsByRole:
    """Finds columns for roles by their own names, by the usual names of pairs and lists, and perhaps by synonyms."""
    columns = {normalized(column): column for column in free}
    found = {role: [columns[role]] for role in wanted if role in columns and role != INPUT}
    lacking = set(wanted) - set(found)

    if {"text", "text_pair"} <= lacking:
        found |= _find_pair(columns)
    if synonyms and {"prompt", INPUT} <= lacking:
        found |= _find_instruction(columns)
    if "choices" in lacking:
        found |= _find_choices(columns)
    if "negative" in wanted:
        negatives = [column for name, column in columns.items() if _NEGATIVES.fullmatch(name)]
        if negatives:
            found["negative"] = negatives

    for role in wanted:
        if role in found:
            continue
        names = _ALIASES.get(role, ())
        has_rival = any(rival in columns for rival in _RIVALS.get(role, ()))
        if synonyms and not has_rival:
            names += _SYNONYMS.get(role, ())
        matches = [column for column in free if normalized(column) in names and [column] not in found.values()]
        if len(matches) == 1:
            found[role] = matches
    return found


def _find_pair(columns: Mapping[str, str]) -> ColumnsByRole:
    pairs = [(first, second) for first, second in _PAIRS if first in columns and second in columns]
    if len(pairs) != 1:
        return {}
    first, second = pairs[0]
    return {"text": [columns[first]], "text_pair": [columns[second]]}


def _find_instruction(columns: Mapping[str, str]) -> ColumnsByRole:
    """Finds Alpaca's and Dolly's prompt, which is an instruction and perhaps what it is about."""
    inputs = [columns[name] for name in _INPUTS if name in columns]
    if "instruction" not in columns or len(inputs) > 1:
        return {}
    found = {"prompt": [columns["instruction"]]}
    if inputs:
        found[INPUT] = inputs
    return found


def _find_choices(columns: Mapping[str, str]) -> ColumnsByRole:
    """Finds columns such as ending0, ending1 and ending2, in the order of their numbers."""
    matches = [match for name in columns if (match := _NUMBERED_CHOICE.fullmatch(name))]
    stems = {match["stem"] for match in matches}
    if len(matches) < 2 or len(stems) > 1:
        return {}
    matches.sort(key=lambda match: match["number"].zfill(9))  # Padded, 2 comes before 10.
    return {"choices": [columns[match.string] for match in matches]}


def by_last_resort(lacking: Sequence[str], leftover: Sequence[str]) -> ColumnsByRole:
    columns = {normalized(column): column for column in leftover}
    found = {}
    for role in lacking:
        matches = [columns[name] for name in _LAST_RESORTS.get(role, ()) if name in columns]
        if matches:
            found[role] = matches[:1]
    return found


def by_elimination(
    lacking: Sequence[str], leftover: Sequence[str], all_roles: Collection[str], unlikely: Collection[str]
) -> ColumnsByRole:
    """Gives the one column that is left to the one role that is, unless its name says that it is something else."""
    likely = [column for column in leftover if normalized(column) not in unlikely]
    candidates = likely or leftover
    if len(lacking) != 1 or len(candidates) != 1:
        return {}
    (role,) = lacking
    (column,) = candidates
    if role == "messages":  # A conversation is never the column that happens to be left.
        return {}
    name = normalized(column)
    if name in all_roles or _ROW_NUMBER.fullmatch(name):
        return {}
    return {role: [column]}
