"""The figures of docs/retrieval.md, on Topical-Chat pairs and the STS benchmark."""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import spearmanr

import burnish

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FROM_NOTHING = {
    "model.weights": "random",
    "model.config": {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 128},
    "data.max_length": 32,
    "train": {"epochs": 3, "batch_size": 64, "micro_batch_tokens": 2048},
    "optimizer.learning_rate": 2e-3,
    "eval.one_in": 100,
}
METHODS = [
    {"scorer": "cosine", "scale": 10.0},
    {"scorer": "bilinear", "scorer_dropout": 0.1},
    {"scorer": "mlp"},
    *({"scorer": "bilinear", "method": "sigmoid", "sampling": each} for each in ("random", "hard", "distance")),
]


def recipe(data: Path) -> dict[str, Any]:
    pairs = data / "topical_chat_pairs"
    return {"task": "retrieval", "model.name": MODEL, "data.train": pairs / "train.csv", "data.eval": pairs / "dev.csv"}


def show(name: object, metrics: dict[str, float]) -> None:
    print(name, *(f"{key} {value:.4g}" for key, value in metrics.items()), sep="  ", flush=True)


def check(name: str, data: Path) -> None:
    """Compares a model's vectors with those of sentence-transformers, and scores it."""
    from sentence_transformers import SentenceTransformer

    with (data / "stsb" / "dev.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    texts = [row[column] for row in rows for column in ("sentence1", "sentence2")]
    keys = recipe(data) | {"model.name": name, "eval.batch_size": 512}
    ours = np.array([each["embedding"] for each in burnish.predict(keys, input={"text": texts})])
    error = np.abs(ours[::10] - SentenceTransformer(name).encode(texts[::10])).max()
    correlation = spearmanr((ours[::2] * ours[1::2]).sum(1), [float(row["score"]) for row in rows]).statistic
    show(name, {"largest_difference": error, "stsb": correlation} | burnish.evaluate(keys))


def tuned(data: Path, folder: str, keys: list[str]) -> None:
    check(MODEL, data)
    started, before = time.perf_counter(), time.process_time()
    burnish.train(recipe(data) | {"out": folder}, keys)
    show(keys, {"seconds": time.perf_counter() - started, "processor_seconds": time.process_time() - before})
    check(f"{folder}/model", data)
    show("the run, with its templates", burnish.evaluate(folder))


def methods(data: Path, folder: str, keys: list[str]) -> None:
    for method in METHODS:
        burnish.train(recipe(data) | FROM_NOTHING | {"retrieval": method, "out": folder}, keys, overwrite=True)
        show(method, burnish.evaluate(folder))


def memory(data: Path, folder: str, keys: list[str]) -> None:
    settings = [f"{key}={value}" for key, value in recipe(data).items() if key != "data.eval"]
    for size in (64, 1024):
        words = ["train", *settings, f"out={folder}/{size}", "train.steps=2", f"train.batch_size={size}", *keys]
        _, status, usage = os.wait4(subprocess.Popen([sys.executable, "-m", "burnish", *words]).pid, 0)
        show(f"batch of {size}", {"status": status, "peak_GiB": usage.ru_maxrss / 2**20})


if __name__ == "__main__":
    parts = {part.__name__: part for part in (tuned, methods, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path, help="a folder that holds topical_chat_pairs and stsb")
    parser.add_argument("keys", nargs="*", metavar="key=value")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        parts[options.part](options.data, scratch, options.keys)
