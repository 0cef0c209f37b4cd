"""The server's tables, in one file for each feature. A change here needs a migration, and a test compares the two."""

from sqlalchemy import BigInteger, Integer

from jetfleet_server.store.tables import auth, base, devices, health, models, results, rollouts, transfer  # noqa: F401

SCHEMA = base.Table.metadata

# SQLite's integers have 64 bits, and PostgreSQL's must hold whatever they did.
for _column in (column for table in SCHEMA.tables.values() for column in table.columns):
    if isinstance(_column.type, Integer):
        _column.type = BigInteger().with_variant(Integer, "sqlite")
