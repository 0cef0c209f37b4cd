"""Rebuilds had tables of their own up to schema 0005."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa
from alembic import command

from jetfleet_server.store.database import alembic_config
from jetfleet_server.store.engines import postgres_engine, sqlite_engine
from tests.support.fleet import Fleet

FAILURE = {"kind": "timeout", "cause": "It took too long.", "remedy": "Try again."}
ENGINES = [
    (1, "scaler", "succeeded", None),
    (2, "scaler", "failed", json.dumps(FAILURE)),
    (3, "scaler", "pending", None),
]
ENGINES += [(2, "squares", "succeeded", None)]


def server_with_rebuilds(folder):
    with tarfile.open(Path(__file__).with_name("stored-0005.tar.xz")) as stored:
        stored.extractall(folder, filter="data")
    with closing(sqlite3.connect(folder / "server/server.db")) as database, database:
        database.executemany("INSERT INTO rebuild VALUES (?, 5, '2026-12-01 10:00:00.000000')", [(1,), (2,), (3,)])
        columns = "rebuild_id, model, state, failure, device_id, generation"
        database.executemany(f"INSERT INTO rebuildtarget ({columns}) VALUES (?, ?, ?, ?, 'gate', 99)", ENGINES)
        database.execute("UPDATE assignment SET rebuild = 3")
    return Fleet(folder)


def check(fleet):
    with fleet:
        views = [fleet.get(f"rebuilds/{number}") for number in (1, 2, 3)]
        found = [(view["id"], each["model"], each["state"]) for view in views for each in view["devices"]]
        assert sorted(found) == sorted(engine[:3] for engine in ENGINES)
        assert [view["state"] for view in views] == ["succeeded", "failed", "running"]
        assert FAILURE.items() <= next(e["failure"] for e in views[1]["devices"] if e["failure"]).items()
        assert views[0]["created_at"].startswith("2026-12-01T10:00:00")
        assert fleet.post("rebuilds")["id"] == 4
        assert "rebuild 2" in fleet.cli("rollout", "list").stdout


def test_in_sqlite(tmp_path):
    check(server_with_rebuilds(tmp_path))


def test_in_postgresql(postgres, tmp_path):
    fleet, url = server_with_rebuilds(tmp_path), postgres.new_database()
    engines, old, new = (sqlite_engine(fleet.home / "server.db"), postgres_engine(url)), sa.MetaData(), sa.MetaData()
    with engines[0].connect() as source, engines[1].begin() as target:
        command.upgrade(alembic_config(target), "0005")
        old.reflect(source)
        new.reflect(target)
        for table in new.sorted_tables:
            target.execute(table.delete())
            if rows := source.execute(old.tables[table.name].select()).mappings().all():
                target.execute(table.insert(), rows)
            if "id" in table.c and isinstance(table.c.id.type, sa.Integer):
                sequence = sa.func.pg_get_serial_sequence(f'"{table.name}"', "id")
                target.execute(sa.select(sa.func.setval(sequence, sa.func.max(table.c.id))))
    for engine in engines:
        engine.dispose()
    (fleet.home / "server.db").unlink()
    fleet.configure(database=url)
    check(fleet)
