"""The runners of one engine. Each has its own stream, so their requests overlap."""

import sys
import time
from typing import Callable, List, Optional

from jetfleet_runtime.backend import Runner
from jetfleet_runtime.cuda.base import Budget
from jetfleet_runtime.faults import UNLOADABLE, Fault
from jetfleet_runtime.workers import Workers

MAX_RUNNERS = 4
SPARE_KEPT_S = RETRY_AFTER_S = 60


class Spares:
    """What all further runners share. They have a thread of their own, so that none can hold up a rollback."""

    def __init__(self, most_bytes: int) -> None:
        self.budget, self.worker = Budget(most_bytes), Workers(1, UNLOADABLE)
        self.building, self.preparing = False, 0

    @property
    def wanted(self) -> bool:
        """A build or a new engine needs the memory more."""
        return not (self.building or self.preparing)


class Pool:
    """It starts with one runner, gains more while requests wait for it, and frees those when they are not used.

    Each is a whole copy of the engine, since before TensorRT 8.6 two contexts cannot share a range of shapes.
    """

    def __init__(self, runner: Runner, load: Callable[[], Runner], loader: Workers, spares: Spares) -> None:
        self.runners, self._idle = [runner], [runner]
        self._load, self._loader, self._spares, self._budget = load, loader, spares, spares.budget
        self._charges: List[int] = []
        self._overlapped_at, self._growing, self._next_try = 0.0, False, 0.0
        self._when_closed: Optional[Callable[[], None]] = None

    def take(self, preferred: Optional[Runner]) -> Optional[Runner]:
        """Take an idle runner. The one that ran this request last has the right shapes and graph already."""
        if not self._idle:
            return None
        if len(self._idle) < len(self.runners):
            self._overlapped_at = time.monotonic()
        return self._idle.pop(self._idle.index(preferred) if preferred and preferred in self._idle else -1)

    def give_back(self, runner: Runner) -> None:
        self._idle.append(runner)
        if self._when_closed:
            self._close_if_idle()
        elif len(self.runners) > 1 and not self._spares.wanted:
            self.shrink()

    def reserve_another(self) -> bool:
        """Set memory aside for one more runner, if it may have one. `grow` must follow."""
        if self._growing or len(self.runners) >= MAX_RUNNERS or not self._spares.wanted:
            return False
        size = self.runners[0].copy_bytes() if time.monotonic() > self._next_try else None
        if size is None or not self._budget.take(size):
            return False
        self._charges.append(size)
        self._growing = True
        return True

    def grow(self, warm: Callable[[Runner], None], done: Callable[[Optional[Fault]], None]) -> None:
        def load() -> Runner:
            runner = self._load()
            try:
                warm(runner)
            except Exception:
                runner.close()
                raise
            return runner

        def loaded(runner: Runner, fault: Optional[Fault]) -> None:
            self._growing, self._overlapped_at = False, time.monotonic()
            if fault:
                print("A further copy of an engine does not load: {}".format(fault), file=sys.stderr)
                self._next_try = time.monotonic() + RETRY_AFTER_S
                self._budget.give_back(self._charges.pop())
                self._close_if_idle()
            else:
                self.runners.append(runner)
                self.give_back(runner)
            done(fault)

        self._spares.worker.submit(load, loaded)

    def shrink(self) -> None:
        if not self._spares.wanted or time.monotonic() - self._overlapped_at > SPARE_KEPT_S:
            while len(self.runners) > 1 and self._idle:
                self._free(self._idle.pop(0))

    def close(self, then: Callable[[], None] = lambda: None) -> None:
        """Free the runners once their requests have ended, and then call `then`."""
        self._when_closed = then
        self._close_if_idle()

    def close_now(self) -> None:
        """Free a pool that has never served, on this thread."""
        self.runners.pop().close()

    def _close_if_idle(self) -> None:
        then = self._when_closed
        if then and not self._growing and len(self._idle) == len(self.runners):
            while self._idle:
                self._free(self._idle.pop())
            self._loader.submit(lambda: None, lambda *_: then())

    def _free(self, runner: Runner) -> None:
        self.runners.remove(runner)
        if self.runners:
            self._budget.give_back(self._charges.pop(0))
        (self._loader if self._when_closed else self._spares.worker).submit(runner.close)
