"""Read from the state folder as root. Its owner can put a link, a pipe or an endless file in any place."""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from jetfleet_protocol.encoding import MAX_ATTACHMENT_BYTES


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    if not stat.S_ISREG(path.lstat().st_mode):  # opening a device can have effects
        raise FileNotFoundError(f"{path} is not a plain file")
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_CLOEXEC), "rb") as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise FileNotFoundError(f"{path} is not a plain file")
        yield file


def read(path: Path) -> bytes:
    """Return the content, or nothing if there is no such file."""
    try:
        with opened(path) as file:
            return file.read(MAX_ATTACHMENT_BYTES)
    except OSError:
        return b""


def is_held(lock: Path) -> bool:
    try:
        with opened(lock) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False
