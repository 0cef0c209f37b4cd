"""Holding every device against the alert rules, and storing what fires and clears."""

import threading
import time
from collections import defaultdict
from typing import Any

from sqlmodel import Session, col, select, update

from jetfleet_server.health.observing import observe_fleet
from jetfleet_server.replicas import Replica
from jetfleet_server.rules.alerts.conditions import Key, examine
from jetfleet_server.rules.alerts.kinds import Rule, limits_for
from jetfleet_server.rules.alerts.timing import changes
from jetfleet_server.rules.selection import matches, parse
from jetfleet_server.store.database import Database
from jetfleet_server.store.health_tables import Alert, AlertRule, Silence
from jetfleet_server.store.tables import now

REST_FACTOR = 15  # in a large fleet a round is slow, and takes at most a sixteenth of the time
MAX_MESSAGE_CHARS = 600


class Watch:
    """Waits are not stored. After a restart they begin again, so the server's own absence alerts on no device."""

    def __init__(self, database: Database, replica: Replica) -> None:
        self._database, self._replica = database, replica
        self._waiting: dict[str, dict[Key, float]] = {}
        self._lock = threading.Lock()
        self._rests_until = self._judged_at = time.monotonic()

    def round_if_due(self) -> None:
        if (started := time.monotonic()) >= self._rests_until:
            self.round()
            self._rests_until = started + min(60, (REST_FACTOR + 1) * (time.monotonic() - started))

    def round(self) -> None:
        with self._lock:
            if not self._replica.leads:
                self._waiting, self._judged_at = {}, time.monotonic()
                return
            with self._database.read() as session:
                fired, changed, waiting = self._judge(session)
            if fired or changed:
                with self._database.write() as session:
                    session.add_all(fired)
                    for number, values in changed.items():
                        session.exec(update(Alert).where(col(Alert.id) == number).values(values))
            self._waiting = waiting

    def _judge(self, session: Session) -> tuple[list[Alert], dict[int, dict[str, Any]], dict[str, dict[Key, float]]]:
        rules = [
            Rule(row.kind, parse(row.selector), row.threshold, row.after_s, row.off)
            for row in session.exec(select(AlertRule).order_by(col(AlertRule.id)))
        ]
        silences = [(s.kind, parse(s.selector)) for s in session.exec(select(Silence).where(Silence.until > now()))]
        firing: dict[str, dict[Key, Alert]] = defaultdict(dict)
        for alert in session.exec(select(Alert).where(col(Alert.cleared_at).is_(None))):
            firing[alert.device_id][Key(alert.kind, alert.subject)] = alert
        fired, changed, waiting, clock = [], {}, {}, time.time()
        elapsed_s, self._judged_at = time.monotonic() - self._judged_at, time.monotonic()
        for device, facts, observed in observe_fleet(session, clock):
            limits, own = limits_for(facts, rules), firing.pop(device, {})
            verdict = examine(observed, limits, own.keys(), clock)
            fire, clear, waiting[device] = changes(
                verdict, own.keys(), self._waiting.get(device, {}), limits, elapsed_s
            )
            for key in (*fire, *own):
                values: dict[str, Any] = {
                    "message": (verdict.found.get(key) or own[key].message)[:MAX_MESSAGE_CHARS],
                    "silenced": any(kind in (None, key.kind) and matches(terms, facts) for kind, terms in silences),
                    "cleared_at": now() if key in clear else None,
                }
                if key not in own:
                    fired.append(Alert(device_id=device, kind=key.kind, subject=key.subject, **values))
                elif any(getattr(own[key], name) != value for name, value in values.items()):
                    changed[own[key].id] = values
        for own in firing.values():  # of devices that were revoked during the last round
            changed |= {alert.id: {"cleared_at": now()} for alert in own.values()}
        return fired, changed, waiting
