"""What a discriminator adds to likelihood, on text from a known random model, the oracle (Yu et al. 2017).

Samples that are merely less varied also score well under the oracle. So each model is judged by its KL from the
oracle too, in both directions. Likelihood minimises the forward one, and a discriminator's reward the reverse one.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import tokenizers

import burnish
from burnish.models.export import export
from burnish.models.loading import open_pretrained

Rows = list[dict[str, str]]

LETTERS = "abcdefghijklmnopqrstuvwxyz012345"
ORACLE_WIDTH = 32
TRAINING_ROWS = 16384
SCORED_ROWS = 8192
PARTS = 8
"""The standard error comes from this many parts of the scored rows."""
FURTHER_UPDATES = 300
SAMPLING = {"decode": {"strategy": "sample", "max_new_tokens": 12}, "eval.batch_size": 256}


def write_blank_model(folder: Path, width: int) -> Path:
    """Describes a model with a token for each letter, no end token and no weights."""
    folder.mkdir()
    vocabulary = {letter: index for index, letter in enumerate(LETTERS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    sizes = {"n_embd": width, "n_head": 2, "n_layer": 1, "n_positions": 16, "vocab_size": len(LETTERS)}
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", **sizes}))
    return folder


def write_oracle(scratch: Path) -> Path:
    blank = write_blank_model(scratch / "blank-oracle", ORACLE_WIDTH)
    drawn = open_pretrained(str(blank), "generation", changes={"initializer_range": 0.4})
    drawn = replace(drawn, random=True, seed=7)
    export(drawn, drawn.load(), scratch / "oracle", "")
    return scratch / "oracle"


def sample(model: Path, count: int, seed: int) -> Rows:
    prompts = [{"prompt": LETTERS[index % len(LETTERS)]} for index in range(count)]
    recipe = {"task": "text-generation", "model.name": model, "seed": seed} | SAMPLING
    completions = burnish.predict(recipe, input=prompts)
    return [prompt | completion for prompt, completion in zip(prompts, completions, strict=True)]


def loss(model: Path, rows: Rows) -> float:
    return burnish.evaluate({"task": "text-generation", "model.name": model, "data.eval": rows})["loss"]


def losses_of_parts(model: Path, rows: Rows) -> np.ndarray:
    size = len(rows) // PARTS
    return np.array([loss(model, rows[start : start + size]) for start in range(0, len(rows), size)])


def report(name: str, model: Path, oracle: Path, held_out: Rows) -> None:
    samples = sample(model, SCORED_ROWS, seed=1)
    under_oracle = losses_of_parts(oracle, samples)
    reverse = under_oracle - losses_of_parts(model, samples)
    error = reverse.std(ddof=1) / np.sqrt(PARTS)
    forward = loss(model, held_out) - loss(oracle, held_out)
    print(
        f"{name}: {under_oracle.mean():.3f} nats a token under the oracle; "
        f"reverse KL {reverse.mean():.3f} ± {error:.3f}; forward KL {forward:.3f}",
        flush=True,
    )


def last_accuracy(run: Path) -> float:
    """The discriminator's, over the last tenth of the run."""
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text(encoding="utf-8").splitlines()]
    accuracies = [line["discriminator/accuracy"] for line in lines if "discriminator/accuracy" in line]
    return float(np.mean(accuracies[-FURTHER_UPDATES // 10 :]))


def compare(scratch: Path, width: int, start_updates: int, overrides: list[str]) -> None:
    oracle = write_oracle(scratch)
    held_out = sample(oracle, SCORED_ROWS, seed=2)
    data = {"data.train": sample(oracle, TRAINING_ROWS, seed=0), "train.batch_size": 64}

    start = {
        "task": "text-generation",
        "model": {"name": write_blank_model(scratch / "blank", width), "weights": "random", "dropout": 0.0},
        "train.steps": start_updates,
        "optimizer.learning_rate": 5e-3,
    }
    burnish.train(data | start | {"out": scratch / "start"})
    report("the start", scratch / "start", oracle, held_out)

    further = data | {
        "model": {"name": scratch / "start", "dropout": 0.0},
        "train.steps": FURTHER_UPDATES,
        "optimizer": {"learning_rate": 3e-4, "schedule": "linear_decay"},
    }
    burnish.train(further | {"task": "text-generation", "out": scratch / "likelihood"})
    report("further likelihood", scratch / "likelihood", oracle, held_out)

    adversarial = {
        "task": "reward-tuning",
        "reward": [{"discriminator": True, "learning_rate": 3e-3, "warmup_steps": 100}],
        "policy": {"discount": 0.0, "kl_weight": 0.2, "group_size": 2},
        "train.batch_size": 128,
    }
    burnish.train(further | adversarial | SAMPLING | {"out": scratch / "adversarial"}, overrides)
    report("adversarial", scratch / "adversarial", oracle, held_out)
    print(f"The discriminator is right about {last_accuracy(scratch / 'adversarial'):.3f} of the tokens.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="KEY=VALUE, for the adversarial run")
    parser.add_argument("--width", type=int, default=ORACLE_WIDTH, help="the generator's")
    parser.add_argument("--start-updates", type=int, default=3000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(folder), options.width, options.start_updates, options.overrides)
