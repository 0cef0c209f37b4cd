"""How long a rollback and a refusal take on a device whose serving process has more clients than it admits."""

import argparse
import multiprocessing
import tempfile
import threading
import time
from contextlib import suppress
from multiprocessing.synchronize import Event
from pathlib import Path

import numpy as np
import pytest

from jetfleet_client import Client, Unavailable
from jetfleet_runtime.serve import MAX_CONNECTIONS
from tests.support import models
from tests.support.fleet import Fleet, wait_for
from tests.support.interpreters import SimulatedJetson

SLOW = {"x": np.full((1, 4), 13, np.float32)}  # the TensorRT double takes 0.1 s for this


def crowd(state: Path, name: str, clients: int, stop: Event) -> None:
    def ask() -> None:
        client = Client(state, timeout=None, spin=False)
        while True:
            try:
                client.infer(name, SLOW)
            except Unavailable:
                time.sleep(0.5)

    for _ in range(clients):
        threading.Thread(target=ask, daemon=True).start()
    stop.wait()


def _admits(state: Path) -> bool:
    with suppress(Unavailable):
        return bool(Client(state).models())
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, nargs="+", default=[0, 1, 128, 306, 1000])
    options, processes = parser.parse_args(), multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, Fleet(folder := Path(scratch)) as fleet, fleet.site(folder) as site:
        (jetson := SimulatedJetson(folder, "10.3.0")).misbehave("slow_on_13")
        device = site.device(**jetson.settings)
        site.deploy(models.scaler(folder, 2))
        second = site.push(models.scaler(folder, 3))
        for clients in options.clients:
            site.reach(rollout := site.assign(second, max_slowdown=1e6), "succeeded")
            load = processes.Process(target=crowd, args=(device.state, site.name, clients, stop := processes.Event()))
            load.start()
            time.sleep(5)
            started = time.monotonic()
            if clients >= MAX_CONNECTIONS:
                with pytest.raises(Unavailable):
                    Client(device.state).models()
            refused = time.monotonic()
            fleet.post(f"rollouts/{rollout}/rollback")
            site.reach(rollout, "rolled_back")
            refusal = f", and one more was refused in {refused - started:.2f} s" * (clients >= MAX_CONNECTIONS)
            print(f"{clients:5} clients: rolled back in {time.monotonic() - refused:.2f} s{refusal}", flush=True)
            stop.set()
            load.join()
            wait_for(lambda: site.serving() == [1] and _admits(device.state))


if __name__ == "__main__":
    main()
