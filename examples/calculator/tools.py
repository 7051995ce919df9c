"""The tool of the calculator example."""

import operator
import re

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculator(expression: str) -> str:
    """Adds, subtracts, multiplies or divides two numbers."""
    # What a model writes is data. It is matched, and never given to `eval`.
    match = re.fullmatch(r"\s*(\d{1,12})\s*([-+*/])\s*(\d{1,12})\s*", expression)
    if match is None:
        raise ValueError("write two whole numbers with + - * or / between them")
    left, sign, right = match.groups()
    return f"{OPERATIONS[sign](int(left), int(right)):.12g}"
