"""Seeded faults that overlap, on agents that serve, run a folder job and take every kind of rollout all the while."""

import os
import random
import signal
import time
from collections import Counter
from contextlib import ExitStack

import pytest

from jetfleet_protocol.program import installed_version
from tests.support.faults import Shim, kill_runtime
from tests.support.fleet import wait_for
from tests.support.installed import installed
from tests.support.invariants import Application, Camera, ResultCounts, Versions
from tests.support.operations import Helper
from tests.support.pairs import Pair, mixed, pipeline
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
        self.camera, self.pair, self.actions = Camera(site), Pair(site), []
        self.helpers = {d: stack.enter_context(Helper(d, pause="__import__('time').sleep(1)")) for d in site.devices}
        for device, proxy in self.proxies.items():
            proxy.route(device)
            device.configure(keepalive_s=5, results_flush_s=0.5, cache_limit_mb=0)
            device.launch()
        wait_for(lambda: self.fleet.get("status")["online"] == len(site.devices))
        site.roll_out(self.versions.push())
        self.applications = {
            device: stack.enter_context(Application(device, site.name, self.versions, 0.05)) for device in site.devices
        }
        site.reach(self.pair.assign(self.pair.push()), "succeeded")
        self.frames = [stack.enter_context(pipeline(device, self.pair, pause_s=0.1)) for device in site.devices]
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
        self.pair.assign(self.pair.push(second_is_bad=self.dice.random() < 0.25), supersede=True)
        policy = {"waves": ["100%"], "max_failures": "100%", "max_slowdown": 1000}
        self.actions.append(self.fleet.post("actions", name="pause", policy=policy)["id"])

    def check_pairs_and_actions(self):
        self.site.reach(self.pair.assign(self.pair.push(), supersede=True), "succeeded")
        wait_for(lambda: {frames[-1] for frames in self.frames} == {(self.pair.latest,) * 2}, "the last pair")
        assert [frame for frames in self.frames for frame in mixed(frames)] == []
        outcomes = [each for number in self.actions for each in self.ended(number)]
        for device, helper in self.helpers.items():
            own = [each for each in outcomes if each["device"] == device.id]
            assert sum(each["state"] == "succeeded" for each in own) <= helper.runs <= len(self.actions)
        kinds = Counter(each["failure"]["kind"] if each["failure"] else each["state"] for each in outcomes)
        assert kinds.keys() <= {"succeeded", "unknown"}
        print(f"FIGURE {sum(map(len, self.frames))} frames through a pair, none mixed; actions: {dict(kinds)}")

    def ended(self, rollout):
        def devices():
            view = self.fleet.get(f"rollouts/{rollout}")
            if view["state"] == "paused":
                self.fleet.http.post(f"rollouts/{rollout}/resume")
            return all(each["state"] in ("succeeded", "failed") for each in view["devices"]) and view["devices"]

        return wait_for(devices, f"every device to end rollout {rollout}", 240)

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
            self.disk.lose_power(lambda: (device.kill(), self.helpers[device].cut_off(), kill_runtime(device)))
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
        chaos.check_pairs_and_actions()
        chaos.camera.check()
        chaos.counts.check()
    answers = sum(application.answers for application in chaos.applications.values())
    states = Counter(rollout["state"] for rollout in own_site.fleet.get("rollouts"))
    print(f"FIGURE {FAULTS} faults, {answers} answers, {len(chaos.counts.committed)} records followed, {dict(states)}")
    print(f"FIGURE {chaos.camera.written} files on each device, with one result each")


@pytest.mark.long
@pytest.mark.timeout(600 + 40 * FAULTS)
def test_upgrades_under_faults_end_on_the_old_release_or_the_new_one(own_site, shared):
    """Upgrades need real systemd, so they have a machine of their own."""
    dice, fleet, version, ends = random.Random(SEED), own_site.fleet, installed_version(), Counter()
    with installed(own_site, shared) as device:
        faults = [
            device.cut_power,
            lambda: (fleet.kill(), fleet.start()),
            lambda: wait_for(fleet.broker).kill(),
            *(
                lambda unit=unit: device.machine.run(f"systemctl kill --signal KILL jetfleet-{unit}", None)
                for unit in ("agent", "runtime", "helper")
            ),
        ]
        for number in range(max(1, FAULTS // 4)):
            rollout = device.upgrade(device.release(new := f"90.{number}"))
            for _ in range(2):
                time.sleep(dice.uniform(0, 15))  # the moment of a fault is what the seed chooses
                dice.choice(faults)()
            ends[state := device.outcome(rollout)["state"]] += 1
            assert device.runs(version := new if state == "succeeded" else version)
        assert device.outcome(device.upgrade(device.release("99.0")))["state"] == "succeeded"
        assert device.runs("99.0")
    print(f"FIGURE upgrades with two faults each: {dict(ends)}")
