"""Alerts on drift and on cameras, over simulated weeks."""

import pytest

from jetfleet_protocol.telemetry import Telemetry
from jetfleet_server.health.rules.conditions import Observed, examine
from jetfleet_server.health.rules.kinds import DEFAULTS
from jetfleet_server.results.baselines import after_summary
from jetfleet_server.schemas.vitals import Vitals
from jetfleet_server.store.database import Database
from jetfleet_server.store.tables.devices import Device
from tests.support.weeks import FAULTS, SITES, START, alerts


@pytest.mark.parametrize("site", SITES)
def test_nights_and_weekends_raise_nothing_once_a_week_has_been_seen(site):
    fired = list(alerts(site, 0, 22))
    assert [kind for _, kind in fired] == ["camera_black"] * (site == "shop")  # on its first Sunday
    assert all(day < 7 for day, _ in fired)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_noticed_within_a_day(fault):
    day, kind = next(each for each in alerts("street", 1, 11, fault, from_day=9) if each[0] >= 9)
    assert (day < 10, kind) == (True, f"camera_{fault}" if fault in ("black", "frozen") else "drift")


def test_a_camera_that_is_black_from_the_start_is_noticed_after_three_days():
    ((day, kind),) = alerts("factory", 2, 12, "black")
    assert (round(day), kind) == (3, "camera_black")


def test_summaries_reach_the_alert_through_the_stored_baseline(tmp_path):
    database, vitals, found = Database(tmp_path / "server.db"), Vitals(), []
    with database.write() as session:
        session.add(Device(id="d", labels={}, certificate=""))
        for hour in range(8 * 24):
            body = {
                "model": "m",
                "version": 1,
                "decoded": 100,
                "classes": {"a": 90},
                "mean_score": 0.5 if hour >= 180 else 0.8,
            }
            vitals = after_summary(session, "d", vitals, body, at := START + 3600 * hour).model_copy(update={"at": at})
            found.append(examine(Observed(True, sample=Telemetry(), vitals=vitals), DEFAULTS, set(), at).found)
        assert after_summary(session, "d", vitals, {"decoded": "many"}, at) == vitals
    database.close()
    assert not any(found[:183])
    assert list(found[183].values()) == ["m: Its mean score is 0.50, and usually 0.80 to 0.80 at this time."]
