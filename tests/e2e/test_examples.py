import ast
import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np

from jetfleet_protocol.enrolment import fingerprint_of
from tests.support import models
from tests.support.needs import ROOT


def example(*command, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path} | {name: str(value) for name, value in variables.items()}
    return subprocess.run(command, cwd=ROOT / "examples", env=env, capture_output=True, text=True)


def test_the_camera_names_the_strongest_colour_of_each_frame(site, tmp_path):
    device, nodes = site.device(), [models.node("GlobalAveragePool", ["x"], ["y"])]
    site.deploy(models.save(tmp_path, nodes, {"x": [1, 3, 16, 24]}, {"y": [1, 3, 1, 1]}), "--task", "classification")
    video = cv2.VideoWriter(str(tmp_path / "video.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, (64, 48))
    for blue_green_red in ((0, 0, 255), (255, 0, 0)):
        video.write(np.full((48, 64, 3), blue_green_red, np.uint8))
    video.release()
    done = example(sys.executable, "camera.py", site.name, tmp_path / "video.avi", JETFLEET_STATE_DIR=device.state)
    best = [ast.literal_eval(line.partition("ms: ")[2])[0]["index"] for line in done.stdout.splitlines()]
    assert best == [0, 2], done.stderr


def test_the_deepstream_hook_names_each_new_plan(site, tmp_path):
    device, named = (
        site.device(models={site.name: {"build_only": True, "hook": [ROOT / "examples/deepstream-hook"]}}),
        [],
    )
    for factor in (2, 3):
        site.deploy(models.scaler(tmp_path, factor))
        named.append(Path((device.state / f"run/{site.name}.override").read_text().rpartition("=")[2].strip()))
        assert named[-1].samefile(device.state / f"current/{site.name}/model.plan")
    assert named[0] != named[1]


def test_the_ci_job_can_be_run_again_after_a_failure_at_any_step(fleet, tmp_path):
    secrets = {
        "JETFLEET_URL": fleet.operator["url"],
        "JETFLEET_FINGERPRINT": fingerprint_of((fleet.home / "ca.crt").read_text()),
        "JETFLEET_TOKEN": fleet.post("operators", name="ci", models=["m"])["token"],
    }
    model, samples = models.scaler(tmp_path), models.npz(tmp_path, **models.X)

    def release(file=model, timeout="1s"):
        return example(
            "./ci-rollout", "m", file, samples, SOAK="1s", NOTE="1a2b", TIMEOUT=timeout, **secrets
        ).returncode

    with fleet.site(tmp_path) as site:
        assert (release(samples), release()) == (1, 1)  # at the push, and with no device in staging
        staging, production = (site.enrolled_device({"stage": stage}) for stage in ("staging", "production"))
        assert release() == 75
        staging.start()
        fleet.cli("rollout", "wait", 1)
        assert release() == 75
        production.start()
        assert (release(timeout="5m"), release()) == (0, 0)
        assert [device.model("m")["version"] for device in site.devices] == [1, 1]
    assert [each["note"] for each in (*fleet.get("models"), *fleet.get("rollouts"))] == ["1a2b"] * 3
