"""A thread that does one slow step at a time, so that the reconciler never waits for one."""

import threading
import time
from collections.abc import Callable

from jetfleet_agent.rules.failures import Cancelled
from jetfleet_agent.rules.steps import Need, Work
from jetfleet_agent.rules.summary import Underway

LONGEST_SILENCE_S = 15


class RunningStep:
    """A step that is being carried out. The executor shows progress through it, and learns from it when to stop."""

    def __init__(self, step: Work) -> None:
        self.step = step
        self.cancelled = threading.Event()
        self._started = self._shown_at = time.monotonic()
        self._latest: tuple[str | None, float | None] = (None, None)
        self._shown = Underway(step)

    @property
    def purpose(self) -> str:
        return self.step.manifest.reference

    def progress(self, detail: str, done: float | None) -> None:
        self._latest = (detail, None if done is None else round(done, 2))

    def stop_if_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise Cancelled

    def underway(self) -> Underway:
        """Return the progress to report.

        It changes ever more rarely, because each change costs a message on a thin link.
        """
        now = time.monotonic()
        elapsed = now - self._started
        if now - self._shown_at >= min(LONGEST_SILENCE_S, max(0.9, elapsed / 10)):
            self._shown, self._shown_at = Underway(self.step, *self._latest, round(elapsed)), now
        return self._shown


def _must_yield(running: Work, first: Work) -> bool:
    return running.need is not first.need and (first.need is Need.RESTORE or running.need is Need.SPARE)


class Worker:
    def __init__(self, execute: Callable[[RunningStep], None], on_finish: Callable[[], None]) -> None:
        self.running: RunningStep | None = None
        self._execute, self._on_finish = execute, on_finish
        self._thread: threading.Thread | None = None
        self._finished = False

    def collect(self) -> bool:
        """Free the worker if its step has ended.

        Call it before observing, so that no plan misses that step's effects.
        """
        if not self._finished:
            return False
        self.running, self._finished = None, False
        return True

    def follow(self, wanted: list[Work]) -> None:
        """Start the first wanted step.

        Cancel the running one if it is no longer wanted, or holds up a more urgent one.
        """
        if self.running is None and wanted:
            self.running = RunningStep(wanted[0])
            self._thread = threading.Thread(target=self._run, args=(self.running,), daemon=True)
            self._thread.start()
        elif self.running:
            now_wanted = next((step for step in wanted if step.work == self.running.step.work), None)
            if now_wanted is None or _must_yield(now_wanted, wanted[0]):
                self.running.cancelled.set()

    def close(self) -> None:
        self.follow([])
        if self._thread:
            self._thread.join(30)

    def _run(self, running: RunningStep) -> None:
        try:
            self._execute(running)
        finally:
            self._finished = True
            self._on_finish()
