
def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


def uses_tools(prompts, completions, **columns):
    return [sum(turn["role"] == "tool" for turn in turns) for turns in completions]


class Counter:
    def reset(self, start=0, **row):
        self.total = start
        return f" from {start}"

    def add(self, a: int, b: int) -> int:
        """Adds."""
        self.total += a + b
        return self.total

    def get_reward(self):
        return self.total
