from datetime import datetime, timezone

import pytest

from jetfleet_protocol.jobs import JobStatus
from jetfleet_protocol.messages import Report
from jetfleet_protocol.status import Failure, Finding, ModelStatus, Update
from jetfleet_protocol.telemetry import Load, Telemetry
from jetfleet_server.devices.rules.selectors import parse
from jetfleet_server.health.rules.conditions import Observed, Wanted, examine
from jetfleet_server.health.rules.kinds import DEFAULTS, KINDS, Rule, limits_for
from jetfleet_server.health.rules.notices import grouped, headline, is_due
from jetfleet_server.health.rules.timing import changes
from jetfleet_server.schemas.health import AlertView
from jetfleet_server.schemas.vitals import Vitals
from tests.support.values import platform

SERVING = ModelStatus(version=1, digest="one", state="serving", engine="plan")
FAILED = Update(version=2, state="failed", failure=Failure(kind="check_failed", cause="Wrong.", remedy=""))


def report(**changes):
    return Report(
        **{"agent_version": "", "capabilities": (), "platform": platform(), "models": {"m": SERVING}} | changes
    )


class Watched:
    """One device, examined every 300 s."""

    def __init__(self, limits=DEFAULTS):
        self.limits, self.now, self.vitals, self.firing, self.waiting = limits, 1e9, Vitals(), set(), {}

    def step(self, times=1, seconds=300, load=None, observed=None, **sensors):
        for _ in range(times):
            self.now += seconds
            sample = Telemetry(models={"m": Load(**{"engine": "e"} | load)} if load else {}, **sensors)
            self.vitals = self.vitals.after(sample, self.now)
            device = Observed(
                **{"online": True, "report": report(), "sample": sample} | (observed or {}), vitals=self.vitals
            )
            verdict = examine(device, self.limits, self.firing, self.now)
            fire, clear, self.waiting = changes(verdict, self.firing, self.waiting, self.limits, seconds)
            self.firing = self.firing.union(fire).difference(clear)
        return sorted(key.kind for key in self.firing)


HEALTHY = {"temperatures_c": {"gpu": 50}, "throttled": False, "disk_free_mb": 9000, "memory_available_mb": 900}
TROUBLES = {
    "offline": {"observed": {"online": False}},
    "hot": {"temperatures_c": {"gpu": 50, "cpu": 85}},
    "throttled": {"throttled": True},
    "disk_low": {"disk_free_mb": 0},
    "memory_low": {"memory_available_mb": 150},
    "runtime_broken": {"observed": {"report": report(platform=platform(usable=False))}},
    "device_fault": {
        "observed": {"report": report(findings=[Finding(code="unwritable", severity="error", cause="", remedy="")])}
    },
    "update_failed": {"observed": {"undone": {"m": FAILED}}},
    "not_serving": {"observed": {"report": report(models={"m": SERVING.model_copy(update={"state": "rebuilding"})})}},
    "wrong_version": {"observed": {"assigned": {"m": Wanted(2, "two")}}},
    "job_failing": {"observed": {"report": report(jobs={"door": JobStatus(state="failing")})}},
    "error_rate": {"load": {"requests": 100, "errors": 30, "p50_ms": 10}},
    "latency_drift": {"load": {"requests": 100, "p50_ms": 16}},
}


@pytest.mark.parametrize("kind", TROUBLES)
def test_each_trouble_fires_its_own_alert_after_its_time_and_clears(kind):
    device, healthy = Watched(), HEALTHY | {"load": {"requests": 100, "p50_ms": 10}}
    assert device.step(5, **healthy) == []
    assert device.step(int(KINDS[kind].after_s // 60), 60, **healthy | TROUBLES[kind]) == []
    assert device.step(1, 60, **healthy | TROUBLES[kind]) == [kind]
    assert device.step(4, **healthy) == []


def test_boots_and_drops_count_for_an_hour_even_offline():
    device = Watched(limits_for({}, [Rule("offline", [], None, None, True)]))
    assert [device.step(boot=boot, uptime_s=30) for boot in "aabc"] == [[], [], [], ["reboot_loop"]]
    gone = {"online": False, "dropped_at": device.now}
    assert device.step(observed=gone) == ["reboot_loop", "results_dropped"]
    assert device.step(12, observed=gone) == []


def test_a_figure_near_its_threshold_does_not_flap_and_no_news_clears_nothing():
    device = Watched()
    assert [bool(device.step(temperatures_c={"gpu": c})) for c in (84, 85, 84, 81, 79, 84, 90)] == [0, 1, 1, 1, 0, 0, 1]
    assert device.step(3) == ["hot"]
    assert device.step(3, observed={"sample": None}) == ["hot"]
    assert device.step(3, observed={"online": False}, temperatures_c={"gpu": 20}) == ["hot", "offline"]


def test_short_outages_never_fire():
    device = Watched()
    assert not any(device.step(4, 60, observed={"online": False}) + device.step(5, 60) for _ in range(5))


def test_a_moments_respite_or_a_dropped_link_does_not_hide_a_crash_loop():
    device, down = Watched(), TROUBLES["not_serving"]
    for _ in range(12):
        fired = device.step(30, 1, **down) + device.step(1, 1) + device.step(1, 1, observed={"online": False})
    assert set(fired) == {"not_serving"}


def test_latency_is_held_against_the_same_engine_without_builds_or_thin_traffic():
    device = Watched()
    device.step(4, load={"requests": 100, "p50_ms": 10})
    assert device.step(9, load={"requests": 100, "p50_ms": 50}, building=True) == []
    device.step(load={"requests": 100, "p50_ms": 50})
    assert device.step(9, load={"requests": 3, "p50_ms": 50}) == []
    assert device.step(9, load={"requests": 100, "p50_ms": 50, "engine": "another"}) == []
    assert device.step(3, load={"requests": 2, "errors": 0}) + device.step(load={"requests": 2, "errors": 2}) == []


def test_a_failed_update_is_one_alert_not_two():
    failed = report(models={"m": SERVING.model_copy(update={"update": FAILED})})
    assert Watched().step(20, observed={"report": failed, "assigned": {"m": Wanted(2, "two")}}) == ["update_failed"]


def test_a_selector_beats_a_later_rule_for_all_and_leaves_the_rest_of_it():
    rules = [Rule("hot", parse("site=austin"), 95, None, False), Rule("hot", [], 70, 60, True)]
    assert [limits_for({"site": site}, rules)["hot"] for site in ("austin", "oslo")] == [
        (95, 60, False),
        (70, 60, True),
    ]


def test_a_dark_site_is_one_notice_that_names_it_and_mentions_nobody():
    labels = {f"d{n:03}": {"site": "lagos" if n < 300 else "oslo", "owner": "us"} for n in range(1000)}
    common = {"id": 1, "kind": "offline", "subject": "", "title": "Offline", "severity": "error", "remedy": ""}
    alerts = [
        AlertView(device=d, message="<!channel>", fired_at=datetime.now(timezone.utc), **common)
        for d in list(labels)[:301]
    ]
    (group,) = grouped(alerts, labels)
    text = headline(group, False, "https://fleet/alerts")
    assert "301 devices" in text
    assert "300 of the 300 with site=lagos: d000, d001, d002, d003, d004 and 296 more" in text
    assert "&lt;!channel&gt;" in text
    assert [is_due(times, 60, 400) for times in ([330, 350], [300, 340], [100, 399])] == [False, True, True]
