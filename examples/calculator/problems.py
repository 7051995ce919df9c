"""Writes the data of the calculator example, from a seed.

lessons.jsonl    conversations that show the form of a call, on bare sums such as "What is 120 times 34?"
train.jsonl      word problems, with their answers and no word on how to find them
held-out.jsonl   further problems
"""

import json
import random
from pathlib import Path

from tools import calculator

# The schema that Burnish makes of the function. A lesson shows the model the same prompt as it will have later.
PARAMETERS = {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]}
FUNCTION = {"name": "calculator", "description": calculator.__doc__, "parameters": PARAMETERS}
SCHEMA = {"type": "function", "function": FUNCTION | {"return": {"type": "string"}}}

THINGS = ["apples", "bricks", "coins", "stamps", "nails", "books", "eggs", "tiles", "cards", "beads"]
# The lessons have the first wording of each operation, and the problems have the others.
WORDINGS = {
    "+": [
        "What is {a} plus {b}?",
        "Add {a} and {b}.",
        "A shop has {a} {things} and gets {b} more. How many has it now?",
        "Ann has {a} {things}, and Bo has {b}. How many have they together?",
    ],
    "-": [
        "What is {a} minus {b}?",
        "What is {a} less {b}?",
        "A shop has {a} {things} and sells {b}. How many are left?",
        "Ann has {a} {things} and gives {b} away. How many are left?",
    ],
    "*": [
        "What is {a} times {b}?",
        "What is the product of {a} and {b}?",
        "Bo buys {a} bags of {b} {things}. How many {things} is that?",
        "A shop has {a} {things}. Ann has {b} times as many. How many has she?",
    ],
    "/": [
        "What is {a} divided by {b}?",
        "Divide {a} by {b}.",
        "{a} {things} are divided equally among {b} people. How many does each get?",
        "Bo splits {a} {things} into {b} equal piles. How many are in a pile?",
    ],
}


def draw(chance: random.Random, wordings: slice) -> tuple[str, str]:
    """A question, and the expression that answers it."""
    sign = chance.choice(list(WORDINGS))
    left = chance.randint(100, 999)
    right = chance.randint(12, 99)
    if sign == "/":
        left *= right
    question = chance.choice(WORDINGS[sign][wordings]).format(a=left, b=right, things=chance.choice(THINGS))
    return question, f"{left} {sign} {right}"


def lesson(chance: random.Random) -> dict:
    question, expression = draw(chance, slice(1))
    result = calculator(expression)
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": expression}}}
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": result},
        {"role": "assistant", "content": f"It is {result}."},
    ]
    return {"messages": messages, "tools": [SCHEMA]}


def problem(chance: random.Random) -> dict:
    question, expression = draw(chance, slice(1, None))
    return {"prompt": question, "completion": calculator(expression)}


def write(name: str, rows: list[dict]) -> None:
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    chance = random.Random(0)
    write("lessons.jsonl", [lesson(chance) for _ in range(1000)])
    training = [problem(chance) for _ in range(1000)]
    others = [problem(chance) for _ in range(120)]
    write("train.jsonl", training)
    write("held-out.jsonl", [row for row in others if row not in training][:100])
