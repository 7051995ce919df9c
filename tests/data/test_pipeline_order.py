"""Order, and exact resumption: a fresh pipeline asked for one number agrees with one that walked there."""

import itertools

import numpy as np
import pytest

from burnish import BurnishError, data


def numbered(stop, start=0):
    return data.read([{"n": n, "ids": [n] * (1 + n * 7 % 9)} for n in range(start, stop)], sequences="ids")


def forever():
    return ({"n": n, "ids": [n] * (1 + n % 5)} for n in itertools.count())


def endless(source=forever):
    return data.read(source, sequences="ids", endless=True)


def numbers(pipeline, start, stop):
    return [pipeline.at(number)["n"] for number in range(start, stop)]


@pytest.mark.parametrize("buffer", [None, 8])
def test_each_pass_has_every_row_once_in_an_order_of_its_own(buffer):
    rows = numbered(30).shuffle(1, buffer=buffer)
    first, second = numbers(rows, 0, 30), numbers(rows, 30, 60)
    assert first == [row["n"] for row in rows]
    assert sorted(first) == sorted(second) == list(range(30))
    assert second != first != numbers(numbered(30).shuffle(2, buffer=buffer), 0, 30)


PIPELINES = {
    "batched": lambda: numbered(23).shuffle().batch(4),
    "bucketed": lambda: numbered(23).shuffle(buffer=5).bucket_by_length([3, 6], 4).shuffle(),
    "packed": lambda: numbered(23).shuffle().pack(13),
    "mixed": lambda: data.mix([numbered(23).shuffle().pack(13), numbered(40, 30).pack(13)]).batch(2),
    "drawn": lambda: data.mix([numbered(5).shuffle(), endless()], [3, 1]).batch(4),
    "endless": lambda: endless().shuffle(buffer=7).batch(4),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_fresh_pipeline_resumes_at_any_number(name):
    walked = list(map(PIPELINES[name]().at, range(90)))
    jumping = PIPELINES[name]()
    for number in (89, 3, 3, 47, 49, 6, 0, 75):
        np.testing.assert_equal(jumping.at(number), walked[number])
        np.testing.assert_equal(PIPELINES[name]().at(number), walked[number])


def test_the_order_is_the_same_in_every_process_and_release():
    # Recorded once. Were it to change, runs saved before would resume on other batches.
    mixed = data.mix([numbered(4).shuffle(3), numbered(8, 4)], seed=5)
    assert numbers(mixed, 0, 16) == [4, 2, 5, 1, 6, 0, 7, 3, 3, 1, 4, 5, 6, 7, 0, 2]


def test_asking_in_order_or_twice_reads_nothing_again_and_a_jump_skips_whole_passes():
    seen = []
    batches = numbered(10).map(lambda row: seen.append(row) or row).shuffle().batch(4)
    assert (batches.count(), len(seen)) == (3, 10)
    for number in (0, 0, 1, 2, 2, 3, 4, 5):
        batches.at(number)
    assert len(seen) == 30
    batches.at(3_000)
    assert len(seen) == 40


def test_an_interrupt_does_not_cut_the_pass_short():
    interrupts = []

    def interrupted(row):
        if row["n"] == 2 and interrupts:
            raise interrupts.pop()
        return row

    rows = numbered(5).map(interrupted)
    assert numbers(rows, 0, 2) == [0, 1]
    interrupts.append(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        rows.at(2)
    assert numbers(rows, 2, 6) == [2, 3, 4, 0]


def test_a_split_is_exact_disjoint_and_seeded():
    def sides(seed):
        return [[row["n"] for row in side] for side in numbered(50).split(0.2, seed)]

    kept, held_out = sides(0)
    assert len(held_out) == 10
    assert sorted(kept + held_out) == list(range(50))
    assert sides(0) == [kept, held_out] != sides(1)
    assert sorted(numbers(numbered(50).split(0.2)[0].shuffle(), 40, 80)) == kept


def test_each_side_of_a_split_reports_its_own_losses(caplog):
    for side in data.read([{"ids": [1, 2]}] * 4, sequences="ids").split(0.5):
        side.truncate(1).count()
    assert caplog.messages == ["the list: 2 shortened to 1.", "the list (held out): 2 shortened to 1."]


def test_a_mix_without_weights_has_each_row_once_a_pass():
    mixed = data.mix([numbered(20), numbered(30, 20)])
    first, second = numbers(mixed, 0, 30), numbers(mixed, 30, 60)
    assert mixed.count() == 30
    assert sorted(first) == sorted(second) == list(range(30))
    assert first != second


def test_a_mix_with_weights_draws_by_them_and_repeats_its_sources():
    mixed = data.mix([numbered(2), numbered(200, 100), numbered(300, 200)], [3, 1, 0])
    drawn = np.array(numbers(mixed, 0, 2000))
    assert mixed.count() is None
    assert np.mean(drawn < 2) == pytest.approx(0.75, abs=0.03)
    assert set(drawn) == {0, 1, *range(100, 200)}


def test_a_finite_iterator_is_kept_for_later_passes():
    rows = data.read({"n": n} for n in range(3))
    assert (rows.resumable, rows.count(), numbers(rows, 0, 5)) == (True, 3, [0, 1, 2, 0, 1])


def test_an_endless_iterator_goes_forward_but_not_back():
    rows = endless(forever())
    assert (rows.resumable, rows.count(), endless().resumable) == (False, None, True)
    assert not data.mix([rows, numbered(3)]).resumable
    assert [rows.at(number)["n"] for number in (0, 0, 1, 4)] == [0, 0, 1, 4]
    with pytest.raises(BurnishError, match="only once"):
        rows.at(1)


def test_an_endless_source_reports_what_it_has_dropped_so_far(caplog):
    endless().filter_by_length(4).at(50)
    (message,) = caplog.messages
    assert message.endswith("2 dropped as longer than 4 so far.")


def test_a_source_declared_endless_that_ends_is_an_error():
    with pytest.raises(BurnishError, match="came to an end"):
        endless(lambda: itertools.islice(forever(), 3)).at(3)
