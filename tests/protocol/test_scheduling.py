from datetime import datetime, timedelta

import pytest

from jetfleet_protocol.scheduling import Scheduler
from tests.support.fleet import wait_for


@pytest.mark.parametrize("days", [1000, -1000])
def test_work_goes_on_after_the_clock_was_wrong_for_only_a_moment(days, monkeypatch):
    wrong_readings, runs = [], []

    class Clock(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + (wrong_readings.pop() if wrong_readings else timedelta())

    monkeypatch.setattr("apscheduler.schedulers.base.datetime", Clock)
    scheduler = Scheduler()
    scheduler.every(0.05, lambda: runs.append(1))
    scheduler.start()
    try:
        wait_for(lambda: runs)
        wrong_readings += [timedelta(days)] * 2  # a pass reads it to plan, and again to choose how long to sleep
        wait_for(lambda: not wrong_readings)
        before = len(runs)
        wait_for(lambda: len(runs) > before + 3, "the work to run again", 30)
    finally:
        scheduler.shutdown()
