import copy
from dataclasses import replace
from functools import partial

import equinox as eqx
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.data.packing import Example, LengthBuckets, Shape, pack, plan, sharing, thinned, unpack, unpack_tokens
from burnish.models.loading import open_pretrained
from burnish.tasks.continuation import continuation, likelihood
from burnish.training.state import MODEL
from tests.models.outputs import batch_logits, by_example
from tests.tiny import write_t5

TOGETHER = LengthBuckets((Shape(2, 16),), budget=32, examples=5, segments=2)
ALONE = LengthBuckets((Shape(1, 10),), budget=10, examples=1, segments=2)
assert_close = partial(np.testing.assert_allclose, rtol=1e-4, atol=2e-5, equal_nan=False)


@pytest.fixture(scope="module")
def models(gpt2_folder, classifier_folder):
    return {
        "causal": open_pretrained(str(gpt2_folder), "generation").load(),
        "encoder": open_pretrained(str(classifier_folder), "sequence").load(),
    }


def examples():
    ids = partial(np.random.default_rng(0).integers, 0, 50)
    return [Example(ids(3)), Example(ids(10), segments=(4, 6)), Example(ids(1)), Example(ids(7)), Example(ids(6))]


def outputs(model, examples, buckets, key=None):
    """For each example, the logits of its tokens or of its segments."""
    batches = pack(examples, buckets, key)
    logits = [batch_logits(model, batch) for batch in batches]
    if model.body.causal:
        return by_example(batches, logits)
    return [each[: len(example.segments) or 1] for each, example in zip(unpack(batches, logits), examples, strict=True)]


@pytest.mark.parametrize("key", [pytest.param(None, marks=pytest.mark.slow), 7], ids=["no dropout", "dropout"])
@pytest.mark.parametrize("kind", ["causal", "encoder"])
def test_packed_equals_alone(models, kind, key):
    assert (len(pack(examples(), TOGETHER)), len(pack(examples(), ALONE))) == (1, 5)
    packed, alone = (np.concatenate(outputs(models[kind], examples(), buckets, key)) for buckets in (TOGETHER, ALONE))
    assert_close(packed, alone)


@pytest.mark.parametrize("kind", ["causal", "encoder"])
def test_dropout_differs_between_updates_and_between_copies_of_an_example(models, kind):
    twins = [examples()[3]] * 2
    plain, first, second = (outputs(models[kind], twins, TOGETHER, key) for key in (None, 7, 8))
    assert_close(*plain)
    for other in (plain[0], first[1], second[0]):
        assert np.abs(first[0] - other).max() > 1e-3


@pytest.mark.parametrize("kind", ["causal", "encoder"])
def test_the_segments_of_one_example_do_not_see_each_other(models, kind):
    pair = examples()[1]
    apart = [outputs(models[kind], [Example(ids)], TOGETHER)[0] for ids in (pair.ids[:4], pair.ids[4:])]
    assert_close(outputs(models[kind], [pair], TOGETHER)[0], np.concatenate(apart))


def test_packed_loss_and_gradient_equal_the_sums_of_those_alone(models):
    @eqx.filter_jit
    @partial(eqx.filter_value_and_grad, has_aux=True)
    def differentiated(model, batch):
        loss = likelihood({MODEL: model}, batch)["likelihood_loss"]
        return loss.total, loss.weight

    def summed(buckets):
        # Without the slots, which the loss does not read, both packings share one compilation.
        batches = [replace(batch, example=None, first=None, last=None) for batch in pack(texts, buckets, key=7)]
        parts = [differentiated(models["causal"], batch) for batch in batches]
        return jax.tree.map(lambda *leaves: np.sum(leaves, 0), *parts)

    texts = [continuation(np.array(ids[:1]), np.array(ids[1:])) for ids in ([5, 6, 7], [8, 9, 10, 11])]
    packed = summed(TOGETHER)
    jax.tree.map(assert_close, packed, summed(replace(TOGETHER, examples=1)))
    assert packed[0][1] == 2 + 3


def test_packed_equals_alone_behind_an_encoder_with_dropout(tmp_path):
    model = open_pretrained(str(write_t5(tmp_path / "t5")), "generation", dropout=0.2).load()
    ids = partial(np.random.default_rng(0).integers, 0, 50)
    pairs = [Example(ids(own), source=ids(source)) for own, source in ((6, 10), (9, 6), (7, 6), (6, 7))]
    assert (len(pack(pairs, TOGETHER)), len(pack(pairs, ALONE))) == (1, 4)
    packed, alone, other = (
        np.concatenate(outputs(model, pairs, *each)) for each in ((TOGETHER, 7), (ALONE, 7), (TOGETHER, 8))
    )
    assert_close(packed, alone)
    assert np.abs(packed - other).max() > 0.01


def test_a_source_shares_its_row_and_segment_with_its_example_and_the_emptier_side_is_narrowed():
    pairs = [Example(np.array([at]), source=np.full(length, at + 4)) for at, length in ((1, 3), (2, 7), (3, 4))]
    (batch,) = pack(pairs, LengthBuckets((Shape(2, 8),), budget=16, examples=3))
    assert (batch.tokens.ids.tolist(), batch.tokens.segments.tolist()) == ([[2, 0], [3, 1]], [[1, 0], [2, 3]])
    assert batch.tokens.source.ids.tolist() == [[6, 6, 6, 6, 6, 6, 6, 0], [7, 7, 7, 7, 5, 5, 5, 0]]
    assert batch.tokens.source.segments.tolist() == [[1, 1, 1, 1, 1, 1, 1, 0], [2, 2, 2, 2, 3, 3, 3, 0]]
    assert [each.tolist() for each in unpack_tokens([batch], [batch.tokens.ids])] == [[1], [2], [3]]


def test_a_batch_is_laid_out_as_worked_by_hand():
    short = Example(np.array([5, 6, 7]), {"types": np.array([0, 1, 1])}, {"label": 0.5})
    long = Example(np.array([1, 2, 3, 4]), {"types": np.array([0, 0, 0, 1])}, {"label": 2.0})
    (batch,) = pack([short, long], LengthBuckets((Shape(1, 8),), budget=8, examples=3))
    assert batch.tokens.ids.tolist() == [[1, 2, 3, 4, 5, 6, 7, 0]]
    assert batch.tokens.positions.tolist() == [[0, 1, 2, 3, 0, 1, 2, 0]]
    assert batch.tokens.segments.tolist() == [[1, 1, 1, 1, 2, 2, 2, 0]]
    assert batch.tokens.types.tolist() == [[0, 0, 0, 1, 0, 1, 1, 0]]
    assert (batch.example.tolist(), batch.values["label"].tolist()) == ([1, 0, -1], [2, 0.5, 0])
    assert (batch.first[:2, 0].tolist(), batch.last[:2, 0].tolist()) == ([0, 4], [3, 6])
    assert unpack([batch], [batch.values["label"]]) == [0.5, 2]


def test_an_end_token_with_the_id_of_padding_is_trained_and_seen():
    (batch,) = pack([continuation(np.array([0, 9]), np.array([5, 6, 0]))], LengthBuckets((Shape(1, 6),), 6, 1))
    assert batch.per_token["targets"].tolist() == [[9, 5, 6, 0, 0, 0]]
    assert batch.per_token["weights"].tolist() == [[0, 1, 1, 1, 0, 0]]
    assert batch.tokens.segments.tolist() == [[1, 1, 1, 1, 0, 0]]


def test_packing_leaves_the_examples_as_they_were():
    given = [Example(np.arange(length), {"types": np.ones(length, int)}, {"label": np.ones(2)}) for length in (2, 5)]
    before = copy.deepcopy(given)
    pack(given, TOGETHER, key=1)
    np.testing.assert_equal([vars(each) for each in given], [vars(each) for each in before])


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    lengths=st.lists(st.integers(1, 12) | st.integers(1, 700), min_size=1, max_size=40),
    slack=st.integers(0, 300),
    slots=st.integers(1, 50),
    budget=st.integers(1, 4096),
)
def test_a_plan_places_each_example_once_within_its_shapes_and_budget(lengths, slack, slots, budget):
    buckets = LengthBuckets.fit(max(lengths) + slack, slots, budget)
    planned = plan([(length, 0) for length in lengths], buckets)
    assert sorted(each.example for _, placed in planned for each in placed) == list(range(len(lengths)))
    for shape, placed in planned:
        assert shape in buckets.shapes and 0 < len(placed) <= slots
        assert shape.rows * (shape.width - 1) < budget or max(lengths[each.example] for each in placed) > budget
        taken = np.zeros(shape, int)
        for example, row, column, _ in placed:
            assert column + lengths[example] <= shape.width
            taken[row, column : column + lengths[example]] += 1
        assert taken.max() == 1


def test_batches_of_any_lengths_take_a_few_shapes_and_fill_them():
    random, buckets = np.random.default_rng(0), LengthBuckets.fit(200, 32, budget=1024)
    shapes, real, padded = set(), 0, 0
    for longest in range(101, 201):
        lengths = random.integers(1, longest + 1, 32 if longest < 200 else 3)
        for batch in pack([Example(np.ones(length, int)) for length in lengths], buckets):
            shapes.add(tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(batch)))
            padded += batch.tokens.ids.size
        real += lengths.sum()
    assert len(shapes) <= 8
    assert real / padded > 0.9


def test_a_rare_long_example_gets_a_wide_shape_and_leaves_the_others_narrow():
    buckets = LengthBuckets.for_lengths(np.array([20] * 999 + [400]), 32, budget=1024, parts=16)
    for lengths, shape in (([20] * 32, (11, 64)), ([400] + [20] * 30, (2, 512))):
        assert [each for each, _ in plan([(length, 0) for length in lengths], buckets)] == [shape]


@pytest.mark.parametrize(("repeats", "sizes"), [(1, [640]), (10, [448, 640]), (1000, [416, 448, 512, 640])])
def test_a_longer_run_keeps_more_of_the_shapes_that_it_needs(repeats, sizes):
    needed = [416, 448, 448, 448, 512, 640]
    buckets = thinned(LengthBuckets.fit(32, 64, 2048, 32, parts=64), needed, repeats, 4000)
    assert [shape.size for shape in buckets.shapes if 416 <= shape.size <= 640] == sizes


def test_thinned_buckets_still_hold_whatever_comes():
    random = np.random.default_rng(0)
    buckets = thinned(LengthBuckets.for_lengths(np.array([20] * 999 + [3000]), 32, 2048, parts=64), [640], 1, 4000)
    for longest in (1, 20, 64, 65, 700, 2048, 3000):
        lengths = [longest, *random.integers(1, longest + 1, random.integers(32))]
        planned = plan([(length, 0) for length in lengths], buckets)
        assert sorted(each.example for _, placed in planned for each in placed) == list(range(len(lengths)))


@pytest.mark.parametrize("common", [0, 3])
def test_completions_that_share_their_prompt_get_the_states_that_they_have_alone(models, common):
    body = models["causal"].body
    random = np.random.default_rng(0)
    prompts = [random.integers(0, 50, common + 1) for _ in range(2)]
    groups = [[continuation(prompt, random.integers(0, 50, size)) for size in (4, 1, 3)] for prompt in prompts]
    shared, alone = [sharing(group, common) for group in groups], [each for group in groups for each in group]
    assert [len(each.ids) for each in shared] == [common + 8] * 2
    found = []
    for examples in (shared, alone):
        (batch,) = pack(examples, LengthBuckets((Shape(1, 36),), 36, 6, segments=4))
        states = unpack_tokens([batch], [eqx.filter_jit(body)(batch.tokens)])
        found.append(
            np.concatenate([own[each.per_token["weights"] > 0] for own, each in zip(states, examples, strict=True)])
        )
    np.testing.assert_allclose(*found, atol=1e-5)


@pytest.mark.parametrize("budget", [1000, 2048])
def test_examples_longer_than_was_planned_are_all_placed(budget):
    buckets = LengthBuckets.fit(longest=390, examples=28, budget=budget, width=390)
    for length in range(391, 2500, 31):
        examples = [Example(np.zeros(length, np.int32))] * 9
        planned = plan([example.size for example in examples], buckets.holding(examples))
        assert sum(len(placements) for _, placements in planned) == 9
