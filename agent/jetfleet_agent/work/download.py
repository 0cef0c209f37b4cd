"""Pulling a file over MQTT into the cache, from wherever the last try stopped."""

import logging
import os
import queue
import time
from contextlib import suppress
from typing import IO

from jetfleet_agent.remote.uplink import Uplink
from jetfleet_agent.rules.failures import Failed
from jetfleet_agent.state.cache import Cache
from jetfleet_agent.work.lane import Job
from jetfleet_protocol.manifest import File
from jetfleet_protocol.messages import Chunk
from jetfleet_protocol.transfer import Pull

log = logging.getLogger(__name__)

POLL_S = 0.1
SYNC_INTERVAL_S = 5
MAX_WAITING_CHUNKS = 128


class Downloader:
    def __init__(self, cache: Cache, uplink: Uplink) -> None:
        self._cache, self._uplink = cache, uplink
        self._chunks: queue.Queue[tuple[Chunk, bytes]] = queue.Queue(MAX_WAITING_CHUNKS)

    def receive(self, chunk: Chunk, data: bytes) -> None:
        with suppress(queue.Full):
            self._chunks.put_nowait((chunk, data))

    def download(self, file: File, job: Job) -> None:
        while not self._chunks.empty():
            self._chunks.get_nowait()
        with self._cache.partial_path(file).open("ab") as partial:
            held = partial.tell()
            self._cache.require_space(file.size - held)
            log.info("Downloading %s of %s from byte %d of %d", file.name, job.step.manifest.reference, held, file.size)
            self._pull(file, Pull(file, held, time.monotonic()), partial, job)
        self._cache.add_file(file)

    def _pull(self, file: File, pull: Pull, partial: IO[bytes], job: Job) -> None:
        session, synced = self._uplink.session, time.monotonic()
        while not pull.done:
            job.stop_if_cancelled()
            now = time.monotonic()
            if session != self._uplink.session:
                session = self._uplink.session
                pull.rewind(now)
            job.progress(file.name if session else "waiting for the network", pull.received / file.size)
            for fetch in pull.due(now) if session else ():
                self._uplink.send(fetch)
            try:
                chunk, data = self._chunks.get(timeout=POLL_S)
            except queue.Empty:
                continue
            if chunk.sha256 != file.sha256:
                continue
            if chunk.refusal:
                raise Failed("download", f"The server refused {file.name}: {chunk.refusal}")
            partial.write(pull.accept(chunk.offset, data, time.monotonic()))
            partial.flush()
            if now - synced > SYNC_INTERVAL_S:
                os.fsync(partial.fileno())
                synced = now
