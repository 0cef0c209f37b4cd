"""Opening the database, bringing its schema up to date, and transactions on it."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import ColumnElement, Connection, func, select
from sqlalchemy.exc import DatabaseError
from sqlmodel import Session

from jetfleet_protocol.errors import JetfleetError
from jetfleet_server.store.changes import Changes, Detail, NotingSession
from jetfleet_server.store.engines import FILES_LOCK, WRITERS_LOCK, postgres_engine, sqlite_engine
from jetfleet_server.store.summaries import Load, Summary

MIGRATIONS = Path(__file__).parent / "migrations"
KEPT_SUMMARIES = 16


class Database:
    """SQLite at a path, or PostgreSQL at a URL. On either, a reader sees one moment, and writers take turns."""

    def __init__(self, place: Path | str) -> None:
        self.is_shared = isinstance(place, str)
        self.engine = postgres_engine(place) if isinstance(place, str) else sqlite_engine(place)
        self._writer = threading.Lock()
        self.changes = Changes(sees_every_writer=not self.is_shared)
        self._summaries: dict[Hashable, Summary] = {}  # the latest to be used comes last
        self._summaries_lock = threading.Lock()
        # Under the lock, a PostgreSQL writer must see what the one before it committed.
        options = {"isolation_level": "READ COMMITTED"} if self.is_shared else {"writes": True}
        self._for_writing = self.engine.execution_options(**options)
        name = self.engine.url.set(query={}) if self.is_shared else place
        try:
            with self.write() as session:
                command.upgrade(alembic_config(session.connection()), "head")
        except CommandError as error:
            self.close()
            raise JetfleetError(f"{name} is from a newer jetfleet ({error}).", "Upgrade jetfleet.") from None
        except DatabaseError as error:
            self.close()
            remedy = "Check `database` in server.toml." if self.is_shared else "Check the disk, or restore a backup."
            raise JetfleetError(f"Cannot open {name}: {' '.join(str(error.orig).split())}.", remedy) from None

    @contextmanager
    def read(self) -> Iterator[Session]:
        with Session(self.engine) as session:
            yield session

    @contextmanager
    def write(self, only_records: bool = False) -> Iterator[Session]:
        """Open a write transaction, in which what is read stays true.

        With `only_records`, replicas write at the same time, and the caller must lock its devices' rows.
        """
        with self._writer, NotingSession(self._for_writing, expire_on_commit=False) as session:
            with session.begin():
                if self.is_shared:
                    lock = func.pg_advisory_xact_lock_shared if only_records else func.pg_advisory_xact_lock
                    session.connection().execute(select(lock(*WRITERS_LOCK)))
                yield session
            self.changes.publish(session)

    @contextmanager
    def summary(self, key: Hashable, load: Load, detail: Detail = Detail.STATE) -> Iterator[Summary]:
        """Bring the summary of that key up to date, and hold it still. The first use of a key reads every device."""
        with self._summaries_lock:
            summary = self._summaries.pop(key, None) or Summary(self.changes.follow(detail))
            self._summaries = dict(list(self._summaries.items())[1 - KEPT_SUMMARIES :]) | {key: summary}
        with summary.lock:
            with summary.changed.taking() as ids:
                if ids is None or ids:
                    with self.read() as session:
                        summary.update(ids, load(session, ids))
            yield summary

    def settled_up_to(self, ids: ColumnElement[int]) -> int | None:
        """Return the id up to which all rows are committed. On PostgreSQL a lower id can commit after a higher one."""
        if not self.is_shared:
            return None
        with self.write() as session:
            return session.connection().scalar(select(func.max(ids))) or 0

    @contextmanager
    def keeping_files(self) -> Iterator[None]:
        """Keep other replicas from pushing or pruning, so that no file is deleted while a push counts on it."""
        with self._for_writing.connect() as connection:
            if self.is_shared:
                connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
                connection.execute(select(func.pg_advisory_xact_lock(*FILES_LOCK)))
            yield

    def close(self) -> None:
        self.engine.dispose()


def alembic_config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    return config
