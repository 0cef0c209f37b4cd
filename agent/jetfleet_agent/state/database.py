"""The agent's SQLite database: the cache's index, counted attempts and the outbox."""

import logging
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sqlalchemy import URL, StaticPool
from sqlalchemy.orm import registry
from sqlmodel import Field, Session, SQLModel, create_engine

log = logging.getLogger(__name__)

SCHEMA_VERSION = 1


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
    """One connection, used by one thread at a time."""

    def __init__(self, path: Path) -> None:
        _set_aside_if_damaged(path)
        self._lock = threading.RLock()
        self._engine = create_engine(
            URL.create("sqlite", database=str(path)), poolclass=StaticPool, connect_args={"check_same_thread": False}
        )
        with self._engine.begin() as connection:
            for pragma in ("journal_mode=WAL", "synchronous=FULL", f"user_version={SCHEMA_VERSION}"):
                connection.exec_driver_sql(f"PRAGMA {pragma}")
            Table.metadata.create_all(connection)

    @contextmanager
    def transaction(self) -> Iterator[Session]:
        with self._lock, Session(self._engine, expire_on_commit=False) as session, session.begin():
            yield session

    def close(self) -> None:
        with self._lock:
            self._engine.dispose()


def _set_aside_if_damaged(path: Path) -> None:
    try:
        with closing(sqlite3.connect(path)) as connection:
            if connection.execute("PRAGMA quick_check").fetchone() == ("ok",):
                return
    except sqlite3.OperationalError:
        raise  # locked, full or read-only: nothing is wrong with the data
    except sqlite3.DatabaseError:
        pass
    log.error("%s is damaged. It is set aside, and the cache's index is rebuilt from the files.", path)
    for part in path.parent.glob(f"{path.name}*"):
        part.replace(part.with_name(f"damaged-{part.name}"))
