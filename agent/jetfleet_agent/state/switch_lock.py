"""The files on which an application takes a shared lock to keep its models as they are."""

import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from jetfleet_client.locations import together_locks
from jetfleet_client.together import LONGEST_BLOCK_S

POLL_S = 0.002


class SwitchLock:
    """The agent's side of the lock. Its threads can hold it at the same time."""

    def __init__(self, path: Path) -> None:
        self._path, self._guard = path, threading.Lock()
        self._holders, self._descriptor = 0, -1
        os.close(self._open())

    def held(self) -> bool:
        """Say whether an application holds the lock."""
        if self._enter():
            self._leave()
            return False
        return True

    @contextmanager
    def taken(self, keep_waiting: Callable[[], None]) -> Iterator[None]:
        """Wait for the lock, and hold it. `keep_waiting` is called meanwhile, and raises to give up."""
        while not self._enter():
            keep_waiting()
            time.sleep(POLL_S)
        try:
            yield
        finally:
            self._leave()

    def _enter(self) -> bool:
        with self._guard:
            if not self._holders:
                self._descriptor = self._open()
                try:
                    fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    os.close(self._descriptor)
                    return False
            self._holders += 1
            return True

    def _leave(self) -> None:
        with self._guard:
            self._holders -= 1
            if not self._holders:
                os.close(self._descriptor)

    def _open(self) -> int:
        return os.open(self._path, os.O_RDONLY | os.O_CREAT | os.O_CLOEXEC, 0o640)


class TogetherLock:
    """The agent's side of `Client.together`."""

    def __init__(self, state_dir: Path) -> None:
        self._locks = [SwitchLock(Path(path)) for path in together_locks(str(state_dir))]

    @contextmanager
    def between_blocks(self) -> Iterator[None]:
        """Let no block begin, and wait until those that have begun have ended, or have had their time."""
        deadline = time.monotonic() + LONGEST_BLOCK_S

        def keep_waiting() -> None:
            if time.monotonic() > deadline:
                raise TimeoutError

        with ExitStack() as stack:
            for lock in self._locks:
                with suppress(TimeoutError):
                    stack.enter_context(lock.taken(keep_waiting))
            yield
