"""All tables together."""

from sqlalchemy import BigInteger, Integer

from jetfleet_server.store import health_tables, tables, transfer_tables  # noqa: F401

SCHEMA = tables.Table.metadata

# SQLite's integers have 64 bits, and PostgreSQL's must hold whatever they did.
for _column in (column for table in SCHEMA.tables.values() for column in table.columns):
    if isinstance(_column.type, Integer):
        _column.type = BigInteger().with_variant(Integer, "sqlite")
