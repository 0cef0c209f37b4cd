"""Keeping the server's Python threads on one core.

They take turns at the GIL anyway. SQLite's driver lets go of it for each row, and from another core a busy thread then
takes it for 5 ms at a time, which makes a query hundreds of times slower.
"""

import os

import psutil

ALL_CORES = os.sched_getaffinity(0)


def keep_to_one_core() -> None:
    """Keep this thread, and those that it starts, on the least busy core."""
    loads = dict(enumerate(psutil.cpu_percent(0.05, percpu=True)))
    os.sched_setaffinity(0, {min(ALL_CORES, key=lambda core: loads.get(core, 0))})


def use_all_cores(pid: int = 0) -> None:
    """Let a child process use all cores, or this thread if it works outside the GIL."""
    os.sched_setaffinity(pid, ALL_CORES)
