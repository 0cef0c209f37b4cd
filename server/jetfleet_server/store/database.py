"""Opening the database, bringing its schema up to date, and transactions on it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from pydantic_core import to_json
from sqlalchemy import URL, Connection, event
from sqlalchemy.exc import DatabaseError
from sqlmodel import Session, create_engine

from jetfleet_protocol.errors import JetfleetError
from jetfleet_server.store.health_tables import Alert

MIGRATIONS = Path(__file__).parent / "migrations"
SCHEMA = Alert.metadata  # shared by all tables; this import is the one that defines the last of them


class Database:
    def __init__(self, path: Path) -> None:
        with suppress(OSError):
            path.touch(0o600, exist_ok=False)  # it holds webhooks' secrets; SQLite gives its other files the same mode
        self.engine = create_engine(
            URL.create("sqlite", database=str(path)), max_overflow=-1, json_serializer=_json, hide_parameters=True
        )
        self._writer = threading.Lock()
        event.listen(self.engine, "connect", _configure)
        # The driver would begin only at the first write, and never for a migration's statements.
        event.listen(self.engine, "begin", _begin)
        self._for_writing = self.engine.execution_options(writes=True)
        try:
            with self.engine.begin() as connection:
                command.upgrade(alembic_config(connection), "head")
        except CommandError as error:
            self.close()
            raise JetfleetError(f"{path} is from a newer jetfleet ({error}).", "Upgrade jetfleet.") from None
        except DatabaseError as error:
            self.close()
            raise JetfleetError(f"Cannot open {path}: {error.orig}.", "Check the disk, or restore a copy.") from None

    @contextmanager
    def read(self) -> Iterator[Session]:
        with Session(self.engine) as session:
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """Writers take turns, so what one reads is still true when it commits."""
        with self._writer, Session(self._for_writing, expire_on_commit=False) as session, session.begin():
            yield session

    def close(self) -> None:
        self.engine.dispose()


def _json(value: object) -> str:
    """One NaN would make SQLite's JSON functions fail for every row."""
    return to_json(value, inf_nan_mode="null").decode()


def alembic_config(connection: object) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    return config


def _begin(connection: Connection) -> None:
    """A reader that turns writer fails at once if another process has written meanwhile, so a writer says so first."""
    connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN")


def _configure(connection: Any, _record: Any) -> None:
    connection.isolation_level = None
    # FULL, because a device forgets whatever the server has acknowledged.
    for pragma in ("busy_timeout=30000", "journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")
