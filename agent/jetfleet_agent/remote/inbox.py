"""Handle the server's messages off the link's thread."""

import logging
import queue
import threading
from collections.abc import Callable

log = logging.getLogger(__name__)

MAX_WAITING_BYTES = 32 << 20


class Inbox:
    """Runs callbacks in order on its own thread, so that a slow disk never delays the link's keep-alives."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Callable[[], None], int] | None] = queue.SimpleQueue()
        self._put_bytes = self._done_bytes = 0  # one thread writes each
        self._thread = threading.Thread(target=self._work, name="inbox", daemon=True)

    def __enter__(self) -> "Inbox":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._queue.put(None)
        self._thread.join()

    def put(self, callback: Callable[[], None], size: int = 0) -> None:
        """Drop a message that does not fit, since the server repeats it. A callback without a size always fits."""
        if not size or self._put_bytes - self._done_bytes < MAX_WAITING_BYTES:
            self._put_bytes += size
            self._queue.put((callback, size))

    def _work(self) -> None:
        while entry := self._queue.get():
            try:
                entry[0]()
            except Exception:
                log.exception("Cannot handle a message from the server")
            self._done_bytes += entry[1]
