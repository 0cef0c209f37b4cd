"""APScheduler on machines whose clocks jump.

It plans by the wall clock. Set forward from 1970, it would list every second since as a missed run; set back,
it would sleep until the old time came round again.
"""

import threading
import time
from collections.abc import Callable
from datetime import datetime, timedelta, timezone
from typing import Any

from apscheduler.jobstores.base import JobLookupError
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.base import BaseTrigger
from apscheduler.triggers.interval import IntervalTrigger

LEAST_JUMP_S = 5
WATCH_INTERVAL_S = 2


class Jumps:
    def __init__(self) -> None:
        self._offset, self._jumped, self._lock = time.time() - time.monotonic(), False, threading.Lock()

    def note(self, wall_time: float) -> None:
        """Take a reading of the wall clock into account. It may jump and come back between two calls of `happened`."""
        with self._lock:
            before, self._offset = self._offset, wall_time - time.monotonic()
            self._jumped |= abs(self._offset - before) > LEAST_JUMP_S

    def happened(self) -> bool:
        """Say whether the wall clock has jumped since the last call."""
        self.note(time.time())
        with self._lock:
            jumped, self._jumped = self._jumped, False
        return jumped


class _WithoutArrears(BaseTrigger):  # type: ignore[misc]
    def __init__(self, trigger: Any, jumps: Jumps) -> None:
        self._trigger, self._jumps = trigger, jumps

    def get_next_fire_time(self, previous: datetime | None, now: datetime) -> Any:
        self._jumps.note(now.timestamp())
        if previous is None and isinstance(self._trigger, IntervalTrigger):
            previous = now  # it would wait for the date on which it was made
        behind = previous is not None and now - previous > timedelta(seconds=LEAST_JUMP_S)
        return self._trigger.get_next_fire_time(now if behind else previous, now)


class Scheduler(BackgroundScheduler):  # type: ignore[misc]
    def __init__(self, **options: Any) -> None:
        super().__init__(timezone=timezone.utc, job_defaults={"coalesce": True, "misfire_grace_time": None}, **options)
        self._jumps = Jumps()

    def start(self, *arguments: Any) -> None:
        super().start(*arguments)
        threading.Thread(target=self._watch_clock, name="clock", daemon=True).start()

    def plan(self, work: Callable[[], object], trigger: Any, name: str | None = None, at_once: bool = False) -> None:
        """Schedule work, in place of any job of that name."""
        first = {"next_run_time": datetime.now(timezone.utc)} if at_once else {}
        self.add_job(work, _WithoutArrears(trigger, self._jumps), id=name, replace_existing=True, **first)

    def every(self, seconds: float, work: Callable[[], object], name: str | None = None, at_once: bool = False) -> None:
        self.plan(work, IntervalTrigger(seconds=seconds, timezone=timezone.utc), name, at_once)

    def _watch_clock(self) -> None:
        while self.running:
            time.sleep(WATCH_INTERVAL_S)
            self.wakeup()  # it may have chosen how long to sleep while the clock was briefly in the past
            for job in self.get_jobs() if self._jumps.happened() else ():
                try:
                    job.reschedule(job.trigger)
                except JobLookupError:
                    continue
