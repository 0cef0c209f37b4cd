"""The outbox through long outages, and on a disk that fails."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from jetfleet_agent.state import database as database_module
from jetfleet_agent.state.database import Database
from jetfleet_agent.state.outbox import Outbox

PAGE = 4096


def drain(database, outbox):
    """The bodies that a server would store, and how many it would count as dropped."""
    outbox.set_time(2e9)
    stored, ends = [], {}
    while batch := outbox.oldest():
        new = [record for record in batch.records if record.sequence > ends.get(batch.stream, 0)]
        stored += [record.body["n"] for record in new if record.kind == "result"]
        ends[batch.stream] = max(batch.records[-1].sequence, ends.get(batch.stream, 0))
        outbox.acknowledge(batch.stream, batch.records[-1].sequence)
        database.tend()
    return stored, sum(ends.values()) - len(stored)


def filled(path, count, size):
    with closing(Database(path)) as database:
        outbox = Outbox(database, None)
        for number in range(count):
            outbox.hold("result", {"n": number, "text": "x" * size})
        outbox.flush()


@pytest.mark.parametrize(("free_gib", "lost"), [(74, False), (0.1, True)])
def test_the_outbox_is_sized_by_the_free_disk_and_gives_the_space_back(tmp_path, monkeypatch, free_gib, lost):
    usage = shutil.disk_usage(tmp_path)._replace(free=int(free_gib * 2**30))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(database_module, "MOST_UNUSED_BYTES", 1 << 20)
    filled(path := tmp_path / "agent.db", 200, 200_000)
    with closing(Database(path)) as database:
        stored, dropped = drain(database, Outbox(database, None))
    assert (stored, dropped > 0) == (list(range(dropped, 200)), lost)
    assert (path.stat().st_size < 2 << 20, path.stat().st_mode & 0o777) == (True, 0o600)


@pytest.mark.parametrize("where", ["filerow", "outbox_order", "a middle page", "the last page", "the file's end"])
def test_what_can_be_read_of_a_damaged_file_is_sent_and_the_rest_is_counted(tmp_path, where):
    filled(path := tmp_path / "agent.db", 50, 900)
    with closing(sqlite3.connect(path)) as database:
        roots = dict(database.execute("SELECT name, rootpage FROM sqlite_master"))
    content = bytearray(path.read_bytes())
    marks = {"a middle page": b'"n":25,', "the last page": b'"n":49,', "the file's end": b'"n":49,'}
    start = PAGE * (content.rindex(marks[where]) // PAGE if where in marks else roots[where] - 1)
    on_page = content[start : start + PAGE].count(b'"n":')
    content[start : start + PAGE] = b"" if where == "the file's end" else bytes(PAGE)
    path.write_bytes(content)
    with closing(Database(path)) as database:
        assert not database.in_memory
        stored, dropped = drain(database, Outbox(database, None))
    assert (len(set(stored)), dropped, on_page > 0) == (50 - on_page, on_page, where in marks)
    assert (tmp_path / "damaged-agent.db").read_bytes() == content


def test_a_record_that_is_damaged_inside_holds_up_no_other(tmp_path):
    filled(path := tmp_path / "agent.db", 3, 10)
    path.write_bytes(path.read_bytes().replace(b'"n":1,', b"\xff\0\0\xff\0\0"))
    with closing(Database(path)) as database:
        assert drain(database, Outbox(database, None)) == ([0, 2], 1)


@pytest.mark.parametrize("mended", [True, False])
def test_a_disk_that_cannot_be_written_loses_no_record_and_fills_no_memory(tmp_path, monkeypatch, mended):
    monkeypatch.setattr(database_module, "COPIED_AT_ONCE_BYTES", 10_000)
    monkeypatch.setattr(database_module, "LEAST_FREE_BYTES", 0 if mended else float("inf"))
    with closing(Database(tmp_path / "agent.db")) as database:
        outbox = Outbox(database, None)
        for number in range(100):
            if number == 90:
                database._connection.execute("PRAGMA query_only=ON")
            outbox.append("result", {"n": number, "text": "x" * 1000})
        assert database.in_memory
        assert database._connection.execute("SELECT count(*) FROM outboxrow").fetchone() == (20,)
        stored, dropped = drain(database, outbox)
        assert (sorted(stored), dropped, database.in_memory) == (list(range(100)), 0, not mended)
