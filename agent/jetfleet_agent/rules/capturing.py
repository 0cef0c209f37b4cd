"""Decide which frames are captured, and whether the day's budget allows one more."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jetfleet_client.vision.decoder import Found
from jetfleet_protocol.captures import MAX_JPEG_BYTES
from jetfleet_protocol.jobs import Capturing

HOUR_S, DAY_S = 3600, 86400
SHARE_OF_AN_HOUR = 1 / 8  # or the first busy minutes of a day would take all of its frames


class Spent(NamedTuple):
    model: str
    at: float
    size: int


def in_band(capturing: Capturing, found: Found) -> bool:
    """Of a classifier's best classes, only the first of each output counts."""
    scores = found.scores if found.boxes is not None or found.masks or found.outputs else found.scores[:1]
    return any(capturing.min_score <= score <= capturing.max_score for score in scores.tolist())


def last_day(spent: Sequence[Spent], now: float) -> list[Spent]:
    return [each for each in spent if abs(now - each.at) < DAY_S]  # the clock may have been set back


def has_budget(capturing: Capturing, spent: Sequence[Spent], bytes_per_day: float, now: float) -> bool:
    """The count is each model's own, and the bytes are the whole device's. Both hold over any 24 hours."""
    recent = last_day(spent, now)
    own = [each for each in recent if each.model == capturing.model]
    return (
        len(own) < capturing.per_day
        and sum(abs(now - each.at) < HOUR_S for each in own) < math.ceil(capturing.per_day * SHARE_OF_AN_HOUR)
        and sum(each.size for each in recent) + MAX_JPEG_BYTES * 4 / 3 <= bytes_per_day
    )
