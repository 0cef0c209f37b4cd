"""Keeping the agent small: on a Jetson its memory is the GPU's too. Both calls are glibc's, and optional."""

import ctypes
from contextlib import suppress

M_ARENA_MAX = -8


def spare_memory() -> None:
    """Each thread would otherwise keep a heap of its own."""
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)


def give_back_memory() -> None:
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
