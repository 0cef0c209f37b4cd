"""The thread that loads and frees engines, so that requests go on meanwhile."""

import os
import queue
import threading
import time
from collections import deque
from typing import Any, Callable, Deque, Optional, Tuple

from jetfleet_runtime import faults

DEADLINE_S = 240

Done = Callable[[Any, Optional[faults.Fault]], None]


class Loader:
    def __init__(self) -> None:
        self.bell, self._ringer = os.pipe()
        self._jobs: "queue.Queue[Tuple[Callable[[], Any], Optional[Done]]]" = queue.Queue()
        self._finished: Deque[Tuple[Done, Any, Optional[faults.Fault]]] = deque()
        self._busy_since: Optional[float] = None
        # It never ends: pycuda aborts the process when a thread ends with a context still current.
        threading.Thread(target=self._work, daemon=True).start()

    @property
    def hung(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > DEADLINE_S

    def submit(self, work: Callable[[], Any], done: Optional[Done] = None) -> None:
        """Queue work for the thread. `collect` calls `done` once `bell` is readable."""
        self._jobs.put((work, done))

    def collect(self) -> None:
        os.read(self.bell, 1)
        done, result, fault = self._finished.popleft()
        done(result, fault)

    def _work(self) -> None:
        while True:
            self._do(*self._jobs.get())

    def _do(self, work: Callable[[], Any], done: Optional[Done]) -> None:
        self._busy_since, result, fault = time.monotonic(), None, None
        try:
            result = work()
        except Exception as error:
            fault = faults.as_fault(error, faults.UNLOADABLE)
        self._busy_since = None
        if done:
            self._finished.append((done, result, fault))
            os.write(self._ringer, b"!")
