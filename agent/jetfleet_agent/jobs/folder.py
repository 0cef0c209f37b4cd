"""Frames from the files of a folder and its subfolders: each file once, oldest first. Files are never changed."""

import heapq
import io
import itertools
import os
import threading
import time
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

from jetfleet_agent.answers.local_inference import Pixels, picture_from
from jetfleet_agent.jobs.progress import Done, Progress, stamp_of
from jetfleet_agent.jobs.sources import MAX_FRAME_BYTES, Frame, NotAFrame, Source
from jetfleet_agent.jobs.writers import Writers
from jetfleet_agent.rules import settling
from jetfleet_protocol import tensors
from jetfleet_protocol.errors import JetfleetError

MAX_DEPTH = 16
SORTED_AT_ONCE = 10_000
LOOKED_UP_AT_ONCE = 500
REST_PER_SCAN = 10  # so that scanning a large folder takes at most a tenth of a core
FIRST_SWEEP_S, SWEEP_INTERVAL_S = 3600, 6 * 3600
TEMPORARY_SUFFIXES = (b".tmp", b".part", b".partial", b".filepart", b".crdownload", b"~")
FRAME_SUFFIXES = (b".jpg", b".jpeg", b".png", b".bmp", b".webp", b".tif", b".tiff", b".npy", b".npz")


class Entry(NamedTuple):
    modified_ns: int
    name: bytes  # relative to the folder
    stamp: str


class Folder(Source):
    live = False

    def __init__(self, path: str, progress: Progress, stop: threading.Event) -> None:
        self._root, self._progress, self._stop = os.path.join(os.fsencode(path), b""), progress, stop
        self._writers = Writers()
        self._queue: list[Entry] = []  # the oldest last
        self._unreadable: OSError | None = None
        self._scan_at, self._sweep_at = 0.0, time.monotonic() + FIRST_SWEEP_S

    def frames(self) -> Iterator[Frame]:
        more = bool(self._queue) or (time.monotonic() >= self._scan_at and self._scan())
        while self._queue:
            before = self.backlog
            while self._queue and not self._stop.is_set():
                self._progress.require_room()
                yield from self._take(self._queue[-1])
                self._queue.pop()
            more = more and self.backlog < before and not self._stop.is_set() and self._scan()
            if self._stop.is_set():
                return
        if error := self._unreadable:
            raise JetfleetError(
                f"Cannot read {_text(error.filename or self._root)}: {error.strerror}.",
                "Check that it is there, and that the agent's user may read it. It is tried again at each turn.",
            )

    def close(self) -> None:
        self._queue = []

    def _scan(self) -> bool:
        """Queue the oldest new files, and say whether there are more."""
        began, self._unreadable = time.monotonic(), None
        self._new = self._files = self._ignored = 0
        try:
            queue = heapq.nsmallest(SORTED_AT_ONCE, self._new_entries())
        except OSError as error:
            queue, self._unreadable = [], error
        self.backlog, self.ignored = self._new, self._ignored
        self._writers.keep_only({entry.name for entry in queue})
        self._queue = [entry for entry in reversed(queue) if self._writers.due(entry.name, entry.stamp)]
        self._scan_at = (ended := time.monotonic()) + REST_PER_SCAN * (ended - began)
        if self._files and ended > self._sweep_at:  # an empty folder may be a share that is not mounted
            self._progress.sweep(lambda name: os.path.lexists(self._root + name))
            self._sweep_at = ended + SWEEP_INTERVAL_S
        if self._queue:  # a file that changes meanwhile is left for the next scan
            self._stop.wait(settling.SETTLING_S)
        return self._new > len(queue)

    def _new_entries(self) -> Iterator[Entry]:
        entries = self._walk(b"", 0)
        while not self._stop.is_set() and (batch := list(itertools.islice(entries, LOOKED_UP_AT_ONCE))):
            done = self._progress.find({entry.name for entry in batch})
            new = [entry for entry in batch if entry.name not in done or done[entry.name].stamp != entry.stamp]
            self._files, self._new = self._files + len(batch), self._new + len(new)
            yield from new

    def _walk(self, folder: bytes, depth: int) -> Iterator[Entry]:
        with os.scandir(self._root + folder) as entries:
            for entry in entries:
                name = entry.name
                try:
                    if name.startswith(b".") or name.lower().endswith(TEMPORARY_SUFFIXES) or name == b"lost+found":
                        self._ignored += 1
                    elif entry.is_dir(follow_symlinks=False) and depth < MAX_DEPTH:
                        yield from self._walk(folder + name + b"/", depth + 1)
                    elif entry.is_file():
                        yield Entry((stat := entry.stat()).st_mtime_ns, folder + name, stamp_of(stat))
                    else:
                        self._ignored += 1
                except FileNotFoundError:
                    continue
                except OSError as error:
                    self._unreadable = error

    def _take(self, entry: Entry) -> Iterator[Frame]:
        """Yield the file's frame, unless it must wait or needs no result."""
        try:
            with open(self._root + entry.name, "rb") as file:
                frame = self._read(entry, file)
        except FileNotFoundError:
            self.backlog, self.skipped = self.backlog - 1, self.skipped + 1
            return
        except OSError as error:
            self._unreadable = error
            return
        if frame and frame.done:
            if self._is_repeat(frame.done, isinstance(frame.content, NotAFrame)):
                self._progress.record(frame.done)
            else:
                yield frame
            self.backlog -= 1

    def _read(self, entry: Entry, file: IO[bytes]) -> Frame | None:
        content = file.read(MAX_FRAME_BYTES) if os.fstat(file.fileno()).st_size <= MAX_FRAME_BYTES else None
        decoded = _decoded(content, entry.name)
        whole = not isinstance(decoded, JetfleetError) and not (content or b"").endswith(settling.ZERO_TAIL)
        if not self._writers.finished(entry.name, file, whole) or stamp_of(os.fstat(file.fileno())) != entry.stamp:
            return None
        done = Done(entry.name, entry.stamp, zlib.crc32(content or b""), frames=not isinstance(decoded, JetfleetError))
        return Frame(decoded, _text(entry.name), done)

    def _is_repeat(self, done: Done, not_a_frame: bool) -> bool:
        """True for a file that only moved between subfolders, or a non-picture that changed after its error."""
        if not_a_frame and (earlier := self._progress.find({done.name}).get(done.name)) and not earlier.frames:
            return True
        return any(not os.path.lexists(self._root + other.name) for other in self._progress.copies_of(done))


def _decoded(content: bytes | None, name: bytes) -> bytes | Pixels | JetfleetError:
    try:
        if content is None:
            raise JetfleetError(f"It is over {MAX_FRAME_BYTES >> 20} MiB.", "Make the files smaller.")
        if not tensors.is_numpy(content):
            return picture_from(content, "It")
        tensors.peek(io.BytesIO(content), "It")
    except JetfleetError as error:
        return error if name.lower().endswith(FRAME_SUFFIXES) else NotAFrame(error.cause, error.remedy)
    return content


def _text(name: bytes | str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")
