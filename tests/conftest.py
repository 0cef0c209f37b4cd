import pytest
from hypothesis import settings

from tests.support.fleet import Daemon, Fleet
from tests.support.machines import with_bundle
from tests.support.services import Postgres

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")
Daemon.may_fork = True


@pytest.fixture
def fleet(tmp_path):
    """A running server and broker for one test."""
    with Fleet(tmp_path) as running:
        yield running


@pytest.fixture(scope="session")
def shared_fleet(tmp_path_factory):
    """For tests that keep to devices and models of their own, and leave the server alone."""
    with Fleet(tmp_path_factory.mktemp("fleet")) as running:
        yield running


@pytest.fixture
def site(shared_fleet, tmp_path):
    """One test's corner of the shared fleet. Its devices are stopped afterwards."""
    with shared_fleet.site(tmp_path) as corner:
        yield corner


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    return with_bundle(tmp_path_factory.mktemp("shared"))


@pytest.fixture
def own_site(fleet, tmp_path):
    """On a server that the test may harm."""
    with fleet.site(tmp_path) as site:
        yield site


@pytest.fixture
def postgres():
    with Postgres() as running:
        yield running
