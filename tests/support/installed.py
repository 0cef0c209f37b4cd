"""A device that the installer has set up under real systemd, and that allows upgrades and a reboot."""

import json
from contextlib import contextmanager

from tests.support import models
from tests.support.fleet import wait_for
from tests.support.machines import Machine, debian
from tests.support.operations import wheel

PYTHON = "/opt/jetfleet/current/bin/python"
SETTINGS = "upgrades = true\nupgrade_deadline_s = 30\nkeepalive_s = 5\n[actions.reboot]\nreboot = true\n"
# Logs the start and end of each request that was slow or failed.
APPLICATION = """
import sys, time, jetfleet_client, numpy
client = jetfleet_client.Client()
while True:
    began = time.monotonic()
    try:
        right = client.infer(sys.argv[1], dict(x=numpy.ones((1, 4), "f")))["y"].sum() == 8
    except jetfleet_client.InferenceError:
        right = False
    print(int(right), time.monotonic() - began, flush=True)
    time.sleep(0.03)
"""


class Installed:
    def __init__(self, site, machine, shared):
        self.site, self.fleet, self.machine = site, site.fleet, machine
        (self._wheel,) = (shared / "jetfleet/wheels").glob("jetfleet-*.whl")

    def release(self, version, **appended):
        """Keywords name modules, with two underscores for a slash."""
        changes = {f"{name.replace('__', '/')}.py": text for name, text in appended.items()}
        return wheel(self.site.folder, version, self._wheel, changes)

    def upgrade(self, file, **more):
        version = self.fleet.json("agent", "push", file)["version"]
        return self.fleet.post("upgrades", version=version, select=[self.site.select[1]], **more)["id"]

    def outcome(self, rollout):
        def ended():
            view = self.fleet.get(f"rollouts/{rollout}")
            return view["state"] in ("succeeded", "failed") and view["devices"][0]

        return wait_for(ended, f"rollout {rollout} to end", 400)

    def steps(self):
        """The helper's record of each operation that has not ended."""
        records = (self.machine.root / "var/lib/jetfleet-helper").glob("*.operation")
        return {json.loads(path.read_text())["state"] for path in records} - {"done", "failed"}

    def view(self):
        return self.fleet.get(f"devices/{self.site.name}")

    def runs(self, version):
        """Wait until that agent is online and the model serves."""

        def does():
            view = self.view()
            serving = view["models"].get(self.site.name, {}).get("state") == "serving"
            return view["online"] and view["agent_version"] == version and serving

        wait_for(does, f"agent {version} to serve")
        assert self.machine.run("jetfleet-agent --version").strip() == version
        return True

    def cut_power(self):
        self.machine.lose_power()
        self.machine.boot()

    @contextmanager
    def application(self):
        """Yields a list that afterwards holds whether each request was answered rightly, and how long it took."""
        (self.machine.root / "application.py").write_text(APPLICATION)
        (log := self.machine.root / "application.log").write_text("")
        output, requests = "--property StandardOutput=append:/application.log", []
        self.machine.run(f"systemd-run --collect --unit application {output} {PYTHON} /application.py {self.site.name}")
        wait_for(log.read_text)
        yield requests
        self.machine.run("systemctl stop application")
        requests += [(right == "1", float(took)) for right, took in map(str.split, log.read_text().splitlines())]


@contextmanager
def installed(site, shared):
    with Machine(debian(), site.folder / "root", site.name, shared) as machine:
        (settings := machine.root / "etc/jetfleet/agent.toml").parent.mkdir()
        settings.write_text(SETTINGS)
        machine.run(f"/host/jetfleet/install --cpu --token {site.token()}")
        site.deploy(models.scaler(site.folder, 2))
        yield Installed(site, machine, shared)
