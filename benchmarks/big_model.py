"""Peak memory of the server and the agent while a small model, and then one over 2 GB, is pushed and rolled out.

python -m benchmarks.big_model
"""

import re
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from tests.support import models
from tests.support.fleet import Fleet

SIZES_MB = (101, 2300)
WIDTH = 2048
LAYER_BYTES = WIDTH * WIDTH * 4


def write_model(folder: Path, megabytes: int) -> Path:
    """A chain of matrix products, written one layer at a time."""
    count, location = megabytes * 10**6 // LAYER_BYTES, f"{megabytes}.weights"
    names = ["x", *(f"h{index}" for index in range(1, count)), "y"]
    nodes = [models.node("MatMul", [names[index], f"w{index}"], [names[index + 1]]) for index in range(count)]
    model = onnx.load(path := models.save(folder, nodes, {"x": [1, WIDTH]}, {"y": [1, WIDTH]}))
    with (folder / location).open("wb") as file:
        for index in range(count):
            weight = model.graph.initializer.add(name=f"w{index}", data_type=1, dims=[WIDTH, WIDTH], data_location=1)
            for key, value in (("location", location), ("offset", file.tell()), ("length", LAYER_BYTES)):
                weight.external_data.add(key=key, value=str(value))
            file.write(models.normal(WIDTH, WIDTH, scale=WIDTH**-0.5, seed=index).tobytes())
    path.write_bytes(model.SerializeToString())
    return path


def peak_mb(pid: int) -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) >> 10


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, Fleet(folder := Path(scratch)) as fleet, fleet.site(folder) as site:
        device, peaks = site.device(), []
        for megabytes in SIZES_MB:
            model, started = write_model(folder, megabytes), time.monotonic()
            version = site.push(model, "--samples", models.npz(folder, x=models.normal(2, WIDTH)))
            site.roll_out(version, "--max-slowdown", 1000)  # the large model is meant to be slower
            seconds = time.monotonic() - started
            assert np.isfinite(device.infer(site.name, {"x": models.normal(1, WIDTH)})["y"]).all()
            peaks.append((peak_mb(fleet.process.pid), peak_mb(device.process.pid)))
            verdict = device.model(site.name)["verdict"]
            print(f"{megabytes} MB: {verdict} in {seconds:.0f} s; server and agent MiB {peaks[-1]}")
        print("Large over small: server {:.2f}, agent {:.2f}".format(*np.divide(peaks[1], peaks[0])))


if __name__ == "__main__":
    main()
