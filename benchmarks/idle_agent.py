"""What an agent costs while nothing happens: default settings, one model serving, a made-up Orin's sensors."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from jetfleet_protocol.messages import DEFAULT_TELEMETRY_INTERVAL_S
from tests.support import boards, models
from tests.support.fleet import Fleet
from tests.support.proxy import Proxy

MONTH_S = 30 * 86400
PRELOAD = "import jetfleet_agent.cli, jetfleet_agent.daemon, sqlalchemy.dialects.sqlite"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3 * DEFAULT_TELEMETRY_INTERVAL_S)
    seconds = parser.parse_args().seconds
    # The installer writes this bytecode too. Compiling at the start would leave the agent larger.
    subprocess.run([sys.executable, "-OO", "-c", PRELOAD], env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""}, check=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        fleet = Fleet(folder)
        fleet.configure(telemetry_interval_s=DEFAULT_TELEMETRY_INTERVAL_S)
        with fleet, Proxy(fleet.mqtt_port) as proxy, fleet.site(folder) as site:
            device = site.enrolled_device(host_root=boards.orin(folder / "root"))
            device.variables["PYTHONOPTIMIZE"] = "2"  # as in its unit
            proxy.route(device)
            agent = psutil.Process(device.start().process.pid)
            first_bytes = proxy.passed + proxy.returned
            site.deploy(models.answering(folder, {"scores": models.normal(1, 10)}), "--task", "classification")
            time.sleep(15)
            bytes_before, cpu_before = proxy.passed + proxy.returned, sum(agent.cpu_times()[:4])
            time.sleep(seconds)
            used, cpu = proxy.passed + proxy.returned - bytes_before, sum(agent.cpu_times()[:4]) - cpu_before
            memory = agent.memory_info()
            print(f"Resident: {memory.rss / 1e6:.1f} MB, of which {memory.shared / 1e6:.1f} MB are mapped libraries")
            print(f"CPU, with the processes that it starts: {100 * cpu / seconds:.2f}% of a core")
            print(f"At the socket, TLS included: {used} bytes, or {used * MONTH_S / seconds / 1e6:.1f} MB a month")
            print(f"Connecting: {first_bytes} bytes")


if __name__ == "__main__":
    main()
