"""Work out when the records of earlier boots were made, although the clock may have been wrong then."""

from collections.abc import Sequence
from typing import NamedTuple

from jetfleet_agent.rules.diagnosis import EARLIEST_POSSIBLE_TIME

SLACK_S = 5


class Boot(NamedTuple):
    start: float  # by its last record, whose clock had the longest to be set
    length_s: float
    certain: bool  # it heard the server's time


def true_starts(boots: Sequence[Boot], present_start: float, clock_error_s: float) -> list[float]:
    """Estimate when each boot began, oldest first.

    A boot's own clock is believed if it fits between its neighbours, with or without the clock's present error.
    Otherwise the boot is taken to have ended just as the next began.
    """
    starts, ceiling = [], present_start
    for index, boot in reversed(list(enumerate(boots))):
        floor = max([EARLIEST_POSSIBLE_TIME, *(b.start + b.length_s for b in boots[:index] if b.certain)])
        latest = ceiling - boot.length_s
        fitting = (s for s in (boot.start - clock_error_s, boot.start) if floor - SLACK_S <= s <= latest + SLACK_S)
        ceiling = boot.start if boot.certain else next(fitting, latest)
        starts.append(ceiling)
    return starts[::-1]
