"""Beam search, against Transformers and on a model whose probabilities are known."""

from types import SimpleNamespace

import equinox as eqx
import numpy as np
import pytest

from burnish.decoding import beam
from burnish.decoding.beam import Beam
from burnish.decoding.generate import Decoder
from burnish.decoding.settings import DecodeSettings
from burnish.models.loading import open_pretrained
from burnish.weights import with_weights
from tests import tiny
from tests.models.outputs import load_in_transformers

# So few words that end tokens come often, and with them the rules for finishing and stopping.
WORDS, ENDS = 14, (0, 3)
TOKENIZER = SimpleNamespace(end_ids=ENDS, spell=str)
CONFIGS = {"gpt2": tiny.GPT2, "llama": tiny.LLAMA, "t5": tiny.T5 | {"tie_word_embeddings": False}}
PROMPTS = [np.random.default_rng(at).integers(0, WORDS, 1 + at % 8) for at in range(14)]
slow = pytest.mark.slow


def written(kind, folder):
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]))
    config = {"model_type": kind, "vocab_size": WORDS, "bos_token_id": 0, "eos_token_id": 0} | CONFIGS[kind]
    return open_pretrained(str(tiny.write_weights(folder, config, "generation")), "generation").load()


def decode(decoder, model, prompts, samples=1, **options):
    return decoder(model, prompts, np.zeros((len(prompts), samples), np.uint32), **options)


@pytest.mark.peer
@pytest.mark.parametrize(
    ("kind", "beams", "penalty"),
    [
        ("llama", 3, 1.0),
        pytest.param("t5", 3, 0.7, marks=slow),
        *(pytest.param(*each, marks=slow) for each in [("gpt2", 1, 1.0), ("gpt2", 4, 0.0), ("t5", 2, -0.5)]),
        pytest.param("llama", WORDS + 1, 0.7, marks=slow),
    ],
)
def test_the_output_is_that_of_transformers(kind, beams, penalty, tmp_path):
    torch = pytest.importorskip("torch")
    settings = DecodeSettings(strategy="beam", beams=beams, length_penalty=penalty, max_new_tokens=10)
    ours = decode(Decoder.of(settings, TOKENIZER), written(kind, tmp_path), PROMPTS, capacity=16)
    theirs = load_in_transformers(tmp_path, "generation")
    options = {"num_beams": beams, "length_penalty": penalty, "max_new_tokens": 10, "eos_token_id": list(ENDS)}
    for prompt, completion, log_probs, ended in zip(
        PROMPTS, ours.completions(), ours.log_probs, ours.ended, strict=True
    ):
        ids = torch.tensor([prompt.tolist()])
        expected = theirs.generate(
            ids, attention_mask=torch.ones_like(ids), return_dict_in_generate=True, output_scores=True, **options
        )
        assert completion.tolist() == expected.sequences[0, 1 if kind == "t5" else len(prompt) :].tolist()
        assert ended == (completion[-1] in ENDS)
        if beams > 1:
            score = log_probs.sum() / len(completion) ** penalty
            assert score == pytest.approx(expected.sequences_scores.item(), rel=1e-4)
    assert len(set(ours.lengths)) > 1


@pytest.mark.peer
@pytest.mark.parametrize(
    ("kind", "beams", "size"),
    [("llama", 3, 2), *(pytest.param(*each, marks=slow) for each in [("llama", 1, 3), ("t5", 1, 1), ("t5", 3, 2)])],
)
def test_a_least_length_and_a_ban_on_repeats_give_the_output_of_transformers(kind, beams, size, tmp_path):
    torch = pytest.importorskip("torch")
    model = written(kind, tmp_path)
    free = DecodeSettings(strategy="beam" if beams > 1 else "greedy", beams=beams, max_new_tokens=10)
    keys = {"min_new_tokens": 4, "no_repeat_ngram_size": size}
    ours = decode(Decoder.of(free.model_copy(update=keys), TOKENIZER), model, PROMPTS, capacity=16)
    theirs = load_in_transformers(tmp_path, "generation")
    for prompt, completion in zip(PROMPTS, ours.completions(), strict=True):
        ids = torch.tensor([prompt.tolist()])
        options = {"num_beams": beams, "max_new_tokens": 10, "eos_token_id": list(ENDS)}
        expected = theirs.generate(ids, attention_mask=torch.ones_like(ids), **options, **keys)
        assert completion.tolist() == expected[0, 1 if kind == "t5" else len(prompt) :].tolist()
    assert not np.array_equal(ours.ids, decode(Decoder.of(free, TOKENIZER), model, PROMPTS, capacity=16).ids)


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """After token 1 comes either [2, end] with a log-probability of -2, or [4, 5, 6, 7, 8, end] with -3.

    The rest of the probability goes to 9, 10 and 11, which follow each other at random and never end.
    """
    model = written("llama", tmp_path_factory.mktemp("chain"))
    odds = np.full((WORDS, 16), 1e-30)  # [next, last]
    odds[9:12] = 1
    odds[:, 1], odds[9:12, 1] = 1e-30, (1 - np.exp(-2) - np.exp(-3)) / 3
    odds[2, 1], odds[4, 1] = np.exp(-2), np.exp(-3)
    for last, following in {2: 0, 4: 5, 5: 6, 6: 7, 7: 8, 8: 0}.items():
        odds[:, last], odds[following, last] = 1e-30, 1
    weights = {"model.embed_tokens.weight": np.eye(WORDS, 16) * 100, "lm_head.weight": np.log(odds) / 4}
    model = with_weights(model, {name: value.astype(np.float32) for name, value in weights.items()})
    return eqx.tree_at(lambda each: each.body.layers.blocks, model, [])


@pytest.mark.parametrize(
    ("penalty", "ids", "total"), [(1.0, [4, 5, 6, 7, 8, 0], -3), pytest.param(0.0, [2, 0], -2, marks=slow)]
)
def test_the_length_penalty_counts_the_completion_and_not_the_prompt(chain, penalty, ids, total):
    prompts = [np.ones(100, int), np.ones(1, int)]
    generation = decode(Decoder(8, (0,), beam=Beam(12, penalty)), chain, prompts, samples=2)
    assert generation.ids.tolist() == [ids + [0] * (8 - len(ids))] * 4
    assert generation.lengths.tolist() == [len(ids)] * 4 and generation.ended.all()
    np.testing.assert_allclose(generation.log_probs, [[total] + [0] * 7] * 4, atol=1e-5)


@slow
def test_the_search_stops_once_every_real_prompt_is_settled(chain, monkeypatch):
    passes, read = [], beam.read_tokens
    monkeypatch.setattr(beam, "read_tokens", lambda *given: passes.append(1) or read(*given))
    # A spare row reads token 0, after which nothing ends.
    generation = decode(Decoder(20, (0,), beam=Beam(1)), chain, [np.array([6])], capacity=2)
    assert generation.completions()[0].tolist() == [7, 8, 0] and len(passes) == 2


@pytest.mark.parametrize(
    ("strategy", "read"),
    [
        ("greedy", {"min_new_tokens", "no_repeat_ngram_size"}),
        ("sample", {"temperature", "top_k", "top_p", "min_p"}),
        ("beam", {"beams", "length_penalty", "min_new_tokens", "no_repeat_ngram_size"}),
    ],
)
def test_the_keys_of_other_strategies_are_idle(strategy, read):
    idle = DecodeSettings(strategy=strategy).idle_keys()
    assert set(DecodeSettings.model_fields) - set(idle) == read | {
        "strategy",
        "max_new_tokens",
        "stop",
        "repetition_penalty",
    }
