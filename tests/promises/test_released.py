"""The first release itself, installed from git, beside this one."""

import subprocess
import sys
import tarfile

import pytest

from tests.support import detectors, models
from tests.support.fleet import Device, Fleet, run, wait_for
from tests.support.needs import ROOT

RELEASE = "7beaa96"
APPLICATION = """
import sys, numpy, jetfleet_client
with jetfleet_client.Client(sys.argv[1], reconnect_for=60) as client, client.hold():
    answer, session = client.infer("scaler", {"x": numpy.float32([[1, 2, 3, 4]])}), client.session("scaler")
    session.inputs["x"][:] = 2
    print(jetfleet_client.__file__, answer.version, answer["y"][0, 0], session.run()["y"][0, 0])
"""


@pytest.fixture
def released(tmp_path):
    """Return the variables under which Python finds that release first."""
    if subprocess.run(["git", "archive", "-o", tmp_path / "source.tar", RELEASE], cwd=ROOT).returncode:
        pytest.skip(f"needs a clone whose history has {RELEASE}")
    with tarfile.open(tmp_path / "source.tar") as source:
        source.extractall(tmp_path / "source", filter="data")
    run(
        "pip", "install", "--no-deps", "--no-build-isolation", "--target", tmp_path / "old", tmp_path / "source", env={}
    )
    return {"PYTHONPATH": str(tmp_path / "old")}


def test_its_agent_its_client_and_its_data_work_with_this_release(released, tmp_path):
    def old_cli(*arguments):
        return run("jetfleet_server", *arguments, env=released | fleet.env).stdout

    def old_application():
        command = [sys.executable, "-c", APPLICATION, device.state]
        path, *answers = subprocess.check_output(command, env=released, text=True).split()
        assert path.startswith(released["PYTHONPATH"])
        return list(map(float, answers))

    run("jetfleet_server", "server", "init", "--dir", tmp_path / "server", "--bind", "127.0.0.1", env=released)
    fleet, samples = Fleet(tmp_path), models.npz(tmp_path, **models.X)
    device = Device(fleet, tmp_path, "gate")
    fleet.variables, device.variables = released, released
    device.configure()
    with fleet, fleet.site(tmp_path) as site:
        site.devices.append(device)
        device.cli("enroll", site.token(), "--id", "gate", env=released)
        device.start()
        old_cli("model", "push", models.scaler(tmp_path, 2), "--name", "scaler", "--samples", samples)
        old_cli("rollout", "start", "scaler", "--wait")
        fleet.cli("infer", "gate", "scaler", samples)
        before = wait_for(lambda: fleet.get("results", type="inference"))

        # Its server's data and its agent, under the new server.
        fleet.stop()
        fleet.variables = {}
        fleet.start()
        assert fleet.get("results", type="inference") == before
        old_cli("model", "push", models.scaler(tmp_path, 3), "--name", "scaler", "--samples", samples)
        old_cli("rollout", "start", "scaler", "--wait")
        assert ("gates" in device.local()["capabilities"], old_application()) == (False, [2, 3, 6])
        for listing in ("rollout list", "model list", "device show gate"):
            assert "scaler:2" in old_cli(*listing.split())
        limited = tmp_path / "limited.toml"
        detector = models.answering(tmp_path, detectors.OUTPUTS["yolov8"])
        limited.write_text(f'model = "{detector.name}"\ntask = "yolov8"\nbox_limits = {{min_width = 8}}\n')
        assert "The agent on gate is too old" in site.deploy(limited, name="limited", status=1).stderr

        # Its device's data and its client, under the new agent.
        fleet.stop()
        old_application()  # so that there is a summary which the server has not had
        device.stop()
        unsent, downloads = set(device.outbox()), device.log.count("Downloading")
        device.variables = {}
        device.launch()
        assert old_application() == [2, 3, 6]
        fleet.start()
        assert wait_for(lambda: {(r["stream"], r["sequence"]) for r in fleet.get("results")} & unsent)
        fleet.cli("rollout", "rollback", 2, "--wait")
        assert old_application() == [1, 2, 4]
        assert (device.log.count("Downloading"), device.view()["records_dropped"]) == (downloads, 0)
        site.roll_out("limited")
