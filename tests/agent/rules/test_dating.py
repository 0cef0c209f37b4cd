"""Samples that were taken offline, under clocks that were wrong."""

from contextlib import closing

import pytest

from jetfleet_agent.state import outbox as module
from jetfleet_agent.state.database import Database
from jetfleet_agent.state.outbox import Outbox

T, HOUR = 1_800_000_000, 3600


class Board:
    def __init__(self, database, monkeypatch):
        self.database, self.true_time, self.boots = database, T, 0
        monkeypatch.setattr(module.time, "time", lambda: self.true_time + self.error_s)
        monkeypatch.setattr(module, "_uptime", lambda: self.true_time - self.booted)
        monkeypatch.setattr(module, "boot_id", lambda: str(self.boots))

    def boot(self, off_s=0, error_s=0):
        self.true_time += off_s
        self.booted, self.boots = self.true_time, self.boots + 1
        self.error_s = -self.true_time if error_s == 1970 else error_s
        self.outbox = Outbox(self.database, 1 << 20)

    def sample_after(self, seconds):
        self.true_time += seconds
        self.outbox.append("telemetry", {"true": self.true_time})

    def errors_on_arrival(self):
        self.outbox.set_time(self.true_time)
        errors = []
        while batch := self.outbox.oldest():
            errors += [round(self.true_time - (batch.sent_at - r.at) - r.body["true"]) for r in batch.records]
            self.outbox.acknowledge(batch.stream, batch.records[-1].sequence)
        return errors


@pytest.fixture
def board(tmp_path, monkeypatch):
    with closing(Database(tmp_path / "db")) as database:
        yield Board(database, monkeypatch)


@pytest.mark.parametrize(
    ("first", "second", "heard_the_server", "errors"),
    [
        (0, 1970, False, [0, 0, 0]),
        (-HOUR, -HOUR, False, [0, 0, 0]),
        (10**9, 10**9, False, [0, 0, 0]),
        (1970, 1970, True, [0, 0, 0]),
        (10**9, 0, True, [0, 0, 0]),
        (1970, 0, False, [HOUR, HOUR, 0]),  # nothing can tell how long the power was off
    ],
)
def test_across_a_power_cut(board, first, second, heard_the_server, errors):
    board.boot(error_s=first)
    board.sample_after(100)
    if heard_the_server:
        board.outbox.set_time(board.true_time)
    board.sample_after(300)
    board.boot(off_s=HOUR, error_s=second)
    board.sample_after(50)
    assert board.outbox.oldest() is None
    assert board.errors_on_arrival() == errors


def test_a_clock_that_is_set_late_in_a_boot_dates_the_whole_boot(board):
    board.boot(error_s=1970)
    board.sample_after(10)
    board.error_s = 0
    board.sample_after(300)
    board.boot(off_s=HOUR, error_s=1970)
    board.sample_after(10)
    board.error_s = 10**9
    board.sample_after(10)
    assert board.errors_on_arrival() == [0, 0, 0, 0]
