"""Two models that must be used at the same version, and an application that asks both for each frame."""

import threading
from contextlib import contextmanager, nullcontext

from jetfleet_client import Client, InferenceError
from tests.support import models
from tests.support.fleet import wait_for
from tests.support.models import X


class Pair:
    """Version n of either multiplies by n."""

    def __init__(self, site):
        self.site, self.names, self.latest = site, (f"{site.name}-a", f"{site.name}-b"), 0

    def push(self, second_is_bad=False):
        folder, self.latest = self.site.folder, self.latest + 1
        wrong = ("--samples", models.npz(folder, **X), "--expected", models.npz(folder, y=-X["x"]))
        flags = ((), wrong if second_is_bad else ())
        model = models.scaler(folder, self.latest)
        return [self.site.push(model, *more, name=name) for name, more in zip(self.names, flags, strict=True)]

    def assign(self, references, supersede=False, **policy):
        request = {"model": references[0], "together": references[1:], "select": [self.site.select[1]]}
        return self.site.fleet.post("rollouts", **request, supersede=supersede, policy=policy)["id"]

    def on(self, device):
        """The versions that the server sees serving there."""
        return [model["version"] if (model := device.model(name)).get("engine") else None for name in self.names]


@contextmanager
def pipeline(device, pair, threads=1, together=True, pause_s=0.002):
    """Yields a list that gains the versions which answered each frame, or the error."""
    stop, frames = threading.Event(), []

    def run():
        with Client(device.state, reconnect_for=30) as client:
            while not stop.is_set():
                try:
                    with client.together() if together else nullcontext():
                        first = client.infer(pair.names[0], X).version
                        stop.wait(pause_s)
                        frames.append((first, client.infer(pair.names[1], X).version))
                except InferenceError as error:
                    frames.append(error)
                    stop.wait(0.05)

    workers = [threading.Thread(target=run) for _ in range(threads)]
    for worker in workers:
        worker.start()
    try:
        wait_for(lambda: frames, "a first frame")
        yield frames
    finally:
        stop.set()
        for worker in workers:
            worker.join()


def mixed(frames):
    return [frame for frame in frames if isinstance(frame, tuple) and frame[0] != frame[1]]
