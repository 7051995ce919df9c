"""From rows to the ids of queries and replies."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from burnish.data.cells import cell_list, cell_text, holds_list
from burnish.data.columns import Columns, Form, bind, by_name
from burnish.data.dataset import Record, keep_long_row
from burnish.data.settings import DataSettings
from burnish.data.table import Row, Table, Tally
from burnish.data.tokenizer import Ids, Tokenizer
from burnish.errors import BurnishError, listing
from burnish.models.embedding import Embedder, Side
from burnish.tasks.retrieval.pairs import mark

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reader:
    tokenizer: Tokenizer
    embedder: Embedder
    data: DataSettings
    limit: int

    def pairs(self, rows: Sequence[Row], columns: Columns, tally: Tally) -> list[Record]:
        queries = [_text(row, columns, "query") for row in rows]
        groups = [[_text(row, columns, "reply"), *_negatives(row, columns)] for row in rows]
        replies = iter(self._ids([text for group in groups for text in group], "reply"))
        records = []
        for row, text, group, first in zip(rows, queries, groups, self._ids(queries, "query"), strict=True):
            texts, lengths = zip(first, *(next(replies) for _ in group), strict=True)
            if not (text.strip() and group[0].strip()):
                tally["dropped with an empty text"] += 1
            elif keep_long_row(row, max(lengths), self.limit, self.data, tally):
                query, reply, *negatives = texts
                records.append(
                    {
                        "query": query,
                        "reply": reply,
                        "negatives": np.concatenate([query[:0], *negatives]),
                        "negative_lengths": np.array(list(map(len, negatives)), np.int32),
                        "query_mark": mark(query),
                        "reply_mark": mark(reply),
                        "length": max(map(len, texts)),
                    }
                )
        return records

    def singles(self, rows: Sequence[Row], columns: Columns, side: Side, tally: Tally) -> tuple[list[str], list[Ids]]:
        """Each row's text of that side, and its ids. None is dropped."""
        texts = [columns.text(row, side) for row in rows]
        encoded = self._ids(texts, side)
        for row, (_, length) in zip(rows, encoded, strict=True):
            keep_long_row(row, length, self.limit, self.data, tally)
        return texts, [ids for ids, _ in encoded]

    def _ids(self, texts: Sequence[str], side: Side) -> list[tuple[Ids, int]]:
        """Each text's ids within the limit, and its whole length."""
        embedder, tokenizer = self.embedder, self.tokenizer
        texts = [(embedder.query_prefix if side == "query" else embedder.reply_prefix) + text for text in texts]
        texts = [text.lower() for text in texts] if embedder.lower_case else texts
        found = []
        for text, whole in zip(texts, tokenizer.encode(texts), strict=True):
            ids = whole if len(whole) <= self.limit else tokenizer.encode_within([text], self.limit)[0][0]
            found.append((ids if len(ids) else tokenizer.checked([tokenizer.start_id or 0]), len(whole)))
        return found


def _text(row: Row, columns: Columns, role: str) -> str:
    """Empty also where a template has only empty cells to fill in."""
    text = columns.text(row, role)
    if "{" not in columns.templates.get(role, ""):
        return text
    bare = columns.text(Row(dict.fromkeys(columns.table.columns, ""), row.where), role)
    return "" if text.split() == bare.split() else text


def _negatives(row: Row, columns: Columns) -> list[str]:
    if "negative" not in columns:
        return []
    row = row._replace(values={name: _or_empty(row.values.get(name)) for name in columns.table.columns})
    texts = [_text(row, columns, "negative")] if "negative" in columns.templates else []
    for name in columns.of("negative"):
        texts += cell_list(row, name) if holds_list(row, name) else [cell_text(row, name)]
    return [text for text in texts if text.strip()]


def _or_empty(value: Any) -> Any:
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else value


def find_texts(table: Table, data: DataSettings, sides: Sequence[Side]) -> tuple[Side, Columns]:
    """Which of `sides` a table is read as in prediction, and how. A `text` or a lone column is of the first side.

    The recipe describes both sides of the training data, and this table may well hold only one.
    """
    stated: dict[str, Columns] = {side: found for side in sides if (found := _stated(table, data, side))}
    own = " ".join(data.templates.get(side, "") for side in stated)
    taken = [name for side, columns in stated.items() for name in columns.of(side)]
    free = [name for name in table.columns if name not in taken and f"{{{name}}}" not in own]
    named = by_name([*sides, "text"], free, synonyms=True)
    roles = (sides[0], "text", *sides[1:])
    role = next((role for role in roles if role in stated or role in named), None)
    side = next((side for side in sides if side == role), sides[0])
    if side in data.templates:
        columns = _bound(table, data, side)  # Or a refusal: the model was not trained on bare texts.
    elif role is None and len(table.columns) != 1:
        raise BurnishError(
            f"{table.name} has the columns {listing(table.columns)}. Name one, as in data.columns.{side}=NAME."
        )
    else:
        columns = stated.get(side) or Columns(table, {side: (named[role] if role else table.columns)[0]}, {})
    if sides[0] not in stated and sides[0] in {*data.columns, *data.templates}:
        logger.warning("%s lacks the recipe's %s, so it is read with %s.", table.name, sides[0], columns.describe())
    return side, columns


def _bound(table: Table, data: DataSettings, side: Side) -> Columns:
    own = {
        key: {role: at for role, at in getattr(data, key).items() if role == side} for key in ("columns", "templates")
    }
    return bind(table, (Form((side,)),), data.model_copy(update=own))


def _stated(table: Table, data: DataSettings, side: Side) -> Columns | None:
    """The recipe's own column or template for a side, if the table has what that needs."""
    try:
        return _bound(table, data, side) if side in {*data.columns, *data.templates} else None
    except BurnishError:
        return None
