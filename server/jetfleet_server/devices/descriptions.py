"""Describe a device's telemetry, for the terminal and the dashboard alike."""

from collections.abc import Mapping
from typing import Any

from jetfleet_protocol.telemetry import Telemetry
from jetfleet_protocol.wording import lasting


def vital_signs(telemetry: Mapping[str, Any]) -> dict[str, str]:
    sample = Telemetry.model_validate(telemetry)
    signs = {
        "CPU": (sample.cpu_percent, "{:.0f}%"),
        "GPU": (sample.gpu_percent, "{:.0f}%"),
        "hottest": (sample.hottest_c, "{:.0f} °C"),
        "throttled": (sample.throttled or None, "now"),
        "memory free": (sample.memory_available_mb, "{:,} MiB"),
        "disk free": (sample.disk_free_mb, "{:,} MiB"),
        "power": (sample.power_w, "{:.1f} W"),
        "power mode": (sample.power_mode, "{}"),
        "up for": (sample.uptime_s and lasting(sample.uptime_s), "{}"),
        "read from": (sample.source, "{}"),
        "not from": (sample.source_problem, "{}"),
    }
    return {name: form.format(value) for name, (value, form) in signs.items() if value is not None}
