"""One sample from all sources: jetson-stats first, then sysfs, then NVML, each filling the gaps of the one before."""

import statistics
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from pydantic import ValidationError

from jetfleet_agent.host.system import boot_id, zone_name
from jetfleet_agent.sensors import readers, sysfs
from jetfleet_protocol.telemetry import MAX_WORD_CHARS, MAX_ZONES, Telemetry

GLANCE_INTERVAL_S = 10


class Sampler:
    def __init__(self, host_root: Path, state_dir: Path) -> None:
        self._host_root, self._state_dir = host_root, state_dir
        self._jetson_stats, self._nvml = readers.jetson_stats(host_root), readers.nvml(host_root)
        self._cpu_times = psutil.cpu_times()
        self._gpu_loads: deque[float] = deque(maxlen=10_000)
        self._was_throttled = False

    def glance(self) -> None:
        """Take one reading of the GPU's load and throttling.

        They show only the present moment, so a sample uses many.
        """
        if (load := sysfs.gpu_percent(self._host_root)) is not None:
            self._gpu_loads.append(load)
        self._was_throttled |= bool(sysfs.throttled(self._host_root))

    def sample(self) -> Telemetry:
        of_system = self._of_system()
        readings = {
            "jetson-stats": _sound(self._jetson_stats.reading()),
            "sysfs": _sound(sysfs.reading(self._host_root)),
        }
        if not any("gpu_percent" in values for values in readings.values()):
            readings["nvml"] = _sound(self._nvml.reading())
        board: dict[str, Any] = {}
        for values in reversed(readings.values()):
            board |= values | {"temperatures_c": board.get("temperatures_c", {}) | values.get("temperatures_c", {})}
        loads, self._gpu_loads = self._gpu_loads, deque(maxlen=self._gpu_loads.maxlen)
        if loads:
            board["gpu_percent"] = statistics.fmean(loads)
        if self._was_throttled:
            board["throttled"], self._was_throttled = True, False
        problem = self._jetson_stats.problem or (self._nvml.problem if "nvml" in readings else None)
        return Telemetry(
            **_sound(of_system | board),
            source="+".join(name for name, values in readings.items() if values and _adds(name, readings)) or "psutil",
            source_problem=problem and problem[:200],
        )

    def _of_system(self) -> dict[str, Any]:
        memory, swap = psutil.virtual_memory(), psutil.swap_memory()
        disk = None
        with suppress(OSError):
            disk = psutil.disk_usage(str(self._state_dir))
        return {
            "cpu_percent": self._cpu_percent(),
            "memory_total_mb": memory.total >> 20,
            "memory_available_mb": memory.available >> 20,
            "swap_total_mb": swap.total >> 20,
            "swap_used_mb": swap.used >> 20,
            "disk_total_mb": disk and disk.total >> 20,
            "disk_free_mb": disk and disk.free >> 20,
            "uptime_s": round(time.clock_gettime(time.CLOCK_BOOTTIME)),
            "boot": boot_id()[:8],
        }

    def _cpu_percent(self) -> float | None:
        """Measure the CPU's load since the last sample.

        psutil.cpu_percent counts for each thread, and jobs change threads.
        """
        before, after = self._cpu_times, psutil.cpu_times()
        self._cpu_times = after
        total = sum(after) - sum(before)
        idle = after.idle + after.iowait - before.idle - before.iowait
        return max(0.0, 100 * (1 - idle / total)) if total > 0 else None


def _adds(name: str, readings: dict[str, dict[str, Any]]) -> bool:
    """Say whether a source contributes to the sample. Throttling does not count, since it always comes from sysfs."""
    return name != "sysfs" or bool(readings[name].keys() - readings["jetson-stats"].keys() - {"throttled"})


def _sound(values: dict[str, Any]) -> dict[str, Any]:
    """Round the figures, and drop those that are unknown or impossible, so that one bad sensor does not cost the
    sample.
    """
    zones = (values.get("temperatures_c") or {}).items()
    named = {
        zone_name(zone)[:MAX_WORD_CHARS]: degrees
        for zone, degrees in zones
        if degrees is not None and -200 < degrees < 200
    }
    kept = {}
    for name, value in (
        values | {"temperatures_c": {z: round(named[z], 1) for z in sorted(named)[:MAX_ZONES]}}
    ).items():
        value = round(value, 1) if isinstance(value, float) else value
        try:
            Telemetry.model_validate({name: value})
        except ValidationError:
            continue
        if value not in (None, "", {}):
            kept[name] = value
    return kept
