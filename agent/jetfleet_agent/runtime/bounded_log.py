"""A log that keeps its beginning and its end, however much is written."""

import re
from collections import deque

KEPT_LINES = 100  # at each end
MAX_LINE_CHARS = 400


class BoundedLog:
    def __init__(self) -> None:
        self._head: list[str] = []
        self._tail: deque[str] = deque(maxlen=KEPT_LINES)
        self._left_out = 0
        self._last_pattern = ""
        self._repeats = 0

    def add(self, line: str) -> None:
        line = line.rstrip()[:MAX_LINE_CHARS]
        pattern = re.sub(r"\d+", "", line)
        if pattern == self._last_pattern:
            self._repeats += bool(line)
            return
        for kept in (*self._repeat_note(), line):
            if len(self._head) < KEPT_LINES:
                self._head.append(kept)
            else:
                self._left_out += len(self._tail) == KEPT_LINES
                self._tail.append(kept)
        self._last_pattern, self._repeats = pattern, 0

    def __str__(self) -> str:
        gap = [f"[{self._left_out} lines left out]"] if self._left_out else []
        return "".join(f"{line}\n" for line in (*self._head, *gap, *self._tail, *self._repeat_note()))

    def _repeat_note(self) -> list[str]:
        return [f"[and {self._repeats} more like it]"] if self._repeats else []
