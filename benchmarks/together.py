"""What `client.together()` adds to a frame that asks two tiny models."""

import statistics
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

from jetfleet_client import Client
from tests.support import models
from tests.support.fleet import Fleet

NAMES = ("first", "second")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, Fleet(folder := Path(scratch)) as fleet, fleet.site(folder) as site:
        device = site.device()
        for name in NAMES:
            site.deploy(models.scaler(folder), name=name)
        with Client(device.state) as client:
            ways = {"apart": nullcontext, "together": client.together}
            times: dict[str, list[float]] = {way: [] for way in ways}
            for _ in range(3000):
                for way, block in ways.items():
                    started = time.perf_counter()
                    with block():
                        for name in NAMES:
                            client.infer(name, models.X)
                    times[way].append(1000 * (time.perf_counter() - started))
    for way, each in times.items():
        print(f"{way:9} {statistics.median(each):.3f} ms")


if __name__ == "__main__":
    main()
