"""Time the repeats of a message that has not been answered."""

import time

FIRST_PATIENCE_S = 3.0
LONGEST_PATIENCE_S = 300.0
NEVER = float("inf")


class Repeater:
    """A timer for sending something again. Each unanswered try doubles the wait."""

    def __init__(self) -> None:
        self.due = NEVER
        self._patience_s, self._tries = FIRST_PATIENCE_S, 0

    def soon(self, delay_s: float = 0) -> None:
        self.due = min(self.due, time.monotonic() + delay_s)

    def answered(self) -> None:
        """Stop repeating. The wait shrinks only slowly, or a link that is always slow would carry everything twice."""
        self._patience_s = max(FIRST_PATIENCE_S, 0.9 * self._patience_s) if self._tries < 2 else self._patience_s
        self.due, self._tries = NEVER, 0

    def restart(self, delay_s: float = 0) -> None:
        self._patience_s, self._tries = FIRST_PATIENCE_S, 0
        self.soon(delay_s)

    def take(self) -> bool:
        if time.monotonic() < self.due:
            return False
        if self._tries:
            self._patience_s = min(LONGEST_PATIENCE_S, 2 * self._patience_s)
        self.due, self._tries = time.monotonic() + self._patience_s, self._tries + 1
        return True
