"""Counts and latencies of one model version's requests, in constant memory."""

import random
import statistics
from collections import deque
from typing import Any, Deque, Dict, List, Optional

KEPT_LATENCIES = 1024
RECENT_LATENCIES = 256
LEAST_LATENCIES = 20


class TimeAround:
    """The time that `predict` has lately taken in the client, before the engine and after it."""

    def __init__(self) -> None:
        self._recent: Dict[str, Deque[float]] = {
            key: deque(maxlen=RECENT_LATENCIES) for key in ("before_ms", "after_ms")
        }

    def add(self, *milliseconds: float) -> None:
        for recent, value in zip(self._recent.values(), milliseconds):
            if 0 <= value < 1e9:  # it is the client's word, and negative where there is none yet
                recent.append(value)

    def medians(self) -> Dict[str, float]:
        return {key: round(statistics.median(recent), 3) for key, recent in self._recent.items() if recent}


class Record:
    """How a version has done since it was switched to."""

    def __init__(self) -> None:
        self.answers = self.errors = self.errors_in_a_row = self.bad_inputs = 0
        self.recent_ms: Deque[float] = deque(maxlen=RECENT_LATENCIES)
        self.around = TimeAround()

    def add_answer(self, latency_ms: Optional[float]) -> None:
        self.answers += 1
        self.errors_in_a_row = 0
        if latency_ms is not None:
            self.recent_ms.append(latency_ms)

    def add_error(self, its_own: bool) -> None:
        self.errors += 1
        self.errors_in_a_row += its_own  # an application's slip reverts no model
        self.bad_inputs += not its_own

    def describe(self) -> Dict[str, Any]:
        latency_ms = round(statistics.median(self.recent_ms), 3) if len(self.recent_ms) >= LEAST_LATENCIES else None
        return {
            "answers": self.answers,
            "errors": self.errors,
            "errors_in_a_row": self.errors_in_a_row,
            "bad_inputs": self.bad_inputs,
            "latency_ms": latency_ms,
            **self.around.medians(),
        }


class Usage:
    def __init__(self) -> None:
        self._requests = 0
        self._errors = 0
        self._latencies: List[float] = []
        self.around = TimeAround()

    def add_answer(self, latency_ms: float) -> None:
        self._requests += 1
        if len(self._latencies) < KEPT_LATENCIES:
            self._latencies.append(latency_ms)
        else:  # a reservoir: every answer is equally likely to be kept
            place = int(random.random() * (self._requests - self._errors))
            if place < KEPT_LATENCIES:
                self._latencies[place] = latency_ms

    def add_error(self) -> None:
        self._requests += 1
        self._errors += 1

    def summary(self) -> Dict[str, Any]:
        summary: Dict[str, Any] = {"requests": self._requests, "errors": self._errors, **self.around.medians()}
        ordered = sorted(self._latencies)
        for percent in (50, 95, 99) if ordered else ():
            summary["p{}_ms".format(percent)] = round(ordered[len(ordered) * percent // 100], 3)
        return summary
