"""Counts and lists as they read in a sentence."""

from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def some(names: Sequence[str], shown: int = 5) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def lasting(seconds: float) -> str:
    unit, name = next(
        (unit, name) for unit, name in ((86400, "d"), (3600, "h"), (60, "min"), (1, "s")) if max(seconds, 1) >= unit
    )
    return f"{seconds / unit:.3g} {name}"
