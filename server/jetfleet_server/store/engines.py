"""Making SQLite and PostgreSQL behave alike."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import to_json
from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url

from jetfleet_protocol.errors import JetfleetError

# PostgreSQL's advisory locks.
WRITERS_LOCK, FILES_LOCK, LEADER_LOCK, REPLICAS_LOCK = ((0x6A66, number) for number in range(4))
STALLED_AFTER_S = 120  # a replica that hangs in a transaction then loses its locks

_ESCAPED_NUL = re.compile(r"(?<!\\)((?:\\\\)*)\\u0000")


def sqlite_engine(path: Path) -> Engine:
    with suppress(OSError):
        path.touch(0o600, exist_ok=False)  # it holds webhooks' secrets; SQLite gives its other files the same mode
    engine = _engine(URL.create("sqlite", database=str(path)), max_overflow=-1)
    event.listen(engine, "connect", _configure_sqlite)
    # The driver would begin only at the first write, and never for a migration's statements.
    event.listen(engine, "begin", _begin_sqlite)
    # Many rows to a statement. The driver lets go of the GIL for each, and then waits behind every busy thread.
    engine.dialect.use_insertmanyvalues_wo_returning = True
    return engine


def postgres_engine(url: str) -> Engine:
    try:
        engine = _engine(
            make_url(url).set(drivername="postgresql+psycopg"),
            isolation_level="REPEATABLE READ",
            max_overflow=25,
            pool_pre_ping=True,
            connect_args={
                "connect_timeout": 10,
                "tcp_user_timeout": 15_000,
                "options": f"-c idle_in_transaction_session_timeout={STALLED_AFTER_S}s",
            },
        )
    except ImportError:
        raise JetfleetError("PostgreSQL needs psycopg.", 'Run `pip install ".[postgres]"` in the clone.') from None
    event.listen(engine, "before_cursor_execute", _without_nul, retval=True)
    return engine


def _engine(url: URL, **options: Any) -> Engine:
    return create_engine(url, json_serializer=_json, hide_parameters=True, **options)


def _json(value: object) -> str:
    """Serialise JSON without NaN, which fails SQLite's JSON functions, or NUL, which fails PostgreSQL's."""
    text = to_json(value, inf_nan_mode="null").decode()
    return _ESCAPED_NUL.sub("\\1\ufffd", text) if "\\u0000" in text else text


def _without_nul(_connection: Any, _cursor: Any, statement: str, rows: Any, _context: Any, _many: bool) -> Any:
    """Replace NUL in parameters. PostgreSQL's text cannot hold it, so one device could fail a transaction about all."""

    def mended(row: dict[str, Any]) -> dict[str, Any]:
        return {key: value.replace("\0", "\ufffd") if type(value) is str else value for key, value in row.items()}

    return statement, mended(rows) if isinstance(rows, dict) else list(map(mended, rows))


def _begin_sqlite(connection: Connection) -> None:
    """Take the write lock at once for a writer.

    A reader that starts to write fails if another process has written since.
    """
    connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN")


def _configure_sqlite(connection: Any, _record: Any) -> None:
    connection.isolation_level = None
    # FULL, because a device forgets whatever the server has acknowledged.
    for pragma in ("busy_timeout=30000", "journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")
