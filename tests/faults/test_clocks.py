import time
from datetime import datetime

from tests.support.faults import Shim
from tests.support.fleet import Fleet, wait_for
from tests.support.invariants import Application, Versions

YEAR = 365 * 86400


def sampled_at(device):
    return datetime.fromisoformat(device.view()["telemetry"].get("time", "2000-01-01T00:00:00+00:00")).timestamp()


def test_a_device_born_in_1970_gets_online_and_goes_on_through_jumps_both_ways(site):
    device, versions = site.enrolled_device(), Versions(site)
    shim = Shim(device, site.folder)
    shim.set_clock(100)
    device.start()
    site.roll_out(versions.push())
    assert "wrong_clock" in [finding["code"] for finding in device.view()["findings"]]
    with Application(device, site.name, versions):
        for clock in (time.time(), time.time() + 70 * YEAR, 100, time.time() - 3600):
            shim.set_clock(clock)
            jumped = time.time()
            wait_for(lambda jumped=jumped: jumped + 2 < sampled_at(device) < time.time() + 1, "samples, rightly dated")
            site.roll_out(versions.push())


def test_a_jump_of_the_servers_clock_is_held_against_no_rollout(tmp_path):
    fleet = Fleet(tmp_path)
    shim = Shim(fleet, tmp_path)
    with fleet, fleet.site(tmp_path) as site:
        site.device()
        rollout = site.assign(Versions(site).push(), soak_s=3600, deadline_s=7200)
        wait_for(lambda: fleet.get(f"rollouts/{rollout}")["counts"] == {"soaking": 1})
        for hours in (20, -20):
            shim.set_clock(time.time() + hours * 3600)
            jumped = time.time() + hours * 3600
            wait_for(lambda jumped=jumped: 3 < sampled_at(site.devices[0]) - jumped < 3600)
            assert [fleet.get(f"rollouts/{rollout}")[key] for key in ("state", "counts")] == ["running", {"soaking": 1}]
        fleet.cli("alerts", "set", "offline", "--after", "1s")
        site.devices[0].stop()
        wait_for(lambda: fleet.get("alerts"), "scheduled work to go on")
