"""The agent's SQLite database: the cache's index, counted attempts, the outbox and the progress of jobs."""

import logging
import os
import shutil
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from sqlalchemy import Engine, StaticPool
from sqlalchemy.exc import DatabaseError, OperationalError
from sqlmodel import Session, create_engine

from jetfleet_agent.state import copying
from jetfleet_agent.state.layout import damaged_copy
from jetfleet_agent.state.migrations import NewerDatabase, migrate, schema_version
from jetfleet_protocol.storage import move_durably

log = logging.getLogger(__name__)

LEAST_FREE_BYTES = 16 << 20
COPIED_AT_ONCE_BYTES = 4 << 20
MOST_UNUSED_BYTES = 64 << 20


class Database:
    """One connection, used by one thread at a time.

    When the file fails, the transaction is lost and the database goes on in memory, so the device can say so.
    The file's unsent records are then copied a few at a time, so that they still reach the server.
    """

    def __init__(self, path: Path) -> None:
        self.moves = 0  # how often its content has changed without a transaction
        self.failures = 0  # how often it has left the file
        self.in_memory = self.damaged = False
        self.newer = False  # the file is from a later release, and is neither read nor written
        self.path, self._lock = path, threading.RLock()
        self._file: sqlite3.Connection | None = None
        self._copied_up_to = 0
        try:
            self._use_file(check=True)
        except (sqlite3.DatabaseError, DatabaseError) as error:
            self._go_on_in_memory(getattr(error, "orig", error))
            self.tend()

    @contextmanager
    def transaction(self) -> Iterator[Session]:
        with self._lock:
            try:
                with Session(self._engine, expire_on_commit=False) as session, session.begin():
                    yield session
            except DatabaseError as error:
                if self.in_memory or type(error.orig) not in (sqlite3.DatabaseError, sqlite3.OperationalError):
                    raise
                self._go_on_in_memory(error.orig)
                raise OperationalError(None, None, error.orig or error) from None

    def tend(self) -> None:
        """Return to the file if the disk works again. Also drop cached pages, which would hide damage to the file."""
        with self._lock, suppress(OSError, sqlite3.DatabaseError, DatabaseError):
            self._connection.execute("PRAGMA shrink_memory")
            if not self.in_memory:
                _shrink(self._connection)
            elif self.newer:
                return
            elif os.access(self.path.parent, os.W_OK) and shutil.disk_usage(self.path.parent).free >= LEAST_FREE_BYTES:
                self._return_to_file()
            else:
                self._copy_records()

    def close(self) -> None:
        with self._lock:
            self._connection.close()
            self._close_file()

    def _use_file(self, check: bool = False) -> None:
        self._file = _connect(self.path, check)
        self._connection, self._engine = self._file, _with_tables(self._file)

    def _close_file(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def _go_on_in_memory(self, cause: object) -> None:
        self.damaged = type(cause) is sqlite3.DatabaseError  # anything else is full, locked or read-only
        self.newer = isinstance(cause, NewerDatabase)
        log.error("%s %s: %s", self.path, "is damaged" if self.damaged else "cannot be written", cause)
        self._connection = _open(":memory:")
        self._engine = _with_tables(self._connection)
        self.in_memory, self._copied_up_to = True, 0
        self.moves, self.failures = self.moves + 1, self.failures + 1
        if self.newer:
            return
        with suppress(sqlite3.DatabaseError):
            self._file = self._file or sqlite3.connect(self.path, check_same_thread=False)
            with self._connection:
                copying.copy_small_tables(self._file, self._connection)
            self._copy_records()

    def _copy_records(self) -> None:
        (waiting,) = self._connection.execute(f"SELECT total(length(body)) FROM {copying.OUTBOX}").fetchone()
        if self._file and not self.damaged and waiting < COPIED_AT_ONCE_BYTES:
            with self._connection:
                last = copying.copy_records(self._file, self._connection, self._copied_up_to, COPIED_AT_ONCE_BYTES)
            self.moves, self._copied_up_to = self.moves + (last != self._copied_up_to), last

    def _return_to_file(self) -> None:
        self._close_file()
        if self.damaged:
            _replace_damaged(self.path)
            self.damaged = False
        memory = self._connection
        with ExitStack() as unless_it_works:
            try:
                file = unless_it_works.enter_context(closing(_connect(self.path, check=True)))
            except sqlite3.DatabaseError as error:
                self.damaged, self.newer = type(error) is sqlite3.DatabaseError, isinstance(error, NewerDatabase)
                raise
            engine = _with_tables(file)
            with file:
                copying.copy_small_tables(memory, file)
                copying.copy_new_streams(memory, file)
            unless_it_works.pop_all()
        self._file, self._connection, self._engine = file, file, engine
        self.in_memory, self.moves = False, self.moves + 1
        memory.close()
        log.info("%s is in use again", self.path)


def _replace_damaged(path: Path) -> None:
    """Put a new file with what can be read in its place. A power cut leaves the one or the other."""
    new = path.with_name(f"salvaged-{path.name}")
    for part in path.parent.glob(f"{new.name}*"):
        part.unlink()
    with closing(_connect(new)) as target, closing(_open(path)) as source:
        _with_tables(target)
        source.execute("PRAGMA writable_schema=ON")  # SQLite then reads a file that is shorter than its header says
        with target:
            copying.salvage(source, target)
    damaged_copy(path).unlink(missing_ok=True)
    os.link(path, damaged_copy(path))
    damaged_copy(path).touch()  # the device reports the damage for a day from now
    for part in path.parent.glob(f"{path.name}-*"):
        part.unlink()
    move_durably(new, path)


def _shrink(connection: sqlite3.Connection) -> None:
    """Give back the space that a long outage took."""
    names = ("freelist_count", "page_count", "page_size")
    unused, pages, page_bytes = (connection.execute(f"PRAGMA {name}").fetchone()[0] for name in names)
    if unused * page_bytes > MOST_UNUSED_BYTES and unused > 0.75 * pages:
        connection.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")


def _with_tables(connection: sqlite3.Connection) -> Engine:
    migrate(connection)
    return create_engine("sqlite://", poolclass=StaticPool, creator=lambda: connection)


def _open(path: Path | str) -> sqlite3.Connection:
    connection = sqlite3.connect(path, check_same_thread=False)
    connection.text_factory = lambda text: text.decode(errors="replace")  # SQLite's own checks pass damaged text
    # Or the log's index is a mapped file, and touching that on a disk that has turned read-only is a SIGBUS.
    connection.execute("PRAGMA locking_mode=EXCLUSIVE")
    return connection


def _connect(path: Path, check: bool = False) -> sqlite3.Connection:
    connection = _open(path)
    try:
        with suppress(OSError):  # results are not for the applications' group
            for part in path.parent.glob(f"{path.name}*"):
                part.chmod(0o600)
        schema_version(connection)
        if check and (verdict := connection.execute("PRAGMA quick_check").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(verdict)
        connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL")
    except sqlite3.DatabaseError:
        connection.close()
        raise
    return connection
