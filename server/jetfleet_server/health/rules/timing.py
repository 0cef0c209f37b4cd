"""Decide when a condition has lasted, or been gone, long enough to fire or clear an alert."""

from collections.abc import Mapping, Set
from typing import NamedTuple

from jetfleet_server.health.rules.conditions import Key, Verdict
from jetfleet_server.health.rules.kinds import Limit

LONGEST_CLEARING_S = 60


class Changes(NamedTuple):
    fire: list[Key]
    clear: list[Key]
    waiting: dict[Key, float]  # seconds for which each has disagreed with its alert, less those for which it agreed


def changes(
    verdict: Verdict, firing: Set[Key], waiting: Mapping[Key, float], limits: Mapping[str, Limit], elapsed_s: float
) -> Changes:
    """Say which alerts fire and clear. A short break does not restart the wait, or a crash loop would never fire."""
    result, disagreeing = Changes([], [], {}), verdict.found.keys() ^ firing
    for key in sorted(disagreeing | waiting.keys()):
        limit = limits.get(key.kind)
        needed_s = 0 if limit is None or limit.off else limit.after_s
        if key.kind in verdict.unknown:
            result.waiting.update({key: waiting[key]} if key in waiting else {})
        elif key not in disagreeing:
            result.waiting.update({key: waiting[key] - elapsed_s} if waiting[key] > elapsed_s else {})
        elif (waited_s := waiting[key] + elapsed_s if key in waiting else 0) < (
            min(needed_s, LONGEST_CLEARING_S) if key in firing else needed_s
        ):
            result.waiting[key] = waited_s
        else:
            (result.clear if key in firing else result.fire).append(key)
    return result
