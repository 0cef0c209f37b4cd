"""An update is stopped at each of its steps, and something is killed there."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import psutil
import pytest

from tests.support import models
from tests.support.fleet import Fleet, wait_for
from tests.support.invariants import Application, Books, Versions
from tests.support.mishaps import Shim, kill_runtime
from tests.support.valve import Valve

STEPS = {
    "document, before its rename": ("rename\t*/desired.signed\t*", 1),
    "download": ("sync\t*.part\t", 1),
    "download, before it is indexed": ("renamed\t*/files/*", 1),
    "build": ("open\t*/work/current/plan/*", 1),
    "build, before its record": ("renamed\t*/plans/*", 1),
    "build, before it is indexed": ("renamed\t*/engines/*", 1),
    "check": ("open\t*/work/current/answers\t", 1),
    "check, before its verdict": ("rename\t*/engines/*", 2),
    "activate, after the stable path": ("renamed\t*/current/*", 1),
    "activate": ("rename\t*/active.json\t*", 1),
    "activate, before the swap": ("renamed\t*/active.json\t*", 1),
    "evict": ("unlink\t*/engines/*.json\t", 1),
    "report": ("sync\t*/agent.db-wal\t", 12),
}
MAIN_STEPS = [step for step in STEPS if "," not in step]


def walk(site, device, steps, harm, may_interrupt=False):
    shim, versions, books = Shim(device, site.folder), Versions(site), Books(site.fleet)
    device.configure(cache_limit_mb=0)
    with Valve(site.fleet.mqtt_port) as valve:
        valve.route(device)
        device.start()
        for _ in range(2):
            site.roll_out(versions.push())
        with Application(device, site.name, versions) as application:
            for step in steps:
                reference = versions.push()
                shim.stop_at(*STEPS[step])
                rollout, stopped = site.assign(reference), shim.stopped(step)
                with application.excused() if may_interrupt else nullcontext():
                    harm(valve, books)
                    with suppress(psutil.NoSuchProcess):
                        stopped.resume()
                application.await_answer()
                assert application.version >= versions.latest - 1, step
                valve.down = False
                assert site.reach(rollout, "succeeded", "rolled_back", "failed")["state"] == "succeeded", step
                wait_for(lambda: application.version == versions.latest, step)
                wait_for(lambda: len(list(device.state.glob("plans/*"))) == 2, "eviction")
            valve.down = True
            valve.cut()
            wait_for(lambda: books.look(device), "a record that waits to be sent")
            with application.excused() if may_interrupt else nullcontext():
                harm(valve, books)
            valve.down = False
        books.check()


@pytest.mark.timeout(900)
def test_the_agent(own_site):
    device = own_site.enrolled_device()

    def harm(_, books):
        device.kill()
        books.look(device)
        device.launch()

    walk(own_site, device, STEPS, harm)


@pytest.mark.timeout(900)
def test_the_power_with_the_link_down_until_it_answers_again(own_site, carded, disk):
    def harm(valve, books):
        valve.down = True
        disk.lose_power(lambda: (carded.kill(), kill_runtime(carded)))
        books.look(carded)
        carded.launch()

    carded.configure(cache_limit_mb=0)
    os.sync()
    walk(own_site, carded, STEPS, harm, may_interrupt=True)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("victim", ["runtime", "server", "broker"])
def test_the_rest(own_site, victim):
    fleet, device = own_site.fleet, own_site.enrolled_device(probation_s=0)
    harms = {
        "runtime": lambda *_: kill_runtime(device),
        "server": lambda *_: (fleet.kill(), fleet.start()),
        "broker": lambda *_: wait_for(fleet.broker).kill(),
    }
    walk(own_site, device, MAIN_STEPS, harms[victim], may_interrupt=victim == "runtime")


def test_the_server_between_storing_and_acknowledging_and_in_mid_push(tmp_path):
    fleet = Fleet(tmp_path)
    shim = Shim(fleet, tmp_path)
    with fleet, fleet.site(tmp_path) as site:
        device, books = site.device(), Books(fleet)
        for nth in (1, 2):
            shim.stop_at("sync\t*/server.db-wal\t", nth)
            shim.stopped("a commit")
            wait_for(device.unsent)
            books.look(device)
            fleet.kill()
            fleet.start()
        shim.stop_at("renamed\t*/server/files/*")
        with ThreadPoolExecutor() as pool:
            pushing = pool.submit(site.push, model := models.scaler(tmp_path))
            shim.stopped("the first file to be kept")
            fleet.kill()
            assert "Cannot reach the server" in str(pushing.exception())
        fleet.start()
        assert fleet.get("models") == []
        site.deploy(model)
        books.check()
