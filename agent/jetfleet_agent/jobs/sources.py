"""Where frames come from. Only the device's own configuration names a source, so the server cannot choose a place."""

import json
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.storage import write_atomically

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_FRAME_BYTES = 32 << 20
MAX_BACKLOG = 100
SETTLING_S = 0.5
REMEMBER_INTERVAL_S = 30
TIMEOUT_S = 10
FRAME_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".npy", ".npz")


class Frame(NamedTuple):
    content: "bytes | Image"
    name: str | None = None


class Ended(Exception):
    """A video file has no more frames."""


class Source(ABC):
    skipped = 0

    @abstractmethod
    def frames(self) -> Iterator[Frame]:
        """Those of this turn."""

    def put_back(self) -> None:
        """The last frame could not be run for now. Only a folder can offer it again."""
        self.skipped += 1

    @abstractmethod
    def close(self) -> None: ...


class Folder(Source):
    """Each file once, oldest first. Files are never changed or removed."""

    def __init__(self, path: Path, memory: Path) -> None:
        self._path, self._memory, self._saved_at = path, memory, time.monotonic()
        self._seen: set[str] = set()
        with suppress(OSError, ValueError, TypeError):
            self._seen = set(json.loads(memory.read_bytes()))
        self._saved, self._last = set(self._seen), ""

    def frames(self) -> Iterator[Frame]:
        present = {}
        for entry in os.scandir(self._path):
            with suppress(FileNotFoundError):
                if entry.name.lower().endswith(FRAME_SUFFIXES) and not entry.name.startswith(".") and entry.is_file():
                    stat = entry.stat()
                    present[f"{stat.st_mtime_ns} {stat.st_size} {entry.name}"] = (stat.st_mtime, entry.name)
        self._seen &= present.keys()
        # One that was changed a moment ago may still be being written.
        new = [key for key in present if key not in self._seen and abs(time.time() - present[key][0]) > SETTLING_S]
        new.sort(key=present.__getitem__)
        self._seen.update(new[:-MAX_BACKLOG])
        self.skipped += len(new[:-MAX_BACKLOG])
        for key in new[-MAX_BACKLOG:]:
            self._seen.add(key)
            self._last = key
            try:
                with (self._path / present[key][1]).open("rb") as file:
                    content = file.read(MAX_FRAME_BYTES + 1)
            except FileNotFoundError:
                self.skipped += 1
                continue
            yield Frame(_bounded(content), present[key][1].encode(errors="replace").decode())
        if time.monotonic() - self._saved_at > REMEMBER_INTERVAL_S:
            self.close()

    def put_back(self) -> None:
        self._seen.discard(self._last)

    def close(self) -> None:
        if self._seen != self._saved:
            write_atomically(self._memory, json.dumps(sorted(self._seen)).encode())
            self._saved, self._saved_at = set(self._seen), time.monotonic()


def open_source(address: str, memory: Path, stays_open: bool) -> Source:
    if address.lower().startswith(("http://", "https://")):
        from jetfleet_agent.jobs.snapshots import Snapshot  # httpx would be a tenth of an idle agent's memory

        return Snapshot(address)
    if address.startswith("/") and not Path(address).exists():
        raise JetfleetError(f"{address} does not exist.", "Create it, or correct agent.toml.")
    if Path(address).is_dir():
        return Folder(Path(address), memory)
    try:
        from jetfleet_agent.jobs import video
    except ImportError as error:
        raise JetfleetError(f"Video needs OpenCV ({error}).", "Install jetfleet's `video` extra.") from None
    return video.Recording(address) if Path(address).is_file() else video.Live(address, stays_open)


def _bounded(content: bytes) -> bytes:
    if len(content) > MAX_FRAME_BYTES:
        raise JetfleetError(f"A frame is over {MAX_FRAME_BYTES >> 20} MiB.", "Make them smaller.")
    return content
