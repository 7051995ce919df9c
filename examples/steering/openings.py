"""Cuts GoEmotions' texts into openings and completions, and scores a model's hits. See README.md."""

import csv
import sys
from pathlib import Path

import burnish

HERE = Path(__file__).parent
EMOTIONS = ("gratitude", "amusement", "love", "sadness")


def texts(split):
    names = (HERE / "data" / "emotions.txt").read_text().split()
    with (HERE / "data" / f"{split}.tsv").open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file, delimiter="\t"):
            if len(words := row["text"].split()) >= 6:
                yield [names[int(label)] for label in row["labels"].split(",")], " ".join(words[:2]), words[2:12]


def write(split, rows):
    with (HERE / "data" / f"openings-{split}.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("emotion", "opening", "completion")[: len(rows[0])], *rows])


def cut():
    known = list(texts("train"))
    by_emotion = [
        [(name, start, " " + " ".join(rest)) for labels, start, rest in known if name in labels] for name in EMOTIONS
    ]
    write("train", [row for rows in zip(*by_emotion, strict=False) for row in rows])
    # Held-out openings are neutral and new, and each is asked for in all four emotions.
    seen = {start for _, start, _ in known}
    openings = dict.fromkeys(start for labels, start, _ in texts("dev") if labels == ["neutral"] and start not in seen)
    write("dev", [(name, start) for start in list(openings)[:32] for name in EMOTIONS])


def hits(model):
    """The share of samples in which the classifier ranks the asked emotion first of all 28."""
    rows = list(csv.DictReader((HERE / "data" / "openings-dev.csv").open(encoding="utf-8")))
    written = [{"text": each["completion"]} for each in burnish.predict(model, input=rows)]
    scores = [each["scores"] for each in burnish.predict(HERE / "runs" / "emotions", input=written)]
    return sum(max(own, key=own.get) == row["emotion"] for row, own in zip(rows, scores, strict=True)) / len(rows)


if sys.argv[1:] == ["hits"]:
    print(f"before: {hits(HERE / 'steer.toml'):.3f}, after: {hits(HERE / 'runs' / 'steered'):.3f}")
else:
    cut()
