"""Storing devices' records exactly once: many batches with a few statements, on the server's busiest path."""

import re
import time
from collections.abc import Collection, Mapping
from datetime import datetime, timezone
from typing import Any

from pydantic import ValidationError
from sqlalchemy import bindparam, insert, select, text, update
from sqlalchemy.dialects import postgresql, sqlite
from sqlmodel import Session, func

from jetfleet_protocol.captures import CAPTURE
from jetfleet_protocol.messages import Record, Records
from jetfleet_protocol.names import NAME_PATTERN
from jetfleet_protocol.telemetry import TELEMETRY, Telemetry
from jetfleet_server.devices.rules.history import MODEL
from jetfleet_server.results.baselines import after_summary
from jetfleet_server.results.captures import capture_row
from jetfleet_server.schemas.vitals import Vitals
from jetfleet_server.store.changes import Detail, note_changed
from jetfleet_server.store.tables import SCHEMA
from jetfleet_server.store.tables.base import now
from jetfleet_server.store.tables.devices import ENROLLED, Change

KEPT_KINDS = ("result", "event")  # as they come; telemetry is rolled up
DEVICES, STREAMS, RECORDS, CAPTURES = (SCHEMA.tables[name] for name in ("device", "stream", "storedrecord", "capture"))


class RecordWriter:
    """Gathers the batches of one transaction, and then stores them together."""

    def __init__(self, session: Session, names: Collection[str]) -> None:
        self._session = session
        self._connection, self._now, device = session.connection(), now(), DEVICES.c
        known = select(
            *(device[name] for name in ("id", "session", "vitals_json", "records_dropped", "bytes_up", "bytes_down")),
            (device.ahead_epoch.is_not(None) & device.ahead_json.is_(None)).label("owes_document"),
        ).where(device.id.in_(names), ENROLLED)
        self.devices = {row.id: row for row in self._connection.execute(known.order_by(device.id).with_for_update())}
        streams = select(STREAMS.c.device_id, STREAMS.c.id, STREAMS.c.sequence).where(STREAMS.c.device_id.in_(names))
        self._stored_up_to: dict[tuple[str, str], int] = {
            (name, stream): last for name, stream, last in self._connection.execute(streams)
        }
        self._heard: set[tuple[str, str]] = set()
        self._changes: dict[str, dict[str, Any]] = {name: {"last_seen": self._now} for name in self.devices}
        self._rows: list[dict[str, Any]] = []
        self._captures: list[dict[str, Any]] = []

    def take(self, device: str, batch: Records) -> int:
        """Keep what is new, count what is missing or unusable, and return the sequence number to acknowledge."""
        last = before = self._stored_up_to.get((device, batch.stream), 0)
        received, held = self._now.timestamp(), len(self._rows) + len(self._captures)
        shared = {"device_id": device, "stream": batch.stream, "received_at": received}
        for record in batch.records:
            if record.sequence <= last:
                continue
            last = record.sequence
            # Only a record's age is taken from the device, whose clock may be anywhere.
            at = max(0.0, received - max(0.0, batch.sent_at - record.at))
            if record.kind in KEPT_KINDS or (record.kind == TELEMETRY and self._take_sample(device, record, at)):
                model = model if isinstance(model := record.body.get("model"), str) else None
                own = {"kind": record.kind, "model": model, "sequence": last, "at": at, "body": record.body}
                self._rows.append(shared | own)
                if record.kind == "event" and model:
                    self._take_switch(device, model, record.body, at)
                if "decoded" in record.body:
                    self._take_summary(device, record, at)
            elif record.kind == CAPTURE and (row := capture_row(record.body)):
                self._captures.append(row | {"device_id": device, "at": at, "received_at": received})
        if dropped := last - before - (len(self._rows) + len(self._captures) - held):
            total = min(1 << 62, self._value(device, "records_dropped") + dropped)
            self._changes[device] |= {"records_dropped": total, "dropped_at": self._now}
        self._stored_up_to[device, batch.stream] = last
        self._heard.add((device, batch.stream))
        return last

    def store(self, traffic: Mapping[str, tuple[int, int]]) -> None:
        for table, rows in ((RECORDS, self._rows), (CAPTURES, self._captures)):
            if rows:
                self._connection.execute(insert(table), rows)
        if self._heard:
            self._store_streams()
        note_changed(self._session, self._changes, Detail.TRAFFIC)
        sampled = (name for name, changes in self._changes.items() if changes.keys() & {"vitals_json", "dropped_at"})
        note_changed(self._session, sampled, Detail.TELEMETRY)
        alike: dict[frozenset[str], list[dict[str, Any]]] = {}
        for name, changes in self._changes.items():
            (up, down), before = traffic.get(name, (0, 0)), self.devices[name]
            changes |= {"name": name, "bytes_up": before.bytes_up + up, "bytes_down": before.bytes_down + down}
            alike.setdefault(frozenset(changes), []).append(changes)
        for rows in alike.values():
            self._connection.execute(update(DEVICES).where(DEVICES.c.id == bindparam("name")), rows)

    def _store_streams(self) -> None:
        fresh = (sqlite if self._connection.dialect.name == "sqlite" else postgresql).insert(STREAMS)
        newer = {name: fresh.excluded[name] for name in ("sequence", "heard_at")}
        rows = [
            {"device_id": device, "id": stream, "sequence": self._stored_up_to[device, stream], "heard_at": self._now}
            for device, stream in self._heard
        ]
        self._connection.execute(fresh.on_conflict_do_update(index_elements=["device_id", "id"], set_=newer), rows)

    def _take_sample(self, device: str, record: Record, at: float) -> bool:
        try:
            sample = Telemetry.model_validate(record.body)
        except ValidationError:
            return False
        vitals = Vitals.model_validate_json(self._value(device, "vitals_json")).after(sample, at)
        self._changes[device] |= {
            "telemetry": sample.model_dump(exclude_none=True)
            | {"time": datetime.fromtimestamp(at, timezone.utc).isoformat()},
            "vitals_json": vitals.model_dump_json(),
        }
        return True

    def _take_switch(self, device: str, model: str, event: dict[str, Any], at: float) -> None:
        """A status shows only what serves now, and an event tells when a switch happened while the link was down."""
        version = event.get("version" if event.get("event") == "activated" else "serves")
        if isinstance(version, int) and 0 < version < 1 << 62 and re.fullmatch(NAME_PATTERN, model):
            moment = datetime.fromtimestamp(at, timezone.utc)
            self._session.add(Change(device_id=device, at=moment, kind=MODEL, subject=model, value=str(version)))

    def _take_summary(self, device: str, record: Record, at: float) -> None:
        vitals = Vitals.model_validate_json(self._value(device, "vitals_json"))
        self._changes[device]["vitals_json"] = after_summary(
            self._session, device, vitals, record.body, at
        ).model_dump_json()

    def _value(self, device: str, name: str) -> Any:
        return self._changes[device].get(name, getattr(self.devices[device], name))


SKIPPED_IF_CLOCK_IS_BEHIND = 10**10


def advance_ids(session: Session) -> None:
    """Move the next id up to the time in microseconds.

    The database may be an old copy. No server stores a record each microsecond, so this is past the original's ids.
    """
    connection, sequence = session.connection(), func.pg_get_serial_sequence("storedrecord", "id")
    own_row, on_sqlite = "sqlite_sequence WHERE name = 'storedrecord'", connection.dialect.name == "sqlite"
    last = connection.scalar(text(f"SELECT seq FROM {own_row}") if on_sqlite else select(func.nextval(sequence))) or 0
    first = clock if (clock := time.time_ns() // 1000) > last else last + SKIPPED_IF_CLOCK_IS_BEHIND
    if on_sqlite:
        connection.execute(text(f"DELETE FROM {own_row}"))
        connection.execute(text("INSERT INTO sqlite_sequence VALUES ('storedrecord', :id)"), {"id": first})
    else:
        connection.execute(select(func.setval(sequence, first)))
