"""What each `model.storage` costs: in loss, in the loss after tuning, in an update's time and in sampling's."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

from harness import Side, Tick, serve, show, take_turns
from workloads import LARGER, RANK, SMOL

STORAGES = ("float32", "bfloat16", "int8", "nf4")
QUESTIONS, TUNING_UPDATES, TUNING_BATCH, TUNING_RATE, HELD_OUT_CHATS = 64, 40, 4, 5e-4, 64
TIMED_TURNS, NEW_TOKENS = 6, 64


def loss(data: Path) -> None:
    """Of the untuned model, on GSM8K's questions as plain texts."""
    import burnish

    with (data / "gsm8k" / "dev.jsonl").open(encoding="utf-8") as file:
        rows = [{"text": json.loads(line)["question"]} for line in islice(file, QUESTIONS)]
    for storage in STORAGES:
        keys = {"task": "text-generation", "model": {"name": SMOL, "storage": storage}, "data.eval": rows}
        print(f"{storage:9} {burnish.evaluate(keys)['loss']:.4f}", flush=True)


def _lora_recipe(data: Path, model: str, storage: str) -> dict[str, object]:
    return {
        "task": "text-generation",
        "model": {"name": model, "storage": storage},
        "lora.rank": RANK,
        "data.train": data / "coffee_chat" / "train.jsonl",
    }


def tuning(data: Path) -> None:
    """The held-out loss after LoRA on the coffee chats."""
    import burnish

    for storage in ("bfloat16", "nf4"):
        keys = _lora_recipe(data, LARGER, storage) | {
            "data.eval": data / "coffee_chat" / "dev.jsonl",
            "data.eval_limit": HELD_OUT_CHATS,
            "train": {"steps": TUNING_UPDATES, "batch_size": TUNING_BATCH},
            "optimizer.learning_rate": TUNING_RATE,
        }
        with tempfile.TemporaryDirectory() as folder:
            ended = burnish.train(keys, {"out": folder}).metrics["eval/loss"]
        print(f"{storage:9} {ended:.4f}", flush=True)


def update_side(data: Path, storage: str, out: Path, tick: Tick) -> None:
    import burnish

    keys = _lora_recipe(data, SMOL, storage) | {"train": {"steps": 2 + TIMED_TURNS, "batch_size": 8}, "out": out}
    burnish.train(keys, callbacks=[lambda _: tick()])


def sampling_side(_data: Path, storage: str, _out: Path, tick: Tick) -> None:
    import numpy as np

    from burnish.decoding.generate import Decoder
    from burnish.decoding.sampling import Sampling
    from burnish.models.loading import open_pretrained

    pretrained = replace(open_pretrained(SMOL, "generation"), storage=storage, frozen=True)
    model = pretrained.load()
    prompts = pretrained.tokenizer.encode(["The new library in town has"])
    for seed in count():
        Decoder(NEW_TOKENS, (), Sampling())(model, prompts, np.array([[seed]], np.uint32))
        tick()


SIDES = {"update": update_side, "sampling": sampling_side}


def _timed(name: str, data: Path) -> dict[str, Side]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, name, str(data), "--side"]
        sides = {each: Side([*command, each, f"{folder}/{each}"], 2, [1] * TIMED_TURNS) for each in STORAGES}
        take_turns(sides)
    return sides


def update(data: Path) -> None:
    sides = _timed("update", data)
    baseline = {"bfloat16": sides.pop("bfloat16")}
    show(sides, baseline)


def sampling(data: Path) -> None:
    """One row. llama.cpp is timed too if its programs are on the PATH."""
    for storage, side in _timed("sampling", data).items():
        print(f"{storage:15} {NEW_TOKENS * side.rate:.1f} tokens a second")
    if shutil.which("llama-bench"):
        print(f"{'llama.cpp Q8_0':15} {_llama_cpp_rate():.1f} tokens a second")


def _llama_cpp_rate() -> float:
    import psutil

    from burnish.models.gguf.families import conversion_of
    from burnish.models.gguf.vocabulary import vocabulary_of
    from burnish.models.gguf.writer import write_gguf
    from burnish.models.loading import open_pretrained

    pretrained = open_pretrained(SMOL, "generation")
    vocabulary = vocabulary_of(pretrained.tokenizer, chats=False)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        write_gguf(path, conversion_of(pretrained), vocabulary, pretrained.load(), "q8_0")
        threads = str(len(psutil.Process().cpu_affinity()))
        command = ["llama-bench", "-m", str(path), "-p", "0", "-n", str(NEW_TOKENS), "-t", threads, "-o", "json"]
        (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return result["avg_ts"]


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (loss, tuning, update, sampling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("data", type=Path, help="a folder that holds gsm8k/ and coffee_chat/")
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        storage, out = arguments.side
        serve(lambda tick: SIDES[arguments.measure](arguments.data, storage, Path(out), tick))
    else:
        measures[arguments.measure](arguments.data)
