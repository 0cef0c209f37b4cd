"""Bring agent.db up to this release's schema. SQLite's `user_version` says which schema a file has."""

import sqlite3

# By the version that each leads to. A change to `tables` needs a new one, and a test compares the two.
# Each must be safe to repeat, because the first release stamps version 1 on any file that it opens.
MIGRATIONS = {
    2: """
        CREATE TABLE IF NOT EXISTS enginerow (build VARCHAR NOT NULL PRIMARY KEY, record VARCHAR NOT NULL,
            used INTEGER NOT NULL);
        CREATE TABLE IF NOT EXISTS filerow (sha256 VARCHAR NOT NULL PRIMARY KEY, size INTEGER NOT NULL,
            used INTEGER NOT NULL);
        CREATE TABLE IF NOT EXISTS attemptrow (work VARCHAR NOT NULL PRIMARY KEY, conditions VARCHAR NOT NULL,
            boot VARCHAR NOT NULL, attempts INTEGER NOT NULL, discards INTEGER NOT NULL, running BOOLEAN NOT NULL,
            kind VARCHAR, cause VARCHAR NOT NULL, lasting BOOLEAN NOT NULL);
        CREATE TABLE IF NOT EXISTS outboxrow (id INTEGER NOT NULL PRIMARY KEY, stream VARCHAR NOT NULL,
            sequence INTEGER NOT NULL, kind VARCHAR NOT NULL, at FLOAT NOT NULL, boot VARCHAR NOT NULL,
            uptime FLOAT NOT NULL, certain BOOLEAN NOT NULL, body VARCHAR NOT NULL);
        CREATE INDEX IF NOT EXISTS outbox_order ON outboxrow (stream, sequence);
        CREATE TABLE IF NOT EXISTS progressrow (job VARCHAR NOT NULL, name BLOB NOT NULL, stamp VARCHAR NOT NULL,
            checksum INTEGER, frames INTEGER NOT NULL, finished BOOLEAN NOT NULL, identity INTEGER NOT NULL,
            misses INTEGER NOT NULL, PRIMARY KEY (job, name));
        CREATE INDEX IF NOT EXISTS ix_progressrow_identity ON progressrow (identity);
    """,
}


class NewerDatabase(sqlite3.OperationalError):
    """The file is from a later release, whose schema this one could spoil."""


def schema_version(connection: sqlite3.Connection) -> int:
    """Return the file's version, and refuse one that is newer than this release's."""
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > max(MIGRATIONS):
        raise NewerDatabase(f"it is from a newer agent (schema {version}; this one reads {max(MIGRATIONS)})")
    return version


def migrate(connection: sqlite3.Connection) -> None:
    """Apply what is missing in one transaction. This always writes, so a disk that cannot be written fails here."""
    version = schema_version(connection)
    missing = "".join(script for number, script in sorted(MIGRATIONS.items()) if number > version)
    with connection:
        connection.executescript(f"BEGIN IMMEDIATE; {missing} PRAGMA user_version={max(MIGRATIONS)}; COMMIT")
