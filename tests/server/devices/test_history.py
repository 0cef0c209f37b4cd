from contextlib import closing
from datetime import datetime, timedelta, timezone

from sqlmodel import select

from jetfleet_server.devices.history import expire_changes
from jetfleet_server.devices.rules.history import Fact, spans
from jetfleet_server.store.database import Database
from jetfleet_server.store.tables.devices import Change, Device

START = datetime(2026, 1, 1, tzinfo=timezone.utc)


def at(day):
    return START + timedelta(days=day)


def test_switches_while_offline_keep_their_own_times_and_causes():
    facts = [(0, "assigned", 1, 1), (1, "model", 1), (2, "assigned", 2, 2), (3, "assigned", 3, 3)]
    facts += [(4, "model", 2), (5, "model", 1), (9, "model", 1)]  # two events, and at last a status
    found = spans(
        Fact(at(day), kind, "m", str(version), *rollout or [None], "") for day, kind, version, *rollout in facts
    )
    assert [(s.fact.value, s.fact.at, s.end, s.cause.rollout, s.is_return) for s in found] == [
        ("1", at(1), at(4), 1, False),
        ("2", at(4), at(5), 2, False),
        ("1", at(5), None, 1, True),
    ]


def test_only_what_had_ended_expires(tmp_path):
    rows = [(0, "m", "1"), (1, "m", "2"), (2, "m", "2"), (20, "m", "3"), (0, "other", "1")]
    with closing(Database(tmp_path / "db")) as database, database.write() as session:
        session.add(Device(id="a", labels={}, certificate=""))
        session.flush()
        session.add_all(Change(device_id="a", at=at(day), kind="model", subject=s, value=v) for day, s, v in rows)
        expire_changes(session, at(10))
        assert [(row.subject, row.value) for row in session.exec(select(Change))] == [row[1:] for row in rows[1:]]
