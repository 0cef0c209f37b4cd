"""Copying every row from one database to another, of either kind."""

from sqlalchemy import Connection, func, insert, select

from jetfleet_protocol.errors import JetfleetError
from jetfleet_server.store.database import Database
from jetfleet_server.store.tables import SCHEMA

ROWS_AT_ONCE = 500
LARGE_ROWS = ("timingcache", "capture", "picturescores")


def copy_rows(source: Database, target: Database) -> int:
    """Copy all rows as they are at one moment, in one transaction. Return how many there were."""
    with source.read() as reading, target.write() as writing:
        old, new, copied = reading.connection(), writing.connection(), 0
        if any(new.execute(select(table).limit(1)).first() for table in SCHEMA.sorted_tables):
            raise JetfleetError("That database already holds a fleet.", "Name an empty one.")
        for table in SCHEMA.sorted_tables:
            at_once = 1 if table.name in LARGE_ROWS else ROWS_AT_ONCE
            for rows in old.execute(select(table).execution_options(yield_per=at_once)).mappings().partitions():
                new.execute(insert(table), [dict(row) for row in rows])
                copied += len(rows)
        if target.is_shared:
            _continue_ids(new)
        return copied


def _continue_ids(connection: Connection) -> None:
    for table in SCHEMA.sorted_tables:
        if (ids := table.autoincrement_column) is not None:
            sequence = func.pg_get_serial_sequence(table.name, ids.name)
            connection.execute(select(func.setval(sequence, func.coalesce(func.max(ids), 0) + 1, False)))
