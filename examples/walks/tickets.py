"""Writes made-up support tickets, from model-written patterns and a seed.

tickets.csv       300 tickets with a category. As in a real export, a few have none and a few have the wrong one
new-tickets.csv   five more in other words, with no category
"""

import csv
import random
from pathlib import Path

THINGS = ["kettle", "desk lamp", "toaster", "blender", "rucksack", "radio", "heater", "garden chair"]
SUBJECTS = ["Help", "Question", "Problem", "Urgent", "My order", "Please advise"]
ENDINGS = ["", "Please help.", "What should I do?", "Thanks in advance.", "This is the second time I have written."]
COMPLAINTS = {
    "billing": [
        "I was charged twice for the {thing}.",
        "The invoice for my {thing} shows the wrong amount.",
        "My card was declined when I paid for the {thing}.",
        "The discount code was not taken off the price of the {thing}.",
        "Could you send a receipt for the {thing}, with the tax shown?",
        "There is a fee on my statement that I do not recognise.",
    ],
    "delivery": [
        "My {thing} has still not arrived.",
        "The tracking page for the {thing} has not changed in a week.",
        "The courier left the {thing} at the wrong house.",
        "Can the {thing} come on Saturday instead?",
        "I was out when the driver came with the {thing}.",
        "The parcel is marked as delivered, but it is not here.",
    ],
    "fault": [
        "The {thing} stopped working after two days.",
        "My {thing} came with a crack down one side.",
        "A part of the {thing} has come loose.",
        "The {thing} makes a rattling noise.",
        "There is a smell of burning from the {thing}.",
        "A screw was missing from the box.",
    ],
    "return": [
        "I have changed my mind about the {thing}.",
        "How do I send the {thing} back?",
        "The {thing} is too big, and I would like a smaller one.",
        "Can I swap the {thing} for another colour?",
        "The {thing} was a gift, and I already have one.",
        "I need a label to post an unwanted item to you.",
    ],
    "account": [
        "I cannot log in to order a {thing}.",
        "The link to reset my password has expired.",
        "Please change the email address on my profile.",
        "I would like you to delete my details.",
        "The code for signing in never reaches my phone.",
        "Please stop sending me your newsletter.",
    ],
}
NEW = [
    ["Money", "You took 40 pounds from me and the price was 30."],
    ["Still waiting", "Three weeks now and no sign of the van."],
    ["Toaster", "Sparks came out of it this morning."],
    ["Locked out", "The site says that my username does not exist."],
    ["Jobs", "Are you hiring in Leeds?"],
]


def ticket(chance: random.Random) -> list[str]:
    category = chance.choice(list(COMPLAINTS))
    complaint = chance.choice(COMPLAINTS[category]).format(thing=chance.choice(THINGS))
    description = f"{complaint} {chance.choice(ENDINGS)}".strip()

    luck = chance.random()
    if luck < 0.02:
        category = ""
    elif luck < 0.06:
        category = chance.choice(list(COMPLAINTS))
    return [chance.choice(SUBJECTS), description, category]


def write(name: str, header: list[str], rows: list[list[str]]) -> None:
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


if __name__ == "__main__":
    chance = random.Random(0)
    write("tickets.csv", ["Subject", "Description", "Category"], [ticket(chance) for _ in range(300)])
    write("new-tickets.csv", ["Subject", "Description"], NEW)
