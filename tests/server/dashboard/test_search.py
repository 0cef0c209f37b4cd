"""The overview's order, filters and pages, which the database works out."""

from contextlib import ExitStack, closing

import pytest

from jetfleet_server.dashboard.search import PAGE_ROWS, listing
from jetfleet_server.store.database import Database
from jetfleet_server.store.tables.base import now
from jetfleet_server.store.tables.devices import Device
from jetfleet_server.store.tables.health import Alert
from tests.support.services import Postgres

SPARES = [f"spare{number:03d}" for number in range(PAGE_ROWS + 3)]
EVERYONE = ["worst", "gone", "warm", "justleft", "cured", "hushed", *SPARES]


@pytest.fixture(
    scope="module",
    params=["sqlite", pytest.param("postgres", marks=[pytest.mark.slow, pytest.mark.xdist_group("search")])],
)
def database(request, tmp_path_factory):
    with ExitStack() as stack:
        if request.param == "postgres":
            place = stack.enter_context(Postgres()).new_database()
        else:
            place = tmp_path_factory.mktemp("listing") / "server.db"
        database = stack.enter_context(closing(Database(place)))
        with database.write() as writing:
            for name in [*reversed(EVERYONE), "stolen"]:
                labels = {"site": "Oslo" if name.startswith("w") else "Lima"}
                away, revoked_at = name in ("gone", "justleft", "stolen"), now() if name == "stolen" else None
                writing.add(
                    Device(
                        id=name, labels=labels, certificate="", session=None if away else "on", revoked_at=revoked_at
                    )
                )
            writing.flush()
            for device, kind, state in (
                ("worst", "hot", {}),
                ("worst", "not_serving", {}),
                ("gone", "offline", {}),
                ("warm", "hot", {}),
                ("cured", "not_serving", {"cleared_at": now()}),
                ("hushed", "hot", {"silenced": True}),
                ("stolen", "not_serving", {}),
            ):
                writing.add(Alert(device_id=device, kind=kind, subject="", message="", **state))
        yield database


@pytest.mark.parametrize(
    ("query", "show", "expected"),
    [
        ("", "", EVERYONE),
        ("", "troubled", ["worst", "gone", "warm"]),
        ("", "healthy", ["cured", "hushed", *SPARES]),
        ("", "online", ["worst", "warm", "cured", "hushed", *SPARES]),
        ("", "away", ["gone", "justleft"]),
        ("", "hot", ["worst", "warm"]),
        ("", "no such kind", []),
        ("site=Oslo", "", ["worst", "warm"]),
        ("site=Oslo", "not_serving", ["worst"]),
        ("lima SPARE", "", SPARES),
        ("stolen", "", []),
    ],
)
def test_the_pages_together_list_each_wanted_device_once_and_the_worst_first(database, query, show, expected):
    first = listing(database, query, show, 1)
    pages = [listing(database, query, show, at) for at in range(1, first.pages + 1)]
    assert [device.id for page in pages for device in page.devices] == expected
    assert (first.found, len(first.devices)) == (len(expected), min(len(expected), PAGE_ROWS))
    assert listing(database, query, show, 10**30) == pages[-1]
