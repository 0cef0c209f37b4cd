import sqlite3
import tarfile
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from jetfleet_agent.rules.diagnosis import Facts, diagnose
from jetfleet_agent.state import migrations
from jetfleet_agent.state.database import Database
from jetfleet_agent.state.outbox import Outbox
from jetfleet_agent.state.tables import Table
from tests.support.needs import ROOT

NEWEST = max(migrations.MIGRATIONS)


def execute(path, statement):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute(statement).fetchall()


def content(path):
    return {table: execute(path, f"SELECT * FROM {table}") for table in ("enginerow", "filerow", "outboxrow")}


def require_current(path):
    with closing(Database(path)) as database, database.transaction() as session:
        assert not database.in_memory
        assert compare_metadata(MigrationContext.configure(session.connection()), Table.metadata) == []
    assert execute(path, "PRAGMA user_version") == [(NEWEST,)]


def test_the_migrations_make_exactly_the_tables_and_may_be_repeated(tmp_path):
    require_current(path := tmp_path / "agent.db")
    execute(path, "PRAGMA user_version=1")
    require_current(path)


@pytest.mark.parametrize("archive", sorted(ROOT.glob("tests/promises/stored-*.tar.xz")), ids=lambda path: path.name)
def test_a_stored_database_keeps_every_row(archive, tmp_path):
    with tarfile.open(archive) as stored:
        stored.extractall(tmp_path, [entry for entry in stored if "agent.db" in entry.name], filter="data")
    before = content(path := tmp_path / "gate/agent.db")
    require_current(path)
    assert all(before.values())
    assert content(path) == before


def test_a_migration_that_fails_halfway_leaves_the_file_as_it_was(tmp_path, monkeypatch):
    require_current(path := tmp_path / "agent.db")
    monkeypatch.setitem(migrations.MIGRATIONS, NEWEST + 1, "DROP TABLE filerow; SELECT * FROM missing;")
    with closing(sqlite3.connect(path)) as connection, pytest.raises(sqlite3.OperationalError):
        migrations.migrate(connection)
    monkeypatch.undo()
    require_current(path)


def test_a_newer_database_is_named_and_left_whole_while_the_agent_goes_on(tmp_path, caplog):
    with closing(Database(path := tmp_path / "agent.db")) as database:
        Outbox(database, None).append("result", {"from": "the newer agent"})
    execute(path, f"PRAGMA user_version={NEWEST + 1}")
    before = path.read_bytes()
    with closing(Database(path)) as database:
        (outbox := Outbox(database, None)).append("result", {"from": "this agent"})
        database.tend()
        assert [record.body for record in outbox.oldest().records] == [{"from": "this agent"}]
        (finding,) = diagnose(Facts(volatile=database.in_memory, newer_database=database.newer))
    assert (finding.code, "from a newer agent" in caplog.text) == ("database_newer", True)
    assert ([each.name for each in tmp_path.iterdir()], path.read_bytes()) == (["agent.db"], before)
