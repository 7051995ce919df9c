"""An environment with a state: the model guesses a number, and is told "higher" or "lower"."""


class Game:
    def reset(self, secret: int, **row: object) -> str:
        self._secret = secret
        self._is_found = False
        return "Find my number, from 1 to 3."

    def guess(self, number: int) -> str:
        """Says whether the secret number is higher or lower."""
        if number == self._secret:
            self._is_found = True
            return "right"
        return "higher" if self._secret > number else "lower"

    def get_reward(self) -> float:
        return float(self._is_found)
