"""What commands answer, held against what the devices really serve."""

import random
from contextlib import suppress

import pytest

from jetfleet_agent.rules.switching import HELD
from jetfleet_protocol.errors import JetfleetError
from jetfleet_server.core.errors import Conflict
from jetfleet_server.devices.storage import select_devices
from jetfleet_server.rollouts import service
from jetfleet_server.rollouts.assignments import Assignments
from jetfleet_server.rollouts.progress import RolloutProgress
from jetfleet_server.rollouts.pruning import prune
from jetfleet_server.rollouts.views import holders
from jetfleet_server.schemas.rollouts import PruneRequest, UndeployRequest
from tests.support.values import manifest


def shortfalls(fleet, rollout):
    return {target.device: target.shortfall for target in fleet.view(rollout).devices if target.shortfall}


def undeploy(fleet, *select):
    return fleet.act(service.undeploy_model, "m", UndeployRequest(select=select))


def holding(fleet):
    return {holder.device: holder.why for holder in fleet.do(holders, "m", [])}


def test_a_held_model_is_not_reported_as_rolled_back(fleet):
    fleet.devices["a"].held = True
    fleet.command(1, "rollback")
    assert (fleet.state(1), fleet.serving, shortfalls(fleet, 1)) == ("rolling_back", [1, None, None], {"a": HELD})
    fleet.devices["a"].held = False
    fleet.tick()
    assert (fleet.state(1), fleet.serving, shortfalls(fleet, 1)) == ("rolled_back", [None] * 3, {})


def test_a_held_or_offline_model_is_not_reported_as_undeployed(fleet):
    fleet.devices["a"].held = True
    fleet.connect("b", False)
    undeploy(fleet)
    fleet.tick()
    assert holding(fleet) == {"a": HELD, "b": "offline"}
    assert shortfalls(fleet, 1) == {"c": "has since been undeployed"}


def test_a_rollback_names_a_pinned_device_and_reaches_it_when_it_is_unpinned(fleet):
    undeploy(fleet)
    fleet.tick()
    first = fleet.roll_out(2, soak_s=3600)
    fleet.pin("a")
    fleet.command(first, "rollback")
    assert (fleet.serving, shortfalls(fleet, first)) == ([2, None, None], {"a": "pinned, and still serves it"})
    fleet.unpin("a")
    assert (fleet.serving, shortfalls(fleet, first)) == ([None] * 3, {})


def test_a_rollback_that_would_change_nothing_is_refused(fleet):
    second, third = fleet.roll_out(2), fleet.roll_out(3)
    with pytest.raises(Conflict, match=f"rollout {third} has taken them"):
        fleet.command(second, "rollback")
    assert (fleet.state(second), fleet.serving) == ("succeeded", [3] * 3)


@pytest.mark.parametrize("soak_s", [0, 3600])
def test_repeating_a_start_joins_the_rollout(fleet, soak_s):
    rollout = fleet.roll_out(2, soak_s=soak_s)
    assert fleet.roll_out(2, soak_s=soak_s) == rollout
    fleet.command(rollout, "rollback")
    assert fleet.serving == [1] * 3
    assert fleet.roll_out(2, soak_s=soak_s) == rollout + 1


def test_an_offline_device_holds_only_what_it_serves_and_what_it_will_get(fleet):
    for version in range(5, 10):
        fleet.add_version(manifest(version))
    fleet.connect("c", False)
    for version in range(2, 10):
        assert fleet.state(fleet.roll_out(version)) == "succeeded"
    assert fleet.do(prune, PruneRequest(keep=2))[0].versions == [f"m:{version}" for version in range(2, 8)]
    fleet.connect("c", True)
    fleet.tick()
    assert fleet.devices["c"].history == [None, 1, 9]


class Operator:
    """Gives commands at random, and remembers what the answers promised for each device."""

    def __init__(self, fleet, seed):
        self.fleet, self.random, self.log = fleet, random.Random(seed), []
        self.rollouts, self.pinned = [1], set()
        self.promised = dict.fromkeys(fleet.devices, 1)  # the rollout that it follows, or None after an undeploy

    def step(self):
        fleet, pick = self.fleet, self.random.choice
        name = pick(list(fleet.devices))
        select = pick([[], [], [f"id={name}"], [f"id!={name}"]])
        kind = pick(["start"] * 3 + ["command"] * 4 + ["pin", "undeploy", "prune", "hold", "link", "restart"])
        self.log.append((kind, name, select))
        with suppress(JetfleetError):  # a refusal promises nothing
            match kind:
                case "start":
                    policy = pick([{}, {}, {"soak_s": 300}, {"waves": ["1"], "soak_s": 0, "approve": True}])
                    self.log.append((version := self.random.randint(1, 4), policy))
                    self.rollouts.append(rollout := fleet.start(version, select, **policy))
                    taken = [t.device for t in fleet.view(rollout).devices if t.device not in self.pinned]
                    self.promised |= dict.fromkeys(taken, rollout)
                case "command":
                    rollout = pick(self.rollouts[-3:])
                    self.log.append((rollout, command := pick(fleet.view(rollout).commands or ["rollback"])))
                    fleet.act(service.command_rollout, rollout, command)
                case "pin":
                    (fleet.unpin if name in self.pinned else fleet.pin)(name)
                    self.pinned ^= {name}
                    self.promised.pop(name, None)  # it may be owed a rollout that it missed
                case "undeploy":
                    undeploy(fleet, *select)
                    chosen = fleet.do(lambda session: [device.id for device in select_devices(session, select)])
                    self.promised |= dict.fromkeys(set(chosen) - self.pinned)
                case "prune":
                    fleet.do(prune, PruneRequest(keep=1))
                case "hold":
                    fleet.devices[name].held ^= True
                case "link":
                    fleet.connect(name, not fleet.on(name, lambda _, device: device.online))
                case "restart":
                    fleet.restart()
        self.log.append(ticks := pick([(1, 0), (1, 1), (1, 4), (100, 4)]))
        fleet.tick(*ticks)

    def check_answers(self):
        """Whatever a waiting command would call a success must be so on the devices."""
        serving = dict(zip(self.fleet.devices, self.fleet.serving, strict=True))
        for view in map(self.fleet.view, set(self.rollouts[-3:])):
            if any(target.shortfall for target in view.devices):
                continue
            for target in view.devices:
                if view.state == "rolled_back":
                    assert serving[target.device] != view.version, self.log
                elif view.state == target.state == "succeeded" and target.online and not target.left_out:
                    assert serving[target.device] == view.version, self.log
        assert {name for name, version in serving.items() if version} <= holding(self.fleet).keys(), self.log

    def check_when_quiet(self):
        fleet = self.fleet
        for name, device in fleet.devices.items():
            device.held = False
            fleet.connect(name, True)
        for _ in range(3):
            for view in map(fleet.view, set(self.rollouts)):
                for command in {"resume", "approve"} & set(view.commands):
                    fleet.act(service.command_rollout, view.id, command)
            fleet.tick(100, 6)
        assert not fleet.do(RolloutProgress().advance, None), self.log  # following changes has missed nothing
        views = {number: fleet.view(number) for number in self.rollouts}
        assert not {view.state for view in views.values()} & {"running", "rolling_back"}, self.log
        owners = fleet.do(lambda s: {name: row.rollout_id for name, row in Assignments(s, "m").rows.items()})
        for name, version in zip(fleet.devices, fleet.serving, strict=True):
            if name in self.pinned:
                continue
            owner = views.get(owners.get(name))
            assert version == (owner and owner.version), (name, self.log)
            assert not (owner and owner.state == "rolled_back"), (name, self.log)
            if (promised := self.promised.get(name, 0)) is None:
                assert version is None, (name, self.log)
            elif promised and views[promised].state == "succeeded":
                assert version == views[promised].version, (name, self.log)


@pytest.mark.parametrize("seed", range(12))
def test_in_any_order_of_commands_the_answers_are_true_and_no_rolled_back_version_stays(fleet, seed):
    operator = Operator(fleet, seed)
    for _ in range(16):
        operator.step()
        operator.check_answers()
    operator.check_when_quiet()
