"""Limiting how fast one address may try secrets."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from jetfleet_server.core.errors import Denied, TooMany
from jetfleet_server.mqtt.rules.rate_limits import Bucket

BURST = 20
ONE_IN_S = 6
MAX_ADDRESSES = 10_000


class AttemptLimiter:
    """Limits wrong secrets by address.

    Right ones do not count, since a whole site may enrol from behind one address.
    """

    def __init__(self) -> None:
        self._left: dict[str, Bucket] = {}
        self._lock = threading.Lock()

    @contextmanager
    def counted(self, address: str, now: float) -> Iterator[None]:
        with self._lock:
            if address in self._left and self._left[address].level(now) < 1:
                raise TooMany("Too many wrong tokens have come from this address.", f"Try again in {ONE_IN_S} s.")
        try:
            yield
        except Denied:
            with self._lock:
                if len(self._left) >= MAX_ADDRESSES:
                    del self._left[next(iter(self._left))]
                self._left.setdefault(address, Bucket(1 / ONE_IN_S, BURST, now)).charge(1, now)
            raise
