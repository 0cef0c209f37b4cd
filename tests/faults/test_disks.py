"""Torn files, and disks that are full or read-only."""

import re
from pathlib import Path

import pytest

from tests.support import models
from tests.support.faults import Shim
from tests.support.fleet import Fleet, run, wait_for
from tests.support.invariants import Application, Camera, ResultCounts, Versions
from tests.support.models import X

DAMAGE = {
    "emptied": lambda content: b"",
    "cut": lambda content: content[: len(content) // 2],
    "zeroed in the middle": lambda content: content[:20] + bytes(len(content[20:-4])) + content[20:][-4:],
}


def findings(device):
    return {finding["code"] for finding in device.view()["findings"]}


def test_every_file_is_synced_before_its_rename_and_its_folder_after(site):
    device = site.enrolled_device()
    shim = Shim(device, site.folder, trace=True)
    device.start()
    site.deploy(models.scaler(site.folder))
    device.stop()
    calls, renamed = [line.split("\t") for line in shim.trace.read_text().splitlines()], set()
    for index, (call, path, source) in enumerate(calls):
        place = (
            call == "renamed"
            and Path(path).is_relative_to(device.state)
            and Path(path).relative_to(device.state).parts[0]
        )
        if place and place not in ("run", "current", "shown"):  # those are made again from active.json
            assert ["sync", source, ""] in calls[:index], path
            assert ["sync", str(Path(path).parent), ""] in calls[index:], path
            renamed.add(place)
    assert renamed >= {"desired.signed", "files", "plans", "engines", "active.json"}
    order = [
        Path(path).relative_to(device.state).parts[0]
        for call, path, _ in calls
        if call == "renamed" and str(device.state) in path
    ]
    assert order.index("plans") < order.index("engines") < order.index("active.json")


@pytest.mark.timeout(600)
@pytest.mark.parametrize("how", DAMAGE)
def test_the_agent_recovers_by_itself_from_any_torn_file(site, how):
    device, versions = site.device(), Versions(site)
    site.roll_out(versions.push())
    with Application(device, site.name, versions) as application:
        for pattern in (
            "agent.db*",
            "plans/*/*",
            "engines/*",
            "active.json",
            "desired.signed",
            "[fpr]*/* platform.json",
        ):
            built = len(device.events("built"))
            with application.excused():
                device.stop()
                for path in (path for each in pattern.split() for path in device.state.glob(each) if path.is_file()):
                    path.write_bytes(DAMAGE[how](path.read_bytes()))
                device.start()
            wait_for(
                lambda: device.model(site.name).get("state") == "serving" and not device.update(site.name), pattern
            )
            if pattern in ("agent.db*", "desired.signed"):
                assert len(device.events("built")) == built, "the cache is found again from its files"
        site.deploy(models.scaler(site.folder), "--max-batch", 2, name=f"{site.name}-again")
    assert (device.state / "damaged-agent.db").exists() == (how != "emptied")


def test_a_database_that_is_damaged_while_in_use_is_set_aside(site):
    device, versions = site.device(results_flush_s=0.5), Versions(site)
    site.roll_out(versions.push())
    with Application(device, site.name, versions):
        for part in device.state.glob("agent.db*"):
            with part.open("r+b") as file:
                file.write(b"\xff" * part.stat().st_size)
        wait_for((device.state / "damaged-agent.db").exists)
        site.roll_out(versions.push())
    wait_for(lambda: "device_fault" in [alert["kind"] for alert in site.fleet.json("alerts", *site.select)])
    assert "agent.db was damaged" in device.cli("status").stdout
    assert [event["version"] for event in device.events("built")][-1:] == [2]


def test_on_a_full_disk_the_agent_stays_reachable_checks_space_first_and_can_roll_back(own_site, carded, disk):
    site, fleet, versions = own_site, own_site.fleet, Versions(own_site)
    carded.start()
    site.roll_out(versions.push())
    site.roll_out(versions.push())
    with Application(carded, site.name, versions) as application:
        disk.fill()
        wait_for(lambda: "disk_full" in findings(carded))
        fleet.cli("rollout", "rollback", 2, "--wait")
        assert site.serving() == [1]
        wait_for(lambda: disk.fill() or "volatile" in findings(carded), "the reserve to be eaten too")
        sampled = carded.view()["telemetry"]["time"]
        wait_for(lambda: carded.view()["telemetry"]["time"] > sampled, "a sample from memory")
        carded.kill()
        carded.start()
        disk.empty()
        disk.fill(leave_mb=30)
        rollout = site.assign(versions.push())
        failure = wait_for(lambda: carded.update(site.name).get("failure"))
        assert re.search(r"MiB are needed, and \d+ MiB are free", failure["cause"])
        assert application.version == 1
        disk.empty()
        site.reach(rollout, "succeeded")
    wait_for(lambda: "volatile" not in findings(carded))
    ResultCounts(fleet).check()


def test_a_folder_job_stops_cleanly_on_a_full_disk_and_repeats_no_file(own_site, carded, disk):
    camera = Camera(own_site)
    carded.start()
    own_site.roll_out(Versions(own_site).push())
    with camera:
        wait_for(lambda: own_site.fleet.get("results", type="inference"))
        wait_for(lambda: disk.fill() or "can be stored" in str(carded.view()["jobs"]), "the job to wait")
        carded.stop()
        assert carded.runtime_processes("serve") == []
        disk.empty()
        carded.start()
        camera.check()


def test_a_read_only_disk_is_named_at_start_up_and_the_cached_engine_serves_on(own_site, carded, disk):
    site, versions = own_site, Versions(own_site)
    carded.start()
    site.roll_out(versions.push())
    with Application(carded, site.name, versions) as application:
        disk.set_read_only(True)
        try:
            wait_for(lambda: "unwritable" in findings(carded))
            with application.excused():
                carded.stop()
                carded.start()
            assert "unwritable" in findings(carded)
            assert "not writable" in carded.cli("doctor", status=1).stdout
            rollout = site.assign(versions.push())
            wait_for(lambda: "device_fault" in [alert["kind"] for alert in site.fleet.get("alerts")])
            assert site.serving() == [1]
        finally:
            disk.set_read_only(False)
        site.reach(rollout, "succeeded")
    assert len(carded.events("built")) == 2


def test_a_server_whose_disk_is_full_says_so_and_loses_nothing(tmp_path, disk):
    fleet = Fleet(tmp_path, disk.path / "server")
    with fleet, fleet.site(tmp_path) as site:
        device, versions, counts = site.device(), Versions(site), ResultCounts(fleet)
        site.roll_out(versions.push())
        reference = versions.push()
        disk.fill()
        try:
            wait_for(lambda: "cannot be written" in fleet.log and device.unsent() > 2)
            assert "The server's storage fails" in fleet.cli("rollout", "start", reference, status=1).stderr
            assert device.id in fleet.cli("device", "list").stdout
            assert device.infer(site.name, X).version == 1
            fleet.broker().kill()
            wait_for(lambda: device.log.count("Connected") > 1, "the broker to start without writing")
            counts.look(device)
        finally:
            disk.empty()
        site.roll_out(reference)
        counts.check()


def test_a_server_whose_disk_is_read_only_acknowledges_nothing_and_names_it_at_start(tmp_path, disk):
    fleet = Fleet(tmp_path, disk.path / "server")
    with fleet, fleet.site(tmp_path) as site:
        device, versions, counts = site.device(), Versions(site), ResultCounts(fleet)
        site.roll_out(versions.push())
        disk.set_read_only(True)
        try:
            wait_for(lambda: device.unsent() > 3)
            counts.look(device)
            fleet.kill()
            assert str(fleet.home) in run("jetfleet_server", "server", "run", "--dir", fleet.home, status=1).stderr
            assert device.infer(site.name, X).version == 1
        finally:
            disk.set_read_only(False)
        fleet.start()
        site.roll_out(versions.push())
        counts.check()
