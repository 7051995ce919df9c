"""Packing an update's examples into micro-batches of a few fixed shapes.

Each new shape costs a compilation, so a run first chooses its shapes: `LengthBuckets` lists the candidates, and
`thinned` keeps those that are worth compiling. In each update, `plan` then gives every `Example` a place in a row,
`pack` writes the examples into the arrays of a `Batch`, and `unpack` takes a model's outputs apart again.

Which examples share a row changes speed and memory, never a result: they cannot see each other, their positions
restart, and their dropout keys follow them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from burnish.mesh.layout import ways
from burnish.noise import fold
from burnish.transformer.tokens import Tokens

# Narrower rows would save little attention, and waste more at their ends.
_MIN_WIDTH = 64
# A row is wider than this only if one example needs it.
_MAX_PREFERRED_WIDTH = 512
# Up to here, attention is too small a part of the work to give long examples shapes of their own.
_CHEAP_WIDTH = 128

# Spare shapes, as multiples of the smallest and of the largest size that a sample showed. They serve what it did not
# show, such as the short last update of an epoch, and are compiled only if they are met.
_SPARE_BELOW = (0.7, 0.5, 0.35, 0.25, 0.15)
_SPARE_ABOVE = (1.25, 1.55, 2.0, 2.5, 3.0)

_EMPTY_SLOT = -1

Size = tuple[int, int]
"""The numbers of tokens in an example and in its source. Both take the same row of their own arrays."""


# What goes in, and what comes out.


@dataclass(frozen=True)
class Example:
    """The tokens and the labels of one example, without padding."""

    ids: np.ndarray
    per_token: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Arrays as long as `ids`, such as targets, with zeros for padding. The model gets "types", "gains" and "reach"."""
    values: Mapping[str, ArrayLike] = field(default_factory=dict)
    """Arrays of one shape for all examples, such as a label."""
    segments: Sequence[int] = ()
    """The lengths of the parts of `ids` that must not see each other, if there are several."""
    source: np.ndarray | None = None
    """What the encoder of an encoder-decoder reads."""
    source_segments: Sequence[int] = ()
    """The lengths of the source's parts, one for each of `segments`."""
    shares_first: bool = False
    """Whether each later segment continues the first."""

    @property
    def size(self) -> Size:
        source_length = 0 if self.source is None else len(self.source)
        return len(self.ids), source_length


def side_by_side(examples: Sequence[Example]) -> Example:
    """Joins examples as the segments of one, so that they land in the same micro-batch."""
    names = examples[0].per_token
    sources = [example.source for example in examples if example.source is not None]
    return Example(
        ids=np.concatenate([example.ids for example in examples]),
        per_token={name: np.concatenate([example.per_token[name] for example in examples]) for name in names},
        segments=[len(example.ids) for example in examples],
        source=np.concatenate(sources) if sources else None,
        source_segments=[len(source) for source in sources],
    )


def sharing(examples: Sequence[Example], common: int) -> Example:
    """Joins examples that start with the same `common` tokens, so that this prefix is computed once.

    The prefix must have no targets. It becomes the first segment, and the rest of each example continues it.
    """
    prefix = _sliced(examples[0], slice(common))
    suffixes = [_sliced(example, slice(common, None)) for example in examples]
    joined = side_by_side([prefix, *suffixes])

    in_prefix = np.arange(len(joined.ids)) < common
    reach = np.where(in_prefix, len(suffixes), 0)
    return replace(joined, per_token={**joined.per_token, "reach": reach}, shares_first=True)


def _sliced(example: Example, span: slice) -> Example:
    return Example(example.ids[span], {name: array[span] for name, array in example.per_token.items()})


class Batch(eqx.Module):
    """A micro-batch. Its tokens lie in rows, and what belongs to a whole example lies in that example's slot."""

    tokens: Tokens
    per_token: dict[str, Array]
    values: dict[str, Array]
    example: Int[Array, " slot"]
    """The index of the example that a slot holds, among those that were packed, or -1."""
    first: Int[Array, "slot segment"]
    """The first token of each segment, as an index into the flattened rows."""
    last: Int[Array, "slot segment"]
    """The last token of each segment, likewise."""


# Choosing a run's shapes.


class Shape(NamedTuple):
    rows: int
    width: int

    @property
    def size(self) -> int:
        return self.rows * self.width


@dataclass(frozen=True)
class LengthBuckets:
    """The shapes of micro-batch that a run may compile.

    They grow in size up to the budget. After those come ever wider shapes, for the examples that no other row holds.
    """

    shapes: tuple[Shape, ...]
    budget: int
    """The number of tokens in a full micro-batch."""
    examples: int
    """The most examples that one micro-batch holds, and so its number of slots."""
    segments: int = 1
    """The most segments that one example has."""
    width: int = _MIN_WIDTH
    """The least width of a row, where a shape has several."""

    @staticmethod
    def fit(longest: int, examples: int, budget: int, width: int | None = None, parts: int = 8) -> "LengthBuckets":
        """Makes shapes for the multiples of `budget` / `parts` tokens, and then wider ones until `longest` fits.

        On a mesh, each shard of the batch dimension gets such a shape.
        """
        if not width:
            two_examples = min(2 * longest, _MAX_PREFERRED_WIDTH)
            width = max(two_examples, longest, _MIN_WIDTH)
        capacities = {_ceil_div(budget * part, parts) for part in range(1, parts + 1)}
        shapes = [_shape_for(capacity, width) for capacity in sorted(capacities)]

        while shapes[-1].width < longest:
            widest = shapes[-1].width
            wider = min(_ceil_div(3 * widest, 2), longest)
            if widest < budget:
                shapes.append(_shape_for(budget, wider))
            else:
                shapes.append(Shape(1, wider))

        shards = ways("batch")
        return LengthBuckets(
            shapes=tuple(Shape(shards * shape.rows, shape.width) for shape in shapes),
            budget=shards * budget,
            examples=min(examples, shards * budget),
            width=width,
        )

    @staticmethod
    def for_lengths(
        lengths: np.ndarray, examples: int, budget: int, parts: int = 8, brief: bool = True
    ) -> "LengthBuckets":
        """Like `fit`, with a width that suits the usual example, since attention costs more in a wider row.

        Rare long examples get wide shapes of their own. A `brief` use would not repay compiling those, so there every
        row holds the longest example, unless that is far longer than the rest.
        """
        longest = int(lengths.max())
        # About one batch in ten has an example above this quantile.
        high_quantile = 1 - 0.1 / min(examples, 32)
        median, usual_longest = np.quantile(lengths, [0.5, high_quantile], method="higher")

        width = max(usual_longest, _MIN_WIDTH)
        lengths_vary = usual_longest > 1.1 * median
        if lengths_vary:
            # Examples of one length fill a row each. Others need room for several, to fit together.
            width = max(width, min(2 * median, _MAX_PREFERRED_WIDTH))
        longest_is_near = longest <= 1.5 * width
        if longest <= _CHEAP_WIDTH or (brief and longest_is_near):
            width = max(width, longest)
        return LengthBuckets.fit(longest, examples, budget, int(width), parts)

    def holding(self, examples: Sequence[Example]) -> "LengthBuckets":
        """With a wider shape if one is needed, for examples whose lengths could not be known beforehand."""
        longest = max((max(example.size) for example in examples), default=0)
        # A small shape may be wide, but only a full one can take an example among many.
        if any(shape.width >= longest and shape.size >= self.budget for shape in self.shapes):
            return self
        width = _MIN_WIDTH * power_of_two(_ceil_div(longest, _MIN_WIDTH))
        shards = ways("batch")
        rows = shards * _ceil_div(self.budget, shards * width)
        return replace(self, shapes=(*self.shapes, Shape(rows, width)))

    def doubled(self) -> "LengthBuckets":
        """Buckets for twice the budget, with twice the usual number of shapes so that they lie as close together."""
        return LengthBuckets.fit(
            longest=self.shapes[-1].width,
            examples=self.examples,
            budget=2 * self.budget // ways("batch"),
            width=self.width,
            parts=16,
        )


def thinned(buckets: LengthBuckets, sizes: Sequence[int], repeats: float, tokens_a_shape: int) -> LengthBuckets:
    """Keeps only the shapes that save more time in padding than it takes to compile them.

    `sizes` are the sizes of a sample of the run's micro-batches, packed with `buckets`, and the whole run is `repeats`
    times as long as the sample. Compiling a shape takes as long as training on `tokens_a_shape` tokens.
    """
    full_index = next(index for index, shape in enumerate(buckets.shapes) if shape.size >= buckets.budget)
    full_shape = buckets.shapes[full_index]
    usual_shapes = buckets.shapes[: full_index + 1]
    wide_shapes = buckets.shapes[full_index + 1 :]

    def smallest_shape_for(size: float) -> Shape:
        return next((shape for shape in usual_shapes if shape.size >= size), full_shape)

    sample = np.minimum(sizes, buckets.budget)
    largest = int(sample.max())
    wanted_sizes = [
        *_sizes_worth_compiling(sample, least_saving=tokens_a_shape / repeats),
        *(factor * sample.min() for factor in _SPARE_BELOW),
        *(factor * largest for factor in _SPARE_ABOVE),
        buckets.budget,
    ]
    wanted_shapes = {smallest_shape_for(size) for size in wanted_sizes}
    shapes = [shape for shape in usual_shapes if shape in wanted_shapes]

    shards = ways("batch")
    for wide in wide_shapes:
        # A rare long example should not make an update of the usual size as large as the budget.
        rows = shards * _ceil_div(largest, shards * wide.width)
        if rows < wide.rows:
            shapes.append(Shape(rows, wide.width))
        shapes.append(wide)
    return replace(buckets, shapes=tuple(shapes))


def _sizes_worth_compiling(sample: np.ndarray, least_saving: float) -> set[int]:
    """Starts from the largest size, and greedily adds the one that saves most padding while it saves enough."""

    def padded_total(sizes: set[int]) -> int:
        ordered = np.array(sorted(sizes))
        return ordered[np.searchsorted(ordered, sample)].sum()

    candidates = np.unique(sample).tolist()
    kept = {int(sample.max())}
    while True:
        best = min(candidates, key=lambda size: padded_total(kept | {size}))
        saving = padded_total(kept) - padded_total(kept | {best})
        if saving <= least_saving:
            return kept
        kept.add(best)


def power_of_two(count: int) -> int:
    """The least power of two that is at least `count`. Sizes that are rounded so take few shapes."""
    return 1 << max(count - 1, 0).bit_length()


def _shape_for(capacity: int, width: int) -> Shape:
    """Spreads `capacity` tokens over as many rows as leaves each at least `width` wide, or else over one."""
    rows = max(1, capacity // width)
    return Shape(rows, _ceil_div(capacity, rows))


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


# Giving each example of an update its place.


class Placement(NamedTuple):
    """Where an example starts in a micro-batch."""

    example: int
    row: int
    column: int
    source_column: int


def plan(sizes: Sequence[Size], buckets: LengthBuckets) -> list[tuple[Shape, list[Placement]]]:
    """Shares examples out among micro-batches, by first-fit decreasing bin packing.

    Micro-batches have the full budget while there are tokens to fill them. The rest get the smallest shape they fit.
    """
    lengths = [max(size) for size in sizes]
    waiting = sorted(range(len(sizes)), key=lengths.__getitem__, reverse=True)
    planned = []
    while waiting:
        shape, placements = _plan_micro_batch(waiting, sizes, buckets)
        planned.append((shape, placements))
        placed = {placement.example for placement in placements}
        waiting = [example for example in waiting if example not in placed]
    return planned


def _plan_micro_batch(
    waiting: list[int], sizes: Sequence[Size], buckets: LengthBuckets
) -> tuple[Shape, list[Placement]]:
    """Finds the first shape that takes all the waiting examples, or is full. The longest of them comes first."""
    longest = max(sizes[waiting[0]])
    tokens = sum(sizes[example][0] for example in waiting)
    source_tokens = sum(sizes[example][1] for example in waiting)
    least_size = min(max(tokens, source_tokens), buckets.budget)
    most_examples = min(len(waiting), buckets.examples)

    planned = None
    for shape in buckets.shapes:
        if shape.width < longest or shape.size < least_size:
            continue
        placements = _first_fit(waiting, sizes, shape, buckets.examples)
        planned = shape, placements
        if len(placements) == most_examples or shape.size >= buckets.budget:
            break
    assert planned, f"no shape of {buckets} holds {longest} tokens"
    return planned


def _first_fit(waiting: list[int], sizes: Sequence[Size], shape: Shape, slots: int) -> list[Placement]:
    """Puts each example in the first row that has room for it and for its source, and skips it if none has."""
    used = np.zeros(shape.rows, int)
    source_used = np.zeros(shape.rows, int)
    placements = []
    for example in waiting:
        length, source_length = sizes[example]
        has_room = (used <= shape.width - length) & (source_used <= shape.width - source_length)
        row = int(has_room.argmax())
        if not has_room[row]:
            continue
        placements.append(Placement(example, row, int(used[row]), int(source_used[row])))
        used[row] += length
        source_used[row] += source_length
        if len(placements) == slots:
            break
    return placements


# Writing the arrays, and reading the outputs.


def pack(examples: Sequence[Example], buckets: LengthBuckets, key: Any = None) -> list[Batch]:
    """Makes micro-batches that hold each example once. With the update's `key`, they carry keys for dropout."""
    batches = []
    for shape, placements in plan([example.size for example in examples], buckets):
        slots = [(examples[placement.example], placement) for placement in placements]
        source = None
        if examples[placements[0].example].source is not None:
            source = _source_tokens(slots, shape, buckets, key)
            shape = _narrowed(shape, slots)
        batches.append(_fill_batch(slots, shape, buckets, key, source))
    return batches


_Slots = Sequence[tuple[Example, Placement]]
"""The examples of one micro-batch with their places, in the order of their slots."""


def _fill_batch(slots: _Slots, shape: Shape, buckets: LengthBuckets, key: Any, source: Tokens | None = None) -> Batch:
    first_example, _ = slots[0]
    # These are NumPy arrays until the batch enters a compiled function.
    ids: Any = np.zeros(shape, np.int32)
    per_token = {name: _zeros(shape, array, own_axes=1) for name, array in first_example.per_token.items()}
    values = {name: _zeros((buckets.examples,), value) for name, value in first_example.values.items()}
    example_in_slot: Any = np.full(buckets.examples, _EMPTY_SLOT, np.int32)

    for slot, (example, placement) in enumerate(slots):
        span = _span(example, placement)
        ids[span] = example.ids
        for name, array in example.per_token.items():
            per_token[name][span] = array
        for name, value in example.values.items():
            values[name][slot] = value
        example_in_slot[slot] = placement.example

    segments = _lay_out_segments(slots, shape, buckets)
    tokens = Tokens(
        ids=ids,
        positions=segments.positions,
        segments=segments.ids,
        types=per_token.pop("types", None),
        keys=None if key is None else _dropout_keys(slots, shape, key),
        source=source,
        gains=per_token.pop("gains", None),
        reach=per_token.pop("reach", None),
    )
    return Batch(tokens, per_token, values, example_in_slot, segments.first, segments.last)


class _Segments(NamedTuple):
    """The arrays of `Tokens` and `Batch` that say where the segments lie."""

    ids: Any
    positions: Any
    first: Any
    last: Any


def _lay_out_segments(slots: _Slots, shape: Shape, buckets: LengthBuckets) -> _Segments:
    segment_ids = np.zeros(shape, np.int32)
    positions = np.zeros(shape, np.int32)
    first = np.zeros((buckets.examples, buckets.segments), np.int32)
    last = np.zeros_like(first)

    for slot, (example, placement) in enumerate(slots):
        row = placement.row
        start = placement.column
        for segment, length in enumerate(example.segments or [len(example.ids)]):
            stop = start + length
            first_position = 0
            if example.shares_first and segment > 0:
                first_position = example.segments[0]
            positions[row, start:stop] = np.arange(first_position, first_position + length)
            segment_ids[row, start:stop] = slot * buckets.segments + segment + 1  # 0 marks padding.
            first[slot, segment] = row * shape.width + start
            last[slot, segment] = row * shape.width + stop - 1
            start = stop
    return _Segments(segment_ids, positions, first, last)


def _dropout_keys(slots: _Slots, shape: Shape, key: Any) -> Any:
    """A token's key depends on its example and its offset there, and not on where the example was placed."""
    example_indices = np.zeros(shape, np.int32)
    offsets = np.zeros(shape, np.int32)
    for example, placement in slots:
        span = _span(example, placement)
        example_indices[span] = placement.example
        offsets[span] = np.arange(len(example.ids))
    return fold(key, example_indices, offsets)


def _source_tokens(slots: _Slots, shape: Shape, buckets: LengthBuckets, key: Any) -> Tokens:
    """The encoder's input. Each source has the row and the segment ids of its example."""
    source_slots = []
    for example, placement in slots:
        source = Example(np.asarray(example.source), segments=example.source_segments)
        source_slots.append((source, placement._replace(column=placement.source_column)))
    source_key = None if key is None else fold(key, "source")
    return _fill_batch(source_slots, _narrowed(shape, source_slots), buckets, source_key).tokens


def _narrowed(shape: Shape, slots: _Slots) -> Shape:
    """The encoder's rows or the decoder's are often far from full. They then get a quarter or a half of the width."""
    used = max(placement.column + len(example.ids) for example, placement in slots)
    for divisor in (4, 2):
        width = _ceil_div(shape.width, divisor)
        if width >= used:
            return Shape(shape.rows, width)
    return shape


def _span(example: Example, placement: Placement) -> tuple[int, slice]:
    return placement.row, slice(placement.column, placement.column + len(example.ids))


def _zeros(leading: tuple[int, ...], like: ArrayLike, own_axes: int = 0) -> Any:
    """Room for arrays such as `like`, in JAX's 32 bits. The `leading` axes replace its first `own_axes`."""
    array = np.asarray(like)
    dtype = {"f": np.float32, "i": np.int32}.get(array.dtype.kind, array.dtype)
    return np.zeros(leading + array.shape[own_axes:], dtype)


def unpack(batches: Sequence[Batch], outputs: Sequence[ArrayLike]) -> list[np.ndarray]:
    """Takes outputs that have one entry a slot, and gives each example's entry, in the order of the examples."""
    by_example: dict[int, np.ndarray] = {}
    for batch, output in zip(batches, outputs, strict=True):
        examples = np.asarray(batch.example).tolist()
        by_example.update(zip(examples, np.asarray(output), strict=True))
    return _in_order(by_example)


def unpack_tokens(batches: Sequence[Batch], outputs: Sequence[ArrayLike]) -> list[np.ndarray]:
    """Like `unpack`, for outputs that have one entry a token."""
    by_example: dict[int, np.ndarray] = {}
    for batch, output in zip(batches, outputs, strict=True):
        flat = np.asarray(output).reshape(batch.tokens.ids.size, *np.shape(output)[2:])
        examples = np.asarray(batch.example).tolist()
        starts = np.asarray(batch.first)[:, 0]
        stops = np.asarray(batch.last).max(axis=1) + 1
        for example, start, stop in zip(examples, starts, stops, strict=True):
            by_example[example] = flat[start:stop]
    return _in_order(by_example)


def _in_order(by_example: Mapping[int, np.ndarray]) -> list[np.ndarray]:
    return [by_example[example] for example in sorted(by_example) if example != _EMPTY_SLOT]
