"""A Jetson's GPU, power, fan and throttling, from the files in which each L4T release shows them."""

import re
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from jetfleet_agent.host.system import read, temperatures

GPU_NODES = ("gpu", "gp10b", "gv11b", "ga10b", "gb10b")
GPU_LOADS = ("sys/devices/gpu.0/load", "sys/devices/platform/gpu.0/load")
WHOLE_BOARD_RAILS = ("VIN", "VDD_IN", "POM_5V_IN")
PART_OF_ANOTHER_RAIL = ("VDDQ_VDD2_1V8AO",)  # AGX Orin's memory, which VIN_SYS_5V0 feeds
SUM_CHANNEL = "7"
# Other cooling devices are fans, alerts and voltage tables, whose states are above 0 on a cool board too.
SLOWS_CLOCKS = re.compile(r"cpufreq|devfreq|balanced|tegra-heavy")
NVPMODEL_DEADLINE_S = 5


def reading(root: Path) -> dict[str, Any]:
    """Read the sensors. Their folders are looked for each time, since the GPU's can appear late in a boot."""
    hertz = _first(folder / "cur_freq" for folder in _gpu_folders(root))
    fans = [*root.glob("sys/class/hwmon/hwmon*/pwm1"), root / "sys/devices/pwm-fan/cur_pwm"]
    pwm = max((value for value in map(_number, fans) if value is not None), default=None)
    return {
        "gpu_percent": gpu_percent(root),
        "gpu_mhz": hertz and hertz / 1e6,
        "temperatures_c": temperatures(root),
        "power_w": _power_w(root),
        "fan_percent": pwm and pwm * 100 / 255,
        "power_mode": _power_mode(root),
        "throttled": throttled(root),
    }


def gpu_percent(root: Path) -> float | None:
    per_mille = _first([*(root / path for path in GPU_LOADS), *(gpu / "device/load" for gpu in _gpu_folders(root))])
    return per_mille and per_mille / 10


def throttled(root: Path) -> bool | None:
    """Say whether heat holds the clocks down. Over-current events are ignored, since healthy boards count thousands."""
    devices = root.glob("sys/class/thermal/cooling_device*")
    states = [_number(device / "cur_state") for device in devices if SLOWS_CLOCKS.search(read(device / "type"))]
    return any(states) if any(state is not None for state in states) else None


def _gpu_folders(root: Path) -> list[Path]:
    folders = root.glob("sys/class/devfreq/*")
    return [f for f in folders if f.name == "gpu-gpc-0" or read(f / "device/of_node/name") in GPU_NODES]


def _power_w(root: Path) -> float | None:
    """Sum the power rails. Return None if one cannot be read, since the sum would be wrong."""
    rails = {name: watts for name, watts in _rails(root) if name not in ("NC", *PART_OF_ANOTHER_RAIL)}
    if whole := next((name for name in WHOLE_BOARD_RAILS if name in rails), None):
        return rails[whole]
    known = [watts for watts in rails.values() if watts is not None]
    return sum(known) if known and len(known) == len(rails) else None


def _rails(root: Path) -> Iterator[tuple[str, float | None]]:
    for chip in root.glob("sys/bus/i2c/devices/*"):
        kind = read(chip / "name")
        for path in chip.glob("hwmon/hwmon*/power1_input") if "ina238" in kind else ():
            yield "VIN", (microwatts := _number(path)) and microwatts / 1e6
        if "ina3221" not in kind:
            continue
        for label in chip.glob("iio:device*/rail_name_*"):
            milliwatts = _number(label.with_name(f"in_power{label.name.rpartition('_')[2]}_input"))
            yield read(label), milliwatts and milliwatts / 1e3
        for label in chip.glob("hwmon/hwmon*/in*_label"):
            if (channel := label.name[2:].partition("_")[0]) != SUM_CHANNEL:
                volts, amperes = (_number(label.with_name(f"{unit}{channel}_input")) for unit in ("in", "curr"))
                yield read(label), None if volts is None or amperes is None else volts * amperes / 1e6


def _power_mode(root: Path) -> str | None:
    with suppress(OSError, subprocess.TimeoutExpired):
        said = subprocess.run([root / "usr/sbin/nvpmodel", "-q"], capture_output=True, timeout=NVPMODEL_DEADLINE_S)
        if found := re.search(r"NV Power Mode: *(.+)", said.stdout.decode(errors="replace")):
            return found[1].strip()
    return None


def _first(paths: Iterable[Path]) -> int | None:
    return next((value for value in map(_number, paths) if value is not None), None)


def _number(path: Path) -> int | None:
    found = re.match(r"\d+", read(path))
    return int(found[0]) if found else None
