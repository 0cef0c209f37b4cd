"""Answering devices' requests for pieces of model files: in turns, and no faster than the limits allow."""

import logging
import threading
import time
from collections import deque

from jetfleet_protocol.encoding import decode
from jetfleet_protocol.errors import BadMessage
from jetfleet_protocol.messages import Chunk, Fetch
from jetfleet_server.core.config import Config
from jetfleet_server.mqtt.gateway import Gateway
from jetfleet_server.mqtt.rules.rate_limits import Bucket
from jetfleet_server.store.database import Database
from jetfleet_server.store.files import Files
from jetfleet_server.transfer.entitlements import Entitlements

log = logging.getLogger(__name__)

MAX_WAITING = 64  # for one device; over two windows of the smallest chunks
PAUSE_S = 0.005
BURST_S = 0.25


class Chunks:
    def __init__(self, config: Config, database: Database, files: Files, gateway: Gateway) -> None:
        self._entitlements, self._files, self._gateway = Entitlements(database), files, gateway
        self._device_mbit_s, self._mbit_s = config.device_download_mbit_s, config.download_mbit_s
        self._share, self._of_all = 1.0, _limit(self._mbit_s)
        self._of_device: dict[str, Bucket | None] = {}
        self._waiting: dict[str, deque[Fetch]] = {}
        self._changed = threading.Condition()
        gateway.routes[Fetch.kind] = self._take
        threading.Thread(target=self._keep_answering, name="chunks", daemon=True).start()

    def take_share(self, share: float) -> None:
        """Set this replica's share of the download limit for the whole fleet."""
        if share != self._share:
            self._share, self._of_all = share, _limit(self._mbit_s and self._mbit_s * share)

    def _take(self, device: str, _: str, payload: bytes) -> bool:
        try:
            fetch, _attachment = decode(Fetch, payload)
        except BadMessage:
            return False
        with self._changed:
            waiting = self._waiting.setdefault(device, deque())
            if rewinds := bool(waiting) and (waiting[-1].sha256 != fetch.sha256 or waiting[-1].offset >= fetch.offset):
                waiting.clear()  # it has given those up
            if fits := len(waiting) < MAX_WAITING:
                waiting.append(fetch)
                self._changed.notify()
        return fits and not rewinds  # rare for an agent, so it counts towards a flood

    def _keep_answering(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                devices = list(self._waiting)
            try:
                answered = [self._answer_next(device) for device in devices]
            except Exception:
                log.exception("Cannot answer a request for a chunk")
                answered = []
            if not any(answered):
                time.sleep(PAUSE_S)

    def _answer_next(self, device: str) -> bool:
        if device not in self._of_device:
            self._of_device[device] = _limit(self._device_mbit_s)
        if (own := self._of_device[device]) and own.level(time.monotonic()) < 0:
            return False
        while self._gateway.is_backed_up or (self._of_all and self._of_all.level(time.monotonic()) < 0):
            time.sleep(PAUSE_S)
        with self._changed:
            fetch = self._waiting[device].popleft()
            if not self._waiting[device]:
                del self._waiting[device]
        allowed = self._entitlements.may_fetch(device, fetch.sha256)
        data, refusal = self._read(fetch) if allowed else (b"", "it is not assigned.")
        self._gateway.send(device, Chunk(sha256=fetch.sha256, offset=fetch.offset, refusal=refusal), data)
        for bucket in filter(None, (own, self._of_all)):
            bucket.charge(len(data), time.monotonic())
        return True

    def _read(self, fetch: Fetch) -> tuple[bytes, str | None]:
        try:
            data = self._files.read(fetch.sha256, fetch.offset, fetch.length)
        except OSError as error:
            return b"", f"its copy cannot be read ({error.strerror})."
        return data, None if data else "its copy is shorter than that."


def _limit(mbit_s: float | None) -> Bucket | None:
    return Bucket(mbit_s * 125_000, mbit_s * 125_000 * BURST_S, time.monotonic()) if mbit_s else None
