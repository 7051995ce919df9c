"""How near SmolLM2-135M-Instruct comes to 360M-Instruct, by each way of teaching it.

    python benchmarks/distillation.py CONVERSATIONS.jsonl [key=value ...]

Each run has the same rows, updates and rate. All are scored alike, on the file's last conversations, which none sees.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import burnish
from burnish.recipe.keys import parse_override

STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT = 64
DISTILLATION = {"task": "distillation", "teacher.name": "HuggingFaceTB/SmolLM2-360M-Instruct"}
TRAINING = {"lora.rank": 16, "optimizer.learning_rate": 1e-3, "train.steps": 40, "train.batch_size": 8}
WAYS = {
    "off-policy": DISTILLATION,
    "on-policy": DISTILLATION | {"teacher.sampled_share": 1.0, "decode.max_new_tokens": 32},
    "plain fine-tuning": {"task": "text-generation"},
}


def show(name: str, model: str | Path, held_out: list[dict]) -> None:
    scores = burnish.evaluate(DISTILLATION | {"model.name": model, "data.eval": held_out})
    print(name, *(f"{key} {scores[key]:.3f}" for key in ("kl", "reverse_kl", "perplexity")), sep="  ", flush=True)


def main(file: str, *overrides: str) -> None:
    lines = Path(file).read_text(encoding="utf-8").splitlines()
    conversations = [{"messages": json.loads(line)["messages"]} for line in lines]
    held_out = conversations[-HELD_OUT:]
    recipe = TRAINING | {"model.name": STUDENT, "data.train": conversations[:-HELD_OUT]}

    show("before", STUDENT, held_out)
    for name, keys in WAYS.items():
        with tempfile.TemporaryDirectory() as folder:
            run = Path(folder, "run")
            start = time.perf_counter()
            burnish.train(recipe | keys | {"out": run} | dict(map(parse_override, overrides)))
            show(f"{name} ({time.perf_counter() - start:.0f} s)", run, held_out)


if __name__ == "__main__":
    main(*sys.argv[1:])
