"""Find out whether another program is still writing a file."""

import fcntl
import os
import signal
import time
from pathlib import Path
from typing import IO

import psutil

from jetfleet_agent.jobs.progress import stamp_of
from jetfleet_agent.rules.settling import quiet_needed_s

REMOTE_FILE_SYSTEMS = ("nfs", "cifs", "smb", "fuse.", "9p", "virtiofs", "ceph")


class Writers:
    def __init__(self) -> None:
        self._waiting: dict[bytes, tuple[str, float, float]] = {}  # a stamp, since when, and when to look again
        self._remote: dict[int, bool] = {}

    def due(self, name: bytes, stamp: str) -> bool:
        """Whether the file is worth reading now. One that is waited for is read at ever longer intervals."""
        seen, _, again = self._waiting.get(name, ("", 0, 0))
        return seen != stamp or time.monotonic() >= again

    def finished(self, name: bytes, file: IO[bytes], looks_whole: bool) -> bool:
        stat, now = os.fstat(file.fileno()), time.monotonic()
        remote = self._is_remote(stat.st_dev, file)
        seen, since, _ = self._waiting.pop(name, ("", now, 0))
        since = since if seen == stamp_of(stat) else now
        # A share's times are by another machine's clock.
        quiet_s = max(now - since, 0 if remote else time.time() - stat.st_ctime)
        if quiet_s >= quiet_needed_s(None if remote else _open_for_writing(file), looks_whole):
            return True
        self._waiting[name] = stamp_of(stat), since, now + min(10, (now - since) / 4)
        return False

    def keep_only(self, names: set[bytes]) -> None:
        self._waiting = {name: entry for name, entry in self._waiting.items() if name in names}

    def _is_remote(self, device: int, file: IO[bytes]) -> bool:
        if device not in self._remote:
            path = Path(os.fsdecode(file.name)).resolve()
            mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
            deepest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
            self._remote[device] = bool(deepest and deepest.fstype.startswith(REMOTE_FILE_SYSTEMS))
        return self._remote[device]


def _open_for_writing(file: IO[bytes]) -> bool | None:
    """Linux refuses a read lease while any process has the file open for writing."""
    try:
        # A writer that comes during the lease raises a signal, and the default one would end the agent.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return True
    except OSError:  # another user's file, without CAP_LEASE
        return None
    return False
