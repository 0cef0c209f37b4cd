"""Telemetry, results and events, kept until the server has committed them."""

import itertools
import json
import logging
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic_core import to_json
from sqlalchemy.exc import OperationalError
from sqlmodel import Session, col, delete, func, insert, select, update

from jetfleet_agent.host.system import boot_id
from jetfleet_agent.rules.dating import Boot, true_starts
from jetfleet_agent.state.database import Database, OutboxRow
from jetfleet_protocol.messages import DROPPED, MAX_RECORDS, Record, Records

log = logging.getLogger(__name__)

MAX_BATCH_BYTES = 64 << 10
MAX_BODY_BYTES = 256 << 10
ROW_OVERHEAD_BYTES = 100


class Outbox:
    """Past its limit it drops the oldest. The server counts them from the gap in the sequence."""

    def __init__(self, database: Database, limit_bytes: float) -> None:
        self.on_append: Callable[[], None] = lambda: None
        self._database, self._limit_bytes = database, limit_bytes
        # A stream for each run: a restored disk image would otherwise repeat numbers that the server has seen.
        self._stream = secrets.token_hex(8)
        self._sequence = itertools.count(1)
        self._boot = boot_id()
        self._booted_at: float | None = None  # by the server's clock
        self._held: list[dict[str, Any]] = []
        self._lock = threading.Lock()
        with database.transaction() as session:
            self._bytes, self._losses = _size(session), database.losses

    def append(self, kind: str, body: dict[str, Any]) -> None:
        self.hold(kind, body)
        self.flush()

    def hold(self, kind: str, body: dict[str, Any], age_s: float = 0) -> None:
        """Until the next flush. A commit for each result would write thirty times its size to the SD card."""
        text = to_json(body, inf_nan_mode="null").decode()
        with self._lock:
            row = {"stream": self._stream, "sequence": next(self._sequence), "kind": kind, "body": text}
            if len(text) > MAX_BODY_BYTES:
                log.error("Dropped a %s of over %d KiB", kind, MAX_BODY_BYTES >> 10)
                return
            when = {"at": self._now() - age_s, "uptime": _uptime() - age_s, "certain": self._booted_at is not None}
            self._held.append(row | when | {"boot": self._boot})
        if len(self._held) >= MAX_RECORDS:
            self.flush()

    def flush(self) -> None:
        with self._lock:
            rows, self._held = self._held, []
            if not rows:
                return
            try:
                with self._database.transaction() as session:
                    if self._losses != self._database.losses:
                        self._bytes, self._losses = _size(session), self._database.losses
                    session.connection().execute(insert(OutboxRow), rows)
                    size = self._make_room(
                        session, self._bytes + sum(len(r["body"]) + ROW_OVERHEAD_BYTES for r in rows)
                    )
                self._bytes = size
            except OperationalError:  # the next flush finds the database in memory
                self._held = rows[-MAX_RECORDS:]
        self.on_append()

    def event(self, event: str, message: str, **details: Any) -> None:
        log.info("%s", message)
        self.append("event", {"event": event, "message": message, **details})

    def set_time(self, server_time: float) -> None:
        """The first time, date again what was recorded by the device's own clock."""
        booted_at = server_time - _uptime()
        if first := self._booted_at is None:
            self.flush()
            with suppress(OperationalError), self._database.transaction() as session:
                self._date(session, booted_at, time.time() - server_time)
        self._booted_at = booted_at
        if first:
            self.on_append()

    def oldest(self) -> Records | None:
        """Those of earlier boots wait until the server has told the time."""
        with self._database.transaction() as session:
            rows = session.exec(select(OutboxRow).order_by(col(OutboxRow.id)).limit(MAX_RECORDS)).all()
        if not rows or (rows[0].boot != self._boot and self._booted_at is None):
            return None
        now, uptime, size, records = self._now(), _uptime(), 0, []
        for row in itertools.takewhile(lambda row: row.stream == rows[0].stream, rows):
            # Within one boot the age is certain, however the clock has been set since.
            at = now - (uptime - row.uptime) if row.boot == self._boot else row.at
            records.append(Record(sequence=row.sequence, kind=row.kind, at=max(at, 0), body=json.loads(row.body)))
            size += len(row.body) + ROW_OVERHEAD_BYTES
            if size > MAX_BATCH_BYTES:
                break
        return Records(stream=rows[0].stream, sent_at=now, records=tuple(records))

    def acknowledge(self, stream: str, sequence: int) -> bool:
        """False for a repeat."""
        done = (col(OutboxRow.stream) == stream) & (col(OutboxRow.sequence) <= sequence)
        with self._lock, self._database.transaction() as session:
            freed = _size(session, done)
            session.exec(delete(OutboxRow).where(done))
            self._bytes -= freed
        return freed > 0

    def _now(self) -> float:
        return time.time() if self._booted_at is None else self._booted_at + _uptime()

    def _date(self, session: Session, booted_at: float, clock_error_s: float) -> None:
        last_of_each = select(func.max(OutboxRow.id)).where(OutboxRow.boot != self._boot).group_by(OutboxRow.boot)
        rows = session.exec(
            select(OutboxRow).where(col(OutboxRow.id).in_(last_of_each)).order_by(col(OutboxRow.id))
        ).all()
        boots = [Boot(row.at - row.uptime, row.uptime, row.certain) for row in rows]
        starts = dict(zip([row.boot for row in rows], true_starts(boots, booted_at, clock_error_s), strict=True))
        for boot, start in (starts | {self._boot: booted_at}).items():
            undated = update(OutboxRow).where(col(OutboxRow.boot) == boot, ~col(OutboxRow.certain))
            session.exec(undated.values(at=start + OutboxRow.uptime, certain=True))

    def _make_room(self, session: Session, size: int) -> int:
        """An earlier run's last record is emptied and kept, or the server would never see the gap before it."""
        kept = select(OutboxRow).where(OutboxRow.kind != DROPPED).order_by(col(OutboxRow.id)).limit(MAX_RECORDS)
        while size > self._limit_bytes and len(rows := session.exec(kept).all()) > 1:
            for row, following in itertools.pairwise(rows):
                if size <= self._limit_bytes:
                    break
                size -= len(row.body) + ROW_OVERHEAD_BYTES
                if row.stream == following.stream:
                    session.delete(row)
                else:
                    row.kind, row.body = DROPPED, "{}"
                    size += len(row.body) + ROW_OVERHEAD_BYTES
            session.flush()
        return size


def _size(session: Session, *conditions: Any) -> int:
    return (
        session.exec(select(func.sum(func.length(OutboxRow.body) + ROW_OVERHEAD_BYTES)).where(*conditions)).one() or 0
    )


def _uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)
