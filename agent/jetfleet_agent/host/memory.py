"""Keep the agent's memory small, since a Jetson's GPU shares it. Both calls need glibc, and are skipped without it."""

import ctypes
from contextlib import suppress

M_ARENA_MAX = -8


def spare_memory() -> None:
    """Make all threads share one heap, where each would otherwise keep its own."""
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)


def give_back_memory() -> None:
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
