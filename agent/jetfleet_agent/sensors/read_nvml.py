"""Print one reading from NVML as JSON. It is a program of its own, because a call into a faulty driver may hang."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml

# Hardware slowdown, and the two thermal ones. Being idle or at the power cap is normal.
SLOWED = 0x08 | 0x20 | 0x40


def reading() -> dict[str, Any]:
    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    queries: dict[str, Callable[[], Any]] = {
        "gpu_percent": lambda: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
        "gpu_mhz": lambda: pynvml.nvmlDeviceGetClockInfo(gpu, pynvml.NVML_CLOCK_GRAPHICS),
        "temperatures_c": lambda: {"gpu": pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU)},
        "power_w": lambda: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
        "fan_percent": lambda: pynvml.nvmlDeviceGetFanSpeed(gpu),
        "throttled": lambda: bool(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu) & SLOWED),
    }
    values = {}
    for name, query in queries.items():
        with suppress(pynvml.NVMLError):  # an Orin lists its GPU, and supports hardly a query
            values[name] = query()
    return values


if __name__ == "__main__":
    try:
        print(json.dumps({"result": reading()}))
    except pynvml.NVMLError as error:
        print(json.dumps({"fault": "crash", "message": str(error)}))
