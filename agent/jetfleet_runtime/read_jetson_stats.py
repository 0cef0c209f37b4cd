"""Print one reading from the jetson-stats service as JSON. A program of its own, for any Python that has `jtop`.

The client must match the service's release, can hang while it connects, and is under the AGPL: so it
never enters the agent's process.
"""

import json
import os
import sys
from typing import Any, Dict

INTERVAL_S = 0.5
LEAST_KHZ = 10000  # below this the figure is in MHz: Thor's comes from NVML, and is not converted


def reading(board: Any) -> Dict[str, Any]:
    gpus = dict(board.gpu.items())
    name = next(iter(gpus), "")
    gpu = gpus.get(name, {})
    clock = gpu.get("freq", {}).get("cur")
    milliwatts = board.power.get("tot", {}).get("power")
    speeds = [speed for _, fan in board.fan.items() for speed in fan.get("speed", ())]
    load = gpu.get("status", {}).get("load")
    return {
        # On Thor 0 also means that NVML failed.
        "gpu_percent": None if load == 0 and "thor" in name.lower() else load,
        "gpu_mhz": (clock / 1000 if clock >= LEAST_KHZ else clock) if clock else None,
        "temperatures_c": {zone: t["temp"] for zone, t in board.temperature.items() if t.get("online", True)},
        "power_w": milliwatts / 1000 if milliwatts else None,
        "fan_percent": max(speeds, default=None),
        "power_mode": None if board.nvpmodel is None else board.nvpmodel.name,
    }


def main() -> None:
    try:
        from jtop import jtop

        board = jtop(interval=INTERVAL_S)
        board.start()
        if not board.ok():
            raise TimeoutError("The service sent nothing.")
        outcome: Dict[str, Any] = {"result": reading(board)}
    except Exception as error:
        outcome = {"fault": "crash", "message": str(error) or type(error).__name__}
    print(json.dumps(outcome))
    sys.stdout.flush()
    os._exit(0)  # its reader thread would keep the process


if __name__ == "__main__":
    main()
