"""A thread behind a bounded queue. What does not fit is dropped, and its sender repeats it."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple

from jetfleet_protocol.messages import Records

log = logging.getLogger(__name__)

MAX_WAITING_BYTES = 32 << 20
MAX_FROM_ONE_DEVICE = 16
ENTRY_BYTES = 300
GATHER_S = 0.05  # after a batch, since a commit costs about as much as twenty messages
MAX_BATCH = 200
MAX_BATCH_BYTES = 1 << 20


class Arrival(NamedTuple):
    device: str  # empty for the server's own
    kind: str
    payload: bytes


class Inbox:
    def __init__(self, handle: Callable[[list[Arrival]], None]) -> None:
        self._handle = handle
        self._queue: deque[Arrival] = deque()
        self._from: Counter[str] = Counter()
        self._bytes, self._closing = 0, False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, name="inbox", daemon=True)
        self._thread.start()

    def put(self, device: str, kind: str, payload: bytes) -> bool:
        """Queue a message, or drop it if there is no room.

        Return False only if its sender already has too many waiting.
        """
        with self._changed:
            if device and self._from[device] >= MAX_FROM_ONE_DEVICE:
                return False
            # Behind a backlog it is most likely a repeat of the one that waits.
            repeat = self._from[device] and kind == Records.kind and len(self._queue) > MAX_BATCH
            if not device or (self._bytes < MAX_WAITING_BYTES and not repeat):
                self._queue.append(Arrival(device, kind, payload))
                self._from[device] += 1
                self._bytes += len(payload) + ENTRY_BYTES
                self._changed.notify()
        return True

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while batch := self._next_batch():
            try:
                self._handle(batch)
            except Exception:
                log.exception("Cannot handle messages from devices")
            if len(self._queue) < MAX_BATCH:
                time.sleep(GATHER_S)

    def _next_batch(self) -> list[Arrival]:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closing)
            batch: list[Arrival] = []
            until_bytes = self._bytes - MAX_BATCH_BYTES
            while self._queue and not self._closing and len(batch) < MAX_BATCH and self._bytes > until_bytes:
                batch.append(arrival := self._queue.popleft())
                self._from[arrival.device] -= 1
                self._bytes -= len(arrival.payload) + ENTRY_BYTES
            return batch
