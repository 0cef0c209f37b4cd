from contextlib import closing
from datetime import timedelta

import pytest
from sqlmodel import func, select

from jetfleet_protocol.messages import Record, Records
from jetfleet_server.app import housekeeping
from jetfleet_server.dashboard.charts import charts
from jetfleet_server.health import history
from jetfleet_server.results import writer
from jetfleet_server.store.database import Database
from jetfleet_server.store.tables import SCHEMA
from jetfleet_server.store.tables.base import Fleet, now
from jetfleet_server.store.tables.devices import Device


@pytest.fixture
def server(tmp_path, monkeypatch):
    class Server:
        time = now().replace(hour=0, minute=0, second=1)

        def day(self, number, hours=range(24)):
            """Two samples an hour, from an agent that starts afresh each day."""
            self.time += timedelta(days=1)
            made = [
                Record(sequence=n + 1, kind=kind, at=hour * 3600 + half * 1800, body={"cpu_percent": 10 + 20 * half})
                for n, (hour, half, kind) in enumerate(
                    (h, x, k) for h in hours for x in (0, 1) for k in ("telemetry", "result")
                )
            ]
            with database.write() as session:
                keeper = writer.RecordWriter(session, ["d"])
                keeper.take("d", Records(stream=f"s{number}", sent_at=86400, records=made))
                keeper.store({})
            housekeeping.tidy(database, keep_days=5)

        def rows(self):
            with database.read() as session:
                return sum(
                    session.exec(select(func.count()).select_from(table)).one() for table in SCHEMA.sorted_tables
                )

        def history(self, hours):
            with database.read() as session:
                return history.history(session, "d", hours)

    with closing(Database(tmp_path / "db")) as database:
        with database.write() as session:
            session.add_all([Fleet(telemetry_interval_s=1800), Device(id="d", labels={}, certificate="")])
        running = Server()
        for module in (writer, history, housekeeping):
            monkeypatch.setattr(module, "now", lambda: running.time)
        yield running


def test_the_database_stops_growing_and_hours_keep_the_mean_and_extremes(server):
    sizes = [(server.day(number), server.rows())[1] for number in range(12)]
    assert sizes[3] < sizes[7] == sizes[11]
    oldest = server.history(96).series["cpu_percent"][0]
    assert (oldest.low, oldest.mean, oldest.high) == (10, 20, 30)


def test_a_chart_has_a_gap_where_there_was_no_sample(server):
    server.day(1, hours=[*range(8), *range(16, 24)])
    (chart,) = charts(server.history(25))
    assert (chart.title, chart.span, chart.line.count("M")) == ("CPU", "10 to 30", 2)
