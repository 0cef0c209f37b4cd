"""Telling a device which patch stands in for a file. Each is made when it is first asked for, one at a time."""

import logging
import queue
import threading
from contextlib import suppress

from sqlmodel import select

from jetfleet_protocol.encoding import decode
from jetfleet_protocol.errors import BadMessage
from jetfleet_protocol.manifest import File
from jetfleet_protocol.messages import Ask, Offer
from jetfleet_server.core.cpu_affinity import use_all_cores
from jetfleet_server.mqtt.gateway import Gateway
from jetfleet_server.mqtt.inbox import Arrival, Inbox
from jetfleet_server.store.database import Database
from jetfleet_server.store.files import Files
from jetfleet_server.store.tables.transfer import Patch
from jetfleet_server.transfer.entitlements import Entitlements
from jetfleet_server.transfer.patches import add_patch

log = logging.getLogger(__name__)

MAX_SOURCES = 16  # for one file; past them a device gets the first copy


class Offers:
    def __init__(self, database: Database, files: Files, gateway: Gateway) -> None:
        self._database, self._files, self._gateway = database, files, gateway
        self._waiting: dict[tuple[str, str], set[str]] = {}
        self._to_make: queue.Queue[tuple[str, str]] = queue.Queue()
        self._entitlements = Entitlements(database)
        self._lock = threading.Lock()
        self._inbox = Inbox(self._answer_all)
        gateway.routes[Ask.kind] = self._inbox.put
        threading.Thread(target=self._keep_making, name="patches", daemon=True).start()

    def close(self) -> None:
        self._inbox.close()

    def _answer_all(self, arrivals: list[Arrival]) -> None:
        for device, _, payload in arrivals:
            with suppress(BadMessage), self._lock:
                self._answer(device, decode(Ask, payload)[0])

    def _answer(self, device: str, ask: Ask) -> None:
        if not self._entitlements.was_assigned(device, ask.sha256):
            self._gateway.send(device, Offer(sha256=ask.sha256))
            return
        with self._database.read() as session:
            made = {patch.source: patch for patch in session.exec(select(Patch).where(Patch.target == ask.sha256))}
        sources = {*made, *(source for target, source in self._waiting if target == ask.sha256)}
        has_room = ask.source in sources or len(sources) < MAX_SOURCES
        source = ask.source if ask.source and has_room and self._entitlements.was_assigned(device, ask.source) else ""
        if (patch := made.get(source)) and (patch.sha256 is None or self._files.has(patch.sha256)):
            self._gateway.send(device, _offer(patch))
            return
        if (key := (ask.sha256, source)) not in self._waiting:
            self._to_make.put(key)
        self._waiting.setdefault(key, set()).add(device)

    def _keep_making(self) -> None:
        use_all_cores()
        while True:
            target, source = key = self._to_make.get()
            try:
                offer = _offer(add_patch(self._database, self._files, target, source))
            except Exception as error:  # the whole file will do
                log.warning("Cannot make a patch for %s: %r", target, error)
                offer = Offer(sha256=target)
            with self._lock:
                for device in self._waiting.pop(key):
                    self._gateway.send(device, offer)


def _offer(patch: Patch) -> Offer:
    file = File(name="patch", sha256=patch.sha256, size=patch.size) if patch.sha256 else None
    return Offer(sha256=patch.target, patch=file, source=patch.source or None)
