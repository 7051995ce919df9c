"""Writes chats.jsonl: 200 made-up chats with a bicycle shop's front desk, from model-written patterns and a seed."""

import json
import random
from pathlib import Path

# Each repair has its price in pounds, and the ways in which a customer asks for it.
REPAIRS = {
    "A new inner tube": (12, ["My back tyre is flat.", "I have a puncture.", "My front tyre keeps losing air."]),
    "A brake service": (25, ["My brakes squeal.", "The brakes feel soft.", "My bike takes too long to stop."]),
    "A new chain": (30, ["My chain snapped.", "The chain is rusty.", "My chain keeps falling off."]),
    "A gear service": (18, ["The gears slip.", "I cannot shift into top gear.", "My gears click all the time."]),
}
GREETINGS = ["", "Hello. ", "Hi! ", "Good morning. "]
QUESTIONS = ["", " Can you help?", " What would it cost?", " Can you fix it?"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"]
CHOICES = ["{day}, please.", "Is {day} free?", "I can come on {day}."]


def chat(chance: random.Random) -> dict:
    repair = chance.choice(list(REPAIRS))
    price, complaints = REPAIRS[repair]
    day = chance.choice(DAYS)
    messages = [
        {"role": "user", "content": chance.choice(GREETINGS) + chance.choice(complaints) + chance.choice(QUESTIONS)},
        {"role": "assistant", "content": f"{repair} is {price} pounds. Which day suits you?"},
        {"role": "user", "content": chance.choice(CHOICES).format(day=day)},
        {"role": "assistant", "content": f"Booked for {day}. Ride safe!"},
    ]
    return {"messages": messages}


if __name__ == "__main__":
    chance = random.Random(0)
    Path("chats.jsonl").write_text("".join(json.dumps(chat(chance)) + "\n" for _ in range(200)))
