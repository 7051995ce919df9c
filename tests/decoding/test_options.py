"""Stop texts, min-p and the repetition penalty."""

import numpy as np
import pytest

import burnish
from burnish.decoding.generate import Decoder
from burnish.decoding.sampling import Sampling
from burnish.decoding.settings import DecodeSettings
from burnish.decoding.stop import StopTexts
from burnish.models.loading import open_pretrained
from burnish.noise import fold

ROWS = [{"prompt": "the cat"}, {"prompt": "a good day is"}]


@pytest.mark.parametrize("strategy", ["greedy", "sample", "beam"])
def test_a_completion_ends_just_after_a_stop_text_and_others_go_on(gpt2_folder, strategy):
    recipe = {
        "task": "text-generation",
        "model.name": gpt2_folder,
        "decode": {"strategy": strategy, "max_new_tokens": 12},
    }
    first, second = burnish.predict(recipe, input=ROWS)
    text = first["completion"]
    stop = next(
        text[at : at + 2]
        for at in range(len(text))
        if text[at : at + 2].isascii() and text[at : at + 2] not in second["completion"]
    )
    stopped = list(burnish.predict(recipe, {"decode.stop": ["never", stop]}, input=ROWS))
    assert stopped == [{"completion": text[: text.index(stop) + 2], "finish": "stop"}, second]


def test_a_stop_text_may_lie_across_tokens_and_end_within_one(gpt2_folder):
    tokenizer = open_pretrained(str(gpt2_folder), "generation").tokenizer
    (ids,) = tokenizer.encode(["12é football 34"])
    stop = StopTexts(("é foot",), tokenizer.spell)
    assert tokenizer.spell(ids[: stop.first_length(ids)]) == "12é football"
    assert stop.cut("12é football") == "12é foot"


@pytest.mark.peer
@pytest.mark.parametrize("beams", [1, 3])
def test_the_repetition_penalty_is_that_of_transformers(gpt2_folder, beams):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    pretrained = open_pretrained(str(gpt2_folder), "generation")
    prompts = pretrained.tokenizer.encode([row["prompt"] for row in ROWS])
    strategy = {"strategy": "beam", "beams": beams} if beams > 1 else {}

    def completions(penalty):
        decoder = Decoder.of(
            DecodeSettings(max_new_tokens=12, repetition_penalty=penalty, **strategy), pretrained.tokenizer
        )
        return [ids.tolist() for ids in decoder(pretrained.load(), prompts, np.zeros((2, 1), np.uint32)).completions()]

    model = transformers.AutoModelForCausalLM.from_pretrained(gpt2_folder)
    options = {"max_new_tokens": 12, "repetition_penalty": 1.7, "num_beams": beams}
    theirs = [model.generate(torch.tensor(ids[None]), **options)[0, len(ids) :].tolist() for ids in prompts]
    assert completions(1.7) == theirs != completions(1.0)


def test_min_p_keeps_the_tokens_near_the_likeliest_after_the_temperature():
    logits = np.log([[0.5, 0.3, 0.15, 0.05]])
    assert np.isfinite(Sampling(min_p=0.2).logits(logits)).tolist() == [[True, True, True, False]]
    assert np.isfinite(Sampling(0.5, min_p=0.2).logits(logits)).tolist() == [[True, True, False, False]]


def test_prompts_that_begin_alike_get_what_each_gets_alone(gpt2_folder):
    model = open_pretrained(str(gpt2_folder), "generation").load()
    prompts = [np.r_[np.arange(1, 36), ending].astype(np.int32) for ending in ([50], [60, 61, 62], [50, 51])]
    keys = fold(0, np.arange(6)).reshape(3, 2)
    decoder = Decoder(8, (0,), Sampling())
    together = decoder(model, prompts, keys, capacity=4)
    alone = [decoder(model, [prompt], row[None]) for prompt, row in zip(prompts, keys, strict=True)]
    np.testing.assert_array_equal(together.ids, np.concatenate([each.ids for each in alone]))
    np.testing.assert_allclose(together.log_probs, np.concatenate([each.log_probs for each in alone]), atol=1e-5)
