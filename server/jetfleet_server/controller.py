"""The server's loop: move rollouts and rebuilds on, then tell devices what changed."""

import logging
import threading
import time

from jetfleet_protocol.program import notify_systemd
from jetfleet_server.fleet.rebuilds import advance_rebuilds
from jetfleet_server.fleet.rollouts import advance_rollouts, resume_after_restart
from jetfleet_server.fleet.settling import settle_devices
from jetfleet_server.mqtt.documents import Dispatcher
from jetfleet_server.store.database import Database

log = logging.getLogger(__name__)

IDLE_S = 1.0


class Controller:
    def __init__(self, database: Database, dispatcher: Dispatcher) -> None:
        self._database, self._dispatcher = database, dispatcher
        self._woken = threading.Event()
        with database.write() as session:
            resume_after_restart(session)

    def wake(self) -> None:
        self._woken.set()

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            self._woken.clear()
            started = time.monotonic()
            try:
                with self._database.write() as session:
                    settle_devices(session)
                    if advance_rollouts(session):
                        self.wake()
                    advance_rebuilds(session)
                with self._database.read() as session:
                    self._dispatcher.send_due(session)
            except Exception:
                log.exception("The server's loop failed, and goes on")
            notify_systemd("WATCHDOG=1")
            stop.wait(2 * (time.monotonic() - started))  # in a large fleet, leave most of the time to ingest
            self._woken.wait(IDLE_S)
