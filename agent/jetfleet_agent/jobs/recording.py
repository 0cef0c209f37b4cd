"""Read a video file one frame at a time. Each frame comes once, also across restarts and while the file grows."""

import os
import threading
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import cv2

from jetfleet_agent.answers.local_inference import Pixels
from jetfleet_agent.jobs.progress import Done, Progress, Waiting, stamp_of
from jetfleet_agent.jobs.sources import Ended, Frame, Source
from jetfleet_agent.jobs.video import open_capture
from jetfleet_agent.jobs.writers import Writers
from jetfleet_agent.rules import settling
from jetfleet_protocol.errors import JetfleetError

UNSURE_FRAMES = 16  # so many at the end of a cut file may decode otherwise once it is whole
CHECKSUM_BITS = 31
COUNT_TOLERANCE = 0.98  # many containers only estimate their number of frames
UNFINISHED = "It waits for the rest of the video file."
MOST_DAMAGED_IN_A_ROW = 250


class Decoder:
    """A video's frames in order. OpenCV reports a damaged frame as it does the end, but can go on after it."""

    def __init__(self, path: str) -> None:
        self._capture = open_capture(path)
        self._ahead = 0  # frames that were grabbed in looking past damage; only the last of them has pixels
        self.declared = int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT))

    def advance(self) -> bool:
        if not self._ahead:
            self._ahead = next((n for n in range(1, MOST_DAMAGED_IN_A_ROW + 2) if self._capture.grab()), 0)
        more, self._ahead = self._ahead > 0, max(0, self._ahead - 1)
        return more

    def pixels(self) -> Any:
        """Return the present frame, or None if it is damaged."""
        return None if self._ahead else self._capture.retrieve()[1]

    def release(self) -> None:
        self._capture.release()


class Recording(Source):
    live = False

    def __init__(self, path: str, progress: Progress, stop: threading.Event) -> None:
        self._path, self._name, self._progress, self._stop = path, os.fsencode(path), progress, stop
        self._writers = Writers()
        self._capture: Any = None
        self._stamp, self._count = "", 0
        self._ahead: deque[Any] = deque()  # the next frame, and the one that proves it whole
        self._checksums: dict[int, int] = {}  # of the first frame and the latest

    def frames(self) -> Iterator[Frame]:
        self._progress.require_room()
        stamp, done = stamp_of(os.stat(self._path)), self._progress.find({self._name}).get(self._name)
        if done and done.finished and done.stamp == stamp:
            self.close()
            raise Ended
        if self._capture is None or stamp != self._stamp:
            self._open(stamp, done)
        while len(self._ahead) < 2 and self._capture.advance():
            self._ahead.append(self._capture.pixels())
        if len(self._ahead) < 2 and (cut := self._require_end()):
            if (marked := self._done(self._count)._replace(stamp=f"cut {stamp}")) != done:
                yield Frame(cut, os.path.basename(self._path), marked)
            raise Waiting(UNFINISHED)
        if not self._ahead:
            self._progress.record(self._done(self._count)._replace(finished=True))
            raise Ended
        self._note(self._ahead[0], number := self._count + 1)
        done = self._done(number)._replace(finished=len(self._ahead) < 2)
        damaged = JetfleetError("The frame cannot be decoded.", "Check the recording. The job goes on with the next.")
        yield Frame(damaged if self._ahead[0] is None else Pixels(self._ahead[0], "bgr"), f"frame {number}", done)
        self._count = number
        self._ahead.popleft()

    def close(self) -> None:
        if self._capture is not None:
            self._capture.release()
        self._capture = None

    def _open(self, stamp: str, done: Done | None) -> None:
        """Open the video and skip the frames that are done, unless the file now holds another video."""
        self.close()
        self._stop.wait(settling.SETTLING_S)
        if stamp_of(os.stat(self._path)) != stamp:
            raise Waiting(UNFINISHED)
        self._start(stamp)
        while done and self._count < done.frames and self._capture.advance():
            if self._stop.is_set():
                raise Waiting(UNFINISHED)
            self._count += 1
            if self._count == 1 or self._count > done.frames - UNSURE_FRAMES:
                self._note(self._capture.pixels(), self._count)
        if not done or done.stamp == stamp or self._done(done.frames).checksum == done.checksum:
            return
        if self._count < done.frames and self._checksums.get(1) in (None, (done.checksum or 0) >> CHECKSUM_BITS):
            with closing(self):  # the same video may be on its way again
                if self._require_end():
                    raise Waiting(UNFINISHED)
        self._start(stamp)

    def _start(self, stamp: str) -> None:
        self.close()
        self._capture, self._stamp, self._count = Decoder(self._path), stamp, 0
        self._ahead.clear()
        self._checksums.clear()

    def _require_end(self) -> JetfleetError | None:
        """Wait until nobody writes the file. Return an error if it then ends before its header says."""
        read, declared = self._count + len(self._ahead), self._capture.declared
        whole = read > 0 and read >= min(declared - 1, COUNT_TOLERANCE * declared)
        with open(self._path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - len(settling.ZERO_TAIL)))
            if not self._writers.finished(self._name, file, read == declared and file.read() != settling.ZERO_TAIL):
                raise Waiting(UNFINISHED)
        cause = f"The video breaks off after frame {self._count} of {declared}."
        return None if whole else JetfleetError(cause, "Copy it again. The job then goes on from there.")

    def _note(self, pixels: Any, number: int) -> None:
        self._checksums[number] = zlib.crc32(b"" if pixels is None else pixels[::4, ::4].tobytes()) % (
            1 << CHECKSUM_BITS
        )
        if number - UNSURE_FRAMES - 1 > 1:
            self._checksums.pop(number - UNSURE_FRAMES - 1, None)

    def _done(self, frames: int) -> Done:
        """Describe the progress.

        A video is known by its first frame and a recent one, since a growing file's bytes change.
        """
        first, recent = (self._checksums.get(number, 0) for number in (1, max(1, frames - UNSURE_FRAMES + 1)))
        checksum = first << CHECKSUM_BITS | recent if 0 < frames <= self._count + len(self._ahead) else 0
        return Done(self._name, self._stamp, checksum, frames, finished=False)
