"""Answering devices' requests for pieces of model files."""

import logging
import time

from sqlmodel import col, select

from jetfleet_protocol.encoding import decode
from jetfleet_protocol.errors import BadMessage
from jetfleet_protocol.messages import Chunk, Fetch
from jetfleet_server.mqtt.gateway import Arrival, Gateway
from jetfleet_server.store.database import Database
from jetfleet_server.store.files import Files
from jetfleet_server.store.tables import ModelFile, Rollout, Target

log = logging.getLogger(__name__)

REMEMBER_S = 30


class Chunks:
    def __init__(self, database: Database, files: Files, gateway: Gateway) -> None:
        self._database, self._files, self._gateway = database, files, gateway
        self._allowed: set[tuple[str, str]] = set()
        self._remembered_since = time.monotonic()
        gateway.route([Fetch.kind], self._handle)

    def _handle(self, arrivals: list[Arrival]) -> None:
        for device, _, payload in arrivals:
            try:
                fetch, _ = decode(Fetch, payload)
            except BadMessage as error:
                log.warning("From %s: %s", device, error)
                continue
            data, refusal = self._read(fetch) if self._may_fetch(device, fetch.sha256) else (b"", "it is not assigned.")
            self._gateway.send(device, Chunk(sha256=fetch.sha256, offset=fetch.offset, refusal=refusal), data)

    def _read(self, fetch: Fetch) -> tuple[bytes, str | None]:
        try:
            with self._files.path(fetch.sha256).open("rb") as file:
                file.seek(fetch.offset)
                data = file.read(fetch.length)
        except OSError as error:
            return b"", f"its copy cannot be read ({error.strerror})."
        return data, None if data else "its copy is shorter than that."

    def _may_fetch(self, device: str, sha256: str) -> bool:
        """Any version that was ever assigned to the device, since it may still be the one that serves there."""
        if time.monotonic() - self._remembered_since > REMEMBER_S:
            self._allowed, self._remembered_since = set(), time.monotonic()
        if (device, sha256) not in self._allowed:
            query = (
                select(Target.rollout_id)
                .join(Rollout, col(Rollout.id) == Target.rollout_id)
                .join(ModelFile, col(ModelFile.version_id) == Rollout.version_id)
                .where(Target.device_id == device, ModelFile.sha256 == sha256)
            )
            with self._database.read() as session:
                if session.exec(query.limit(1)).first() is None:
                    return False
            self._allowed.add((device, sha256))
        return True
