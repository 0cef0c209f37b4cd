"""Counts and latencies of one model version's requests, in constant memory."""

import random
from typing import Any, Dict, List

KEPT_LATENCIES = 1024


class Usage:
    def __init__(self) -> None:
        self._requests = 0
        self._errors = 0
        self._latencies: List[float] = []

    def add_answer(self, latency_ms: float) -> None:
        self._requests += 1
        if len(self._latencies) < KEPT_LATENCIES:
            self._latencies.append(latency_ms)
        else:  # a reservoir: every answer is equally likely to be kept
            place = random.randrange(self._requests - self._errors)
            if place < KEPT_LATENCIES:
                self._latencies[place] = latency_ms

    def add_error(self) -> None:
        self._requests += 1
        self._errors += 1

    def summary(self) -> Dict[str, Any]:
        summary: Dict[str, Any] = {"requests": self._requests, "errors": self._errors}
        ordered = sorted(self._latencies)
        for percent in (50, 95, 99) if ordered else ():
            summary["p{}_ms".format(percent)] = round(ordered[len(ordered) * percent // 100], 3)
        return summary
