"""Telemetry, results and events, kept until the server has committed them."""

import itertools
import json
import logging
import secrets
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from pydantic_core import to_json
from sqlalchemy.exc import OperationalError
from sqlmodel import Session, col, delete, func, insert, select, update

from jetfleet_agent.host.system import boot_id
from jetfleet_agent.rules.dating import Boot, true_starts
from jetfleet_agent.state.database import Database
from jetfleet_agent.state.tables import OutboxRow, ProgressRow
from jetfleet_protocol.captures import CAPTURE
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.messages import CAPTURES_STREAM, DROPPED, FILES_STREAM, MAX_RECORDS, Captures, Record, Records

log = logging.getLogger(__name__)

MAX_BATCH_BYTES = 64 << 10
MAX_BODY_BYTES = 256 << 10
MAX_HELD_BYTES = 4 << 20
ROW_OVERHEAD_BYTES = 100
LEAST_LIMIT_BYTES, MOST_LIMIT_BYTES, SHARE_OF_FREE_DISK = 32 << 20, 1 << 30, 0.1

Row = dict[str, Any]


class Outbox:
    """A queue on disk.

    Past its limit it drops the oldest records, which the server counts from the gap in the sequence.

    The results of folders and video files go in streams of their own and are never dropped: their jobs wait instead.
    Captured frames are treated as those are.
    """

    def __init__(self, database: Database, limit_bytes: float | None) -> None:
        """Without a limit, it takes a share of the free disk."""
        self.on_append: Callable[[], None] = lambda: None
        self._database, self._given_limit = database, limit_bytes
        # New streams for each run: a restored disk image would otherwise repeat numbers that the server has seen.
        self._stream, self._files_stream = secrets.token_hex(8), secrets.token_hex(8) + FILES_STREAM
        self._sequence, self._files_sequence = 0, itertools.count(1)
        self._captures_stream, self._captures_sequence = secrets.token_hex(8) + CAPTURES_STREAM, itertools.count(1)
        self._failures, self._moves = database.failures, -1
        self._boot = boot_id()
        self._booted_at: float | None = None  # by the server's clock
        self._held: list[Row] = []
        self._held_of_files: list[Row] = []
        self._held_progress: dict[tuple[str, bytes], Row] = {}
        self._held_bytes = 0
        self._sizes: Counter[str] = Counter()  # of each stream, oldest first
        self._files_turn = False
        self._lock = threading.Lock()

    @property
    def full(self) -> bool:
        """Whether jobs on files must wait. They may fill half, so that they push nothing else out."""
        with self._lock:
            with self._database.transaction() as session:
                self._measure(session)
            return self._database.in_memory or self._size(files=True) + self._held_bytes >= self._limit() / 2

    @property
    def full_of_captures(self) -> bool:
        """They may fill a quarter, which leaves room for the jobs."""
        full = self.full
        with self._lock:
            own = sum(size for stream, size in self._sizes.items() if stream.endswith(CAPTURES_STREAM))
            return full or own >= self._limit() / 4

    def append_capture(self, body: Row) -> None:
        row = self._row(CAPTURE, body, 0)
        with self._lock:
            self._held_of_files.append(
                row | {"stream": self._captures_stream, "sequence": next(self._captures_sequence)}
            )
        self.flush()

    def append(self, kind: str, body: Row) -> None:
        self.hold(kind, body)
        self.flush()

    def hold(self, kind: str, body: Row, age_s: float = 0) -> None:
        """Keep a record in memory until the next flush.

        A commit for each would write thirty times its size to the SD card.
        """
        row = self._row(kind, body, age_s)
        if len(row["body"]) > MAX_BODY_BYTES:
            log.error("Dropped a %s of over %d KiB", kind, MAX_BODY_BYTES >> 10)
            row |= {"kind": DROPPED, "body": "{}"}
        with self._lock:
            self._held.append(row)
            self._held_bytes += len(row["body"])
        self._flush_if_many()

    def hold_progress(self, progress: Row, result: Row | None) -> None:
        """Hold a job's progress and its result for one transaction, so that a crash keeps both or neither."""
        row = result and self._row("result", result, 0)
        if row and len(row["body"]) > MAX_BODY_BYTES:
            raise JetfleetError(f"Its result is over {MAX_BODY_BYTES >> 10} KiB.", "Give the job a --min-score.")
        with self._lock:
            self._held_progress[progress["job"], progress["name"]] = progress
            if row:
                self._held_of_files.append(row | {"stream": self._files_stream, "sequence": next(self._files_sequence)})
                self._held_bytes += len(row["body"])
        self._flush_if_many()

    def held_progress(self, job: str) -> list[Row]:
        with self._lock:
            return [row for row in self._held_progress.values() if row["job"] == job]

    def flush(self) -> None:
        with self._lock:
            if not (self._held or self._held_progress or self._held_of_files):
                return
            # A failure leaves the database in memory, where the second try succeeds.
            for _ in range(2):
                with suppress(OperationalError):
                    self._commit_held()
                    break
        self.on_append()

    def event(self, event: str, message: str, **details: Any) -> None:
        log.info("%s", message)
        self.append("event", {"event": event, "message": message, **details})

    def set_time(self, server_time: float) -> None:
        """Take the server's time.

        The first time, also correct the dates of records that have the device's own clock.
        """
        booted_at = server_time - _uptime()
        if first := self._booted_at is None:
            self.flush()
            with suppress(OperationalError), self._database.transaction() as session:
                self._date(session, booted_at, time.time() - server_time)
        self._booted_at = booted_at
        if first:
            self.on_append()

    def oldest(self) -> Records | None:
        """Return the next batch, from the two kinds of stream in turn.

        Records of earlier boots wait for the server's time.
        """
        with self._lock, self._database.transaction() as session:
            self._measure(session)
            stream = min(self._sizes, key=lambda name: name.endswith(FILES_STREAM) != self._files_turn, default=None)
            query = select(OutboxRow).where(OutboxRow.stream == stream).order_by(col(OutboxRow.sequence))
            now, uptime, size, records = self._now(), _uptime(), 0, []
            with closing(session.connection().execute(query.limit(MAX_RECORDS))) as rows:
                for row in rows:
                    if row.boot != self._boot and self._booted_at is None:
                        return None
                    # Within one boot the age is certain, however the clock has been set since.
                    records.append(_record(row, now - (uptime - row.uptime) if row.boot == self._boot else row.at))
                    if (size := size + len(row.body) + ROW_OVERHEAD_BYTES) > MAX_BATCH_BYTES:
                        break
        if not (stream and records):
            return None
        return (Captures if stream.endswith(CAPTURES_STREAM) else Records)(
            stream=stream, sent_at=now, records=tuple(records)
        )

    def acknowledge(self, stream: str, sequence: int) -> bool:
        """Delete the records that the server has stored. Return False if they were deleted already."""
        done = (col(OutboxRow.stream) == stream) & (col(OutboxRow.sequence) <= sequence)
        with self._lock, self._database.transaction() as session:
            self._measure(session)
            if freed := session.exec(select(_bytes()).where(done)).one():
                session.exec(delete(OutboxRow).where(done))
                self._sizes -= Counter({stream: freed})
                self._files_turn = not stream.endswith(FILES_STREAM)
        return bool(freed)

    def _row(self, kind: str, body: Row, age_s: float) -> Row:
        when = {"at": self._now() - age_s, "uptime": _uptime() - age_s, "certain": self._booted_at is not None}
        return when | {"kind": kind, "boot": self._boot, "body": to_json(body, inf_nan_mode="null").decode()}

    def _flush_if_many(self) -> None:
        if max(len(self._held), len(self._held_progress)) >= MAX_RECORDS or self._held_bytes >= MAX_HELD_BYTES:
            self.flush()

    def _commit_held(self) -> None:
        with self._database.transaction() as session:
            self._measure(session)
            if self._failures != self._database.failures:  # the old stream's end may be out of reach on the disk
                self._failures, self._stream, self._sequence = self._database.failures, secrets.token_hex(8), 0
            numbered = enumerate(self._held, self._sequence + 1)
            rows: list[Row] = [row | {"stream": self._stream, "sequence": sequence} for sequence, row in numbered]
            # A file's result that was sent from memory would be repeated after a restart.
            if on_disk := not self._database.in_memory:
                rows += self._held_of_files
            if on_disk and self._held_progress:
                progress = list(self._held_progress.values())
                session.connection().execute(insert(ProgressRow).prefix_with("OR REPLACE"), progress)
            limit = max(self._limit(), 0 if self._given_limit or not on_disk else self._sizes.total())
            if rows:
                session.connection().execute(insert(OutboxRow), rows)
            for row in rows:
                self._sizes[row["stream"]] += len(row["body"]) + ROW_OVERHEAD_BYTES
            self._make_room(session, max(limit / 2, limit - self._size(files=True)))
        self._sequence, self._held, self._held_bytes = self._sequence + len(self._held), [], 0
        if on_disk:
            self._held_of_files, self._held_progress = [], {}

    def _measure(self, session: Session) -> None:
        if self._moves != self._database.moves:
            sizes = select(OutboxRow.stream, _bytes()).group_by(OutboxRow.stream).order_by(func.min(OutboxRow.id))
            self._sizes, self._moves = Counter(dict(session.exec(sizes).all())), self._database.moves

    def _size(self, files: bool) -> int:
        return sum(size for stream, size in self._sizes.items() if stream.endswith(FILES_STREAM) == files)

    def _limit(self) -> float:
        if self._database.in_memory:
            return min(LEAST_LIMIT_BYTES, self._given_limit or LEAST_LIMIT_BYTES)
        room = shutil.disk_usage(self._database.path.parent).free + self._sizes.total()
        return self._given_limit or min(MOST_LIMIT_BYTES, max(LEAST_LIMIT_BYTES, SHARE_OF_FREE_DISK * room))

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

    def _make_room(self, session: Session, limit: float) -> None:
        """Drop the oldest records.

        A stream's last one is emptied and kept, or the server would never see the gap before it.
        """
        # The copies in memory of what is safe on the disk stay.
        streams = [self._stream] if self._database.in_memory else list(self._sizes)
        for stream in (stream for stream in streams if not stream.endswith(FILES_STREAM)):
            if (excess := self._size(files=False) - limit) <= 0:
                return
            own, last, freed = col(OutboxRow.stream) == stream, 0, 0
            sizes = select(OutboxRow.sequence, func.length(OutboxRow.body)).where(own).order_by(col(OutboxRow.sequence))
            with closing(session.connection().execute(sizes)) as rows:
                for last, size in rows:  # noqa: B007
                    if (freed := freed + size + ROW_OVERHEAD_BYTES) >= excess:
                        break
            if whole := freed == self._sizes[stream]:
                session.exec(
                    update(OutboxRow).where(own, col(OutboxRow.sequence) == last).values(kind=DROPPED, body="{}")
                )
                freed -= len("{}") + ROW_OVERHEAD_BYTES
            session.exec(delete(OutboxRow).where(own, col(OutboxRow.sequence) <= last - whole))
            self._sizes[stream] -= freed


def _bytes() -> Any:
    return func.sum(func.length(OutboxRow.body) + ROW_OVERHEAD_BYTES)


def _record(row: Any, at: float) -> Record:
    try:
        return Record(sequence=row.sequence, kind=row.kind, at=max(at, 0), body=json.loads(row.body))
    except ValueError:  # damage inside a row passes SQLite's checks
        return Record(sequence=row.sequence, kind=DROPPED, at=0, body={})


def _uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)
