"""Where rollouts of several models, pins, operations and roles meet."""

import pytest

from jetfleet_agent.reporter import CAPABILITIES
from jetfleet_protocol.operations import ACTION, HELPER, UPGRADE, capability_for
from jetfleet_server.auth.actions import Action
from jetfleet_server.core.errors import Forbidden
from jetfleet_server.rollouts import service
from jetfleet_server.schemas.operations import ActionRequest, UpgradeRequest
from jetfleet_server.schemas.rollouts import PinRequest, RebuildRequest, RolloutRequest, UndeployRequest
from jetfleet_server.store.tables.auth import OperatorToken
from jetfleet_server.store.tables.rollouts import AgentRelease
from tests.support.values import manifest


def start(fleet, model, *together):
    fleet.act(service.start_rollout, RolloutRequest(model=model, together=together))
    fleet.tick()


def served(fleet, device):
    return {model: slot.manifest.version for model, slot in fleet.devices[device].slots.items()}


def allow(fleet, devices, kind, name):
    for device in devices:
        fleet.devices[device].capabilities = (*CAPABILITIES, HELPER, capability_for(kind, name))
    fleet.tick()


@pytest.fixture
def fleet(fleet):
    """The devices also serve n:1."""
    for version in (1, 2):
        fleet.add_version(manifest(version).model_copy(update={"name": "n"}))
    start(fleet, "n:1")
    return fleet


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (lambda fleet: start(fleet, "m:3"), {"m": 3, "n": 2}),
        (lambda fleet: fleet.act(service.undeploy_model, "m", UndeployRequest()), {"n": 2}),
    ],
)
def test_a_device_that_missed_a_pair_gets_the_half_that_still_stands(fleet, later, expected):
    fleet.connect("c", False)
    start(fleet, "m:2", "n:2")
    later(fleet)
    fleet.connect("c", True)
    fleet.tick(100, 12)
    assert served(fleet, "c") == served(fleet, "a") == expected


def test_a_pin_holds_however_its_model_is_spaced(fleet):
    fleet.act(service.pin_device, "b", PinRequest(model="m "))
    start(fleet, "m:2")
    assert [served(fleet, device)["m"] for device in "abc"] == [2, 1, 2]


def test_unpinning_one_model_passes_over_devices_that_pin_another(fleet):
    fleet.act(service.pin_device, "a", PinRequest(model="m"))
    fleet.act(service.pin_device, "b", PinRequest(model="n"))
    assert fleet.act(service.set_pins, ["id in (a,b)"], "m", False) == 1


def test_a_pinned_device_need_not_list_an_action(fleet):
    allow(fleet, "ab", ACTION, "go")
    fleet.pin("c")
    view = fleet.act(service.start_operation, ActionRequest(name="go"))
    assert [target.device for target in view.devices if target.state == "skipped"] == ["c"]


def test_an_operator_can_stop_an_upgrade_and_only_an_admin_can_advance_it(fleet):
    allow(fleet, "abc", UPGRADE, "9.0")
    release = AgentRelease(version="9.0", name="jetfleet-9.0-py3-none-any.whl", sha256="a" * 64, size=5)
    fleet.do(lambda session: session.add(release))
    number = fleet.act(service.start_operation, UpgradeRequest(version="9.0", policy={"stage": True})).id
    assert fleet.act(service.command_rollout, number, "pause", role="operator").state == "paused"
    for command in ("resume", "activate", "approve"):
        with pytest.raises(Forbidden, match="needs the role admin"):
            fleet.act(service.command_rollout, number, command, role="operator")
    assert fleet.act(service.command_rollout, number, "resume").state != "paused"


def test_a_limited_token_can_cancel_a_rebuild_of_its_own_model_only(fleet):
    def limited():
        return Action(fleet.server, OperatorToken(digest="", name="ci", role="operator", models=["m"]))

    service.start_rebuild(limited(), RebuildRequest(model="m"))
    assert service.command_rollout(limited(), 3, "cancel").state == "cancelled"
    fleet.act(service.start_rebuild, RebuildRequest())
    with pytest.raises(Forbidden):
        service.command_rollout(limited(), 4, "cancel")
