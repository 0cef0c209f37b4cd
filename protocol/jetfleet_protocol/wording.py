"""Counts, numbers and lists as they read in a sentence."""

from collections.abc import Sequence
from datetime import datetime


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def rounded(value: float, digits: int = 3) -> str:
    """Round to significant digits, but write a large number out, where the format `g` would give 4.74e+03."""
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:.{digits}g}"


def some(names: Sequence[str], shown: int = 5, total: int = 0) -> str:
    more = (total or len(names)) - shown
    return ", ".join(names[:shown]) + (f" and {more} more" if more > 0 else "")


def lasting(seconds: float) -> str:
    unit, name = _unit_of(seconds)
    return f"{rounded(seconds / unit)} {name}"


def since(moment: datetime | None, now: datetime) -> str:
    if moment is None:
        return "never"
    seconds = max(0, int((now - moment).total_seconds()))
    unit, name = _unit_of(seconds)
    return f"{seconds // unit} {name} ago"


def _unit_of(seconds: float) -> tuple[int, str]:
    return next(pair for pair in ((86400, "d"), (3600, "h"), (60, "min"), (1, "s")) if max(seconds, 1) >= pair[0])
