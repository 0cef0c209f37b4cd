"""Which version a device ends on when rollouts, pins, rollbacks and pruning meet."""

import pytest

from jetfleet_server.core.errors import Conflict
from jetfleet_server.rollouts.pruning import prune
from jetfleet_server.rollouts.removal import undeploy
from jetfleet_server.schemas.rollouts import PruneRequest


def test_a_canary_that_drops_out_is_replaced_before_its_platform_goes_on(fleet):
    for name in "xyz":
        fleet.enrol(name, "10.3")
        fleet.devices[name].failures[2] = "check_failed"
    fleet.tick()
    rollout = fleet.start(2, waves=["1"], soak_s=0)
    fleet.connect(fleet.canaries(rollout)[-1], False)
    fleet.tick(60, 12)
    assert (fleet.state(rollout), len(fleet.canaries(rollout)), fleet.serving) == ("rolled_back", 3, [1] * 6)


def test_a_revert_after_the_soak_is_a_failure_and_that_version_is_no_last_good(fleet):
    rollout = fleet.roll_out(2, waves=["1"], soak_s=0, approve=True)
    fleet.devices[fleet.canaries(rollout)[0]].failures[2] = "reverted"
    fleet.tick()
    assert fleet.state(rollout) == "rolled_back"

    fleet.mend()
    finished = fleet.roll_out(3)
    fleet.devices["a"].failures[3] = "reverted"
    fleet.tick()
    fleet.mend()
    fleet.command(fleet.roll_out(4), "rollback")
    assert (fleet.state(finished), fleet.serving) == ("succeeded", [1, 3, 3])


def test_a_superseded_canary_goes_back_before_it_goes_on(fleet):
    [canary] = fleet.canaries(fleet.roll_out(2, waves=["1"]))
    fleet.roll_out(3)
    assert fleet.devices[canary].history == [None, 1, 2, 1, 3]


def test_a_latecomer_has_the_current_version_while_the_next_is_staged_or_fails_there(fleet):
    rollout = fleet.roll_out(2, stage=True)
    fleet.enrol("early")
    fleet.tick()
    assert fleet.serving == [1] * 4
    fleet.command(rollout, "activate")
    fleet.enrol("late")
    fleet.devices["late"].failures[2] = "out_of_memory"
    fleet.tick()
    assert fleet.serving == [2, 2, 2, 2, 1]


def test_unpinning_returns_to_the_fleets_version_even_if_that_is_slower(fleet):
    rollout = fleet.roll_out(2)
    fleet.pin("a")
    fleet.command(rollout, "rollback")
    assert fleet.serving == [2, 1, 1]
    fleet.devices["a"].slow_down(1, best_ms=30)
    fleet.unpin("a")
    fleet.tick()
    assert fleet.serving == [1, 1, 1]


def test_a_cancelled_version_stays_neither_where_it_was_pinned_nor_where_it_failed(fleet):
    fleet.devices["b"].failures[2] = "out_of_memory"
    rollout = fleet.roll_out(2, soak_s=600, max_failures="1")
    fleet.pin("a")
    fleet.command(rollout, "cancel")
    fleet.mend()
    fleet.unpin("a")
    assert fleet.serving == [1, 1, 1]


def test_pruning_keeps_what_a_rollback_past_a_rolled_back_version_needs(fleet):
    second, third = fleet.roll_out(2), fleet.roll_out(3, select=["id=a"])
    fleet.command(second, "rollback")
    assert fleet.do(prune, PruneRequest(keep=1))[0].versions == []
    fleet.command(third, "rollback")
    assert fleet.serving == [1] * 3


def test_pruning_never_makes_a_rollback_undeploy(fleet):
    second, third = fleet.roll_out(2), fleet.roll_out(3)
    assert fleet.do(prune, PruneRequest(keep=1))[0].versions == ["m:1"]
    fleet.command(third, "rollback")
    with pytest.raises(Conflict, match=r"m:1.*has been pruned"):
        fleet.command(second, "rollback")
    assert fleet.serving == [2] * 3


def test_undeploying_reaches_devices_that_match_or_are_unpinned_later(fleet):
    fleet.label("a", site="lab")
    fleet.do(undeploy, "m", ["site=lab"], "tester", False)
    fleet.label("b", site="lab")
    fleet.pin("c")
    assert fleet.serving == [None, None, 1]
    fleet.do(undeploy, "m", [], "tester", False)
    fleet.unpin("c")
    assert fleet.serving == [None] * 3
    fleet.roll_out(2)
    fleet.label("a", site="roof")
    fleet.tick()
    assert fleet.serving == [2] * 3


def test_dropping_out_neither_stretches_a_deadline_nor_serves_a_soak(fleet):
    fleet.devices["a"].stuck = True
    rollout = fleet.start(2, deadline_s=1000, soak_s=2000, offline_grace_s=5000)
    for online, seconds in [(True, 400), (False, 1)] * 3:
        fleet.connect("a", online)
        fleet.tick(seconds / 2, 2)
    fleet.connect("a", True)
    fleet.connect("b", False)
    fleet.tick()
    fleet.tick(1000, 3)
    fleet.connect("b", True)
    fleet.tick()
    assert fleet.state(rollout) == "running"
    fleet.tick(300, 6)
    assert fleet.state(rollout) == "paused"


def test_nothing_is_staged_while_nothing_is_built(fleet):
    for name in "abc":
        fleet.connect(name, False)
    assert fleet.state(fleet.roll_out(2, stage=True)) == "running"


def test_a_fleet_of_over_five_starts_with_a_canary_that_soaks(fleet):
    for name in "xyz":
        fleet.enrol(name)
    fleet.tick()
    rollout = fleet.roll_out(2)
    assert (sorted(fleet.serving), fleet.view(rollout).canary_soak_s) == ([1] * 5 + [2], 60)
    fleet.tick(20)
    fleet.tick()
    assert fleet.serving == [2] * 6
