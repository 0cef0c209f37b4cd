"""Keep the requests of one block to the versions that were active when it began.

The block holds a shared lock, which the agent takes for each switch. The agent first takes an entry lock, which stops
new blocks from starting. It waits only so long for those that have, so each answer's version is checked as well.
"""

import fcntl
import json
import os
import threading
import time
from contextlib import contextmanager
from typing import Dict, Iterator

from jetfleet_client.errors import Unavailable
from jetfleet_client.locations import serving_versions, together_locks

LONGEST_BLOCK_S = 2.0  # for which a switch waits
POLL_S = 0.0005


class _Blocks(threading.local):
    def __init__(self) -> None:
        self.versions: Dict[str, Dict[str, int]] = {}  # by state folder


_blocks = _Blocks()


@contextmanager
def together(state_dir: str) -> Iterator[None]:
    if state_dir in _blocks.versions:  # inside another, where waiting for the entry lock would wait for itself
        yield
        return
    entry_path, block_path = together_locks(state_dir)
    lock, holder = _open(block_path), os.getpid()
    try:
        entry = _open(entry_path)
        try:
            deadline = time.monotonic() + 2 * LONGEST_BLOCK_S
            _share(entry, deadline)
            _share(lock, deadline)
        finally:
            fcntl.flock(entry, fcntl.LOCK_UN)
            os.close(entry)
        _blocks.versions[state_dir] = _read_versions(state_dir)
        yield
    finally:
        _blocks.versions.pop(state_dir, None)
        if os.getpid() == holder:  # closing is not enough, if a child was forked meanwhile
            fcntl.flock(lock, fcntl.LOCK_UN)
        os.close(lock)


def require_version(state_dir: str, model: str, version: int) -> None:
    versions = _blocks.versions.get(state_dir)
    if versions is None:
        return
    if not versions:  # nothing was serving yet when the block began
        versions.update(_read_versions(state_dir))
    if versions.get(model) != version:
        raise Unavailable(
            "{} was switched to version {} inside `together`, which holds a switch off for only {:g} s. Leave the "
            "block, and start the frame again.".format(model, version, LONGEST_BLOCK_S),
            "switched",
        )


def _share(descriptor: int, deadline: float) -> None:
    """Past the deadline it goes on without the lock, so that an agent that hangs stops no application."""
    while time.monotonic() < deadline:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            time.sleep(POLL_S)


def _read_versions(state_dir: str) -> Dict[str, int]:
    try:
        with open(serving_versions(state_dir), "rb", buffering=0) as file:
            return dict(json.loads(file.read().decode()))
    except FileNotFoundError:
        return {}


def _open(path: str) -> int:
    try:
        return os.open(path, os.O_RDONLY | os.O_CLOEXEC)
    except OSError as error:
        advice = "Check that an agent of this release is serving, and that this user is in the group jetfleet."
        raise Unavailable("Cannot open {}: {}. {}".format(path, error.strerror, advice), "denied") from None
