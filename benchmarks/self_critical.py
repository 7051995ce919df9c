"""Self-critical training from a converged start, against as many further updates of likelihood.

t5-small learns to describe E2E's sets of facts. Some sets of the training file are kept back to choose settings on,
and the dev file is scored only with --dev. Finished runs in FOLDER are used again, and stopped ones go on.
"""

import argparse
import csv
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import burnish
from burnish.metrics.text import TEXT_METRICS

Rows = list[dict[str, Any]]
Keys = dict[str, Any]

SETS_KEPT_BACK = 52
MAX_NEW_TOKENS = 64
TEMPERATURE = 0.7
GROUP_SIZE = 4
LONGER_DECODINGS: list[Keys] = [
    {"strategy": "greedy", "min_new_tokens": 32},
    {"strategy": "greedy", "min_new_tokens": 36},
    {"strategy": "greedy", "min_new_tokens": 40},
    {"strategy": "beam", "length_penalty": 2.0},
]


def mean_chrf(text: str, references: Sequence[str]) -> float:
    """The built-in metrics take the best reference. This one asks for what all of them share, as CIDEr does."""
    return float(np.mean([TEXT_METRICS["chrf"].sentence(text, [reference]) for reference in references]))


def mean_chrf_reward(prompts: list[str], completions: list[str], references: list[list[str]]) -> list[float]:
    return list(map(mean_chrf, completions, references))


SCORES: dict[str, Callable[[str, Sequence[str]], float]] = {
    "mean-chrf": mean_chrf,
    **{name: TEXT_METRICS[name].sentence for name in ("chrf", "rougeL", "bleu")},
}


# The data


def read_sets(path: Path) -> Rows:
    """Each set of facts once, with all its references."""
    references: dict[str, list[str]] = {}
    with path.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            references.setdefault(row["mr"], []).append(row["ref"])
    return [{"prompt": facts, "completion": texts} for facts, texts in references.items()]


def by_reference(sets: Rows) -> Rows:
    return [row | {"completion": text} for row in sets for text in row["completion"]]


# The runs


def trained(out: Path, recipe: Keys) -> Path:
    if not (out / "model").exists():
        burnish.train(recipe | {"out": out}, resume=out.exists())
    return out / "model"


def converging(training: Rows, kept_back: Rows) -> Keys:
    return {
        "task": "text-generation",
        "model": {"name": "google-t5/t5-small", "dropout": 0.0},
        "data": {"train": by_reference(training), "eval": by_reference(kept_back)},
        "train": {"epochs": 3, "batch_size": 16},
        "optimizer.learning_rate": 1e-3,
    }


def going_on_from(start: Path) -> Keys:
    """What self-critical training and its control have in common."""
    return {
        "model": {"name": start, "dropout": 0.0},
        "train": {"steps": 110, "batch_size": 32},
        "optimizer": {"learning_rate": 3e-4, "schedule": "linear_warmup*linear_decay"},
    }


def self_critical(training: Rows, score: str) -> Keys:
    reward = {"metric": score}
    if score == "mean-chrf":
        reward = {"function": f"{__file__}:mean_chrf_reward"}
        training = [{"prompt": row["prompt"], "references": row["completion"]} for row in training]
    return {
        "task": "reward-tuning",
        "data.train": training,
        "reward": [reward],
        "decode": {"temperature": TEMPERATURE, "max_new_tokens": MAX_NEW_TOKENS},
        "policy": {"method": "self-critical", "group_size": GROUP_SIZE, "kl_weight": 0.0},
    }


# The scores


def describe(model: Path, sets: Rows, **decode: Any) -> list[str]:
    recipe = {"task": "text-generation", "model.name": model, "decode": decode | {"max_new_tokens": MAX_NEW_TOKENS}}
    prompts = [{"prompt": row["prompt"]} for row in sets]
    return [prediction["completion"] for prediction in burnish.predict(recipe, input=prompts)]


def scores_of(texts: list[str], sets: Rows, score: str) -> np.ndarray:
    return np.array([SCORES[score](text, row["completion"]) for text, row in zip(texts, sets, strict=True)])


def report_samples(start: Path, sets: Rows) -> None:
    """What self-critical training has to learn from: the samples that beat the greedy text, and how they differ."""
    greedy = describe(start, sets, strategy="greedy")
    samples = describe(start, sets * GROUP_SIZE, strategy="sample", temperature=TEMPERATURE)
    lengths = np.reshape([len(text) for text in samples], (GROUP_SIZE, -1))
    for score in SCORES:
        sampled = scores_of(samples, sets * GROUP_SIZE, score).reshape(GROUP_SIZE, -1)
        better = np.mean(sampled > scores_of(greedy, sets, score))
        within_groups = [(values - values.mean(axis=0)).ravel() for values in (sampled, lengths)]
        correlation = np.corrcoef(*within_groups)[0, 1]
        print(f"{score}: {better:.0%} of samples beat the greedy text; correlation with length {correlation:.2f}")


def best_longer_decoding(model: Path, sets: Rows) -> Keys:
    """A second control: mean chrF pays for length, and longer texts can be had with no training."""
    return max(LONGER_DECODINGS, key=lambda keys: scores_of(describe(model, sets, **keys), sets, "mean-chrf").mean())


def report_texts(texts: dict[str, list[str]], sets: Rows) -> None:
    """Each model's scores, and their lead over further likelihood, with the standard error of that over the sets."""
    for name, own in texts.items():
        print(f"{name}: {np.mean([len(text.split()) for text in own]):.1f} words")
        for score in SCORES:
            scores = scores_of(own, sets, score)
            leads = scores - scores_of(texts["likelihood"], sets, score)
            error = leads.std(ddof=1) / np.sqrt(len(sets))
            print(f"  {score} {scores.mean():.3f}, lead {leads.mean():+.3f} ± {error:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds e2e_nlg")
    parser.add_argument("folder", type=Path, help="for the runs")
    parser.add_argument("--rewards", nargs="+", choices=SCORES, default=["mean-chrf", "rougeL"])
    parser.add_argument("--dev", action="store_true", help="score the dev file, and not the sets kept back")
    options = parser.parse_args()

    sets = read_sets(options.data / "e2e_nlg" / "train.csv")
    random.Random(0).shuffle(sets)
    kept_back = sets[:SETS_KEPT_BACK]
    training = sets[SETS_KEPT_BACK:]

    start = trained(options.folder / "start", converging(training, kept_back))
    recipes = {f"self-critical-{score}": self_critical(training, score) for score in options.rewards}
    recipes["likelihood"] = {"task": "text-generation", "data.train": by_reference(training)}
    models = {name: trained(options.folder / name, going_on_from(start) | keys) for name, keys in recipes.items()}

    scored = read_sets(options.data / "e2e_nlg" / "dev.csv") if options.dev else kept_back
    report_samples(start, scored)
    texts = {name: describe(model, scored, strategy="greedy") for name, model in ({"start": start} | models).items()}
    longer = best_longer_decoding(models["likelihood"], kept_back)
    texts[f"likelihood with {longer}"] = describe(models["likelihood"], scored, **longer)
    report_texts(texts, scored)


if __name__ == "__main__":
    main()
