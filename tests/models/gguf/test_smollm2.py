"""A real model, tuned with LoRA, in Burnish and in llama.cpp. With -s, each test prints its figures."""

# ruff: noqa: T201

import re
import subprocess
from pydoc_data.topics import topics

import numpy as np
import pytest
from scipy.special import log_softmax

import burnish
from burnish.data.packing import Example
from burnish.models.loading import open_pretrained
from tests.models.awkward import awkward_strings
from tests.models.gguf.llama_server import needs_llama_cpp, serving
from tests.models.outputs import our_logits

pytestmark = [pytest.mark.slow, pytest.mark.hub, needs_llama_cpp]

SYSTEM = "You are a ship's cook."
QUESTIONS = [
    "What is for dinner?",
    "Name three rivers.",
    "What is 12 times 12?",
    "Write a haiku about rain.",
    "Wie heißt du?",
    "Why is the sky blue?",
    "Reverse a list in Python.",
    "Say hello 🙂",
]
NEW_TOKENS = 32
CHUNKS = 16
CHUNK_TOKENS = 256


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    recipe = {
        "task": "text-generation",
        "out": tmp_path_factory.mktemp("smollm2") / "run",
        "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data.train": [{"prompt": "Hi", "completion": "Arr, stew!"}, {"prompt": "Tea?", "completion": "Arr, no."}],
        "data.system": SYSTEM,
        "lora.rank": 8,
        "optimizer.learning_rate": 1e-3,
        "optimizer.schedule": "constant",
        "train.steps": 2,
        "train.batch_size": 2,
        "decode.max_new_tokens": NEW_TOKENS,
    }
    return burnish.train(recipe).folder


@pytest.fixture(scope="module")
def server(run):
    """It has llama.cpp's usual settings."""
    with serving(burnish.export(run, run.parent / "float16", gguf=True) / "model.gguf") as server:
        yield server


def test_llama_cpp_gives_our_ids(run, server):
    tokenizer = open_pretrained(str(run), "generation").tokenizer
    texts = awkward_strings()
    differing = [text for text in texts if server.ids(text, add_special=True) != tokenizer.backend.encode(text).ids]
    print(f"\nids: {len(texts) - len(differing)} of {len(texts)}")
    assert differing == []


def test_llama_cpp_gives_our_greedy_replies(run, server):
    def their_reply(question):
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
        answer = server.ask("/v1/chat/completions", messages=messages, temperature=0, max_tokens=NEW_TOKENS)
        return answer["choices"][0]["message"]["content"]

    ours = [row["completion"] for row in burnish.predict(run, input=[{"prompt": each} for each in QUESTIONS])]
    print("", *map(repr, ours), sep="\n")
    assert [their_reply(question) for question in QUESTIONS] == ours


def test_the_perplexity_in_q8_0_is_within_a_hundredth_of_ours(run, tmp_path):
    # It is prose that every Python has.
    text = " ".join((topics["execmodel"] + topics["objects"] + topics["types"]).split())
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    path = burnish.export(run, tmp_path / "q8_0", gguf=True, dtype="q8_0") / "model.gguf"
    sizes = ["--ctx-size", CHUNK_TOKENS, "--batch-size", CHUNK_TOKENS, "--chunks", CHUNKS, "--threads", 1]
    command = ["llama-perplexity", "--model", path, "--file", tmp_path / "text.txt", "--no-escape", "--offline", *sizes]
    output = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    theirs = float(re.search(r"PPL = ([\d.]+)", output.stdout + output.stderr)[1])

    pretrained = open_pretrained(str(run), "generation")
    model = pretrained.load()
    (ids,) = pretrained.tokenizer.encode([text])
    losses = []
    for chunk in ids[: CHUNKS * CHUNK_TOKENS].reshape(CHUNKS, CHUNK_TOKENS):
        # llama-perplexity scores the predictions that are made in the second half of each chunk.
        places = np.arange(CHUNK_TOKENS // 2, CHUNK_TOKENS - 1)
        predictions = log_softmax(our_logits(model, [Example(chunk)])[places], axis=-1)
        losses.append(-predictions[np.arange(len(places)), chunk[places + 1]])
    ours = np.exp(np.mean(losses))
    print(f"\nperplexity: {ours:.4f}, and in q8_0 {theirs:.4f}; {path.stat().st_size / 2**20:.0f} MiB")
    assert theirs == pytest.approx(ours, rel=0.01)
