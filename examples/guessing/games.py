"""Writes the data of the guessing example, from a seed.

lessons.jsonl    games of a player who guesses at random, which show the form of a call and no strategy
secrets.jsonl    the number to find in each game
"""

import json
import random
from pathlib import Path

from game import Game

NUMBERS = range(1, 4)
GUESSES = 2
# The schema that Burnish makes of the method. A lesson shows the model the same prompt as it will have later.
PARAMETERS = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}
FUNCTION = {"name": "guess", "description": Game.guess.__doc__, "parameters": PARAMETERS}
SCHEMA = {"type": "function", "function": FUNCTION | {"return": {"type": "string"}}}


def lesson(chance: random.Random) -> dict:
    game = Game()
    messages = [{"role": "user", "content": game.reset(chance.choice(NUMBERS))}]
    for _ in range(GUESSES):
        number = chance.choice(NUMBERS)
        call = {"type": "function", "function": {"name": "guess", "arguments": {"number": number}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "content": game.guess(number)})
        if game.get_reward():
            break
    return {"messages": [*messages, {"role": "assistant", "content": "Done."}], "tools": [SCHEMA]}


def write(name: str, rows: list[dict]) -> None:
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    chance = random.Random(0)
    write("lessons.jsonl", [lesson(chance) for _ in range(200)])
    write("secrets.jsonl", [{"secret": number} for number in NUMBERS])
