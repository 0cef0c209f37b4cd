"""Bytes of payload from and to each device, until they are added to its row."""

import threading
from collections.abc import Iterable


class Traffic:
    def __init__(self) -> None:
        self._bytes: dict[str, tuple[int, int]] = {}
        self._lock = threading.Lock()

    def count(self, device: str, up: int = 0, down: int = 0) -> None:
        with self._lock:
            before_up, before_down = self._bytes.get(device, (0, 0))
            self._bytes[device] = before_up + up, before_down + down

    def take(self, devices: Iterable[str] | None = None) -> dict[str, tuple[int, int]]:
        with self._lock:
            return {name: self._bytes.pop(name, (0, 0)) for name in list(self._bytes if devices is None else devices)}
