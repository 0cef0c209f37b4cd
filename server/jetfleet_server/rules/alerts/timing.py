"""When a condition has lasted, or been gone, long enough to change an alert."""

from collections.abc import Mapping, Set
from typing import NamedTuple

from jetfleet_server.rules.alerts.conditions import Key, Verdict
from jetfleet_server.rules.alerts.kinds import Limit

LONGEST_CLEARING_S = 60


class Changes(NamedTuple):
    fire: list[Key]
    clear: list[Key]
    waiting: dict[Key, float]  # since when each has disagreed with its alert


def changes(
    verdict: Verdict, firing: Set[Key], waiting: Mapping[Key, float], limits: Mapping[str, Limit], now: float
) -> Changes:
    result = Changes([], [], {})
    for key in sorted(verdict.found.keys() ^ firing):
        if key.kind in verdict.unknown:
            continue
        since, limit = waiting.get(key, now), limits.get(key.kind)
        needed_s = 0 if limit is None or limit.off else limit.after_s
        if now - since >= (min(needed_s, LONGEST_CLEARING_S) if key in firing else needed_s):
            (result.clear if key in firing else result.fire).append(key)
        else:
            result.waiting[key] = since
    return result
