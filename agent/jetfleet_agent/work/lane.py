"""A thread that does one slow step at a time, so that the reconciler never waits for one."""

import threading
import time
from collections.abc import Callable

from jetfleet_agent.rules.failures import Cancelled
from jetfleet_agent.rules.steps import Need, Work
from jetfleet_agent.rules.summary import Underway

LONGEST_SILENCE_S = 15


class Job:
    """An executor's way to show progress and to learn that it should stop."""

    def __init__(self, step: Work) -> None:
        self.step = step
        self.cancelled = threading.Event()
        self._started = self._shown_at = time.monotonic()
        self._latest: tuple[str | None, float | None] = (None, None)
        self._shown = Underway(step)

    def progress(self, detail: str, done: float | None) -> None:
        self._latest = (detail, None if done is None else round(done, 2))

    def stop_if_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise Cancelled

    def underway(self) -> Underway:
        """Changes ever more rarely as the step goes on, because each change costs a message on a thin link."""
        now = time.monotonic()
        elapsed = now - self._started
        if now - self._shown_at >= min(LONGEST_SILENCE_S, max(0.9, elapsed / 10)):
            self._shown, self._shown_at = Underway(self.step, *self._latest, round(elapsed)), now
        return self._shown


def _must_yield(running: Work, first: Work) -> bool:
    return running.need is not first.need and (first.need is Need.RESTORE or running.need is Need.SPARE)


class Lane:
    def __init__(self, execute: Callable[[Job], None], on_finish: Callable[[], None]) -> None:
        self.job: Job | None = None
        self._execute, self._on_finish = execute, on_finish
        self._thread: threading.Thread | None = None
        self._finished = False

    def collect(self) -> bool:
        """Call before observing. A lane stays taken until then, so no step is planned from before its effects."""
        if not self._finished:
            return False
        self.job, self._finished = None, False
        return True

    def follow(self, wanted: list[Work]) -> None:
        """Start the first wanted step, or cancel a running one that is no longer wanted or holds up a more urgent."""
        if self.job is None and wanted:
            self.job = Job(wanted[0])
            self._thread = threading.Thread(target=self._run, args=(self.job,), daemon=True)
            self._thread.start()
        elif self.job:
            now_wanted = next((step for step in wanted if step.work == self.job.step.work), None)
            if now_wanted is None or _must_yield(now_wanted, wanted[0]):
                self.job.cancelled.set()

    def close(self) -> None:
        self.follow([])
        if self._thread:
            self._thread.join(30)

    def _run(self, job: Job) -> None:
        try:
            self._execute(job)
        finally:
            self._finished = True
            self._on_finish()
