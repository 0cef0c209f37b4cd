"""Read a cron line as crontab(5) and cron(8) do, in the device's time zone."""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta, timezone

from apscheduler.triggers.base import BaseTrigger
from apscheduler.triggers.cron import CronTrigger

WEEKDAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat", "sun")
MONTHS = ("", "jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
FIELDS = ("minute", "hour", "day", "month", "day_of_week")
LONGEST_CHANGE_S = 3 * 3600


class Cron(BaseTrigger):  # type: ignore[misc]
    """When the clocks change, a job at a fixed time runs once that day.

    One with * for its minute or hour follows them.
    """

    def __init__(self, line: str) -> None:
        minute, hour, day, month, weekday = _fields(line)
        if "*" not in (day, weekday):
            raise ValueError("programs differ on a cron line with both a day and a weekday, so make it two jobs")
        values = (minute, hour, day, month, _weekdays(weekday))
        self._on_the_wall = CronTrigger(**dict(zip(FIELDS, values, strict=True)), timezone=timezone.utc)
        self._fixed = not (minute.startswith("*") or hour.startswith("*"))

    def get_next_fire_time(self, previous: datetime | None, now: datetime) -> datetime | None:
        earliest = previous.timestamp() + 1 if previous else now.timestamp()
        change = abs(_offset(earliest - LONGEST_CHANGE_S) - _offset(earliest + LONGEST_CHANGE_S))
        wall, found = _wall(earliest) - change, []
        while next_time := self._on_the_wall.get_next_fire_time(None, wall.replace(tzinfo=timezone.utc)):
            moments = list(self._moments(wall := next_time.replace(tzinfo=None)))
            found += [moment for moment in moments if moment >= earliest]
            if moments and moments[0] >= earliest:
                break
            wall += timedelta(seconds=1)
        return datetime.fromtimestamp(min(found), timezone.utc) if found else None

    def _moments(self, wall: datetime) -> Iterator[float]:
        """Yield the moments at which the job runs for this time on the wall, which may be skipped or come twice."""
        while self._fixed and _wall(wall.timestamp()) != wall:
            wall += timedelta(minutes=1)
        if _wall(first := wall.timestamp()) == wall:
            yield first
            if not self._fixed and (second := wall.replace(fold=1).timestamp()) != first:
                yield second


def require_standard(line: str) -> None:
    """Refuse what crontab(5) does not define. Stored jobs are not held to this."""
    for part in ",".join(_fields(line)).split(","):
        found = re.fullmatch(r"[0-9]+|(?:\*|([0-9]+)-([0-9]+))(?:/[0-9]+)?", part)
        if not found:
            raise ValueError(f"{part!r} is not crontab's: use *, N, N-M, */STEP or N-M/STEP")
        if found[1] and int(found[1]) > int(found[2]):
            raise ValueError("a range in a cron line must go upwards, so write sat-mon as 'sat,sun,mon'")


def _fields(line: str) -> list[str]:
    """Split a line, with numbers in the place of names."""
    if len(fields := line.lower().split()) != len(FIELDS):
        raise ValueError("cron has five fields: minute, hour, day, month and weekday, as in '*/5 8-18 * * mon-fri'")
    fields[4] = re.sub("(?<!sun)-sun", "-7", fields[4])  # so that sat-sun goes upwards
    for index, names in ((3, MONTHS), (4, WEEKDAYS)):
        for name in filter(None, names):
            fields[index] = fields[index].replace(name, str(names.index(name)))
    return fields


def _weekdays(field: str) -> str:
    """Write a cron line's weekdays as names, because cron counts from Sunday and APScheduler from Monday."""
    days: list[str] = []
    for part in field.split(","):
        if not (found := re.fullmatch(r"([0-7])(?:-([0-7]))?(?:/([1-7]))?", part.replace("*", "0-6"))):
            raise ValueError(f"{part!r} is no day of the week")
        first, last = int(found[1]), int(found[2] or found[1])
        days += [WEEKDAYS[day % 7] for day in range(first, last + 1 + 7 * (last < first), int(found[3] or 1))]
    return ",".join(dict.fromkeys(days))


def _wall(moment: float) -> datetime:
    return datetime.fromtimestamp(moment)  # noqa: DTZ006


def _offset(moment: float) -> timedelta:
    return datetime.fromtimestamp(moment, timezone.utc).astimezone().utcoffset() or timedelta()
