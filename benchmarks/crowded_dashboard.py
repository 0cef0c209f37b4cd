"""A server with simulated devices in every kind of trouble, to look at the dashboard with and to time its pages."""

import argparse
import math
import random
import signal
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx

from benchmarks.swarm import ORIN, Simulated, Swarm
from jetfleet_protocol.status import Failure, Finding, Platform
from tests.support import models
from tests.support.fleet import Fleet, wait_for
from tests.support.ports import reserved_ports

SITES = ("berlin", "osaka", "austin", "lagos", "lima", "oslo", "perth", "pune")
PLATFORMS = (
    ORIN.model_copy(update={"jetpack": "6.2", "l4t": "36.4.3"}),
    Platform(
        fingerprint="xavier",
        usable=True,
        backend="tensorrt",
        version="8.5.2",
        module="Simulated Xavier NX",
        jetpack="5.1.2",
    ),
)
PAGES = (
    *("/", "/?q=site=osaka", "/?q=xavier+detector:1", "/?by=site", "/devices/gate-0001?hours=24", "/enrol"),
    *("/selection?select=id=gate-*", "/alerts", "/models", "/models/detector", "/models/detector/1", "/push"),
    *("/rollouts", "/rollouts/2", "/start/models", "/results", "/results?select=site=osaka&label=person", "/captures"),
    "/metrics",
)
WRONG = Failure(kind="check_failed", cause="The fp16 engine answers wrongly.", remedy="Push it with `--fp32-retry`.")
NO_GPU = Finding(code="no_gpu", severity="error", cause="No GPU is visible.", remedy="Reboot.")


def furnish(device: Simulated, number: int) -> None:
    dice = random.Random(number)
    warmth, disk_mb = 91 if number % 83 == 1 else dice.uniform(45, 65), 600 if number % 131 == 9 else 21_000

    def sample(at: float) -> dict[str, Any]:
        busy = 0.6 + 0.3 * math.sin(at / 14_000 + number) + dice.uniform(-0.06, 0.06)
        load = {"engine": "e", "requests": 900, "errors": 200 * (number % 400 == 17), "per_second": round(30 * busy, 1)}
        return {
            "source": "simulated",
            "cpu_percent": round(45 * busy),
            "gpu_percent": round(100 * busy),
            "temperatures_c": {"gpu": round(warmth + 8 * (busy - 0.6), 1)},
            "power_w": round(6 + 11 * busy, 1),
            "memory_available_mb": round(4200 - 500 * busy),
            "disk_free_mb": disk_mb,
            "models": {"detector": load | {"p50_ms": round(7 + busy, 2)}},
        }

    device.sample = sample
    for _ in range(10):
        found = {"label": dice.choice(["person", "car"]), "score": round(dice.random(), 2)}
        device.record("result", {"type": "inference", "model": "detector", "version": 1, "predictions": [found]})
    device.change(platform=PLATFORMS[number % 3 == 0])
    for age_s in range(86400, 0, -300) if number < 3 else ():
        device.record("telemetry", sample(time.time() - age_s), time.time() - age_s)


def break_down(device: Simulated) -> None:
    device.change(platform=ORIN.model_copy(update={"usable": False, "fingerprint": "broken"}), findings=(NO_GPU,))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1000)
    parser.add_argument("--stay", action="store_true", help="keep running, and print the operator's file")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as scratch:
        folder, (port,) = Path(scratch), reserved_ports(1)
        fleet = Fleet(folder)
        fleet.configure(telemetry_interval_s=60, http_port=port, dashboard_url=f"http://127.0.0.1:{port}")
        with fleet:
            tokens = [fleet.post("enrolment-tokens", labels={"site": s}, uses=options.devices)["token"] for s in SITES]
            devices = [
                Simulated(f"gate-{n:04d}", tokens[n % len(SITES)], fleet.http, folder, fleet.home / "ca.crt")
                for n in range(options.devices)
            ]
            for number, device in enumerate(devices):
                furnish(device, number)
            with Swarm(devices) as swarm:
                _stage(fleet, swarm, folder)
                _time_pages(fleet)
                while options.stay:
                    print(f"JETFLEET_CONFIG={fleet.env['JETFLEET_CONFIG']}", flush=True)
                    time.sleep(3600)


def _stage(fleet: Fleet, swarm: Swarm, folder: Path) -> None:
    count, samples = len(swarm.devices), models.npz(folder, x=models.normal(8, 4))
    wait_for(lambda: fleet.get("status")["online"] == count, "every device")
    for factor in (2, 3):
        fleet.cli(
            "model",
            "push",
            models.scaler(folder, factor),
            "--name",
            "detector",
            "--samples",
            samples,
            "--precision",
            "fp16",
        )
    fleet.cli("rollout", "start", "detector:1", "--wait")
    for kind in ("offline", "runtime_broken"):
        fleet.cli("alerts", "set", kind, "--after", "5s")
    for number in range(count):
        if number % len(SITES) == 3 and number % 40 != 3:
            swarm.call(number, lambda device: setattr(device, "unplugged", True))
        elif number % 500 == 22:
            swarm.call(number, break_down)
        elif number % 12 == 9:
            swarm.call(number, lambda device: setattr(device, "failure", WRONG))
    wait_for(lambda: count < 50 or "offline" in [group["kind"] for group in fleet.get("status")["alerts"]])
    fleet.cli(
        "rollout",
        "start",
        "detector:2",
        "--waves",
        "1,10%,50%,100%",
        "--soak",
        "10s",
        "--max-failures",
        "20%",
        "--min-requests",
        "0",
        "--approve",
    )


def _time_pages(fleet: Fleet) -> None:
    with httpx.Client(
        follow_redirects=True, timeout=60, headers={"Authorization": f"Bearer {fleet.operator['token']}"}
    ) as browser:
        base = browser.get(fleet.post("sign-in-links")["url"]).url
        for path in PAGES:
            times = [browser.get(base.join(path)).raise_for_status().elapsed.total_seconds() for _ in range(9)]
            print(
                f"{path:40} {statistics.median(times) * 1000:5.0f} ms; the first {times[0] * 1000:.0f} ms", flush=True
            )


if __name__ == "__main__":
    main()
