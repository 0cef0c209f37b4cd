"""Space that is kept back, so that a device whose disk has filled up can still record a rollback."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

RESERVE_BYTES = 4 << 20
RELEASE_BELOW_BYTES = 1 << 20
TAKE_ABOVE_BYTES = 64 << 20


def tend_reserve(path: Path) -> None:
    with suppress(OSError):
        free = shutil.disk_usage(path.parent).free
        if free < RELEASE_BELOW_BYTES:
            path.unlink()
        elif free > TAKE_ABOVE_BYTES and not path.exists():
            with path.open("wb") as file:
                os.posix_fallocate(file.fileno(), 0, RESERVE_BYTES)
