"""Greedy decoding and sampling."""

import equinox as eqx
import numpy as np
import pytest

from burnish.data.packing import Example, LengthBuckets, pack
from burnish.decoding import token_loop
from burnish.decoding.generate import Decoder
from burnish.decoding.sampling import Sampling
from burnish.errors import BurnishError
from burnish.losses.vocabulary import vocabulary_loss
from burnish.models.loading import open_pretrained
from burnish.noise import fold
from burnish.rl.policy_loss import PolicyLoss
from burnish.tasks.continuation import continuation
from burnish.training.state import MODEL
from burnish.transformer.body import Transformer
from burnish.weights import weights_of, with_weights
from tests.models.outputs import by_example, our_logits

# Padding has id 0, and so has the end token: in a prompt it is neither.
PROMPTS = [np.array(ids, np.int32) for ids in ([40, 0, 260], [270], [0, 9, 280, 33, 71, 265, 12, 90], [88, 262, 5, 0])]
GREEDY = Decoder(10, (0,))
FILTERED = Sampling(temperature=0.7, top_k=4, top_p=0.85)
SAMPLER = Decoder(16, (1, 7), Sampling())


@pytest.fixture(scope="module")
def model(gpt2_folder):
    return open_pretrained(str(gpt2_folder), "generation").load()


@pytest.fixture(scope="module")
def shallow(model):
    """Without blocks, for tests of the loop alone. It compiles faster."""
    return eqx.tree_at(lambda each: each.body.layers.blocks, model, [])


def keys(prompts, samples=1, step=0):
    return fold(0, step, np.arange(prompts)[:, None], np.arange(samples)[None, :])


def completions(generation):
    return [ids.tolist() for ids in generation.completions()]


def always(model, masses):
    """The model, changed to give each token its mass whatever came before."""
    table = np.zeros(weights_of(model)["transformer.wte.weight"].shape, np.float32)
    table[:, 0] = -100
    table[list(masses), 0] = np.log(list(masses.values()))
    first = np.eye(table.shape[1], dtype=np.float32)[0]
    changes = {"transformer.wte.weight": table, "transformer.ln_f.weight": 0 * first, "transformer.ln_f.bias": first}
    return with_weights(model, changes)


def test_cached_decoding_of_unequal_prompts_equals_uncached_decoding_of_each(model):
    generation = GREEDY(model, PROMPTS, keys(4))
    assert len(np.unique(generation.ids)) > 4
    for prompt, completion, log_probs in zip(PROMPTS, completions(generation), generation.log_probs, strict=True):
        ids, expected = prompt.tolist(), []
        while len(expected) < 10 and not (expected and ids[-1] == 0):
            logits = our_logits(model, [Example(np.array(ids))])[-1]
            ids.append(logits.argmax())
            expected.append(logits.max() - np.log(np.exp(logits).sum()))
        assert completion == ids[len(prompt) :]
        np.testing.assert_allclose(log_probs[: len(expected)], expected, atol=1e-4)


@pytest.mark.peer
def test_greedy_output_is_that_of_transformers(model, gpt2_folder):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(gpt2_folder)
    for prompt, completion in zip(PROMPTS, completions(GREEDY(model, PROMPTS, keys(4))), strict=True):
        ids = torch.tensor([prompt.tolist()])
        expected = theirs.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=10, do_sample=False)
        assert completion == expected[0, len(prompt) :].tolist()


def test_a_sample_depends_on_its_prompt_and_key_and_not_on_the_batch(model):
    together = completions(SAMPLER(model, PROMPTS, keys(4, 8)))
    for index in (1, 2):  # The shortest prompt and the longest.
        alone = SAMPLER(model, [PROMPTS[index]], keys(4, 8)[index : index + 1], capacity=4)
        assert completions(alone) == together[8 * index : 8 * index + 8]


def test_greedy_rows_can_be_decoded_beside_samples(model):
    plain = SAMPLER(model, PROMPTS, keys(4, 8)).ids.reshape(4, 8, -1)
    mixed = SAMPLER(model, PROMPTS, keys(4, 8), greedy=np.arange(8) == 7).ids.reshape(4, 8, -1)
    np.testing.assert_array_equal(mixed[:, :7], plain[:, :7])
    np.testing.assert_array_equal(mixed[:, 7, :10], Decoder(10, SAMPLER.end_ids)(model, PROMPTS, keys(4)).ids)


def test_a_row_ends_at_the_first_of_any_end_token_and_counts_it(model):
    generation = SAMPLER(always(model, {1: 1, 7: 1, 5: 12, 9: 12}), PROMPTS, keys(4, 8))
    assert {ids[-1] for ids in completions(generation)} == {1, 7, 5, 9}
    for ids, length, log_probs, ended, _ in zip(*generation, strict=True):
        assert set(ids[: length - 1]) <= {5, 9}
        assert ended == (ids[length - 1] in (1, 7)) and (ended or length == 16)
        assert (log_probs[:length] < 0).all() and not log_probs[length:].any() and not ids[length:].any()


@pytest.fixture
def rows_read(monkeypatch):
    """How many rows each step of decoding gave the model."""
    counts, read = [], token_loop.read_tokens
    monkeypatch.setattr(token_loop, "read_tokens", lambda *given: counts.append(len(given[2])) or read(*given))
    return counts


def test_the_loop_stops_once_every_real_row_has_ended(shallow, rows_read):
    generation = Decoder(47, (7,), Sampling())(always(shallow, {7: 1, 5: 2}), PROMPTS[:2], keys(2, 2), capacity=3)
    assert 0 < len(rows_read) == generation.lengths.max() - 1 < 46


def test_rows_that_have_ended_leave_the_batch_and_the_others_do_not_notice(model, rows_read, monkeypatch):
    decoder = Decoder(24, tuple(range(0, 300, 5)), Sampling())
    shrinking = decoder(model, PROMPTS, keys(4, 8))
    assert list(dict.fromkeys(rows_read)) == [32, 16, 8]
    monkeypatch.setattr(token_loop, "_FEWEST_ROWS", 32)
    rows_read.clear()
    whole = decoder(model, PROMPTS, keys(4, 8))
    assert set(rows_read) == {32}
    assert completions(shrinking) == completions(whole)
    np.testing.assert_allclose(shrinking.log_probs, whole.log_probs, atol=1e-5)


def test_no_key_is_used_twice_and_the_same_keys_repeat(model):
    uniform = always(model, dict.fromkeys(range(200, 300), 1))

    def two_steps():
        steps = [SAMPLER(uniform, PROMPTS[:1], keys(1, 8, step), capacity=4) for step in (0, 1)]
        return [tuple(ids) for generation in steps for ids in completions(generation)]

    drawn = two_steps()
    assert len(set(drawn)) == 16 and min(len(set(ids)) for ids in drawn) > 8
    assert two_steps() == drawn


def test_frequencies_and_log_probabilities_follow_temperature_and_filters(shallow):
    masses = {3: 5, 260: 4, 100: 3, 299: 2, 8: 1.9, 9: 1.8}
    # Top-k leaves four tokens, of which the first three then hold 0.89. Of all six they hold 0.75.
    shares = np.array([5, 4, 3]) ** (1 / 0.7) / (np.array([5, 4, 3]) ** (1 / 0.7)).sum()
    fixed = always(shallow, masses)
    decoder = Decoder(16, (1, 7), FILTERED)
    generations = [decoder(fixed, PROMPTS, keys(4, 8, step)) for step in range(16)]
    ids = np.stack([generation.ids for generation in generations])
    log_probs = np.stack([generation.log_probs for generation in generations])
    assert set(ids.ravel()) == {3, 260, 100}
    for token, share in zip(masses, shares, strict=False):
        assert (ids == token).mean() == pytest.approx(share, abs=0.02)
        np.testing.assert_allclose(log_probs[ids == token], np.log(share), atol=1e-5)


@pytest.mark.parametrize(
    "sampling", [pytest.param(Sampling(), marks=pytest.mark.slow), FILTERED], ids=["plain", "filtered"]
)
def test_the_scorer_gives_the_samplers_log_probabilities(model, sampling):
    loss = PolicyLoss(sampling, kl_weight=None)

    @eqx.filter_jit
    def rescore(model, batch):
        projection = model.head(model.body, model.body(batch.tokens))
        _, values = vocabulary_loss(loss.score, projection, batch.per_token["weights"] > 0, batch.per_token)
        return values["log_prob"], loss({MODEL: model}, batch)["log_prob"].total

    generation = Decoder(16, (1, 7), sampling)(model, PROMPTS, keys(4, 8))
    examples = [continuation(PROMPTS[at // 8], ids, advantages=1.0) for at, ids in enumerate(generation.completions())]
    (batch,) = pack(examples, LengthBuckets.fit(24, 32, budget=1024))
    scored, total = rescore(model, batch)
    for rescored, sampled, length in zip(
        by_example([batch], [scored]), generation.log_probs, generation.lengths, strict=True
    ):
        np.testing.assert_allclose(rescored[-length:], sampled[:length], atol=1e-4)
    assert total == pytest.approx(generation.log_probs.sum(), rel=1e-5)


def test_prompts_of_every_length_and_count_compile_a_few_shapes_and_then_none(shallow, monkeypatch):
    traces, begin = [], Transformer.empty_cache
    monkeypatch.setattr(Transformer, "empty_cache", lambda *given: traces.append(1) or begin(*given))
    decoder = Decoder(34, ())

    def traces_of_a_pass():
        traces.clear()
        for length in (1, 8, 9, 16, 17, 30):  # Both ends of each width.
            prompts = [np.arange(length), np.arange(1)][: 1 + length % 2]
            generation = decoder(shallow, prompts, keys(len(prompts)), capacity=2)
            assert np.isfinite(generation.log_probs).all() and (generation.lengths == 34).all()
        return len(traces)

    assert 0 < traces_of_a_pass() <= 3
    assert traces_of_a_pass() == 0


@pytest.mark.parametrize("length", [0, 55])
def test_a_prompt_that_is_empty_or_leaves_no_room_is_refused(model, length):
    with pytest.raises(BurnishError, match=f"between 1 and 54 tokens.* 64 positions.* got {length} to"):
        GREEDY(model, [np.arange(length)], keys(1))


def test_decoding_leaves_its_arguments_as_they_were(model):
    prompts, given = [prompt.copy() for prompt in PROMPTS[:3]], keys(3, 8)
    SAMPLER(model, prompts, given, capacity=4)
    np.testing.assert_equal((prompts, given), (PROMPTS[:3], keys(3, 8)))
