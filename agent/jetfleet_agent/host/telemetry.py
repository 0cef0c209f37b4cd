"""One sample of the device's health. What cannot be read is absent, never 0."""

import time
from pathlib import Path
from typing import Any

import psutil

from jetfleet_agent.host.system import temperatures


class Sampler:
    def __init__(self, host_root: Path, state_dir: Path) -> None:
        self._host_root, self._state_dir = host_root, state_dir
        self._cpu_times = psutil.cpu_times()

    def sample(self) -> dict[str, Any]:
        memory, disk = psutil.virtual_memory(), psutil.disk_usage(str(self._state_dir))
        values = {
            "cpu_percent": self._cpu_percent(),
            "memory_total_mb": memory.total >> 20,
            "memory_available_mb": memory.available >> 20,
            "disk_total_mb": disk.total >> 20,
            "disk_free_mb": disk.free >> 20,
            "uptime_s": round(time.clock_gettime(time.CLOCK_BOOTTIME)),
            "temperatures_c": temperatures(self._host_root) or None,
        }
        return {name: value for name, value in values.items() if value is not None}

    def _cpu_percent(self) -> float | None:
        """Since the last sample. psutil.cpu_percent keeps that for each thread, and jobs change threads."""
        before, after = self._cpu_times, psutil.cpu_times()
        self._cpu_times = after
        total = sum(after) - sum(before)
        idle = after.idle + after.iowait - before.idle - before.iowait
        return round(max(0.0, 100 * (1 - idle / total)), 1) if total > 0 else None
