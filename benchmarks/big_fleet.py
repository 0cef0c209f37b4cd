"""One server on SQLite under simulated devices, which share its machine: what a fleet costs at each size."""

import argparse
import contextlib
import itertools
import multiprocessing
import random
import sqlite3
import ssl
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import httpx
import psutil

from benchmarks.big_model import peak_mb
from benchmarks.swarm import Simulated, Swarm
from jetfleet_protocol.status import Health
from tests.support import models
from tests.support.fleet import Fleet
from tests.support.frames import spotter

TELEMETRY_INTERVAL_S = 300
SITES = 200
FLUSH_S = 10  # as an agent commits its single results
PAGES = ("/", "/?q=gate-001", "/alerts", "/devices/gate-00001", "/rollouts", "/rollouts/2", "/models", "/metrics")
RESULT = {
    "type": "inference",
    "model": "detector",
    "version": 1,
    "engine": "e" * 64,
    "latency_ms": 7.125,
    "predictions": [{"index": 0, "label": "person", "score": 0.91, "box": [10.5, 20.5, 110.0, 220.0]}],
}


class Measurements:
    def __init__(self, fleet: Fleet, swarm: Swarm) -> None:
        self.fleet, self.swarm, self.count = fleet, swarm, len(swarm.devices)
        self.server = psutil.Process(fleet.process.pid)

    def ask(self, query: str) -> int:
        with contextlib.closing(sqlite3.connect(self.fleet.home / "server.db")) as database:
            return int(database.execute(query).fetchone()[0] or 0)

    @contextlib.contextmanager
    def timed(self, what: str, units: Callable[[], int] | None = None) -> Iterator[None]:
        started, cpu_s = time.monotonic(), sum(self.server.cpu_times()[:2])
        yield
        cpu_ms = 1000 * (sum(self.server.cpu_times()[:2]) - cpu_s) / (units() if units else self.count)
        print(f"{self.count:6} {what:28} {time.monotonic() - started:6.1f} s {cpu_ms:8.3f} ms of CPU each", flush=True)

    def until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 900
        while not condition():
            assert self.fleet.alive()
            assert time.monotonic() < deadline
            time.sleep(0.25)

    def all_online(self) -> bool:
        return self.ask("SELECT count(session) FROM device WHERE held_generation = generation") == self.count

    def restart_broker(self) -> None:
        with self.timed("back after a broker restart"):
            self.fleet.broker().kill()
            self.until(lambda: not self.all_online())
            self.until(self.all_online)

    def roll_out(self, folder: Path) -> None:
        self.fleet.cli("model", "push", models.scaler(folder), "--name", "detector")
        with self.timed("rollout"):
            self.fleet.post("rollouts", model="detector", policy={"waves": ["100%"]})
            self.until(lambda: self.ask("SELECT state = 'succeeded' FROM rollout") == 1)
        assert self.ask("SELECT count(*) FROM target WHERE state = 'succeeded'") == self.count

    def single_changes(self, folder: Path, changes: int = 100) -> None:
        """Change one device at a time while a rollout to all is in its soak, and read the pages after each change."""
        self.fleet.cli("model", "push", models.scaler(folder, 3), "--name", "detector")
        self.fleet.post("rollouts", model="detector", policy={"waves": ["100%"], "soak_s": 86400})
        self.until(lambda: self.ask("SELECT count(*) FROM target WHERE state = 'soaking'") == self.count)
        self.until(self.all_online)

        def count_requests(device: Simulated) -> None:
            status = device.report.models["detector"]
            health = Health(requests=random.randrange(1, 10**6), errors=0, crashes=0, best_ms=1)
            device.change(models={"detector": status.model_copy(update={"health": health})})

        def unplug(device: Simulated) -> None:
            device.unplugged = True

        for what, change in (("one device's new figures", count_requests), ("one device drops out", unplug)):
            with self.timed(what, lambda: changes):
                for number in range(changes):
                    self.swarm.call(number, change)
                    time.sleep(0.1)
        for number in range(changes):
            self.swarm.call(number, Simulated.plug_in)
        self.until(self.all_online)
        headers = {"Authorization": f"Bearer {self.fleet.operator['token']}"}
        with httpx.Client(
            base_url=self.fleet.operator["url"], verify=self.fleet.tls, headers=headers, timeout=99
        ) as http:
            http.get(self.fleet.post("sign-in-links")["url"])
            for path in PAGES:
                times = []
                for number in range(15):
                    self.swarm.call(number, count_requests)
                    time.sleep(0.05)
                    times.append(1000 * http.get(path).raise_for_status().elapsed.total_seconds())
                print(
                    f"{self.count:6} {path:28} {statistics.median(times):4.0f} ms; the first {times[0]:.0f} ms",
                    flush=True,
                )
        self.fleet.post("rollouts/2/cancel")
        self.until(lambda: self.ask("SELECT count(*) FROM target WHERE open") == 0)

    def set_one_site(self, folder: Path) -> None:
        """Give each site a threshold of its own, and count the documents that one more change sends."""
        self.fleet.cli("model", "push", spotter(folder), "--name", "spotter", "--task", "yolov8")
        for site in range(SITES):
            members = f"id in ({','.join(device.name for device in self.swarm.devices[site::SITES])})"
            self.fleet.http.patch("device-labels", json={"select": [members], "labels": {"site": f"s{site}"}})
            self.fleet.post("thresholds/spotter", threshold=0.5, select=[f"site=s{site}"])
        self.until(self.all_online)
        before = [device.documents for device in self.swarm.devices]
        with self.timed("a threshold for one site", lambda: 1):
            self.fleet.post("thresholds/spotter", threshold=0.6, select=["site=s0"])
            self.until(self.all_online)
        told = [n for n, device in enumerate(self.swarm.devices) if device.documents > before[n]]
        print(f"{self.count:6} documents to {len(told)} devices, at {len({n % SITES for n in told})} of {SITES} sites")

    def idle(self, seconds: float) -> None:
        with self.timed("idle, for each second", lambda: int(seconds * self.count)):
            time.sleep(seconds)

    def ingest(self, seconds: float, rows_each: int) -> None:
        def flush(device: Simulated) -> None:
            for _ in range(rows_each):
                device.record("result", RESULT)

        stored = "SELECT count(*) FROM storedrecord"
        afters = [self.swarm.devices[page * (self.count - 101) // 8].name for page in range(8)]
        visit = (self.fleet.operator, self.fleet.home / "ca.crt", self.fleet.post("sign-in-links")["url"], afters)
        batches, before, started = int(self.count * seconds / FLUSH_S), self.ask(stored), time.monotonic()
        with (
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
            self.timed("results", lambda: batches * rows_each),
        ):
            pages = pool.submit(read_pages, *visit, started + seconds)
            for number in range(batches):
                time.sleep(max(0, started + number * seconds / batches - time.monotonic()))
                self.swarm.call(number % self.count, flush)
            rate = (self.ask(stored) - before) / (time.monotonic() - started)
            self.until(lambda: self.swarm.calm and all(d.acknowledged == d.recorded for d in self.swarm.devices))
        lost = batches * rows_each - self.ask("SELECT count(*) FROM storedrecord WHERE kind = 'result'")
        print(f"{self.count:6} {rate:,.0f} rows a second stored, of {batches * rows_each / seconds:,.0f}; {lost} lost")
        for path, times in pages.result().items():
            median, p95 = statistics.median(times), statistics.quantiles(times, n=20, method="inclusive")[-1]
            print(f"{self.count:6} {path:28} {median * 1000:4.0f} ms, p95 {p95 * 1000:.0f} ms, of {len(times)}")


def read_pages(
    operator: dict[str, str], ca: Path, link: str, afters: list[str], until: float
) -> dict[str, list[float]]:
    """Runs in its own process, or the simulated devices' pauses would count as the server's."""
    times: dict[str, list[float]] = {"100 devices, by API": [], "the dashboard's first page": []}
    headers, tls = {"Authorization": f"Bearer {operator['token']}"}, ssl.create_default_context(cafile=ca)
    with httpx.Client(base_url=operator["url"], verify=tls, headers=headers, timeout=99) as http:
        http.get(link)
        for after in itertools.takewhile(lambda _: time.monotonic() < until, itertools.cycle(afters)):
            answer = http.get("/api/v1/devices", params={"after": after, "limit": 100}).raise_for_status()
            times["100 devices, by API"].append(answer.elapsed.total_seconds())
            times["the dashboard's first page"].append(http.get("/").raise_for_status().elapsed.total_seconds())
            time.sleep(0.5)
    return times


def measure(count: int, seconds: float, rows_each: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        fleet = Fleet(folder := Path(scratch))
        fleet.configure(telemetry_interval_s=TELEMETRY_INTERVAL_S)
        with fleet:
            token, ca = fleet.post("enrolment-tokens", uses=count)["token"], fleet.home / "ca.crt"
            fleet.http.headers["Connection"] = "keep-alive"
            devices = [Simulated(f"gate-{n:05d}", token, fleet.http, folder, ca) for n in range(count)]
            fleet.http.headers["Connection"] = "close"
            with Swarm(devices) as swarm:
                measurements = Measurements(fleet, swarm)
                with measurements.timed("connected"):
                    measurements.until(measurements.all_online)
                measurements.roll_out(folder)
                measurements.single_changes(folder)
                measurements.ingest(seconds, rows_each)
                measurements.set_one_site(folder)
                measurements.restart_broker()
                measurements.idle(seconds)
                server, broker = peak_mb(fleet.process.pid), peak_mb(fleet.broker().pid)
                print(f"{count:6} peak memory: server {server} MiB, broker {broker} MiB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, nargs="+", default=[500, 5000])
    parser.add_argument("--seconds", type=float, default=60, help="of results, and of idling")
    parser.add_argument("--rows", type=int, default=21, help=f"from each device every {FLUSH_S} s")
    options = parser.parse_args()
    for size in options.devices:
        measure(size, options.seconds, options.rows)
