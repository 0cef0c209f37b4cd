"""Divide the work among the replicas of a server.

Replicas know of each other by PostgreSQL's advisory locks, which end with their holder. When they disagree,
nothing is lost or doubled: the database orders their writes, and devices repeat what is not acknowledged.
"""

import logging
from contextlib import suppress

from sqlalchemy import Connection, func, select, text
from sqlalchemy.exc import DBAPIError

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.topics import SHARDS
from jetfleet_server.store.database import Database
from jetfleet_server.store.engines import LEADER_LOCK, REPLICAS_LOCK

log = logging.getLogger(__name__)

SILENT_AFTER_S = 15
HOLDERS = text("""
    SELECT pid = pg_backend_pid() FROM pg_locks JOIN pg_database ON oid = database
    WHERE locktype = 'advisory' AND granted AND datname = current_database() AND classid = :space AND objid = :number
    ORDER BY pid
""").bindparams(space=REPLICAS_LOCK[0], number=REPLICAS_LOCK[1])


class Replica:
    """This process's part of the work. On SQLite it is the only replica, and has all of it."""

    def __init__(self, database: Database, may_share: bool) -> None:
        self.leads = not database.is_shared  # it moves rollouts on, and does whatever else is done once
        self.shards = tuple(range(SHARDS))
        self._database, self._may_share = database, may_share
        self._connection: Connection | None = None
        self.look_around()

    def look_around(self) -> None:
        if not self._database.is_shared:
            return
        try:
            connection = self._connection = self._connection or self._join()
            if not self.leads and connection.scalar(select(func.pg_try_advisory_lock(*LEADER_LOCK))):
                log.info("This replica leads")
                self.leads = True
            replicas = connection.scalars(HOLDERS).all()
        except DBAPIError:
            self.close()
            return
        if (shards := tuple(range(replicas.index(True) % SHARDS, SHARDS, len(replicas)))) != self.shards:
            log.info("This replica is one of %d", len(replicas))
            self.shards = shards

    def close(self) -> None:
        if self._connection:
            self.leads = False
            with suppress(DBAPIError):
                self._connection.invalidate()  # back in the pool, it would keep its locks
                self._connection.close()
            self._connection = None

    def _join(self) -> Connection:
        connection = self._connection = self._database.engine.connect().execution_options(isolation_level="AUTOCOMMIT")
        connection.exec_driver_sql(f"SET idle_session_timeout = '{SILENT_AFTER_S}s'")
        lock = func.pg_try_advisory_lock_shared if self._may_share else func.pg_try_advisory_lock
        if not connection.scalar(select(lock(*REPLICAS_LOCK))):
            self.close()
            raise JetfleetError(
                "Another server uses this database.", "Stop it, or give both the same `s3_url` and `brokers`."
            )
        return connection
