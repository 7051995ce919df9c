"""Five rows a class of Banking77: MiniLM tuned with the defaults, beside logistic regression on its embeddings."""

import argparse
import csv
import random
import tempfile
from collections import Counter
from pathlib import Path

from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression
from workloads import MINILM

import burnish

ROWS_A_CLASS = 5
# The first is scikit-learn's default. Higher ones regularise less.
INVERSE_STRENGTHS = (1, 10, 100)

Rows = list[dict[str, str]]


def read_rows(path: Path) -> Rows:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def few_of_each_class(rows: Rows, seed: int) -> Rows:
    shuffled = list(rows)
    random.Random(seed).shuffle(shuffled)
    counts: Counter[str] = Counter()
    kept = []
    for row in shuffled:
        counts[row["category"]] += 1
        if counts[row["category"]] <= ROWS_A_CLASS:
            kept.append(row)
    return kept


def report_logistic_regression(training: Rows, held_out: Rows) -> None:
    encoder = SentenceTransformer(MINILM)

    def features_and_labels(rows: Rows) -> tuple:
        return encoder.encode([row["text"] for row in rows]), [row["category"] for row in rows]

    fitted_on = features_and_labels(training)
    scored_on = features_and_labels(held_out)
    for inverse_strength in INVERSE_STRENGTHS:
        accuracy = LogisticRegression(C=inverse_strength, max_iter=1000).fit(*fitted_on).score(*scored_on)
        print(f"logistic regression with C={inverse_strength}: {accuracy:.3f}", flush=True)


def report_tuning(training: Rows, held_out: Rows, keys: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        recipe = {"task": "text-classification", "model.name": MINILM, "data.train": training, "data.eval": held_out}
        result = burnish.train(recipe | {"out": folder}, keys)
    print(f"Burnish: {result.metrics['eval/accuracy']:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds banking77")
    parser.add_argument("keys", nargs="*", metavar="key=value")
    parser.add_argument("--seed", type=int, default=0, help="draws the rows")
    options = parser.parse_args()
    few = few_of_each_class(read_rows(options.data / "banking77" / "train.csv"), options.seed)
    dev = read_rows(options.data / "banking77" / "dev.csv")
    report_logistic_regression(few, dev)
    report_tuning(few, dev, options.keys)
