"""Cron lines against crontab(5), and changes of the clocks against cron(8)."""

import time
from datetime import datetime, timezone

import pytest

from jetfleet_protocol.cron import Cron, require_standard


@pytest.fixture(autouse=True)
def in_berlin(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


def runs(line, start, count, form):
    trigger, previous, found = Cron(line), None, []
    for _ in range(count):
        previous = trigger.get_next_fire_time(
            previous, previous or datetime.fromisoformat(start).astimezone(timezone.utc)
        )
        found.append(f"{previous.astimezone():{form}}")
    return " ".join(found)


@pytest.mark.parametrize(
    ("line", "form", "expected"),
    [
        ("0 8 * * */2", "%a", "Sat Sun Tue Thu"),
        ("0 8 * * 5-7", "%a", "Fri Sat Sun Fri"),
        ("0 8 * * sat-sun", "%a", "Sat Sun Sat Sun"),
        ("0 8 * * mon-fri/2", "%a", "Fri Mon Wed Fri"),
        ("0 8 */10 * *", "%d", "01 11 21 31"),
        ("0 8 1 jan-jun/2 *", "%b", "Jan Mar May Jan"),
        ("0 8 1 */5 *", "%b", "Jan Jun Nov Jan"),
        ("10-50/20,55 8 * * *", "%M", "10 30 50 55"),
    ],
)
def test_ranges_steps_and_names(line, form, expected):
    require_standard(line)
    assert runs(line, "2027-01-01T00:00", 4, form) == expected


@pytest.mark.parametrize(
    ("line", "start", "expected"),
    [
        ("30 2 * * *", "2027-03-27T00:00", "27/02:30CET 28/03:00CEST 29/02:30CEST"),
        ("30 2 * * *", "2027-10-30T00:00", "30/02:30CEST 31/02:30CEST 01/02:30CET"),
        ("30 * * * *", "2027-03-28T01:00", "28/01:30CET 28/03:30CEST 28/04:30CEST"),
        ("30 * * * *", "2027-10-31T02:00", "31/02:30CEST 31/02:30CET 31/03:30CET"),
        ("*/40 2 * * *", "2027-10-31T02:10", "31/02:40CEST 31/02:00CET 31/02:40CET"),
    ],
)
def test_a_fixed_time_runs_once_on_the_day_that_the_clocks_change(line, start, expected):
    assert runs(line, start, 3, "%d/%H:%M%Z") == expected


@pytest.mark.parametrize("line", ["5/10 * * * *", "0 8 last * *", "0 8 * * sat-mon", "0 8 * * 1/2", "0 22-2 * * *"])
def test_what_crontab_does_not_define_is_refused(line):
    with pytest.raises(ValueError, match=r"crontab|upwards"):
        require_standard(line)
