"""A description of passes over data. Nothing is read until it is iterated, and each op gives a new pipeline."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from burnish.data.dataset import chunks, never_starved
from burnish.data.pipeline import batching, ordering, rows
from burnish.data.pipeline.passes import Origin, Passes, Stream
from burnish.data.table import Row, Tally
from burnish.data.vocabulary import Vocabulary
from burnish.errors import BurnishError, brief, listing, suggest

Names = str | Sequence[str]
_ENDLESS_BUFFER = 1024


@dataclass(frozen=True, eq=False, repr=False)
class Pipeline:
    """Dictionaries of fields: rows at first, and batches of NumPy arrays once batched. `read` makes one."""

    _stream: Stream
    _origin: Origin
    _sequences: batching.Sequences
    _items: Literal["rows", "packed rows", "batches"] = "rows"

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """The first pass."""
        return (dict(item.values) for item in self._passes.one(0))

    def __repr__(self) -> str:
        return f"<Pipeline of {self._items} from {self._origin.name}>"

    def at(self, number: int) -> dict[str, Any]:
        """That item of endlessly repeated passes, the same in any process. Asking in order is fast."""
        return dict(self._passes.at(_whole("at", "number", number, 0)).values)

    def count(self) -> int | None:
        """The items in the first pass, or None if it has no end."""
        return None if self._origin.endless else self._passes.length(0)

    @property
    def resumable(self) -> bool:
        """False if the source can be read only once, so that `at` cannot go back."""
        return self._origin.resumable

    def tokenize(self, vocabulary: Vocabulary | str | os.PathLike[str], fields: Names) -> "Pipeline":
        """Replaces the text of the fields by ids. The vocabulary may be a Hub id, a folder or a tokenizer.json."""
        self._needs("tokenize", "rows")
        if not isinstance(vocabulary, Vocabulary | str | os.PathLike):
            raise BurnishError(f"tokenize takes a Vocabulary, a Hub id or a path first, but got {brief(vocabulary)}.")
        if again := [name for name in names(fields) if name in self._sequences]:
            raise BurnishError(f'tokenize takes text, but "{again[0]}" is a sequence of numbers already.')
        loaded = vocabulary if isinstance(vocabulary, Vocabulary) else Vocabulary.load(vocabulary)
        tokenizing = rows.Tokenizing(loaded, names(fields), self._origin.endless)
        return self._then(lambda items, *_: tokenizing(items), _sequences=self._with(fields))

    def map(
        self, function: Callable[[dict[str, Any]], Mapping[str, Any]], *, sequences: Names | None = None
    ) -> "Pipeline":
        """Replaces each item by the function's result, which must depend on nothing else if runs are to resume.

        `sequences` names all the result's fields that have a time axis. Default: those that had one before.
        """
        if sequences and self._items != "rows":
            raise BurnishError(
                f"map: {self._items} are padded already, so a new sequence would get no mask. Put map earlier, or "
                'leave `sequences` out and weigh the field by a mask, as in add_loss_weights(FIELD, by="text_mask").'
            )
        # A new sequence is most often an old one renamed or shifted, so it is padded no wider than they are.
        widest, chosen = _widest(self._sequences.values()), self._sequences if sequences is None else names(sequences)
        kept = {name: self._sequences.get(name, widest) for name in chosen}
        return self._then(lambda items, *_: (rows.mapped(item, function, kept) for item in items), _sequences=kept)

    def shuffle(self, seed: int = 0, *, buffer: int | None = None) -> "Pipeline":
        """A new order in each pass. It holds `buffer` items: by default all, or 1,024 of an endless source."""
        seed = _whole("shuffle", "seed", seed, 0)
        default = _ENDLESS_BUFFER if self._origin.endless else None
        size = default if buffer is None else _whole("shuffle", "buffer", buffer)
        return self._then(
            lambda items, number, _: ordering.shuffled(items, size, seed, number),
            _origin=replace(self._origin, shuffled=True),
        )

    def split(self, share: float, seed: int = 0) -> tuple["Pipeline", "Pipeline"]:
        """The rows to train on, and a held-out share of them that is the same in every pass."""
        self._needs("split", "rows")
        seed = _whole("split", "seed", seed, 0)
        if not isinstance(share, float | np.floating) or not 0 < share < 1:
            raise BurnishError(f"split: the held-out share should be between 0 and 1, but is {brief(share)}.")
        if self._origin.endless:
            raise BurnishError(f"{self._origin.name} has no end, so it has no share to hold out. Evaluate on a file.")
        if self._origin.shuffled:
            raise BurnishError("Put split before shuffle and mix: after them each pass would hold out other rows.")

        def side(held_out: bool) -> Pipeline:
            return replace(
                self,
                _stream=lambda *_: ordering.side(self._passes, share, seed, held_out),
                _origin=Origin(self._origin.name + " (held out)" * held_out),
            )

        return side(False), side(True)

    def filter_by_length(
        self, max_length: int | None = None, min_length: int = 0, *, fields: Names | None = None
    ) -> "Pipeline":
        """Keeps the rows whose longest sequence, among `fields` if given, is within both bounds inclusive."""
        chosen = self._timed("filter_by_length", fields)
        least = _whole("filter_by_length", "min_length", min_length, 0)
        most = None if max_length is None else _whole("filter_by_length", "max_length", max_length, max(least, 1))

        def kept(items: Iterator[Any], _: int, tally: Tally) -> Iterator[Any]:
            within = partial(rows.within, fields=chosen, least=least, most=most, tally=tally)
            return never_starved(self._origin.name, within, items, tally) if self._origin.endless else within(items)

        return self._then(kept, _sequences=self._with(chosen, most))

    def truncate(self, length: int, *, fields: Names | None = None, keep_end: bool = False) -> "Pipeline":
        """Cuts every sequence, or those among `fields`, to its first `length` steps, or to its last."""
        chosen, length = self._timed("truncate", fields), _whole("truncate", "length", length)
        return self._then(
            lambda items, _, tally: (rows.truncated(row, chosen, length, keep_end, tally) for row in items),
            _sequences=self._with(chosen, length),
        )

    def add_loss_weights(self, field: str, *, by: str | None = None, ignore: float | None = None) -> "Pipeline":
        """Adds FIELD_weights in the field's shape: 1, or the field `by`; and 0 on padding and where it is `ignore`."""
        name = f"{field}_weights"
        timed = {name: self._sequences[field]} if field in self._sequences else {}
        return self._then(
            lambda items, *_: (rows.weighted(item, field, by, ignore) for item in items),
            _sequences={**self._sequences, **timed},
        )

    def pack(self, length: int) -> "Pipeline":
        """Joins rows into ones of `length` steps, with segment ids from 1 in FIELD_mask, and FIELD_positions.

        Any other numeric field gets a slot for each segment: segment k has slot k - 1.
        """
        self._timed("pack", None)
        length, sequences = _whole("pack", "length", length), self._sequences
        return self._then(
            lambda items, *_: batching.packed(items, sequences, length),
            _origin=replace(self._origin, uneven=self._origin.uneven or self._origin.shuffled),
            _sequences={},
            _items="packed rows",
        )

    def batch(self, size: int) -> "Pipeline":
        """Stacks the numeric fields of `size` rows. Sequences are padded and get FIELD_mask. The last may be short."""
        self._needs("batch", "rows", "packed rows")
        size = _whole("batch", "size", size)
        return self._batched(lambda items: map(batching.Group, chunks(items, size)))

    def bucket_by_length(
        self, boundaries: Sequence[int], batch_sizes: int | Sequence[int], *, fields: Names | None = None
    ) -> "Pipeline":
        """Like `batch`, but a row joins the first bucket whose boundary it is within, and is padded to that.

        Longer rows go to one more bucket, so there is one more size than boundaries, or one size for all.
        """
        op = "bucket_by_length"
        chosen, edges = (
            self._timed(op, fields),
            [_whole(op, "a boundary", each) for each in np.ravel(boundaries).tolist()],
        )
        sizes = [_whole(op, "a batch size", each) for each in np.ravel(batch_sizes).tolist()]
        sizes *= 1 if np.ndim(batch_sizes) else len(edges) + 1
        if any(low >= high for low, high in pairwise(edges)):
            raise BurnishError(f"{op}: the boundaries should rise, but are {edges}.")
        if len(sizes) != len(edges) + 1:
            raise BurnishError(
                f"{op}: {len(edges)} boundaries make {len(edges) + 1} buckets, but there are {len(sizes)} batch sizes."
            )
        return self._batched(lambda items: batching.bucketed(items, chosen, edges, sizes))

    @cached_property
    def _passes(self) -> Passes:
        return Passes(self._stream, self._origin)

    def _then(self, op: Callable[[Iterator[Row], int, Tally], Iterator[Row]], **changes: Any) -> "Pipeline":
        return replace(self, _stream=lambda number, tally: op(self._stream(number, tally), number, tally), **changes)

    def _batched(self, groups: Callable[[Iterator[Row]], Iterator[batching.Group]]) -> "Pipeline":
        return self._then(
            lambda items, *_: batching.batches(groups(items), self._sequences), _sequences={}, _items="batches"
        )

    def _needs(self, op: str, *items: str) -> None:
        if self._items not in items:
            raise BurnishError(f"{op} works on rows, but this pipeline gives {self._items}. Put {op} earlier.")

    def _timed(self, op: str, fields: Names | None) -> list[str]:
        """The sequences that an op is to work on, with their loss weights."""
        self._needs(op, "rows")
        if not self._sequences:
            raise BurnishError(f"{op} needs a sequence. Tokenize first, or name one in `sequences`, of read or of map.")
        chosen = names(fields or list(self._sequences))
        if unknown := [name for name in chosen if name not in self._sequences]:
            raise BurnishError(f'{op}: "{unknown[0]}" is not a sequence.{suggest(unknown[0], self._sequences)}')
        return [name for name in self._sequences if name in chosen or name.removesuffix("_weights") in chosen]

    def _with(self, fields: Names, limit: int | None = None) -> batching.Sequences:
        limits = {name: min(filter(None, (limit, self._sequences.get(name))), default=None) for name in names(fields)}
        return {**self._sequences, **limits}


def mix(pipelines: Sequence[Pipeline], weights: Sequence[float] | None = None, *, seed: int = 0) -> Pipeline:
    """Without weights, a pass has each item of each pipeline once. With them it has no end, and draws by weight.

    Endless pipelines are always drawn from, by default equally.
    """
    if isinstance(pipelines, Pipeline) or not pipelines or not all(isinstance(each, Pipeline) for each in pipelines):
        raise BurnishError(f"mix takes a list of pipelines, but got {brief(pipelines)}.")
    first, origins, seed = pipelines[0], [each._origin for each in pipelines], _whole("mix", "seed", seed, 0)
    for each in pipelines:
        if each._items != first._items or each._sequences.keys() != first._sequences.keys():
            raise BurnishError(
                f"mix needs pipelines of one kind, but got {first!r} with the sequences {list(first._sequences)}, "
                f"and {each!r} with {list(each._sequences)}."
            )
    shares = np.ones(len(pipelines)) if weights is None else np.array(weights, float)
    if shares.shape != (len(pipelines),) or not (shares >= 0).all() or not 0 < shares.sum() < np.inf:
        raise BurnishError(
            f"mix needs {len(pipelines)} weights, none negative and not all 0, but got {brief(weights)}."
        )
    origin = Origin(
        listing(each.name for each in origins),
        endless=weights is not None or any(each.endless for each in origins),
        resumable=all(each.resumable for each in origins),
        shuffled=True,
        uneven=any(each.uneven for each in origins),
    )
    sources = [each._passes for each in pipelines]
    sequences = {name: _widest([each._sequences[name] for each in pipelines]) for name in first._sequences}

    def stream(number: int, tally: Tally) -> Iterator[Row]:
        if origin.endless:
            return ordering.drawn(sources, shares.tolist(), seed, number)
        return ordering.interleaved(sources, seed, number)

    return Pipeline(stream, origin, sequences, first._items)


def names(fields: Names) -> list[str]:
    found = list(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else [fields]
    if not all(isinstance(name, str) for name in found):
        raise BurnishError(f"Fields are given as a name or a list of names, not as {brief(fields)}.")
    return found


def _widest(limits: Collection[int | None]) -> int | None:
    return max(filter(None, limits), default=None) if all(limits) else None


def _whole(op: str, name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise BurnishError(f"{op}: {name} should be a whole number of at least {least}, but is {brief(value)}.")
    return int(value)
