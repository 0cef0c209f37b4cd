"""Actions through the real agent and helper. What reboots or upgrades is in test_real_upgrades."""

import json
import shutil
from contextlib import ExitStack
from datetime import datetime, timedelta

import tomli

from jetfleet_agent.config import Config
from jetfleet_client import Client
from tests.support import models
from tests.support.fleet import wait_for
from tests.support.interpreters import SimulatedJetson
from tests.support.needs import ROOT
from tests.support.operations import Helper, wheel


def run(site, action, *flags, status=0):
    done = site.fleet.cli("device", "run", action, *site.select, *flags, status=status)
    return done.stdout + done.stderr


def start(site, action, **policy):
    return site.fleet.post("actions", name=action, select=[site.select[1]], policy=policy)["id"]


def first_of(site, rollout):
    return site.fleet.get(f"rollouts/{rollout}")["devices"][0]


def until(path):
    return f"import os, time\nwhile not os.path.exists({str(path)!r}): time.sleep(0.05)"


def test_an_action_runs_once_on_each_device_and_a_failing_canary_spares_the_rest(site):
    with ExitStack() as stack:
        actions = {"greet": "print('hello <b>')", "stumble": "print('no such mode'); exit(3)"}
        helpers = [stack.enter_context(Helper(site.enrolled_device(), **actions)) for _ in range(2)]
        for helper in helpers:
            helper.device.start()
        assert "2 devices" in run(site, "greet", "--dry-run")
        said = run(site, "greet", "--soak", "0s", "--wait")
        assert f"{helpers[0].device.id}, {helpers[1].device.id}: exit status 0\n  | hello <b>" in said
        assert [helper.runs for helper in helpers] == [1, 1]

        said = run(site, "stumble", "--wait", status=1)
        assert "ended with status 3" in said
        assert "no such mode" in said
        assert sorted(helper.runs for helper in helpers) == [1, 2]

        refusal = run(site, "gret", status=1)
        assert "does not have [actions.gret]" in refusal
        assert "greet, stumble" in refusal


def test_devices_that_cannot_are_named_and_may_be_left_out(site, tmp_path):
    with Helper(site.enrolled_device(), greet="pass") as helper:
        helper.device.start()
        old = site.device()
        assert f"The agent on {old.id} has no root helper" in (said := run(site, "greet", status=1))
        assert "sudo systemd/install" in said
        assert "succeeded on 1 device" in run(site, "greet", "--skip-unable", "--wait")

        site.fleet.cli("agent", "push", wheel(tmp_path, "99.0"))
        refusal = site.fleet.cli("agent", "upgrade", "99.0", "--select", f"id={helper.device.id}", status=1).stderr
        assert "does not have upgrades = true" in refusal


def test_restarts_do_not_repeat_an_action_and_one_that_was_cut_off_is_unknown(site, tmp_path):
    gate = tmp_path / "gate"
    with Helper(site.enrolled_device(), slow=until(gate)) as helper:
        device = helper.device.start()
        try:
            rollout = start(site, "slow")
            wait_for(lambda: helper.runs == 1)
            device.kill()
            device.start()
            gate.touch()
            site.reach(rollout, "succeeded")
            assert helper.runs == 1

            gate.unlink()
            rollout = start(site, "slow")
            wait_for(lambda: helper.runs == 2)
            device.kill()
            helper.cut_off()
            device.start()
            failed = site.reach(rollout, "failed")["devices"][0]
        finally:
            gate.touch()
        assert (failed["failure"]["kind"], helper.runs) == ("unknown", 2)


def test_an_action_waits_for_the_applications_hold_and_for_its_window(site, tmp_path):
    with Helper(site.enrolled_device(), greet="pass") as helper:
        device = helper.device.start()
        site.deploy(models.scaler(tmp_path))
        with Client(device.state) as client, client.hold():
            rollout = start(site, "greet")
            wait_for(lambda: "lock" in first_of(site, rollout)["waiting_for"], "the hold to be named")
            assert helper.runs == 0
        site.reach(rollout, "succeeded")

        opens = datetime.now().astimezone() + timedelta(hours=3)
        rollout = start(site, "greet", window=f"{opens:%H:%M}-{opens + timedelta(hours=1):%H:%M}")
        wait_for(lambda: "window" in first_of(site, rollout)["waiting_for"], "the window to be named")
        site.fleet.cli("rollout", "cancel", rollout, "--wait")
        assert helper.runs == 1


def test_the_helper_believes_nothing_that_the_agents_user_can_write(site, tmp_path):
    with Helper(site.enrolled_device(), greet="pass") as helper, Helper(site.enrolled_device(), greet="pass") as other:
        device, document, kept = helper.device.start(), helper.device.state / "desired.signed", tmp_path / "kept"
        other.device.start()
        with helper.paused, other.paused:  # so that both hold a signed request which has not run
            rollout = start(site, "greet", waves=["100%"])
            wait_for(lambda: document.exists() and b'"operations":[{' in document.read_bytes())
            wait_for(lambda: b'"operations":[{' in (other.device.state / "desired.signed").read_bytes())
            shutil.copy(document, kept)
            shutil.copy(other.device.state / "desired.signed", tmp_path / "other")
            site.fleet.cli("rollout", "cancel", rollout)
            wait_for(lambda: document.read_bytes() != kept.read_bytes())
            device.stop()
            other.device.stop()
            name = json.loads(kept.read_bytes()[64:])["operations"][0]["id"]

            def ask(content, operation=name):
                document.write_bytes(content)
                (helper.folder / f"{operation}.operation").unlink(missing_ok=True)
                (device.state / "run/helper-request").write_text(json.dumps({"operation": operation, "run": True}))
                assert helper.once() == 0
                return helper.runs

            trust, cancelled = (helper.folder / "trust.json").read_bytes(), document.read_bytes()
            assert ask(kept.read_bytes().replace(name.encode(), b"f" * len(name)), "f" * len(name)) == 0
            assert ask((tmp_path / "other").read_bytes()) == 0
            assert ask(cancelled) == 0
            assert ask(kept.read_bytes()) == 0, "a replay of an older document"
            (helper.folder / "trust.json").write_bytes(trust)
            assert ask(kept.read_bytes()) == 1, "it would have run, had the helper not seen a later one"

            (device.state / "agent.toml").chmod(0o666)
            assert helper.once() == 1
            assert "only the helper's own user" in helper.log
            (device.state / "agent.toml").chmod(0o644)


def test_the_helper_follows_a_change_of_keys_that_it_did_not_see(fleet, tmp_path):
    with fleet.site(tmp_path) as site, Helper(site.enrolled_device(), greet="pass") as helper:
        helper.device.start()
        wait_for((helper.folder / "trust.json").exists)
        with helper.paused:
            for step in (("rotate", "signing"), ("retire",)):
                fleet.stop()
                fleet.cli("server", "keys", *step, "--dir", fleet.home)
                fleet.start()
                wait_for(lambda: not fleet.json("server", "keys", "show", "--dir", fleet.home)["behind"])
        wait_for(lambda: helper.device.view()["online"])
        assert "succeeded on 1 device" in run(site, "greet", "--wait")


def test_a_jetpack_upgrade_waits_for_the_canarys_rebuild_and_stops_where_a_model_fails(site, tmp_path):
    gate = tmp_path / "gate"
    boards = [SimulatedJetson(tmp_path / name, "10.16.1.11", "39.2.1") for name in "ab"]
    with ExitStack() as stack:
        devices = [site.enrolled_device(labels={"canary": str(b is boards[0])}, **b.settings) for b in boards]
        helpers = [stack.enter_context(Helper(device, upgrade=until(gate))) for device in devices]
        stack.callback(gate.touch)
        for device in devices:
            device.start()
        site.deploy(models.scaler(tmp_path), "--samples", models.npz(tmp_path, **models.X))

        def upgrade(number, runs, tensorrt, l4t):
            """Stand in for apt and the reboot, while that device's action runs."""
            wait_for(lambda: helpers[number].runs == runs)
            devices[number].stop()
            boards[number].install(tensorrt, l4t)
            gate.touch()
            devices[number].start()

        rollout = start(site, "upgrade", approve=True, soak_s=0, max_slowdown=1000)
        upgrade(0, 1, "11.4.0.106", "39.2.2")
        site.reach(rollout, "awaiting_approval")
        platform = devices[0].view()["platform"]
        assert (platform["version"], platform["fingerprint"]) == (
            "11.4.0.106",
            devices[0].model(site.name)["fingerprint"],
        )
        gate.unlink()
        site.fleet.cli("rollout", "approve", rollout)
        upgrade(1, 1, "11.4.0.106", "39.2.2")
        site.reach(rollout, "succeeded")

        gate.unlink()
        rollout = start(site, "upgrade")
        upgrade(0, 2, "7.1.3.0", "39.2.3")
        failure = site.reach(rollout, "failed")["devices"][0]["failure"]
        assert (failure["kind"], helpers[1].runs) == ("not_serving", 1)


def test_the_example_actions_are_valid_settings():
    actions = Config.model_validate(tomli.loads((ROOT / "examples/actions.toml").read_text())).actions
    assert [name for name, action in actions.items() if action.reboot] == ["reboot", "upgrade-jetpack"]


def test_a_late_failure_spares_the_devices_that_are_still_offline(site):
    with ExitStack() as stack:
        first, second, third = (
            stack.enter_context(Helper(site.enrolled_device(), risky=code)) for code in ("pass", "exit(3)", "exit(3)")
        )
        first.device.start()
        site.reach(rollout := start(site, "risky", soak_s=0), "succeeded")
        second.device.start()
        states = {each["device"]: each["state"] for each in site.reach(rollout, "failed")["devices"]}
        assert [states[each.device.id] for each in (first, second, third)] == ["succeeded", "failed", "cancelled"]


def test_a_pin_holds_until_the_action_has_begun(site):
    with Helper(site.enrolled_device(), greet="pass") as helper:
        device = helper.device.start()
        site.reach(rollout := start(site, "greet", stage=True), "staged")
        site.fleet.cli("device", "pin", device.id)
        wait_for(lambda: first_of(site, rollout)["state"] == "skipped")
        assert helper.runs == 0


def test_a_later_upgrade_takes_an_offline_device_from_an_earlier_one(site, tmp_path):
    site.enrolled_device()
    for version in ("98.0", "98.1"):
        site.fleet.cli("agent", "push", wheel(tmp_path, version))
    bad, good = (site.fleet.json("agent", "upgrade", version, *site.select)["id"] for version in ("98.1", "98.0"))
    assert [first_of(site, rollout)["state"] for rollout in (bad, good)] == ["superseded", "queued"]
