"""Several models roll out, and go back, as one."""

from contextlib import suppress

import pytest

from jetfleet_client import Client, InferenceError, Unavailable
from tests.support import models
from tests.support.fleet import wait_for
from tests.support.interpreters import SimulatedJetson
from tests.support.models import X
from tests.support.pairs import Pair, mixed, pipeline


def test_no_frame_is_answered_by_a_mixed_pair_in_twenty_swaps(site):
    device, pair = site.device(), Pair(site)
    assert f"{pair.names[0]}:1 and {pair.names[1]}:1" in site.roll_out(*pair.push()).stdout
    second = pair.push()
    with pipeline(device, pair, threads=3) as frames:
        for _ in range(10):
            rollout = pair.assign(second, max_slowdown=1000)
            site.reach(rollout, "succeeded")
            wait_for(lambda: frames[-1] == (2, 2))
            site.fleet.post(f"rollouts/{rollout}/rollback")
            site.reach(rollout, "rolled_back")
            wait_for(lambda: frames[-1] == (1, 1))
    print("FIGURE frames", len(frames))
    assert set(frames) == {(1, 1), (2, 2)}
    listed = [r for r in site.fleet.get("rollouts") if r["model"] in pair.names]
    assert [r["together"] for r in listed] == [[f"{pair.names[1]}:{version}"] for version in (1, *[2] * 10)]


def test_one_bad_model_keeps_both_out_and_a_latecomer_gets_the_pair(site):
    first, pair = site.device(), Pair(site)
    site.roll_out(*(good := pair.push()))
    assert "already" in (again := site.roll_out(*reversed(good))).stdout + again.stderr
    with pipeline(first, pair, together=False) as frames:
        refusal = site.roll_out(*pair.push(second_is_bad=True), status=1).stderr
    assert f"{pair.names[1]}:2: " in refusal
    assert "differs from the reference" in refusal
    assert (set(frames), pair.on(first)) == ({(1, 1)}, [1, 1])

    site.roll_out(*pair.push())
    late = site.device()
    wait_for(lambda: pair.on(late) == [3, 3])
    assert "named twice" in site.roll_out(good[0], pair.names[0], status=1).stderr


def test_a_rollback_leaves_a_model_that_a_later_rollout_has_taken(site):
    device, pair = site.device(), Pair(site)
    site.roll_out(*pair.push())
    both = site.reach(pair.assign(pair.push()), "succeeded")["id"]
    site.deploy(models.scaler(site.folder, 3), name=pair.names[1])
    assert pair.on(device) == [2, 3]
    site.fleet.cli("rollout", "rollback", both, "--wait")
    assert pair.on(device) == [1, 3]


def test_a_rollback_removes_a_model_that_came_new_with_its_partner(site):
    device, pair = site.device(), Pair(site)
    site.roll_out(pair.push()[0])
    rollout = site.reach(pair.assign(pair.push()), "succeeded")["id"]
    site.fleet.cli("rollout", "rollback", rollout, "--wait")
    assert pair.on(device) == [1, None]


def test_a_block_that_never_ends_delays_a_rollback_and_then_fails_rather_than_mix(site):
    device, pair = site.device(), Pair(site)
    site.roll_out(*pair.push())
    rollout = site.reach(pair.assign(pair.push()), "succeeded")["id"]
    with Client(device.state) as client:
        with client.together(), client.together():
            assert client.infer(pair.names[0], X).version == 2
            site.fleet.cli("rollout", "rollback", rollout, "--wait")
            with pytest.raises(Unavailable, match="start the frame again"):
                client.infer(pair.names[1], X)
        with client.together():
            assert [client.infer(name, X).version for name in pair.names] == [1, 1]


def test_a_device_that_gives_up_one_model_offline_gives_up_both(fleet, tmp_path):
    jetson = SimulatedJetson(tmp_path, "10.3.0")
    with fleet.site(tmp_path) as site:
        device, pair = site.device(**jetson.settings), Pair(site)
        site.roll_out(*pair.push())
        jetson.misbehave("fail_on_13")
        rollout = pair.assign(pair.push(), soak_s=3600)
        wait_for(lambda: pair.on(device) == [2, 2])
        fleet.stop()
        with Client(device.state) as client:

            def first_is_back():
                with suppress(InferenceError):
                    client.infer(pair.names[1], {"x": X["x"] * 0 + 13})
                return client.infer(pair.names[0], X).version == 1

            wait_for(first_is_back, "the device to revert")
            with pipeline(device, pair) as frames:
                fleet.start()
                failure = site.reach(rollout, "rolled_back")["devices"][0]["failure"]
        assert (failure["kind"], mixed(frames), pair.on(device)) == ("reverted", [], [1, 1])
