"""Telemetry, results and events, kept until the server has committed them."""

import itertools
import json
import logging
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

from pydantic_core import to_json
from sqlalchemy.exc import OperationalError
from sqlmodel import Session, col, delete, func, select

from jetfleet_agent.host.system import boot_id
from jetfleet_agent.state.database import Database, OutboxRow
from jetfleet_protocol.messages import MAX_RECORDS, Record, Records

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
        self._lock = threading.Lock()
        with database.transaction() as session:
            self._bytes = _size(session)

    def append(self, kind: str, body: dict[str, Any]) -> None:
        text = to_json(body, inf_nan_mode="null").decode()
        with self._lock:
            row = OutboxRow(
                stream=self._stream,
                sequence=next(self._sequence),
                kind=kind,
                at=time.time(),
                boot=self._boot,
                uptime=_uptime(),
                body=text,
            )
            if len(text) > MAX_BODY_BYTES:
                log.error("Dropped a %s of over %d KiB", kind, MAX_BODY_BYTES >> 10)
                return
            try:
                with self._database.transaction() as session:
                    self._make_room(session, len(text) + ROW_OVERHEAD_BYTES)
                    session.add(row)
            except OperationalError as error:
                log.error("Dropped a %s: %s", kind, error.orig)
        self.on_append()

    def event(self, event: str, message: str, **details: Any) -> None:
        log.info("%s", message)
        self.append("event", {"event": event, "message": message, **details})

    def oldest(self) -> Records | None:
        with self._database.transaction() as session:
            rows = session.exec(select(OutboxRow).order_by(col(OutboxRow.id)).limit(MAX_RECORDS)).all()
        if not rows:
            return None
        now, uptime, size, records = time.time(), _uptime(), 0, []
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

    def _make_room(self, session: Session, size: int) -> None:
        self._bytes += size
        while self._bytes > self._limit_bytes:
            oldest = session.exec(select(OutboxRow).order_by(col(OutboxRow.id)).limit(1)).first()
            if oldest is None:
                self._bytes = size
                return
            self._bytes -= len(oldest.body) + ROW_OVERHEAD_BYTES
            session.delete(oldest)
            session.flush()


def _size(session: Session, *conditions: Any) -> int:
    return (
        session.exec(select(func.sum(func.length(OutboxRow.body) + ROW_OVERHEAD_BYTES)).where(*conditions)).one() or 0
    )


def _uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)
