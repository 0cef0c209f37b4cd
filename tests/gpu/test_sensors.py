"""Telemetry from the real driver."""

from pathlib import Path

import pytest

from jetfleet_agent.sensors import readers
from jetfleet_protocol.telemetry import Telemetry


def test_nvml_gives_load_clock_temperature_and_power():
    if Path("/etc/nv_tegra_release").exists():
        pytest.skip("most Jetsons answer hardly any of NVML's queries")
    reader = readers.nvml(Path("/"))
    values = reader.reading()
    print("FIGURE NVML", values)
    assert reader.problem is None
    sample = Telemetry(source="nvml", **values)
    assert 0 <= sample.gpu_percent <= 100
    assert 100 < sample.gpu_mhz < 5000
    assert 10 < sample.temperatures_c["gpu"] < 110
    assert 1 < sample.power_w < 1500
