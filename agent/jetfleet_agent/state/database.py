"""The agent's SQLite database: the cache's index, counted attempts and the outbox."""

import logging
import shutil
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from sqlalchemy import StaticPool
from sqlalchemy.exc import DatabaseError, OperationalError
from sqlalchemy.orm import registry
from sqlmodel import Field, Session, SQLModel, create_engine

log = logging.getLogger(__name__)

SCHEMA_VERSION = 1  # stored, for a later release to migrate from
BUSY_OR_LOCKED = (5, 6)
LEAST_FREE_BYTES = 16 << 20


class Table(SQLModel, registry=registry()):
    """A registry apart from the server's, for processes that import both."""


class EngineRow(Table, table=True):
    build: str = Field(primary_key=True)
    record: str
    used: int  # a counter, because the clock cannot be trusted to order anything


class FileRow(Table, table=True):
    sha256: str = Field(primary_key=True)
    size: int
    used: int


class AttemptRow(Table, table=True):
    work: str = Field(primary_key=True)
    conditions: str
    boot: str
    attempts: int = 0
    discards: int = 0
    running: bool = False
    kind: str | None = None
    cause: str = ""
    lasting: bool = False


class OutboxRow(Table, table=True):
    id: int | None = Field(default=None, primary_key=True)
    stream: str
    sequence: int
    kind: str
    at: float
    boot: str
    uptime: float
    certain: bool = False  # `at` is by the server's clock
    body: str


class Database:
    """One connection, used by one thread at a time.

    When the file fails, the transaction is lost and the database goes on in memory, so the device can say so.
    """

    def __init__(self, path: Path) -> None:
        self.losses = 0  # how often it has had to begin empty
        self.in_memory = False
        self._path, self._lock = path, threading.RLock()
        self._damaged = self._unread = False
        file = None
        try:
            self._use(file := _connect(path, check=True))
        except (sqlite3.DatabaseError, DatabaseError) as error:
            self._go_on_in_memory(getattr(error, "orig", error), file)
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
                self._go_on_in_memory(error.orig, self._connection)
                raise OperationalError(None, None, error.orig or error) from None

    def tend(self) -> None:
        """Return to the disk if that works again; and forget cached pages, which would hide damage to it."""
        with self._lock, suppress(OSError, sqlite3.DatabaseError, DatabaseError):
            self._connection.execute("PRAGMA shrink_memory")
            if not self.in_memory or shutil.disk_usage(self._path.parent).free < LEAST_FREE_BYTES:
                return
            if self._damaged:
                for part in self._path.parent.glob(f"{self._path.name}*"):
                    part.replace(part.with_name(f"damaged-{part.name}"))
                self._damaged = False
            elif self._unread:
                return  # the file has records that memory lacks, and a restart will send them
            with ExitStack() as unless_it_works:
                file = unless_it_works.enter_context(closing(_connect(self._path)))
                self._connection.backup(file, progress=_refuse_to_wait)
                memory = self._connection
                self._use(file)
                unless_it_works.pop_all()
            memory.close()
            self.in_memory = self._unread = False
            log.info("%s is in use again", self._path)

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _use(self, connection: sqlite3.Connection) -> None:
        engine = create_engine("sqlite://", poolclass=StaticPool, creator=lambda: connection)
        with engine.begin() as begun:
            begun.exec_driver_sql(f"PRAGMA user_version={SCHEMA_VERSION}")
            Table.metadata.create_all(begun)
        self._connection, self._engine = connection, engine

    def _go_on_in_memory(self, cause: object, file: sqlite3.Connection | None) -> None:
        self._damaged = type(cause) is sqlite3.DatabaseError  # anything else is full, locked or read-only
        log.error(
            "%s %s: %s", self._path, "is damaged, and is set aside" if self._damaged else "cannot be written", cause
        )
        memory, self._unread = _connect(None), True
        with suppress(sqlite3.DatabaseError), closing(file or sqlite3.connect(self._path)) as source:
            if not self._damaged:
                source.backup(memory, progress=_refuse_to_wait)
                self._unread = False
        self.losses += self._unread
        self._use(memory)
        self.in_memory = True


def _refuse_to_wait(status: int, _remaining: int, _total: int) -> None:
    """A backup would try for ever."""
    if status in BUSY_OR_LOCKED:
        raise sqlite3.OperationalError("database is locked")


def _connect(path: Path | None, check: bool = False) -> sqlite3.Connection:
    connection = sqlite3.connect(path or ":memory:", check_same_thread=False)
    try:
        # Or the log's index is a mapped file, and touching that on a disk that has turned read-only is a SIGBUS.
        connection.execute("PRAGMA locking_mode=EXCLUSIVE")
        if check and (verdict := connection.execute("PRAGMA quick_check").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(verdict)
        connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL")
    except sqlite3.DatabaseError:
        connection.close()
        raise
    return connection
