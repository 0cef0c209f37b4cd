"""Copy rows between the agent's databases: the file, its stand-in in memory, and a damaged file."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from jetfleet_protocol.messages import DROPPED

Row = tuple[Any, ...]
SMALL_TABLES = ("enginerow", "filerow", "attemptrow")
OUTBOX, OUTBOX_COLUMNS = "outboxrow", "stream, sequence, kind, at, boot, uptime, certain, body"
PROGRESS, PROGRESS_COLUMNS = "progressrow", "job, name, stamp, checksum, frames, finished, identity, misses"
LONGEST_DAMAGE_ROWS = 100_000


def copy_small_tables(source: sqlite3.Connection, target: sqlite3.Connection) -> None:
    for table in SMALL_TABLES:
        rows = source.execute(f"SELECT * FROM {table}")
        target.execute(f"DELETE FROM {table}")
        _insert(target, table, ", ".join(column[0] for column in rows.description), rows)


def copy_records(source: sqlite3.Connection, target: sqlite3.Connection, after: int, most_bytes: int) -> int:
    """Copy the next records after that id, and return the id of the last."""
    for last, *row in source.execute(f"SELECT id, {OUTBOX_COLUMNS} FROM {OUTBOX} WHERE id > ? ORDER BY id", (after,)):
        _insert(target, OUTBOX, OUTBOX_COLUMNS, [tuple(row)])
        after, most_bytes = last, most_bytes - len(row[-1])
        if most_bytes <= 0:
            break
    return after


def copy_new_streams(source: sqlite3.Connection, target: sqlite3.Connection) -> None:
    known = {stream for (stream,) in target.execute(f"SELECT DISTINCT stream FROM {OUTBOX}")}
    rows = source.execute(f"SELECT {OUTBOX_COLUMNS} FROM {OUTBOX} ORDER BY id")
    _insert(target, OUTBOX, OUTBOX_COLUMNS, (row for row in rows if row[0] not in known))


def salvage(damaged: sqlite3.Connection, target: sqlite3.Connection) -> None:
    """Copy each record and each job's progress that can be read.

    The server counts lost records from the gaps in a stream. So a stream that has lost its end gets a marker there.
    """
    _insert(target, OUTBOX, OUTBOX_COLUMNS, _readable_rows(damaged, OUTBOX, OUTBOX_COLUMNS))
    _insert(target, PROGRESS, PROGRESS_COLUMNS, _readable_rows(damaged, PROGRESS, PROGRESS_COLUMNS))
    ends, indexed = f"SELECT stream, max(sequence) FROM {OUTBOX} GROUP BY stream", []
    with suppress(sqlite3.DatabaseError):
        indexed = damaged.execute(ends).fetchall()  # this reads the index alone
    saved = dict(target.execute(ends))
    markers = [(stream, end, DROPPED, 0, "", 0, True, "{}") for stream, end in indexed if end != saved.get(stream)]
    _insert(target, OUTBOX, OUTBOX_COLUMNS, markers)


def _readable_rows(source: sqlite3.Connection, table: str, columns: str) -> Iterator[Row]:
    """Scan the table, and step over a damaged page one row id at a time."""
    position = failures = 0
    while failures < LONGEST_DAMAGE_ROWS:
        try:
            for row in source.execute(f"SELECT rowid, {columns} FROM {table} WHERE rowid > ?", (position,)):
                position, failures = row[0], 0
                yield row[1:]
            return
        except sqlite3.DatabaseError:
            position, failures = position + 1, failures + 1
        with suppress(sqlite3.DatabaseError):  # a scan fails one row early, as it reads ahead
            yield from source.execute(f"SELECT {columns} FROM {table} WHERE rowid = ?", (position,)).fetchall()


def _insert(target: sqlite3.Connection, table: str, columns: str, rows: Iterable[Row]) -> None:
    marks = ", ".join("?" * len(columns.split(",")))
    target.executemany(f"INSERT OR IGNORE INTO {table} ({columns}) VALUES ({marks})", rows)
