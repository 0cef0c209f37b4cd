"""The file on which an application takes a shared lock to keep its models as they are."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

POLL_S = 0.005


class SwitchLock:
    def __init__(self, path: Path) -> None:
        self._path, self._ours = path, 0
        os.close(self._open())

    def held(self) -> bool:
        """By an application."""
        if self._ours:
            return False
        descriptor = self._open()
        try:
            return not _take(descriptor)
        finally:
            os.close(descriptor)

    @contextmanager
    def taken(self, keep_waiting: Callable[[], None]) -> Iterator[None]:
        """`keep_waiting` raises to give up."""
        descriptor = self._open()
        try:
            while not _take(descriptor):
                keep_waiting()
                time.sleep(POLL_S)
            self._ours += 1
            try:
                yield
            finally:
                self._ours -= 1
        finally:
            os.close(descriptor)

    def _open(self) -> int:
        return os.open(self._path, os.O_RDONLY | os.O_CREAT | os.O_CLOEXEC, 0o640)


def _take(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
