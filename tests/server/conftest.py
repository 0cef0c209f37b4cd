import shutil
from contextlib import closing

import pytest

from jetfleet_server.app.initialise import initialise
from jetfleet_server.core.config import Config
from jetfleet_server.core.home import Home
from jetfleet_server.store.database import Database
from tests.support.simulated_fleet import SimulatedFleet


@pytest.fixture(scope="session")
def new_server(tmp_path_factory):
    initialise(home := Home(tmp_path_factory.mktemp("new") / "server"), Config(hosts=["a"]))
    return home.root


@pytest.fixture
def fleet(new_server, tmp_path, monkeypatch):
    """The simulated devices a, b and c, which serve version 1."""
    home = Home(shutil.copytree(new_server, tmp_path / "server"))
    with closing(Database(home.database)) as database:
        simulated = SimulatedFleet(home, database, monkeypatch)
        for name in "abc":
            simulated.enrol(name)
        simulated.roll_out(1, soak_s=2)
        assert (simulated.state(1), simulated.serving) == ("succeeded", [1, 1, 1])
        yield simulated
