"""Pulling a file over MQTT into the cache, as a patch where that is smaller, from wherever the last try stopped."""

import logging
import os
import queue
import threading
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import IO, Protocol

from jetfleet_agent.remote.repeater import Repeater
from jetfleet_agent.remote.uplink import Uplink
from jetfleet_agent.rules.failures import Failed
from jetfleet_agent.state.cache import Cache
from jetfleet_agent.work.worker import RunningStep
from jetfleet_protocol.errors import BadMessage
from jetfleet_protocol.manifest import File
from jetfleet_protocol.messages import Ask, Chunk, Offer
from jetfleet_protocol.storage import move_durably, sha256_of
from jetfleet_protocol.transfer import Pull

log = logging.getLogger(__name__)

POLL_S = 0.1
SYNC_INTERVAL_S = 5
MAX_WAITING_CHUNKS = 128
LEAST_PATCHED_BYTES = 64 << 10
OFFLINE = "waiting for the network"


class Watcher(Protocol):
    """Whoever asked for a download."""

    @property
    def purpose(self) -> str: ...
    def progress(self, detail: str, done: float | None) -> None: ...
    def stop_if_cancelled(self) -> None: ...


class Downloader:
    def __init__(self, cache: Cache, uplink: Uplink, limit_mbit_s: float | None) -> None:
        self._cache, self._uplink = cache, uplink
        self._limit = limit_mbit_s * 125_000 if limit_mbit_s else None
        self._arrivals: queue.Queue[tuple[Chunk | Offer, bytes]] = queue.Queue(MAX_WAITING_CHUNKS)
        self._unpatchable: set[str] = set()
        self._turn = threading.Lock()  # there is one queue of arrivals, and one limit on the rate

    def receive(self, message: Chunk | Offer, data: bytes) -> None:
        with suppress(queue.Full):
            self._arrivals.put_nowait((message, data))

    def download(self, file: File, source: File | None, running: RunningStep) -> None:
        with self._turn:
            self._into_cache(file, source, running)

    def download_to(self, file: File, path: Path, watcher: Watcher) -> None:
        """Fetch a file that is compressed already, and does not belong in the cache."""
        with self._turn:
            self._cache.require_space(file.size - _size(partial := path.with_suffix(".part")))
            self._pull(file, partial, file.name, watcher)
        if sha256_of(partial) != file.sha256:
            partial.unlink()
            raise Failed("download", f"{file.name} does not match its signed digest, and was thrown away.")
        move_durably(partial, path)

    def _into_cache(self, file: File, source: File | None, running: RunningStep) -> None:
        while not self._arrivals.empty():
            self._arrivals.get_nowait()
        partial = self._cache.partial_path(file)
        self._cache.require_space(file.size - _size(partial))
        if file.size >= LEAST_PATCHED_BYTES and file.sha256 not in self._unpatchable:
            offer = self._ask(file, source, running)
            if offer.patch and self._by_patch(file, offer.patch, source if offer.source else None, running):
                return
        self._cache.drop_patches(file)
        self._pull(file, partial, file.name, running)
        self._cache.add_file(file)

    def _ask(self, file: File, source: File | None, running: RunningStep) -> Offer:
        """Ask the server for a patch, and wait until it has made one or declined."""
        repeater, session = Repeater(), None
        while True:
            running.stop_if_cancelled()
            if session != self._uplink.session:
                session = self._uplink.session
                repeater.restart()
            running.progress("waiting for the server to encode it" if session else OFFLINE, None)
            if session and repeater.take():
                self._uplink.send(Ask(sha256=file.sha256, source=source.sha256 if source else None))
            if (arrival := self._next(file)) and isinstance(arrival[0], Offer):
                return arrival[0]

    def _by_patch(self, file: File, patch: File, source: File | None, running: RunningStep) -> bool:
        partial, path = self._cache.partial_path(file), self._cache.patch_path(file, patch)
        self._cache.drop_patches(file, but=path)
        lacking, lacking_whole = patch.size - _size(path), file.size - _size(partial)
        if lacking >= lacking_whole or not self._cache.has_space(lacking + lacking_whole):
            return False
        self._pull(patch, path, f"{file.name}, as a patch", running)
        try:
            self._apply(file, path, source, running)
            self._cache.add_file(file)
        except (BadMessage, Failed, FileNotFoundError) as error:
            log.warning("The patch for %s does not fit, so the whole file is fetched: %s", file.name, error)
            self._unpatchable.add(file.sha256)
            partial.unlink(missing_ok=True)
            return False
        return True

    def _apply(self, file: File, patch: Path, source: File | None, running: RunningStep) -> None:
        from jetfleet_protocol.patches import apply_patch  # an idle agent is spared zstandard

        with (
            patch.open("rb") as blocks,
            self._cache.path(source).open("rb") if source else nullcontext() as old,
            self._cache.partial_path(file).open("wb") as new,
        ):
            for block in apply_patch(blocks, old, file.size):
                running.stop_if_cancelled()
                running.progress(f"unpacking {file.name}", new.tell() / file.size)
                new.write(block)

    def _pull(self, file: File, path: Path, title: str, running: Watcher) -> None:
        with path.open("ab") as partial:
            held = partial.tell()
            log.info("Downloading %s of %s from byte %d of %d", title, running.purpose, held, file.size)
            self._fill(partial, file, Pull(file, held, started := time.monotonic(), self._limit), title, running)
        log.info("Downloaded %d bytes of %s in %.2f s", file.size - held, title, time.monotonic() - started)

    def _fill(self, partial: IO[bytes], file: File, pull: Pull, title: str, running: Watcher) -> None:
        session, synced = self._uplink.session, time.monotonic()
        while not pull.done:
            running.stop_if_cancelled()
            now = time.monotonic()
            if session != self._uplink.session:
                session = self._uplink.session
                pull.rewind(now)
            running.progress(title if session else OFFLINE, pull.received / file.size)
            for fetch in pull.due(now) if session else ():
                self._uplink.send(fetch)
            chunk, data = self._next(file) or (None, b"")
            if not isinstance(chunk, Chunk):
                continue
            if chunk.refusal:
                raise Failed("download", f"The server refused {title}: {chunk.refusal}")
            partial.write(pull.accept(chunk.offset, data, time.monotonic()))
            partial.flush()
            if now - synced > SYNC_INTERVAL_S:
                os.fsync(partial.fileno())
                synced = now

    def _next(self, file: File) -> tuple[Chunk | Offer, bytes] | None:
        with suppress(queue.Empty):
            if (arrival := self._arrivals.get(timeout=POLL_S))[0].sha256 == file.sha256:
                return arrival
        return None


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
