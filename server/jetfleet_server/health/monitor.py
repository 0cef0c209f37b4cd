"""Check every device against the alert rules, and store the alerts that fire and clear."""

import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Set
from datetime import timedelta
from typing import Any, NamedTuple

from sqlmodel import Session, col, select, update

from jetfleet_server.devices.rules.selectors import matches, parse
from jetfleet_server.health.rules.conditions import Key, Verdict, examine
from jetfleet_server.health.rules.kinds import Limit, Rule, checked_kind, limits_for
from jetfleet_server.health.rules.timing import changes
from jetfleet_server.health.storage import observe_fleet
from jetfleet_server.store.changes import Detail, Ids, among, note_changed, united
from jetfleet_server.store.database import Database
from jetfleet_server.store.replicas import Replica
from jetfleet_server.store.tables.base import now
from jetfleet_server.store.tables.health import Alert, AlertRule, Silence

REST_FACTOR = 15  # in a large fleet a round is slow, and takes at most a sixteenth of the time
MAX_MESSAGE_CHARS = 600
SWEEP_S = 30  # some alerts clear with time alone, so the devices that have one are read this often


class Waiting(NamedTuple):
    """A device with a condition that has not yet lasted long enough, as it was last judged."""

    verdict: Verdict
    firing: Set[Key]
    limits: Mapping[str, Limit]
    waited_s: dict[Key, float]


class AlertMonitor:
    """Checks the alerts. Waiting times begin again after a restart, so the server's own absence raises no alert."""

    def __init__(self, database: Database, replica: Replica) -> None:
        self._database, self._replica = database, replica
        self._waiting: dict[str, Waiting] = {}
        self._changed, self._swept_at = database.changes.follow(Detail.TELEMETRY), time.monotonic()
        self._settings: object = None  # the rules and silences of the last check
        self._lock = threading.Lock()
        self._rests_until = self._judged_at = time.monotonic()

    def check_if_due(self) -> None:
        if (started := time.monotonic()) >= self._rests_until:
            self.check()
            self._rests_until = started + min(60, (REST_FACTOR + 1) * (time.monotonic() - started))

    def check(self) -> None:
        with self._lock:
            if not self._replica.leads:
                self._waiting, self._judged_at, self._settings = {}, time.monotonic(), None
                return
            with self._changed.taking() as ids:
                with self._database.read() as session:
                    fired, changed, waiting = self._judge(session, ids)
                if fired or changed:
                    with self._database.write() as session:
                        session.add_all(fired)
                        for (number, device), values in changed.items():
                            session.exec(update(Alert).where(col(Alert.id) == number).values(values))
                            note_changed(session, [device])
            self._waiting = waiting

    def _count_down(self, elapsed_s: float) -> tuple[dict[str, Waiting], set[str]]:
        """Let time pass for the waiting devices without reading them. Also return those whose wait has ended."""
        waiting, due = {}, set()
        for device, last in self._waiting.items():
            fire, clear, waited_s = changes(last.verdict, last.firing, last.waited_s, last.limits, elapsed_s)
            if fire or clear:
                due.add(device)
            elif waited_s:
                waiting[device] = last._replace(waited_s=waited_s)
        return waiting, due

    def _judge(
        self, session: Session, ids: Ids
    ) -> tuple[list[Alert], dict[tuple[int, str], dict[str, Any]], dict[str, Waiting]]:
        rules = [
            Rule(row.kind, parse(row.selector), row.threshold, row.after_s, row.off)
            for row in session.exec(select(AlertRule).order_by(col(AlertRule.id)))
        ]
        silences = [(s.kind, parse(s.selector)) for s in session.exec(select(Silence).where(Silence.until > now()))]
        elapsed_s, self._judged_at = time.monotonic() - self._judged_at, time.monotonic()
        waiting, due = self._count_down(elapsed_s)
        ids = united(ids, due) if self._settings == (rules, silences) else None
        self._settings, fires = (rules, silences), col(Alert.cleared_at).is_(None)
        if self._judged_at - self._swept_at > SWEEP_S:
            ids, self._swept_at = united(ids, set(session.exec(select(Alert.device_id).where(fires)))), self._judged_at
        if ids is not None and not ids:
            return [], {}, waiting
        firing: dict[str, dict[Key, Alert]] = defaultdict(dict)
        for alert in session.exec(select(Alert).where(fires, among(Alert.device_id, ids))):
            firing[alert.device_id][Key(checked_kind(alert.kind), alert.subject)] = alert
        fired, changed, clock = [], {}, time.time()
        for device in ids or ():
            waiting.pop(device, None)
        for device, known, observed in observe_fleet(session, ids, clock):
            limits, own = limits_for(known, rules), firing.pop(device, {})
            verdict = examine(observed, limits, own.keys(), clock)
            before = self._waiting[device].waited_s if device in self._waiting else {}
            fire, clear, waited_s = changes(verdict, own.keys(), before, limits, elapsed_s)
            waiting.pop(device, None)
            if waited_s:
                waiting[device] = Waiting(verdict, {*own, *fire} - {*clear}, limits, waited_s)
            for key in (*fire, *own):
                values: dict[str, Any] = {
                    "message": (verdict.found.get(key) or own[key].message)[:MAX_MESSAGE_CHARS],
                    "silenced": any(kind in (None, key.kind) and matches(terms, known) for kind, terms in silences),
                    "cleared_at": now() if key in clear else None,
                }
                turned = now() - timedelta(seconds=before[key] + elapsed_s if key in before else 0)
                values |= {"ended_at": turned} if key in clear else {}
                if key not in own:
                    values["began_at"] = observed.last_seen if key.kind == "offline" and observed.last_seen else turned
                    fired.append(Alert(device_id=device, kind=key.kind, subject=key.subject, **values))
                elif any(getattr(own[key], name) != value for name, value in values.items()):
                    changed[own[key].id, device] = values
        for own in firing.values():  # of devices that were revoked during the last round
            changed |= {(alert.id, alert.device_id): {"cleared_at": now()} for alert in own.values()}
        return fired, changed, waiting
