"""One application, client or device must not hold up the rest, or make a command say what is not so."""

import http.client
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import numpy as np
import psutil
import pytest

from jetfleet_client import Client, InferenceError
from jetfleet_server.cli.uploads import Uploads
from jetfleet_server.modelfiles.description import describe_version
from jetfleet_server.models.push import MAX_WAITING
from tests.support import models
from tests.support.fleet import Daemon, run, wait_for
from tests.support.interpreters import SimulatedJetson
from tests.support.models import X


def test_a_rollback_or_undeploy_that_an_application_holds_off_is_no_success(site, tmp_path):
    device, cli = site.device(), site.fleet.cli
    reference = site.push(models.scaler(tmp_path))
    for undo in ("rollback", "undeploy"):
        site.reach(rollout := site.assign(reference), "succeeded")
        words = ("rollout", undo, rollout) if undo == "rollback" else ("model", undo, site.name)
        with Client(device.state).hold():
            assert device.id in cli(*words, "--wait", "--timeout", "1s", status=1).stderr
            wait_for(lambda: "holds the switch lock" in device.update(site.name).get("detail", ""))
            assert device.infer(site.name, X).version == 1
        wait_for(lambda: site.serving() == [None])
    assert "no selected device serves it" in cli("model", "undeploy", site.name, "--wait").stdout


def test_one_hang_of_a_new_version_is_enough(site, tmp_path):
    jetson = SimulatedJetson(tmp_path, "10.3.0")
    device = site.device(request_deadline_s=3, **jetson.settings)
    site.deploy(models.scaler(tmp_path, 1))
    jetson.misbehave("hang_on_13")
    site.reach(rollout := site.assign(site.push(models.scaler(tmp_path, 2))), "succeeded")

    def version_for_unlucky():
        with suppress(InferenceError):
            return device.infer(site.name, {"x": np.full((1, 4), 13, "f")}).version

    assert wait_for(version_for_unlucky) == 1
    # The device's own status shows the failure only until the server assigns it the old version again.
    assert "It hung" in wait_for(lambda: site.fleet.get(f"rollouts/{rollout}")["devices"][0]["failure"])["cause"]
    assert (device.state / "run/serving.log").read_text().count("does not finish running") == 1


def intakes(fleet):
    children = psutil.Process(fleet.process.pid).children()
    with suppress(psutil.Error):
        return [child for child in children if "jetfleet_server.intake.main" in child.cmdline()]


def test_pushes_queue_up_to_a_limit_and_end_with_their_clients(site, tmp_path):
    fleet, name = site.fleet, f"{site.name}-abandoned"
    site.device()
    site.reach(rollout := site.assign(site.push(models.scaler(tmp_path))), "succeeded")
    request = (uploads := Uploads()).request(
        *describe_version({"model": models.scaler(tmp_path, 5), "name": name}, None)[:3]
    )
    for sha256, path in uploads.paths.items():
        fleet.http.put(f"files/{sha256}", content=path.read_bytes()).raise_for_status()
    headers = {"Authorization": f"Bearer {fleet.operator['token']}", "Content-Type": "application/json"}
    with ThreadPoolExecutor(40) as pool, ExitStack() as stack:

        def push():
            client = stack.enter_context(
                closing(http.client.HTTPSConnection("127.0.0.1", fleet.https_port, context=fleet.tls))
            )
            client.request("POST", "/api/v1/models", request.model_dump_json(), headers)
            stack.callback(socket.socket.shutdown, client.sock, socket.SHUT_RDWR)
            return pool.submit(lambda: client.getresponse().status)

        push()
        (running,) = wait_for(lambda: intakes(fleet))
        running.suspend()
        more = [push() for _ in range(39)]
        wait_for(lambda: [each.result() for each in more if each.done()] == [429] * (39 - MAX_WAITING), "refusals")
        assert site.name in fleet.cli("model", "list").stdout
        fleet.cli("rollout", "rollback", rollout, "--wait")
    wait_for(lambda: not running.is_running(), "the push to be cancelled")
    assert site.push(models.scaler(tmp_path, 6), name=name) == f"{name}:1"


def test_two_pushes_share_a_samples_file(site, tmp_path):
    samples = models.npz(tmp_path, x=models.normal(3, 4, seed=77))

    def push(factor):
        flags = ("--name", f"{site.name}-{factor}", "--samples", samples)
        return run("jetfleet_server", "model", "push", models.scaler(tmp_path, factor), *flags, env=site.fleet.env)

    with ThreadPoolExecutor() as pool:
        assert all("Pushed" in done.stdout for done in pool.map(push, (2, 3)))


def test_reporting_is_turned_off_only_where_it_is_selected(site, tmp_path):
    first, second = site.enrolled_device({"rack": "A7"}), site.enrolled_device({"rack": "B1"})
    site.push(models.scaler(tmp_path))

    def reporting():
        (job,) = (job for job in site.fleet.json("job", "list") if job["reporting"]["model"] == site.name)
        return list(job["devices"])

    site.fleet.cli("model", "report", site.name, *site.select)
    assert reporting() == [first.id, second.id]
    site.fleet.cli("model", "report", site.name, "--off", "--select", "rack=A7")
    assert reporting() == [second.id]
    assert "selector" in site.fleet.cli("device", "label", first.id, "sum==1+1", status=1).stderr


def test_a_follower_of_results_moves_past_those_that_it_does_not_want(site, tmp_path):
    device = site.device()
    site.deploy(models.scaler(tmp_path))
    device.infer(site.name, X)
    newest = wait_for(lambda: site.fleet.get("results", device=device.id))[-1]["id"]
    answer = site.fleet.http.get("results", params={"after": 0, "label": "never seen"})
    assert (answer.json(), int(answer.headers["Jetfleet-Next-After"]) >= newest) == ([], True)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_backup_leaves_nothing_for_good(tmp_path, stop):
    home, out = tmp_path / "server", tmp_path / "out"
    out.mkdir()
    run("jetfleet_server", "server", "init", "--dir", home, "--bind", "127.0.0.1")
    with (home / "keys/large").open("wb") as file:
        file.truncate(1 << 32)  # so that the backup is still at work when it is stopped
    backup = Daemon(tmp_path / "log", "jetfleet_server", "server", "backup", out / "backup.tar", "--dir", home)
    backup.launch()
    wait_for(lambda: backup.alive() and list(out.glob("*/backup")))
    os.kill(backup.process.pid, stop)
    backup.process.wait()
    assert len(os.listdir(out)) == (stop == signal.SIGKILL)
    (home / "keys/large").unlink()
    run("jetfleet_server", "server", "backup", out / "backup.tar", "--dir", home)
    assert os.listdir(out) == ["backup.tar"]
