import random
from collections import Counter

import pytest
from pydantic import ValidationError

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.gates import unfit
from jetfleet_protocol.status import Health, Past
from jetfleet_server.rollouts.rules import commands
from jetfleet_server.schemas.rollout_policy import Policy
from tests.support.simulation import Device, Simulation

WAVES = {"waves": ("1", "50%", "100%"), "soak_s": 60}


def fleet(count=20, **faults):
    """`faults` by platform. Every tenth device is a Xavier."""
    platforms = ["xavier" if number % 10 == 9 else "orin" for number in range(count)]
    return {f"d{number}": Device(platform, faults.get(platform)) for number, platform in enumerate(platforms)}


def first_wave(simulation):
    return [member.device for member in simulation.turn.members if member.wave == 0]


def test_waves_are_running_totals_led_by_an_online_canary_of_each_platform():
    devices = fleet()
    devices["d9"].online = devices["d0"].online = False
    simulation = Simulation(devices, **WAVES)
    assert Counter(member.wave for member in simulation.turn.members) == {0: 2, 1: 8, 2: 10}
    assert "d19" in first_wave(simulation)
    assert {member.wave for member in simulation.turn.members if member.device in ("d0", "d9")} == {2}


@pytest.mark.parametrize("waves", [("25%", "25%"), ("10", "5"), ("0",), ("150%",), ("half",), ("0.1",)])
def test_waves_that_do_not_rise_or_cannot_be_read_are_refused(waves):
    with pytest.raises(ValidationError):
        Policy(waves=waves)


@pytest.mark.parametrize("fault", ["check", "slow", "crash", "errors"])
def test_a_fault_on_one_platform_stops_at_the_canaries_and_everyone_goes_back(fault):
    simulation = Simulation(fleet(xavier=fault), **WAVES)
    canaries = first_wave(simulation)
    assert (simulation.pass_time(), simulation.on_new()) == ("rolled_back", set())
    assert {name for name, device in simulation.devices.items() if device.told} == set(canaries)


def test_within_the_budget_a_platform_that_only_fails_pauses_and_its_device_alone_goes_back():
    simulation = Simulation(fleet(xavier="slow"), max_failures="5", **WAVES)
    assert (simulation.pass_time(), len(simulation.on_new())) == ("paused", 1)
    simulation.command("resume")
    simulation.pass_time()
    assert (simulation.run.state, len(simulation.on_new())) == ("succeeded", 18)


def test_a_share_is_of_the_devices_that_were_tried():
    devices = fleet(100)
    for number, device in enumerate(devices.values()):
        device.online, device.fault = number < 4, "check" if number < 2 else None
    assert Simulation(devices, max_failures="10%").pass_time() == "rolled_back"


@pytest.mark.parametrize(
    ("fault", "reason"), [("silent", "fell silent after switching"), ("stuck", "passed the deadline")]
)
def test_a_canary_that_tells_nothing_pauses_it(fault, reason):
    simulation = Simulation(fleet(xavier=fault), deadline_s=500, **WAVES)
    assert (simulation.pass_time(), simulation.run.wave) == ("paused", 0)
    assert reason in simulation.run.reason


def test_offline_devices_neither_block_nor_succeed_and_catch_up():
    simulation = Simulation(fleet(), **WAVES)
    gone = simulation.devices[name := first_wave(simulation)[0]]
    gone.online = False
    assert (simulation.pass_time(), simulation.states()[name]) == ("succeeded", "queued")
    gone.online = True
    simulation.pass_time()
    assert set(simulation.states().values()) == {"succeeded"}


def test_with_nobody_online_it_pauses_at_the_deadline_and_wakes_by_itself():
    simulation = Simulation({"d": (device := Device(online=False))}, deadline_s=100)
    assert simulation.pass_time() == "paused"
    device.online = True
    assert simulation.pass_time() == "succeeded"


def test_a_blackout_opens_no_wave_and_afterwards_everyone_has_time_to_return():
    simulation = Simulation(devices := fleet(), approve=True, **WAVES)
    simulation.pass_time()
    canaries = simulation.on_new()
    simulation.policy = simulation.policy.model_copy(update={"approve": False})
    simulation.command("approve")
    for device in devices.values():
        device.online = False
    assert (simulation.pass_time(), simulation.turn.run.wave) == ("paused", 1)
    devices[min(canaries)].online = True
    for _ in range(3):
        simulation.tick()
    assert (simulation.turn.run.state, simulation.turn.run.wave) == ("running", 1)
    for device in devices.values():
        device.online = True
    assert simulation.pass_time() == "succeeded"


def test_approval_staging_and_their_deadline():
    simulation = Simulation(fleet(), approve=True, stage=True, **WAVES)
    assert (simulation.pass_time(), simulation.on_new()) == ("staged", set())
    assert {device.step for device in simulation.devices.values()} == {3}
    with pytest.raises(JetfleetError, match="What does: pause, activate"):
        simulation.command("approve")
    simulation.command("activate")
    assert (simulation.pass_time(), len(simulation.on_new())) == ("awaiting_approval", 2)
    simulation.command("approve")
    assert (simulation.pass_time(), len(simulation.on_new())) == ("awaiting_approval", 10)
    assert simulation.pass_time(2, 4 * 86400) == "paused"


def test_a_soak_lasts_until_there_have_been_enough_requests():
    simulation = Simulation({"d": Device()}, min_requests=2000)
    assert (simulation.pass_time(15), simulation.states()) == ("running", {"d": "soaking"})
    assert simulation.pass_time(15) == "succeeded"


def test_a_latecomer_that_fails_is_noticed_and_rolls_back_nobody_else():
    simulation = Simulation(fleet(3), **WAVES)
    simulation.pass_time()
    simulation.join("late", Device(fault="slow"))
    assert (simulation.pass_time(), len(simulation.on_new())) == ("succeeded", 3)
    assert "1 device failed (slow)" in simulation.run.reason


def test_real_requests_outweigh_the_checks_timing_and_old_errors_are_not_the_new_versions():
    def kind(before, **now):
        health = Health(**{"requests": 100, "errors": 0, "crashes": 0, "best_ms": 10} | now, before=Past(**before))
        return getattr(unfit(Policy().gates, health, final=True), "kind", None)

    past = {"best_ms": 10, "error_rate": 0.2, "latency_ms": 12}
    assert (kind(past, latency_ms=36), kind(past, latency_ms=13, best_ms=40)) == ("slow", None)
    assert (kind(past, errors=20), kind(past, errors=25)) == (None, "errors")
    assert kind({"best_ms": 0.1, "error_rate": 0}, best_ms=0.9) is None


def test_with_no_flags_a_slow_version_fails_at_the_switch():
    simulation = Simulation(fleet(2, orin="slow"))
    assert (simulation.pass_time(), simulation.on_new()) == ("rolled_back", set())


def test_over_five_devices_start_with_a_canary_that_soaks_unless_all_at_once_is_asked_for():
    def switched(count, **flags):
        simulation, seen = Simulation(fleet(count), **dict(Policy(**flags).for_fleet(count))), []
        while simulation.run.state == "running":
            simulation.tick()
            seen.append(len(simulation.on_new()))
        assert simulation.run.state == "succeeded"
        return {number: seen.count(number) * 10 for number in seen if number}

    assert switched(5).keys() == {5}
    assert switched(6, waves=("100%",)) == {6: switched(5)[5]}
    seconds = switched(6)
    assert (seconds.keys(), seconds[1] >= 60, seconds[6] < 60) == ({1, 6}, True, True)
    assert min(switched(6, soak_s=300).values()) >= 300


def random_device(chance):
    fault = chance.choice(["check", "slow", "crash", "errors", "stuck", "silent"]) if chance.random() < 0.12 else None
    return Device(
        chance.choice(["orin", "orin", "xavier", "nano"]), fault, chance.random() > 0.15, chance.random() < 0.03
    )


def disturb(chance, simulation):
    roll, device = chance.random(), chance.choice(list(simulation.devices.values()))
    if roll < 0.10:
        device.online = not device.online
    elif roll < 0.13:
        simulation.join(f"late{len(simulation.devices)}", random_device(chance))
    elif roll < 0.16:
        simulation.restart(chance.choice([1, 5000]))
    elif roll < 0.17:
        device.pinned = True
    elif roll < 0.35:
        wanted = {"resume", "approve", "activate"} | ({"pause"} if roll < 0.2 else set())
        if possible := sorted(wanted & set(commands.available(simulation.run))):
            simulation.command(chance.choice(possible))


def check_step(simulation, before, passed_over):
    """`passed_over` holds the devices that were offline or silent at some time, for which a gate need not wait."""
    (run, members), policy, devices = simulation.turn, simulation.policy, simulation.devices
    states, earlier = simulation.states(), {member.device: member for member in before.members}
    failed, succeeded = (sum(state == wanted for state in states.values()) for wanted in ("failed", "succeeded"))

    def allowed(count):
        return int(policy.max_failures[:-1]) * count // 100 if "%" in policy.max_failures else int(policy.max_failures)

    for member in members:
        old, device = earlier.get(member.device), devices[member.device]
        if (
            member.phase in ("trial", "serve")
            and not (old and old.phase in ("trial", "serve"))
            and not device.serves_new
        ):
            assert (member.wave <= run.wave, run.activated, run.state != "paused") == (True, True, True)
        if member.state == "succeeded" and old.state != "succeeded":
            assert (device.serves_new, device.fault) in [(True, None), (True, "silent")]
            assert simulation.now - member.serving_since >= policy.soak
    opened = run.wave > before.run.wave or run.state == "succeeded" != before.run.state
    if opened and before.run.wave == 0 and before.run.state == "running":
        tried = {
            devices[m.device].platform
            for m in members
            if m.wave == 0 and (m.state in ("succeeded", "failed") or m.excused)
        }
        assert {
            devices[m.device].platform for m in members if m.state == "queued" and devices[m.device].online
        } <= tried
    if (opened and before.run.state != "awaiting_approval") or run.state == "awaiting_approval" != before.run.state:
        behind = [m for m in members if m.wave <= before.run.wave and m.state in ("queued", "pending", "soaking")]
        assert {m.device for m in behind} <= passed_over, "a wave opened before its gate"
        assert succeeded
        assert failed <= allowed(failed + succeeded + len(behind))
    if failed > allowed(len(members)):
        assert run.state in ("rolling_back", "rolled_back", "failed") or run.over_budget, "the budget passed unnoticed"
    punctual = [device for name, device in devices.items() if name not in passed_over and states[name] == "pending"]
    assert sum(device.step == 0 for device in punctual) <= (policy.max_downloads or 50)
    assert sum(device.step == 2 for device in punctual) <= (policy.max_builds or len(devices))


def test_random_failures_restarts_pauses_and_latecomers():
    endings = Counter()
    for seed in range(150):
        chance, passed_over = random.Random(seed), set()
        simulation = Simulation(
            {f"d{number}": random_device(chance) for number in range(chance.randint(1, 14))},
            waves=chance.choice([(), ("1",), ("1", "30%", "100%"), ("2", "5")]),
            soak_s=chance.choice([20, 60]),
            max_failures=chance.choice(["0", "2", "25%"]),
            approve=chance.random() < 0.2,
            stage=chance.random() < 0.2,
            max_downloads=chance.choice([1, 3, 50]),
            max_builds=chance.choice([None, 1, 2]),
            deadline_s=300,
            offline_grace_s=45,
        )
        print("seed", seed)
        for step in range(600):
            if step > 150 and simulation.run.state in ("succeeded", "rolled_back", "failed", "cancelled"):
                break
            before = simulation.turn._replace(members=list(simulation.turn.members))
            if step < 120:
                disturb(chance, simulation)
            elif simulation.run.state != "running":
                for name in {"resume", "approve", "activate"} & set(commands.available(simulation.run)):
                    simulation.command(name)
            if simulation.turn == before:
                simulation.tick(10 if step < 120 else 40)
            passed_over |= {name for name, d in simulation.devices.items() if not d.online or d.fault == "stuck"}
            check_step(simulation, before, passed_over)
        endings[state := simulation.run.state] += 1
        if state == "rolled_back":
            assert not {
                n for n in simulation.on_new() if simulation.devices[n].online and not simulation.devices[n].pinned
            }
        assert state not in ("running", "rolling_back") or not any(
            d.online and not d.pinned and not d.fault for d in simulation.devices.values()
        )
    assert min(endings["succeeded"], endings["rolled_back"]) > 20, endings
