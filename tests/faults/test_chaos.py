"""Seeded faults that overlap, on five agents that serve, run a folder job and take rollouts all the while."""

import os
import random
import signal
import time
from collections import Counter
from contextlib import ExitStack

import pytest

from tests.support.faults import Shim, kill_runtime
from tests.support.fleet import wait_for
from tests.support.invariants import Application, Camera, ResultCounts, Versions
from tests.support.proxy import Proxy

FAULTS = int(os.environ.get("JETFLEET_TEST_FAULTS", 24))
SEED = int(os.environ.get("JETFLEET_TEST_SEED", 1))
FAULTS_A_ROLLOUT = 6
LONGEST_OVERLAP = 4


class Chaos:
    """A fault is a generator: it does its harm, yields while other faults begin, and then ends."""

    def __init__(self, site, disk, stack):
        self.site, self.fleet, self.disk, self.dice = site, site.fleet, disk, random.Random(SEED)
        self.versions, self.counts, self.carded = Versions(site), ResultCounts(site.fleet), site.devices[0]
        self.proxies = {device: stack.enter_context(Proxy(self.fleet.mqtt_port)) for device in site.devices}
        self.clocks = {device: Shim(device, site.folder) for device in site.devices}
        self.lasting, self.dealt, self.rollout = {}, Counter(), None
        self.camera = Camera(site)
        for device, proxy in self.proxies.items():
            proxy.route(device)
            device.configure(keepalive_s=5, results_flush_s=0.5, cache_limit_mb=0)
            device.launch()
        wait_for(lambda: self.fleet.get("status")["online"] == len(site.devices))
        site.roll_out(self.versions.push())
        self.applications = {
            device: stack.enter_context(Application(device, site.name, self.versions, 0.05)) for device in site.devices
        }
        stack.enter_context(self.camera)
        stack.callback(self.end_all)

    def deal(self, number, name):
        fault, device = getattr(self, name), self.dice.choice(self.site.devices)
        device = self.carded if name in ("power_cut", "full_disk") else device
        place = PLACES[name] if PLACES[name] in ("server", "disk") else (device.id, PLACES[name])
        self.end(place)
        if name in ("runtime_killed", "power_cut"):
            self.end((device.id, "agent"))
        if name == "power_cut":
            self.end("disk")
        next(under_way := fault(device))
        self.lasting[place], self.dealt[name] = (
            (under_way, number + self.dice.randrange(LONGEST_OVERLAP)),
            self.dealt[name] + 1,
        )
        self.let_them_answer(self.dice.randrange(2, 30))
        for place in [place for place, (_, until) in self.lasting.items() if until <= number]:
            self.end(place)

    def let_them_answer(self, requests):
        goals = {application: application.answers + requests for application in self.applications.values()}
        wait_for(lambda: all(application.answers >= goal for application, goal in goals.items()), "every device")
        assert [violation for application in goals for violation in application.violations] == []

    def end(self, place):
        if place in self.lasting:
            next(self.lasting.pop(place)[0], None)

    def end_all(self):
        for place in list(self.lasting):
            self.end(place)

    def change_the_model(self):
        self.end("server")
        roll = self.dice.random()
        if roll < 0.25 and self.rollout and "rollback" in self.fleet.get(f"rollouts/{self.rollout}")["commands"]:
            self.fleet.http.post(f"rollouts/{self.rollout}/rollback")
        else:
            policy = self.dice.choice([{}, {"waves": ["1", "100%"], "soak_s": 1, "max_slowdown": 1000}])
            self.rollout = self.site.assign(self.versions.push(bad=roll > 0.75), supersede=True, **policy)

    def agent_killed(self, device):
        device.kill()
        self.counts.look(device)
        yield
        device.launch()

    def agent_frozen(self, device):
        device.process.send_signal(signal.SIGSTOP)
        yield
        device.process.send_signal(signal.SIGCONT)

    def runtime_killed(self, device):
        with self.applications[device].excused():
            kill_runtime(device)
        yield

    def power_cut(self, device):
        with self.applications[device].excused():
            self.disk.lose_power(lambda: (device.kill(), kill_runtime(device)))
            self.counts.look(device)
            device.launch()
        yield

    def full_disk(self, _):
        self.disk.fill()
        yield
        self.disk.empty()

    def clock_jump(self, device):
        self.clocks[device].set_clock(self.dice.choice([100, time.time() + 1e9, time.time() - 3600]))
        yield
        self.clocks[device].set_clock()

    def link_reset(self, device):
        self.proxies[device].cut()
        yield

    def link_half_open(self, device):
        self.proxies[device].go_deaf()
        yield

    def link_down(self, device):
        self.proxies[device].down = True
        self.proxies[device].cut()
        yield
        self.proxies[device].down = False

    def link_thin(self, device):
        vars(self.proxies[device]).update(bits_per_s=1e5, delay_s=0.6)
        yield
        vars(self.proxies[device]).update(bits_per_s=float("inf"), delay_s=0)

    def server_killed(self, _):
        self.fleet.kill()
        yield
        self.fleet.start()

    def broker_killed(self, _):
        wait_for(self.fleet.broker).kill()
        yield


# One fault at a time in each place.
PLACES = {
    **dict.fromkeys(("agent_killed", "agent_frozen", "runtime_killed", "power_cut"), "agent"),
    **dict.fromkeys(("link_reset", "link_half_open", "link_down", "link_thin"), "link"),
    **dict.fromkeys(("server_killed", "broker_killed"), "server"),
    "clock_jump": "clock",
    "full_disk": "disk",
}


@pytest.mark.long
@pytest.mark.timeout(600 + 20 * FAULTS)
def test_every_invariant_holds_and_the_fleet_converges(own_site, carded, disk):
    for _ in range(4):
        own_site.enrolled_device()
    os.sync()
    with ExitStack() as stack:
        chaos, deck = Chaos(own_site, disk, stack), []
        for number in range(FAULTS):
            if number % FAULTS_A_ROLLOUT == 0:
                chaos.change_the_model()
            deck = deck or chaos.dice.sample(2 * list(PLACES), 2 * len(PLACES))
            chaos.deal(number, deck.pop())
        chaos.end_all()

        def converged(device):
            view = device.view()
            return view["online"] and view["assigned"][own_site.name] in (
                (model := view["models"][own_site.name])["version"],
                (model["update"] or {}).get("state") == "failed" and model["update"]["version"],
            )

        wait_for(lambda: all(map(converged, own_site.devices)), "every device to serve or refuse its version", 240)
        own_site.reach(own_site.assign(chaos.versions.push(), supersede=True), "succeeded")
        wait_for(lambda: {each.version for each in chaos.applications.values()} == {chaos.versions.latest})
        chaos.camera.check()
        chaos.counts.check()
    answers = sum(application.answers for application in chaos.applications.values())
    states = Counter(rollout["state"] for rollout in own_site.fleet.get("rollouts"))
    print(f"FIGURE {FAULTS} faults, {answers} answers, {len(chaos.counts.committed)} records followed, {dict(states)}")
    print(f"FIGURE {chaos.camera.written} files on each device, with one result each")
