"""Writes questions.csv: 96 made-up questions about everyday things, from model-written patterns and a seed."""

import random
from pathlib import Path

THINGS = {
    "kitchen": ["a whisk", "a colander", "a ladle", "a grater", "a kettle", "a sieve", "a corkscrew", "a rolling pin"],
    "workshop": ["a chisel", "a vice", "a mallet", "a drill", "a hacksaw", "a spirit level", "a clamp", "a wrench"],
    "garden": ["a rake", "a trowel", "a hoe", "a wheelbarrow", "a greenhouse", "a trellis", "a hose", "a spade"],
    "office": ["a stapler", "a scanner", "a ruler", "a shredder", "a binder", "a router", "an eraser", "a projector"],
    "travel": ["a compass", "a passport", "a tent", "an anchor", "a canoe", "a lantern", "a map", "a thermos"],
    "science": ["a barometer", "a prism", "a magnet", "a pipette", "a telescope", "a fuse", "a lever", "a pulley"],
}
WORDINGS = ["What is {thing}?", "What is {thing} used for?", "Why would I need {thing}?", "How does {thing} work?"]

if __name__ == "__main__":
    chance = random.Random(0)
    things = [thing for group in THINGS.values() for thing in group]
    questions = [wording.format(thing=thing) for thing in things for wording in chance.sample(WORDINGS, 2)]
    chance.shuffle(questions)
    Path("questions.csv").write_text("\n".join(["prompt", *questions]) + "\n")
