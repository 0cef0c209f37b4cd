"""Disconnect revoked devices, and mute devices that exceed their rate limit."""

import logging
import signal
import ssl
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from sqlalchemy.exc import OperationalError

from jetfleet_protocol import topics
from jetfleet_protocol.enrolment import Endpoint
from jetfleet_protocol.link import Link, mutual_tls
from jetfleet_server.core.home import Home
from jetfleet_server.devices.revocation import barred
from jetfleet_server.mqtt.broker import Broker
from jetfleet_server.store.authority import Authority
from jetfleet_server.store.database import Database
from jetfleet_server.store.tables.devices import Device

log = logging.getLogger(__name__)

MUTED_S = 300
EVICTION_DELAYS_S = (0.2, 1.5)  # twice, in case it came back before the broker had reloaded
EVICTION_TIMEOUT_S = 2
FLOODED = f"It flooded the server, and is muted for {MUTED_S // 60} minutes at a time. Revoke it if it is not yours."


class Disconnects:
    """Keeps Mosquitto's rules up to date.

    An outside broker learns them in its own way, so there this only ends connections.
    """

    def __init__(
        self, home: Home, endpoints: Sequence[Endpoint], database: Database, authority: Authority, broker: Broker | None
    ) -> None:
        self._home, self._endpoints, self._database = home, endpoints, database
        self._authority, self._broker = authority, broker
        self._muted: dict[str, float] = {}
        self._rules_lock = threading.Lock()  # held while the broker's files are written
        self._muted_lock = threading.Lock()  # never held for long, since the MQTT thread takes it

    def update(self) -> None:
        """Write the revoked and muted devices into the broker's rules."""
        with self._rules_lock, self._database.read() as session:
            with self._muted_lock:
                self._muted = {name: until for name, until in self._muted.items() if until > time.monotonic()}
                muted = list(self._muted)
            certificates, revoked = barred(session)
            if self._broker:
                self._broker.bar(self._authority.revocation_list(certificates), [*revoked, *muted])

    def apply_revocations(self, names: Sequence[str]) -> None:
        """Apply new revocations, and end these devices' connections in the background."""
        self.update()
        threading.Thread(target=self._evict_all, args=(names,), daemon=True).start()

    def unmute_due(self) -> None:
        with self._muted_lock:
            due = any(until <= time.monotonic() for until in self._muted.values())
        if due:
            self.update()

    def mute(self, name: str) -> None:
        with self._muted_lock:
            if name in self._muted:
                return
            self._muted[name] = time.monotonic() + MUTED_S
        log.warning("%s floods the server, and is muted for %d s", name, MUTED_S)
        threading.Thread(target=self._mute, args=(name,), daemon=True).start()

    def evict(self, name: str) -> None:
        """End one device's connection by connecting with its client id.

        A reload of the rules silences it, but does not end it.
        """
        with tempfile.TemporaryDirectory(dir=self._home.run) as scratch:
            identity = name if self._broker else topics.SERVER_IDENTITY  # Mosquitto's client ids are identities
            tls = mutual_tls(self._home.ca, *self._authority.issue_files(Path(scratch, "stand-in"), identity))
        for delay_s in EVICTION_DELAYS_S:
            time.sleep(delay_s)
            if not self._connects_as(name, tls) and self._broker:
                self._broker.send(signal.SIGKILL)
                return

    def _evict_all(self, names: Sequence[str]) -> None:
        for name in names:
            self.evict(name)

    def _connects_as(self, name: str, tls: ssl.SSLContext) -> bool:
        connected = threading.Event()
        with Link(name, self._endpoints, tls, [topics.down(name)], lambda *_: None, lambda _: connected.set()):
            return connected.wait(EVICTION_TIMEOUT_S)

    def _mute(self, name: str) -> None:
        try:
            self.update()
            with self._database.write() as session:
                if device := session.get(Device, name):
                    device.note_fault("flooding", FLOODED)
        except (OSError, OperationalError) as error:
            log.error("Cannot mute %s: %s", name, error)
