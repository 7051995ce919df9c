"""Writes the help desk of a made-up company, from model-written patterns and a seed.

Its articles call each system by its name, such as Heron. Staff ask about its use, such as expense claims.

articles.csv         72 articles: six problems for each of twelve systems
pairs.csv            questions, each with the article that answers it
held-out-pairs.csv   the same for two articles of each system, which pairs.csv never has
searches.txt         three questions in other words
"""

import csv
import random
from pathlib import Path

SYSTEMS = {
    "Heron": "expense claims",
    "Quill": "payslips",
    "Juniper": "holiday requests",
    "Basalt": "meeting rooms",
    "Marlin": "customer records",
    "Tundra": "timesheets",
    "Saffron": "lunch orders",
    "Cobalt": "parking permits",
    "Willow": "training courses",
    "Ember": "purchase orders",
    "Otter": "travel bookings",
    "Nimbus": "contracts",
}
# Each article, with the questions that it answers.
PROBLEMS = {
    "To reset your {name} password, choose Forgotten on its first page.": [
        "I am locked out of the site for {use}",
        "forgot my login for {use}",
        "cannot sign in to see {use}",
    ],
    "Your manager can give you access to {name}.": [
        "I am new and need an account for {use}",
        "who can let me see {use}",
        "no permission to open {use}",
    ],
    "In {name}, choose Export to get a spreadsheet.": [
        "how do I download all {use}",
        "I need {use} in Excel",
        "save a list of {use} as a file",
    ],
    "The {name} app is in the company's app store.": [
        "can I see {use} on my phone",
        "is there a mobile version for {use}",
        "{use} on a tablet",
    ],
    "Turn off {name} notifications under Settings.": [
        "too many emails about {use}",
        "stop the reminders for {use}",
        "mute alerts about {use}",
    ],
    "{name} keeps deleted items in its bin for 30 days.": [
        "I removed one of my {use} by mistake",
        "restore lost {use}",
        "undo deleting {use}",
    ],
}
SEARCHES = ["I forgot the password for my expenses", "book a holiday from my iPhone", "get my wage slips as a CSV"]


def write(name: str, header: list[str], rows: list[list[str]]) -> None:
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


if __name__ == "__main__":
    chance = random.Random(0)
    articles = []
    training = []
    held_out = []
    for name, use in SYSTEMS.items():
        unseen = chance.sample(list(PROBLEMS), 2)
        for pattern, questions in PROBLEMS.items():
            article = pattern.format(name=name)
            articles.append([article])
            pairs = held_out if pattern in unseen else training
            pairs.extend([question.format(use=use), article] for question in questions)

    write("articles.csv", ["reply"], articles)
    write("pairs.csv", ["query", "reply"], training)
    write("held-out-pairs.csv", ["query", "reply"], held_out)
    Path("searches.txt").write_text("\n".join(SEARCHES) + "\n")
