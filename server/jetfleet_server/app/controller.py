"""The server's loop, which advances rollouts, and then tells devices what changed."""

import logging
import threading
import time
from contextlib import ExitStack

from sqlalchemy.exc import OperationalError

from jetfleet_protocol.program import Rarely, notify_systemd
from jetfleet_protocol.scheduling import Jumps
from jetfleet_server.devices.revocation_list import RevocationSender
from jetfleet_server.rollouts.desired_state import DesiredStateSender
from jetfleet_server.rollouts.late_joiners import settle_devices
from jetfleet_server.rollouts.progress import RolloutProgress
from jetfleet_server.rollouts.runner import resume_after_restart
from jetfleet_server.store.changes import EVERY_DEVICE, with_uncommitted
from jetfleet_server.store.database import Database
from jetfleet_server.store.replicas import Replica
from jetfleet_server.store.tables.base import Fleet

log = logging.getLogger(__name__)

IDLE_S = 1.0


class Controller:
    def __init__(
        self,
        database: Database,
        sender: DesiredStateSender,
        revocations: RevocationSender,
        replica: Replica,
        linked: threading.Event,
    ) -> None:
        self._revocations = revocations
        self._database, self._sender, self._replica, self._linked = database, sender, replica, linked
        self._woken = threading.Event()
        self._jumps, self._rarely = Jumps(), Rarely()
        self._was_away = True
        self._rollouts, self._changed = RolloutProgress(), database.changes.follow()

    def wake(self) -> None:
        self._woken.set()

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            self._woken.clear()
            started = time.monotonic()
            try:
                self._turn()
            except OperationalError as error:
                self._was_away = True
                if self._rarely("database"):
                    log.error("Rollouts wait, because the database cannot be written: %s", error.orig)
            except Exception:
                log.exception("The server's loop failed, and goes on")
            notify_systemd("WATCHDOG=1")
            stop.wait(2 * (time.monotonic() - started))  # in a large fleet, leave most of the time to ingest
            self._woken.wait(IDLE_S)

    def _turn(self) -> None:
        in_charge = self._replica.leads and self._linked.is_set()  # with no broker, every device looks offline
        self._was_away |= self._jumps.happened() or not in_charge
        if not in_charge:
            return
        with self._database.read() as session:  # also while held: this is how a restored server gets them back
            self._revocations.send_due(session)
        with ExitStack() as unless_committed:
            unless_committed.callback(self._changed.add, [EVERY_DEVICE])
            with self._database.write() as session:
                changed = self._changed.take()
                if session.get_one(Fleet, 1).held:
                    return
                if self._was_away:  # or its clock jumped. Neither is held against any device.
                    resume_after_restart(session)
                    changed = None
                settle_devices(session)
                if self._rollouts.advance(session, changed):
                    self.wake()

                self._sender.clear_for_sending(session, with_uncommitted(session, changed))
                if self._jumps.happened():
                    session.rollback()
                    self._was_away = True
                    return
            unless_committed.pop_all()
        self._was_away = False
        with self._database.read() as session:
            self._sender.send_due(session)
