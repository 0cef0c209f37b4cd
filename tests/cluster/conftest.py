import pytest

from tests.support.services import Postgres


@pytest.fixture
def postgres():
    with Postgres() as running:
        yield running
