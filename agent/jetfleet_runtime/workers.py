"""Threads for work that blocks, so that the main thread goes on answering meanwhile."""

import os
import queue
import threading
import time
from collections import deque
from typing import Any, Callable, Deque, Optional, Tuple

from jetfleet_runtime import faults

Done = Callable[[Any, Optional[faults.Fault]], None]


class Workers:
    """Up to `most` threads, started as they are needed. With one, work is done in order."""

    def __init__(self, most: int, usual_fault: str) -> None:
        self.bell, self._ringer = os.pipe()
        self._most, self._usual_fault, self._threads, self._pending = most, usual_fault, 0, 0
        self._jobs: "queue.Queue[Tuple[Callable[[], Any], Optional[Done]]]" = queue.Queue()
        self._finished: Deque[Tuple[Optional[Done], Any, Optional[faults.Fault]]] = deque()
        self._progress_at = 0.0

    def stuck_for_s(self) -> float:
        return time.monotonic() - self._progress_at if self._pending else 0

    def submit(self, work: Callable[[], Any], done: Optional[Done] = None) -> None:
        """Queue work. `collect` calls `done` once `bell` is readable."""
        if not self._pending:
            self._progress_at = time.monotonic()
        self._pending += 1
        self._jobs.put((work, done))
        if self._threads < min(self._pending, self._most):
            self._threads += 1
            # It never ends: pycuda aborts the process when a thread ends with a context still current.
            threading.Thread(target=self._work, daemon=True).start()

    def collect(self) -> None:
        os.read(self.bell, 1)
        done, result, fault = self._finished.popleft()
        self._pending, self._progress_at = self._pending - 1, time.monotonic()
        if done:
            done(result, fault)

    def _work(self) -> None:
        while True:
            self._do(*self._jobs.get())

    def _do(self, work: Callable[[], Any], done: Optional[Done]) -> None:
        result, fault = None, None
        try:
            result = work()
        except Exception as error:
            fault = faults.as_fault(error, self._usual_fault)
        self._finished.append((done, result, fault))
        os.write(self._ringer, b"!")
