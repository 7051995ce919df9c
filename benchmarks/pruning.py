"""DistilGPT-2 on Tiny Shakespeare, dense and pruned to half: the sparsity of each export, and its perplexity."""

import argparse
import tempfile
from pathlib import Path

from safetensors.numpy import load_file

import burnish

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="a folder that holds tiny_shakespeare/train.txt and dev.txt")
texts = parser.parse_args().data / "tiny_shakespeare"
recipe = {
    "task": "text-generation",
    "model.name": "distilbert/distilgpt2",
    "data": {"train": texts / "train.txt", "eval": texts / "dev.txt", "eval_limit": 512},
    "train": {"steps": 60, "batch_size": 32},
    "optimizer.learning_rate": 2e-4,
}
for name, keys in {"dense": {}, "pruned": {"optimizer.pruning.sparsity": 0.5}}.items():
    with tempfile.TemporaryDirectory() as folder:
        burnish.train(recipe, keys | {"out": folder})
        weights = load_file(Path(folder, "model", "model.safetensors"))
        zeros = [(weight == 0).mean() for key, weight in weights.items() if weight.ndim == 2 and ".h." in key]
        perplexity = burnish.evaluate(folder)["perplexity"]
        print(f"{name}: block matrices are {min(zeros):.4f} to {max(zeros):.4f} zeros; perplexity {perplexity:.1f}")
