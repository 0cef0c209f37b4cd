"""A folder job that works through a backlog on the CPU backend, and what that costs an application beside it."""

import argparse
import io
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from jetfleet_client import Client
from tests.support import models
from tests.support.fleet import Fleet, wait_for
from tests.support.invariants import ResultCounts

FRAME_S = 1 / 30
COUNTS = "SELECT count(*), count(DISTINCT body ->> 'frame') FROM storedrecord WHERE body ->> 'type' = 'inference'"


def latencies_ms(client: Client, name: str, frames: int) -> list[float]:
    inputs, times = {"images": np.zeros((1, 3, 64, 64), np.float32)}, []
    for _ in range(frames):
        began = time.perf_counter()
        client.infer(name, inputs)
        times.append(1e3 * (time.perf_counter() - began))
        time.sleep(FRAME_S)
    return times


def summary(times: list[float]) -> str:
    return f"median {statistics.median(times):.2f} ms, p99 {np.percentile(times, 99):.2f} ms"


def measure(folder: Path, files: int) -> None:
    Image.new("RGB", (64, 64), "red").save(picture := io.BytesIO(), "JPEG")
    (inbox := folder / "inbox").mkdir()
    for number in range(files):
        (inbox / f"{number:06}.jpg").write_bytes(picture.getvalue())
    fleet = Fleet(folder)
    fleet.configure(device_upload_kb_s=10_000)
    with fleet, fleet.site(folder) as site:
        device, counts = site.device(sources={"inbox": inbox}), ResultCounts(fleet)
        site.deploy(models.answering(folder, {"scores": models.normal(1, 10)}), "--task", "classification")
        agent = psutil.Process(device.process.pid)
        with Client(device.state) as client:
            alone, beside = latencies_ms(client, site.name, 300), []
            before = peak = agent.memory_info().rss
            fleet.cli("job", "add", "backlog", "--model", site.name, "--source", "inbox", "--every", "1s")
            began = time.monotonic()
            while not beside or device.local()["jobs"].get("backlog", {}).get("backlog"):
                beside += latencies_ms(client, site.name, 90)
                peak = max(peak, agent.memory_info().rss)
            seconds = time.monotonic() - began
        wait_for(lambda: counts.ask(COUNTS)[0][0] >= files)
        results, distinct = counts.ask(COUNTS)[0]
        print(f"FIGURE {files:,} files: {results:,} results for {distinct:,} of them in {seconds:.0f} s")
        print(f"FIGURE the agent's memory: {before >> 20} MiB before, {peak >> 20} MiB at most")
        print(f"FIGURE an application alone: {summary(alone)}; beside the job: {summary(beside)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[10_000, 100_000])
    for files in parser.parse_args().files:
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch), files)


if __name__ == "__main__":
    main()
