"""Read lengths of time, dates and times as people type them."""

import re
import warnings
from datetime import datetime, time, timedelta, timezone, tzinfo

UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PART = r"(\d{1,9}(?:\.\d+)?)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?|rs?)?|d(?:ays?)?|w(?:eeks?)?)\s*"
DAYS_BACK = {"today": 0, "yesterday": 1}
FORMS = "Write it as 2h, yesterday, tuesday, 2026-12-22 or '2026-12-22 14:30'."


def length_s(text: str) -> float:
    text = text.strip().lower()
    if text == "0":
        return 0
    if not re.fullmatch(f"(?:{_PART})+", text):
        raise ValueError(f"{text[:80]!r} is not a length of time. Write it as 90s, 10m, 1h30m or 7d.")
    return sum(float(number) * UNITS[unit[0]] for number, unit in re.findall(_PART, text))


def moment(text: str, now: datetime, zone: tzinfo | None = None, end_of_day: bool = False) -> datetime:
    """Read a length of time before now, or a date and time in `zone`, which is the machine's own by default.

    A date alone means its start, or with `end_of_day` its end. A weekday, or a date with no year, is the latest such.
    """
    from dateutil import parser, tz  # it would slow every command's start
    from dateutil.relativedelta import relativedelta

    typed, words = text, text.strip().lower().removesuffix("ago").strip()
    if words == "now" or re.fullmatch(f"0|(?:{_PART})+", words):
        return now - timedelta(seconds=0 if words == "now" else min(length_s(words), 1e9))
    today = datetime.combine(now.astimezone(zone).date(), time())
    text = re.sub(r"(?i)today|yesterday", lambda day: f"{today - timedelta(DAYS_BACK[day[0].lower()]):%Y-%m-%d}", text)
    text, last = re.subn(r"(?i)^\s*last\s", "", text)
    # A weekday is looked for forwards, so the search begins a week ago.
    is_weekday = re.match(r"(?i)\s*(mon|tue|wed|thu|fri|sat|sun)[a-z]*\s*(at\s|\d+\s*(:|[ap]m)|$)", text)
    start = today - timedelta(6 + last) if is_weekday else today
    try:
        if len(text) > 80 or re.fullmatch(r"\s*\d{1,7}\s*", text) or (last and not is_weekday):
            raise ValueError
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # for a zone that it would ignore
            found, late = (parser.parse(text, default=start.replace(hour=hour)) for hour in (0, 23))
            swapped = found if re.match(r"\s*\d{4}", text) else parser.parse(text, default=start, dayfirst=True)
            one, other = (parser.parse(text, default=today.replace(2000, month, month)) for month in (1, 3))
    except (ValueError, OverflowError, Warning):
        raise ValueError(f"{typed[:80]!r} is not a date or a time. {FORMS}") from None
    if one.month == other.month and one.day != other.day:
        raise ValueError(f"{typed!r} names a month but no day. Write it as {found:%Y-%m}-01.")
    if swapped != found:
        raise ValueError(f"{typed!r} could be {found:%Y-%m-%d} or {swapped:%Y-%m-%d}. Write it in one of those forms.")
    if re.search(r"(?i)(utc|gmt)\s*[+-]", text):  # people and POSIX read the sign in opposite ways
        raise ValueError(f"{typed!r} has an offset that can be read two ways. Write it as 14:30+02:00.")
    if found.date() > today.date() and not re.search(r"\d{4}", text):
        found, late = (each - relativedelta(years=1) for each in (found, late))
    if end_of_day and late != found:
        found += timedelta(days=1, microseconds=-1)
    if not 1970 < found.year < 9000:
        raise ValueError(f"{typed!r} is not between 1971 and 9000.")
    if found.tzinfo is None and tz.datetime_ambiguous(found := found.replace(tzinfo=zone or tz.gettz())):
        raise ValueError(f"{typed!r} came twice, as the clocks went back. Add its offset, as in {found:%H:%M%z}.")
    return found.astimezone(timezone.utc)
