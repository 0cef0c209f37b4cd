"""Versions of the colour detector, and an application that keeps them busy."""

import threading
from contextlib import contextmanager

import cv2

from jetfleet_client import Client
from tests.support import testsets
from tests.support.fleet import wait_for
from tests.support.frames import LABELS, scene, spotter

CHANGED = "--allow-interface-change"  # which another colour order or normalisation needs first
SHADOW = ("--shadow", "4s", "--min-frames", 2, CHANGED)


def first_version(site, folder, *flags):
    cv2.imwrite(str(picture := folder / "scene.png"), scene())
    (labels := folder / "labels.txt").write_text("\n".join(LABELS))
    site.deploy(spotter(folder), "--task", "yolov8", "--labels", labels, "--samples", picture, *flags)


def next_version(site, *flags, status=0):
    return site.fleet.cli("model", "push", *flags, "--from", f"{site.name}:1", status=status)


def roll_out_in_shadow(site, reference, *flags, status=0):
    """A busy machine may compare too few frames in the time. The rollout is then started again with a longer shadow."""
    for seconds in (4, 12, 36):
        said = site.roll_out(reference, *SHADOW, "--shadow", f"{seconds}s", *flags, status=None)
        rollout = site.fleet.get("rollouts")[-1]
        if rollout["state"] != "paused" or "held anything to compare" not in rollout["reason"]:
            assert said.returncode == status, said.stdout + said.stderr
            return said
        site.fleet.cli("rollout", "cancel", rollout["id"], "--wait")
    raise AssertionError(rollout["reason"])


@contextmanager
def application(*asks):
    """Yields the versions that have answered."""
    stop, versions = threading.Event(), set()

    def run():
        while not stop.wait(0.03):
            versions.update(ask().version for ask in asks)

    (thread := threading.Thread(target=run)).start()
    try:
        yield versions
        assert thread.is_alive()
    finally:
        stop.set()
        thread.join()


def camera(device, name):
    client, frames = (
        Client(device.state),
        (testsets.squares(seed)[0].repeat(6, 0).repeat(6, 1) for seed in range(10**6)),
    )
    return lambda: client.predict(name, next(frames))


def score_and_capture(fleet, device, folder):
    """Give the device a model with a test set, and return its first capture. It must allow captures."""
    (labels := folder / "labels.txt").write_text("\n".join(LABELS))
    flags = (
        "--name",
        "squares",
        "--task",
        "yolov8",
        "--labels",
        labels,
        "--test-set",
        testsets.yolo(folder / "set", 3),
    )
    fleet.cli("model", "push", spotter(folder), *flags)
    fleet.cli("rollout", "start", "squares", "--select", f"id={device.id}", "--wait")
    assert device.model("squares")["accuracy"]["mAP50"] == 1
    fleet.cli("model", "capture", "squares", "--max-score", 1, "--per-day", 1)
    with application(camera(device, "squares")):
        return wait_for(lambda: fleet.get("captures"))[0]
