"""Upgrades of the agent, a rebooting action and a container, under real systemd."""

import shlex
import subprocess

import pytest
import yaml

from jetfleet_protocol.program import installed_version
from tests.support.fleet import wait_for
from tests.support.installed import PYTHON, installed
from tests.support.needs import ROOT
from tests.support.ports import reserved_ports

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

FIRST = installed_version()
CRASHES = "def run_agent(*_, **__):\n    raise RuntimeError('a broken release')"
HANGS = "def run_agent(*_, **__):\n    __import__('time').sleep(1e6)"
MIGRATES = "MIGRATIONS[99] = 'ALTER TABLE enginerow ADD COLUMN later INTEGER;'"


def goes_nowhere():
    (port,) = reserved_ports(1)
    return f"_load = load_config\nload_config = lambda p: _load(p).model_copy(update=dict(broker='127.0.0.1:{port}'))"


@pytest.fixture
def device(own_site, shared):
    with installed(own_site, shared) as device:
        yield device


def test_a_wheel_and_a_bundle_replace_the_agent_while_it_serves(device, shared, tmp_path):
    def serving_process():
        return device.machine.run("systemctl show --property MainPID jetfleet-runtime")

    before = serving_process()
    with device.application() as requests:
        device.fleet.cli("agent", "push", device.release("90.1"))
        assert "succeeded on 1 device" in device.fleet.cli("agent", "upgrade", "90.1", "--wait").stdout
    assert (device.runs("90.1"), serving_process(), {right for right, _ in requests}) == (True, before, {True})
    assert "90.1" in device.fleet.cli("device", "list").stdout
    print(f"FIGURE agent replaced: {len(requests)} requests, the longest {max(took for _, took in requests):.2f} s")

    subprocess.run(["cp", "-al", shared / "jetfleet", tmp_path], check=True)
    next((tmp_path / "jetfleet/wheels").glob("jetfleet-*")).unlink()
    changed = device.release("90.2", jetfleet_client__errors="# changed")
    changed.rename(tmp_path / "jetfleet/wheels" / changed.name)
    subprocess.run(["tar", "-I", "gzip -1", "-cf", "bundle.tar.gz", "jetfleet"], cwd=tmp_path, check=True)
    with device.application() as requests:
        result = device.outcome(device.upgrade(tmp_path / "bundle.tar.gz"))["result"]
    assert "serving process was replaced" in result["output"], result
    assert (device.runs("90.2"), serving_process() == before) == (True, False)
    failed, longest = sum(not right for right, _ in requests), max(took for _, took in requests)
    print(
        f"FIGURE serving replaced: {failed} of {len(requests)} failed, the longest {longest:.2f} s. {result['output']}"
    )

    assert "--allow-downgrade" in device.fleet.cli("agent", "upgrade", "90.1", status=1).stderr
    assert device.outcome(device.upgrade(device.release("90.1.1"), allow_downgrade=True))["state"] == "succeeded"
    assert device.runs("90.1.1")
    assert len(device.machine.run("ls /opt/jetfleet/releases").split()) == 2


def test_a_release_that_does_not_come_up_is_given_up_and_costs_no_frame(device):
    unable = {"jetfleet_agent__config": goes_nowhere(), "jetfleet_agent__state__migrations": MIGRATES}
    with device.application() as requests:
        for version, changes, cause, last_words in (
            ("91.1", {"jetfleet_agent__daemon": "import not_in_this_wheel"}, "could not be installed", ""),
            ("91.2", {"jetfleet_agent__daemon": CRASHES}, "did not start", "a broken release"),
            ("91.3", {"jetfleet_agent__daemon": HANGS}, "did not start", ""),
            ("91.4", unable, "did not connect", ""),
        ):
            outcome = device.outcome(device.upgrade(device.release(version, **changes)))
            assert cause in outcome["failure"]["cause"], outcome
            assert last_words in outcome["result"]["output"]
            assert device.runs(FIRST)
    assert {right for right, _ in requests} == {True}
    assert device.view()["findings"] == []
    assert len(device.machine.run("ls /opt/jetfleet/releases").split()) == 1

    breaks_serving = device.release("91.5", jetfleet_client__wire="import sys\nif '.pyz' in __file__: sys.exit(1)")
    assert device.outcome(device.upgrade(breaks_serving))["state"] == "failed"
    assert device.runs(FIRST)


def test_the_power_at_each_step_of_an_upgrade(device):
    def link(name):
        return (device.machine.root / "opt/jetfleet" / name).readlink()

    def reaches(step):
        wait_for(lambda: step in device.steps(), step, 300)

    first = link("current")
    moments = {
        "92.1": lambda: reaches("trying"),
        "92.2": lambda: wait_for(lambda: link("current") != first, "the link to change", 300),
        "92.3": lambda: wait_for(lambda: device.view()["agent_version"] == "92.3", "the new agent to report", 300),
        "92.4": lambda: reaches("going_back"),
    }
    for version, moment in moments.items():
        broken = {"jetfleet_agent__daemon": CRASHES} if version == "92.4" else {}
        rollout = device.upgrade(device.release(version, jetfleet_agent__state__migrations=MIGRATES, **broken))
        moment()
        device.cut_power()
        assert "went back" in device.outcome(rollout)["failure"]["cause"]
        assert device.runs(FIRST)
        assert device.view()["findings"] == []

    for version, step in (("92.5", "installing"), ("92.6", "confirming")):
        rollout = device.upgrade(device.release(version))
        reaches(step)
        device.cut_power()
        assert device.outcome(rollout)["state"] == "succeeded"
        assert (device.runs(version), link("helper")) == (True, link("current"))


def test_a_rebooting_action_succeeds_once_the_device_serves_again(device):
    rollout = device.fleet.json("device", "run", "reboot")["id"]
    wait_for(device.machine.is_off, "the machine to go down")
    wait_for(lambda: not device.view()["online"])
    assert device.fleet.get(f"rollouts/{rollout}")["state"] == "running"
    device.cut_power()
    assert device.outcome(rollout)["state"] == "succeeded"
    assert device.view()["models"][device.site.name]["state"] == "serving"
    assert device.machine.run("journalctl -u jetfleet-helper").count("Running the action reboot") == 1
    tampering = (
        "runuser -u jetfleet -- find /var/lib/jetfleet-helper /etc/jetfleet /opt/jetfleet -writable -not -type l"
    )
    assert device.machine.run(tampering) == ""


def test_a_container_with_the_examples_mount_and_group_outlasts_a_restart_of_serving(device):
    (service,) = yaml.safe_load((ROOT / "examples/container/compose.yaml").read_text())["services"].values()
    (source, target, mode), (user, group) = service["volumes"][0].split(":"), service["user"].split(":")
    application = f"""
import os, time, jetfleet_client, numpy
client, x = jetfleet_client.Client(reconnect_for=60), dict(x=numpy.ones((1, 4), "f"))
for step in ("before", "after"):
    with client.hold(), client.together():
        print(step, client.infer("{device.site.name}", x)["y"].sum(), flush=True)
    while not os.path.exists("/restarted"):
        time.sleep(0.05)
"""

    def container(groups):
        script = f"mount --bind -o {mode} {source} /mnt; mount -t tmpfs none /var; mount -t tmpfs none /run"
        script += f"; mkdir -p {target}; mount --move /mnt {target}"
        script += f"; setpriv --reuid {user} --regid {group} {groups} {PYTHON} -c {shlex.quote(application)}"
        return f"unshare --mount --pid --ipc --net --fork --mount-proc sh -ec {shlex.quote(script)}"

    gid = device.machine.run("getent group jetfleet | cut -d: -f3").strip()
    restart = "until grep -q before /said; do kill -0 $!; sleep 0.1; done; systemctl restart jetfleet-runtime"
    said = device.machine.run(
        f"trap 'cat /said' EXIT; {container(f'--groups {gid}')} >/said 2>&1 & {restart}; touch /restarted; wait $!"
    )
    assert said.endswith("before 8.0\nafter 8.0\n")
    assert "group jetfleet" in device.machine.run(container("--clear-groups"), 1)
