"""The held-out accuracy of a run of preference tuning, with a standard error that allows for shared prompts.

Pairs of one prompt share their answers, so they are not independent. The prompts are dealt into parts, and the error
comes from how much the parts differ.
"""

import argparse
import json
from pathlib import Path

import numpy as np

import burnish

PARTS = 10

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="a folder that holds qa_preferences")
parser.add_argument("run", type=Path)
options = parser.parse_args()

with (options.data / "qa_preferences" / "dev.jsonl").open(encoding="utf-8") as file:
    pairs = [json.loads(line) for line in file]
prompts = list(dict.fromkeys(pair["prompt"] for pair in pairs))
parts = [[pair for pair in pairs if pair["prompt"] in prompts[first::PARTS]] for first in range(PARTS)]

scores = [burnish.evaluate(options.run, {"data.eval": part}) for part in parts]
counts = np.array([score["examples"] for score in scores])
right = counts * [score["accuracy"] for score in scores]
accuracy = right.sum() / counts.sum()
error = np.sqrt(PARTS) * np.std(right - accuracy * counts, ddof=1) / counts.sum()
longer = np.mean([len(pair["chosen"]) > len(pair["rejected"]) for pair in pairs])
print(f"Accuracy {accuracy:.3f} ± {error:.3f} on {counts.sum():.0f} pairs. Taking the longer answer gets {longer:.3f}.")
