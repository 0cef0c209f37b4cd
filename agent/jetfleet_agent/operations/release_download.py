"""Fetch a release of the agent in the background, giving way to models."""

import logging
import threading
import time
from collections.abc import Set
from pathlib import Path

from jetfleet_agent.rules.failures import Cancelled, Failed
from jetfleet_agent.work.download import Downloader
from jetfleet_protocol.manifest import File

log = logging.getLogger(__name__)


class ReleaseDownload:
    def __init__(self, folder: Path, downloader: Downloader, retry_delay_s: float) -> None:
        self._folder, self._downloader, self._retry_delay_s = folder, downloader, retry_delay_s
        self._thread: threading.Thread | None = None
        self._wanted: File | None = None
        self._fetching: File | None = None
        self._not_before = 0.0
        self.detail: str | None = None
        self.purpose = "the agent"

    def has(self, file: File) -> bool:
        return (self._folder / file.sha256).exists()

    def follow(self, wanted: File | None, kept: Set[str]) -> None:
        """Fetch one file or none, and delete all but those whose digests are in `kept`."""
        self._wanted = wanted
        if self._thread and self._thread.is_alive():
            return
        for path in self._folder.glob("*"):
            if path.stem not in kept:
                path.unlink()
        if wanted and time.monotonic() > self._not_before:
            self._fetching, self._thread = wanted, threading.Thread(target=self._fetch, args=(wanted,), daemon=True)
            self._thread.start()

    def progress(self, detail: str, done: float | None) -> None:
        self.detail = f"{detail}, {int((done or 0) * 10) * 10}%"  # each change costs a message

    def stop_if_cancelled(self) -> None:
        if self._wanted != self._fetching:
            raise Cancelled

    def _fetch(self, file: File) -> None:
        try:
            self._folder.mkdir(0o700, exist_ok=True)
            self._downloader.download_to(file, self._folder / file.sha256, self)
        except Cancelled:
            pass
        except (Failed, OSError) as error:
            log.warning("%s could not be downloaded: %s", file.name, error)
            self.detail, self._not_before = f"{error} It is tried again.", time.monotonic() + self._retry_delay_s
