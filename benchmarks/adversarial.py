"""Adversarial training on text from a known random model, the oracle (Yu et al. 2017).

It prints the samples' negative log-likelihood under the oracle, and their share of distinct token pairs, after
likelihood training and after adversarial training from there.
"""

import json
import sys
import tempfile
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import tokenizers

import burnish
from burnish.models.export import export
from burnish.models.loading import open_pretrained

LETTERS, LENGTH = "abcdefghijklmnopqrstuvwxyz012345", 12
SIZES = {"n_embd": 32, "n_head": 2, "n_layer": 1, "n_positions": 16, "vocab_size": len(LETTERS)}
SAMPLING = {"decode": {"strategy": "sample", "max_new_tokens": LENGTH}, "eval.batch_size": 256}


def describe(folder: Path) -> Path:
    """A model with a token for each letter, no end token and no weights."""
    folder.mkdir()
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: at for at, letter in enumerate(LETTERS)}, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", **SIZES}))
    return folder


def sample(model: Path, count: int, seed: int) -> list[dict[str, str]]:
    prompts = [{"prompt": LETTERS[at % len(LETTERS)]} for at in range(count)]
    recipe = {"task": "text-generation", "model.name": model, "seed": seed} | SAMPLING
    return [row | own for row, own in zip(prompts, burnish.predict(recipe, input=prompts), strict=True)]


def report(name: str, model: Path, oracle: Path) -> None:
    rows = sample(model, 2048, seed=1)
    loss = burnish.evaluate({"task": "text-generation", "model.name": oracle, "data.eval": rows})["loss"]
    groups = [[pair for row in rows[at : at + 64] for pair in pairwise(row["completion"])] for at in range(0, 2048, 64)]
    distinct = np.mean([len(set(pairs)) / len(pairs) for pairs in groups])
    print(f"{name}: {loss:.3f} nats a token under the oracle; {distinct:.3f} of the pairs in 64 samples are distinct")


with tempfile.TemporaryDirectory() as scratch:
    blank, oracle, start, tuned = (Path(scratch, name) for name in ("blank", "oracle", "start", "tuned"))
    drawn = open_pretrained(str(describe(blank)), "generation", changes={"initializer_range": 0.4})
    drawn = replace(drawn, random=True, seed=7)
    export(drawn, drawn.load(), oracle, "")
    data = {"data.train": sample(oracle, 16384, seed=0), "train.batch_size": 64}
    likelihood = {"task": "text-generation", "model": {"name": blank, "weights": "random", "dropout": 0.0}}
    burnish.train(likelihood | data | {"out": start, "train.steps": 60, "optimizer.learning_rate": 5e-3})
    adversarial = {
        "task": "reward-tuning",
        "model.name": start,
        "reward": [{"discriminator": True, "learning_rate": 3e-3, "warmup_steps": 100}],
        "policy": {"discount": 0.0, "kl_weight": 0.2, "group_size": 2},
        "train": {"steps": 300, "batch_size": 128},
        "optimizer.learning_rate": 3e-4,
    }
    burnish.train(data | adversarial | SAMPLING | {"out": tuned}, sys.argv[1:])
    for name, model in {"the oracle": oracle, "likelihood": start, "adversarial": tuned}.items():
        report(name, model, oracle)
