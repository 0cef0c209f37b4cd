"""Frames from cameras and streams, through OpenCV, which is optional."""

import threading
from collections.abc import Iterator
from typing import Any

import cv2

from jetfleet_agent.answers.local_inference import Pixels
from jetfleet_agent.jobs.sources import TIMEOUT_S, Frame, Source
from jetfleet_protocol.errors import JetfleetError

FRAMES_TO_SETTLE = 5  # a camera's first are badly exposed, and a stream's may be half decoded


class Live(Source):
    """The latest frame of a camera or stream.

    A thread keeps reading, or OpenCV would return what it buffered long ago.
    """

    def __init__(self, address: str, stays_open: bool) -> None:
        self._address, self._stays_open = address, stays_open
        self._changed = threading.Condition()
        self._reader: threading.Thread | None = None
        self._wanted = self._closing = False
        self._pixels: Any = None

    def frames(self) -> Iterator[Frame]:
        with self._changed:
            self._wanted, self._pixels = True, None
            if self._reader is None:
                self._reader = threading.Thread(target=self._read, args=(open_capture(self._address),), daemon=True)
                self._reader.start()
            self._changed.wait_for(lambda: self._pixels is not None or self._reader is None, 2 * TIMEOUT_S)
            pixels = self._pixels
        if not self._stays_open:
            self.close()
        if pixels is None:
            raise JetfleetError(
                "The camera or stream gives no frames.", "Check it. It is opened again at the next turn."
            )
        yield Frame(Pixels(pixels, "bgr"))

    def close(self) -> None:
        if reader := self._reader:
            self._closing = True
            reader.join(2 * TIMEOUT_S)

    def _read(self, capture: Any) -> None:
        count = 0
        while not self._closing and capture.grab():
            count += 1
            if self._wanted and count > FRAMES_TO_SETTLE:
                with self._changed:
                    self._wanted, self._pixels = False, capture.retrieve()[1]
                    self._changed.notify()
        capture.release()
        with self._changed:
            self._reader, self._closing = None, False
            self._changed.notify()


def open_capture(address: str) -> Any:
    timeouts = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, TIMEOUT_S * 1000, cv2.CAP_PROP_READ_TIMEOUT_MSEC, TIMEOUT_S * 1000]
    is_camera = address.startswith("/dev/")
    capture = (
        cv2.VideoCapture(address, cv2.CAP_V4L2) if is_camera else cv2.VideoCapture(address, cv2.CAP_FFMPEG, timeouts)
    )
    if not capture.isOpened():
        raise JetfleetError("OpenCV cannot open the source.", "Check it in agent.toml, and that the agent may read it.")
    return capture
