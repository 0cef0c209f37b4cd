"""The server assigns nothing that a device's agent cannot honour."""

import pytest

from jetfleet_agent.reporter import CAPABILITIES
from jetfleet_protocol.manifest import BoxLimits, Decoding, Task
from jetfleet_server.core.errors import Conflict
from jetfleet_server.rollouts.service import pin_device
from jetfleet_server.schemas.rollouts import PinRequest
from tests.support.values import manifest

OLD = ("infer", "logs")


@pytest.fixture
def fleet(fleet):
    """Version 5 limits the size of boxes."""
    fleet.add_version(manifest(5, task=Task(kind="yolov8", decoding=Decoding(box_limits=BoxLimits(min_width=8)))))
    return fleet


def test_a_rollout_and_a_pin_name_the_devices_to_upgrade_first(fleet):
    fleet.devices["b"].capabilities = OLD
    fleet.tick()
    for attempt in (lambda: fleet.start(5), lambda: fleet.act(pin_device, "b", PinRequest(model="m:5"))):
        with pytest.raises(Conflict, match=r"agent on b is too old for m:5, which uses limits on boxes\. Upgrade it"):
            attempt()
    fleet.roll_out(2)
    fleet.roll_out(5, select=["id!=b"])
    assert fleet.serving == [5, 2, 5]


def test_an_old_agent_that_joins_late_gets_the_version_before_until_it_is_upgraded(fleet):
    rollout = fleet.roll_out(5)
    fleet.enrol("late", capabilities=OLD)
    fleet.tick()
    assert (fleet.serving, fleet.view(rollout).devices[-1].waiting_for) == (
        [5, 5, 5, 1],
        "its agent must be upgraded first",
    )
    fleet.devices["late"].capabilities = CAPABILITIES
    fleet.tick()
    assert (fleet.devices["late"].history, fleet.view(rollout).counts) == ([None, 1, 5], {"succeeded": 4})


def test_an_agent_that_is_downgraded_loses_the_version_until_it_is_upgraded_again(fleet):
    fleet.roll_out(5)
    for capabilities, version in ((OLD, None), (CAPABILITIES, 5)):
        fleet.devices["a"].capabilities = capabilities
        fleet.tick()
        assert fleet.serving == [version, 5, 5]


def test_an_old_agent_that_joins_late_does_not_read_a_window_by_the_wrong_clock(fleet):
    fleet.now = 2e9  # a window needs a clock that looks set
    rollout = fleet.roll_out(2, window="00:00-24:00")
    fleet.enrol("late", capabilities=OLD)
    fleet.label("late", timezone="Asia/Tokyo")
    fleet.tick()
    assert (fleet.serving, fleet.view(rollout).devices[-1].waiting_for) == (
        [2, 2, 2, 1],
        "its agent must be upgraded first",
    )
