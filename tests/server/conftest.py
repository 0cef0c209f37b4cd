import pytest

from jetfleet_server.store.database import Database
from tests.support.paper_fleet import PaperFleet


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    """a, b and c, serving version 1."""
    paper = PaperFleet(Database(tmp_path / "server.db"), monkeypatch)
    for name in "abc":
        paper.enrol(name)
    paper.roll_out(1, soak_s=2)
    assert (paper.state(1), paper.serving) == ("succeeded", [1, 1, 1])
    yield paper
    paper.database.close()
