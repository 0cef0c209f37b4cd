"""Decide when a file that another program writes may be taken as finished."""

import math

SETTLING_S = 0.5
CLOSED_S = 10
UNSURE_S = 60
ZERO_TAIL = bytes(64)


def quiet_needed_s(open_for_writing: bool | None, looks_whole: bool) -> float:
    """How long the file must have been unchanged, beyond SETTLING_S. None means that its writer cannot be seen."""
    if looks_whole:
        return UNSURE_S if open_for_writing else 0
    return {True: math.inf, False: CLOSED_S, None: UNSURE_S}[open_for_writing]
