"""A maintenance window: days of the week and a time of day, and perhaps the time zone in which they are meant."""

import difflib
import re
from datetime import datetime, timedelta, timezone
from functools import cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
MINUTES_A_DAY = 24 * 60
_TIME = r"([01]?\d|2[0-3]|24(?=:00|\D|$))(?::([0-5]\d))?"
_WINDOW = re.compile(rf"([a-z][a-z,\s-]*?)?\s*{_TIME}\s*-\s*{_TIME}(?:\s+([a-z][\w/+-]*))?")
ZONE_LABEL = "timezone"


class Window(NamedTuple):
    days: frozenset[int]  # on which it opens; Monday is 0
    start: int  # minutes after midnight
    length: int
    zone: str | None = None

    @classmethod
    def from_text(cls, text: str) -> "Window":
        found = _WINDOW.fullmatch(text.lower().replace("\u2013", "-").strip())
        if not found:
            raise ValueError("write it as 02:00-04:00 or as 'mon-fri 22:00-02:00 Europe/Berlin', on the 24-hour clock")
        start, end = (int(found[hour]) * 60 + int(found[hour + 1] or 0) for hour in (2, 4))
        if start == end or start >= MINUTES_A_DAY or end > MINUTES_A_DAY:
            raise ValueError("it is empty, or passes 24:00; write a whole day as 00:00-24:00")
        days: set[int] = set()
        for span in re.findall(r"[a-z]+(?:\s*-\s*[a-z]+)?", found[1] or "mon-sun"):
            first, last = _day(span.split("-")[0]), _day(span.split("-")[-1])
            days.update((first + step) % 7 for step in range((last - first) % 7 + 1))
        zone = zone_named(found[6]) if found[6] else None
        return cls(frozenset(days), start, (end - start) % MINUTES_A_DAY or MINUTES_A_DAY, zone)

    def is_open_at(self, moment: datetime) -> bool:
        """It goes by the clock on the wall: in its own zone, or else in that of `moment`."""
        wall = moment.astimezone(ZoneInfo(self.zone)) if self.zone else moment
        return self.is_open(wall.weekday(), wall.hour * 60 + wall.minute)

    def next_open(self, now: datetime) -> datetime:
        """Search minute by minute, since a change of the clocks can shorten a window or skip it for a week."""
        moment = now.astimezone(timezone.utc).replace(second=0, microsecond=0)
        while not self.is_open_at(moment):
            moment += timedelta(minutes=1)
        return moment

    def is_open(self, weekday: int, minute: int) -> bool:
        """Say whether the window is open. One that runs past midnight belongs to the day on which it opened."""
        today = weekday in self.days and 0 <= minute - self.start < self.length
        return today or ((weekday - 1) % 7 in self.days and minute + MINUTES_A_DAY - self.start < self.length)

    def __str__(self) -> str:
        days = ",".join(DAYS[day][:3] for day in sorted(self.days)) + " " if len(self.days) < 7 else ""
        end = (self.start + self.length) % MINUTES_A_DAY or MINUTES_A_DAY
        return (
            f"{days}{self.start // 60:02}:{self.start % 60:02}-{end // 60:02}:{end % 60:02} {self.zone or ''}".strip()
        )


def zone_named(text: str) -> str:
    """Return the name of a time zone in its right case. Short forms are refused: EST, for one, has no summer time."""
    zones, wanted = _zones(), text.strip().lower().replace(" ", "_")
    if wanted in zones:
        return zones[wanted]
    cities = [name for key, name in zones.items() if key.endswith(f"/{wanted}")]
    close = cities or [zones[key] for key in difflib.get_close_matches(wanted[:64], zones, n=1, cutoff=0.8)]
    raise ValueError(f"{text[:64]!r} is no time zone; write it as {close[0] if close else 'Europe/Berlin or UTC'}")


@cache
def _zones() -> dict[str, str]:
    return {name.lower(): name for name in sorted(available_timezones()) if "/" in name or name == "UTC"}


def _day(name: str) -> int:
    for number, day in enumerate(DAYS):
        if len(name.strip()) >= 3 and day.startswith(name.strip()):
            return number
    raise ValueError(f"{name.strip()!r} is no day of the week")
