"""Ids and logits by two routes: ours, and llama.cpp's from the GGUF file. With -s, each test prints its figure."""

# ruff: noqa: T201

import unicodedata

import numpy as np
import pytest
from scipy.special import log_softmax
from tokenizers import normalizers, pre_tokenizers

from burnish.data.conversation import Conversation, message
from burnish.data.packing import Example
from burnish.data.template_choice import CHATML, with_chosen_template
from burnish.models.gguf import splitting
from tests import tiny
from tests.models.awkward import awkward_strings
from tests.models.gguf.llama_server import EXACT, needs_llama_cpp, serving
from tests.models.gguf.tiny_models import (
    CONFIGS,
    as_phi3,
    byte_level,
    described,
    random_model,
    sentencepiece,
    tokenizer_of,
    write,
)
from tests.models.outputs import our_logits, scaled_error

pytestmark = [pytest.mark.slow, needs_llama_cpp]

# They reach beyond every window of the tiny models.
LENGTHS = (1, 2, 7, 19, 32)


@pytest.mark.parametrize("name", CONFIGS)
def test_llama_cpp_gives_our_logits(name, tmp_path):
    pretrained = described(name)
    model = random_model(pretrained)
    rows = pretrained.tokenizer.vocabulary_rows
    ids = np.random.default_rng(0).integers(0, rows, max(LENGTHS), dtype=np.int32)
    ours = log_softmax(our_logits(model, [Example(ids)]), axis=-1)[np.array(LENGTHS) - 1]

    def error_in(dtype, *options):
        with serving(write(pretrained, model, tmp_path / "model.gguf", dtype), *options) as server:
            theirs = np.stack([server.log_probabilities(ids[:length].tolist(), rows) for length in LENGTHS])
        return scaled_error(theirs - theirs.mean(-1, keepdims=True), ours - ours.mean(-1, keepdims=True))

    exact = error_in("float32", *EXACT)
    usual = error_in("float16")
    print(f"\n{name}: {exact:.1e} in float32, {usual:.1e} in float16")
    # On a CPU, llama.cpp looks GELU up in a table of float16.
    assert exact < (3e-3 if name.startswith(("gpt2", "gemma")) else 1e-4)
    assert usual < 2e-2


def is_in_nfc(text):
    return unicodedata.is_normalized("NFC", text)


def has_plain_letters(text):
    return not any(unicodedata.category(each)[0] == "M" or (each.isupper() and not each.isascii()) for each in text)


def has_one_run_of_text(text):
    return not text.startswith((" ", "▁")) and "<" not in text


# Each has the texts that it gets right, where the export gives a caveat on the others.
TOKENIZERS = {
    "gpt-2": (byte_level, None),
    "smollm": (lambda: byte_level(pre_tokenizers.Digits(individual_digits=True)), None),
    "llama-bpe": (lambda: byte_level(splitting.LLAMA3_WORDS, ignore_merges=True), None),
    "dbrx": (lambda: byte_level(splitting.LLAMA3_WORDS), None),
    "qwen2": (lambda: byte_level(splitting.QWEN2_WORDS, normalizer=normalizers.NFC()), is_in_nfc),
    "qwen35": (lambda: byte_level(splitting.QWEN3_5_WORDS, normalizer=normalizers.NFC()), is_in_nfc),
    "tekken": (lambda: byte_level(splitting.TEKKEN_WORDS, ignore_merges=True), has_plain_letters),
    "gpt-4o": (lambda: byte_level(splitting.GPT4O_WORDS), has_plain_letters),
    "Gemma's": (lambda: sentencepiece("never"), None),
    "Llama 2's": (lambda: sentencepiece("everywhere"), None),
    "Phi-3's": (lambda: as_phi3(sentencepiece("everywhere")), None),
    "Mistral's": (lambda: sentencepiece("first"), has_one_run_of_text),
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_llama_cpp_gives_our_ids(name, tmp_path):
    build, is_promised = TOKENIZERS[name]
    tokenizer = tokenizer_of(build())
    pretrained = described("llama", tokenizer)
    texts = awkward_strings()
    with serving(write(pretrained, random_model(pretrained), tmp_path / "model.gguf")) as server:
        theirs = [server.ids(text, add_special=True) for text in texts]

    differing = [text for text, ids in zip(texts, theirs, strict=True) if ids != tokenizer.backend.encode(text).ids]
    print(f"\n{name}: {len(texts) - len(differing)} of {len(texts)}")
    assert list(filter(is_promised or (lambda text: True), differing)) == []


@pytest.mark.parametrize(
    "template",
    [
        tiny.CHAT_TEMPLATE,
        tiny.CHAT_TEMPLATE.replace("{{ bos_token }}", ""),
        tiny.CHAT_TEMPLATE.replace("<|turn|>", "{{ sep_token }}"),
    ],
    ids=["with a start token", "without", "with another named token"],
)
def test_a_chat_gets_the_ids_that_it_had_in_training_and_stops_at_each_end_token(template, tmp_path):
    tokenizer = tokenizer_of(sentencepiece("first"), template, end_ids=(1, 2))
    pretrained = described("llama", tokenizer)
    messages = [message("system", "be a good dog"), message("user", "the cat sat")]
    ours = tokenizer.template.render(Conversation(messages), "the test", add_generation_prompt=True)
    with serving(write(pretrained, random_model(pretrained), tmp_path / "model.gguf", chats=True)) as server:
        theirs = server.ids(server.ask("/apply-template", messages=messages)["prompt"], add_special=True)
        forced = [
            server.ask("/completion", prompt=theirs, n_predict=2, logit_bias=[[token_id, 1000]])["stop_type"]
            for token_id in (1, 2, 3, 0)
        ]
    assert theirs == tokenizer.backend.encode(ours, add_special_tokens=False).ids
    assert forced == ["eos", "eos", "eos", "limit"]


def test_llama_cpp_renders_the_built_in_chat_template_as_we_do(tmp_path):
    tokenizer = with_chosen_template(tokenizer_of(byte_level()), None, CHATML, {})
    pretrained = described("llama", tokenizer)
    messages = [message("system", "Be brief."), message("user", "a"), message("assistant", "b"), message("user", "c")]
    ours = tokenizer.template.render(Conversation(messages), "the test", add_generation_prompt=True)
    with serving(write(pretrained, random_model(pretrained), tmp_path / "model.gguf", chats=True)) as server:
        theirs = server.ids(server.ask("/apply-template", messages=messages)["prompt"], add_special=True)
    assert theirs == tokenizer.backend.encode(ours, add_special_tokens=False).ids
