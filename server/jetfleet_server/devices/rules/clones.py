"""Detect from connections alone that two machines share an identity, where no serial number tells them apart.

Each start of an agent is a run with a new id. A run that has been replaced never comes back, unless both are alive.
"""

from collections.abc import Sequence
from typing import NamedTuple

KEPT_RUNS = 8
RECENT_S = 1800


class Run(NamedTuple):
    id: str
    first: float
    last: float


def heard(runs: Sequence[Run], run: str, last_seen: float, now: float) -> tuple[list[Run], bool]:
    """Note a status from a run.

    Return the runs with the current one last, and whether this one is a clone of an older one.
    """
    runs = [*runs[:-1], runs[-1]._replace(last=max(runs[-1].last, last_seen))] if runs else []
    own = next((other for other in runs if other.id == run), Run(run, now, now))
    others = [other for other in runs if other.id != run]
    if any(other.first < own.first < other.last and now - other.last < RECENT_S for other in others):
        return runs, True
    return [*others, own._replace(last=now)][-KEPT_RUNS:], False
