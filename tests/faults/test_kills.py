"""An update is stopped at each of its steps, and something is killed there."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import psutil
import pytest

from tests.support import models
from tests.support.faults import Shim, kill_runtime
from tests.support.fleet import Fleet, wait_for
from tests.support.invariants import Application, ResultCounts, Versions
from tests.support.pairs import Pair
from tests.support.proxy import Proxy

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
    shim, versions, counts = Shim(device, site.folder), Versions(site), ResultCounts(site.fleet)
    device.configure(cache_limit_mb=0)
    with Proxy(site.fleet.mqtt_port) as proxy:
        proxy.route(device)
        device.start()
        for _ in range(2):
            site.roll_out(versions.push())
        with Application(device, site.name, versions) as application:
            for step in steps:
                reference = versions.push()
                shim.stop_at(*STEPS[step])
                rollout, stopped = site.assign(reference), shim.stopped(step)
                with application.excused() if may_interrupt else nullcontext():
                    harm(proxy, counts)
                    with suppress(psutil.NoSuchProcess):
                        stopped.resume()
                application.await_answer()
                assert application.version >= versions.latest - 1, step
                proxy.down = False
                assert site.reach(rollout, "succeeded", "rolled_back", "failed")["state"] == "succeeded", step
                wait_for(lambda: application.version == versions.latest, step)
                wait_for(lambda: len(list(device.state.glob("plans/*"))) == 2, "eviction")
            proxy.down = True
            proxy.cut()
            wait_for(lambda: counts.look(device), "a record that waits to be sent")
            with application.excused() if may_interrupt else nullcontext():
                harm(proxy, counts)
            proxy.down = False
        counts.check()


@pytest.mark.timeout(900)
def test_the_agent(own_site):
    device = own_site.enrolled_device()

    def harm(_, counts):
        device.kill()
        counts.look(device)
        device.launch()

    walk(own_site, device, STEPS, harm)


@pytest.mark.timeout(900)
def test_the_power_with_the_link_down_until_it_answers_again(own_site, carded, disk):
    def harm(proxy, counts):
        proxy.down = True
        disk.lose_power(lambda: (carded.kill(), kill_runtime(carded)))
        counts.look(carded)
        carded.launch()

    carded.configure(cache_limit_mb=0)
    os.sync()
    walk(own_site, carded, STEPS, harm, may_interrupt=True)


def test_the_power_while_two_models_switch_together(own_site, carded, disk):
    shim, pair = Shim(carded, own_site.folder), Pair(own_site)
    os.sync()
    with Proxy(own_site.fleet.mqtt_port) as proxy:
        proxy.route(carded)
        carded.start()
        own_site.roll_out(*pair.push())
        for step in ("activate, after the stable path", "activate", "activate, before the swap"):
            references = pair.push()
            shim.stop_at(*STEPS[step])
            rollout = pair.assign(references)
            shim.stopped(step)
            proxy.down = True
            disk.lose_power(lambda: (carded.kill(), kill_runtime(carded)))
            recorded = json.loads((carded.state / "active.json").read_text())["serving"]
            assert len({recorded[name]["version"] for name in pair.names}) == 1, step
            carded.launch()
            proxy.down = False
            own_site.reach(rollout, "succeeded")
            assert [carded.infer(name, models.X).version for name in pair.names] == [pair.latest] * 2


@pytest.mark.long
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
        device, counts = site.device(), ResultCounts(fleet)
        for nth in (1, 2):
            shim.stop_at("sync\t*/server.db-wal\t", nth)
            shim.stopped("a commit")
            wait_for(device.unsent)
            counts.look(device)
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
        counts.check()
