"""The client against an in-process floor, Polygraphy and HTTP; then swaps under load, and memory.

python -m benchmarks.serving --python /usr/bin/python3    # one that has tensorrt, pycuda and polygraphy
python -m benchmarks.serving                              # the CPU backend, against a bare ONNX Runtime session
"""

import argparse
import ctypes
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import psutil

from jetfleet_agent.http.server import serve_http
from jetfleet_runtime.cuda.driver import DriverCuda, driver
from jetfleet_server.demo.resnet import resnet_classifier
from tests.support import models
from tests.support.serving import Served

APPLICATION = Path(__file__).with_name("application.py")
BLOCKS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}
SWAPS, CLIENTS, SWAPPED = 20, 4, (50, 1)


def write_resnet(folder, depth, batch):
    """With random weights, which take as long as trained ones."""
    weights = {}

    def convolution(name, norm, outputs, inputs, side):
        weights[f"{name}.weight"] = models.normal(outputs, inputs, side, side, scale=(inputs * side * side) ** -0.5)
        for part, value in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            weights[f"{norm}.{part}"] = np.full(outputs, value, np.float32)

    convolution("conv1", "bn1", channels := 64, 3, 7)
    for stage, count in enumerate(BLOCKS[depth], 1):
        width = 32 << stage
        steps = [(width, 3), (width, 3)] if depth == 18 else [(width, 1), (width, 3), (4 * width, 1)]
        for block in (f"layer{stage}.{index}" for index in range(count)):
            if channels != steps[-1][0]:
                convolution(f"{block}.downsample.0", f"{block}.downsample.1", steps[-1][0], channels, 1)
            for step, (outputs, side) in enumerate(steps, 1):
                convolution(f"{block}.conv{step}", f"{block}.bn{step}", outputs, channels, side)
                channels = outputs
    model = resnet_classifier(weights | {"fc.weight": models.normal(1000, channels), "fc.bias": models.normal(1000)})
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = batch
    onnx.save(model, path := folder / f"resnet{depth}-{batch}.onnx")
    return path


def start(python, served, mode, *arguments):
    command = [python, APPLICATION, mode, served.folder, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def compare(python, served, name, entry, url):
    times = json.loads(
        start(python, served, "time", name, f"{entry['folder']}/plan", url).communicate()[0].splitlines()[-1]
    )
    floor = next(iter(times.values()))[0]
    print(f"\n{name}, CUDA graph: {served.client.models()[name]['cuda_graph']}")
    for way, (median, p99) in times.items():
        print(f"  {way:34} median {median:8.3f} ms  p99 {p99:8.3f} ms  {median / floor:5.2f}x", flush=True)


def memory_mb(served, on_gpu):
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    if on_gpu:
        driver().call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    host = psutil.Process(served.process.pid).memory_info().rss
    return f"host {host >> 20} MiB" + f", GPU {(total.value - free.value) >> 20} MiB" * on_gpu


def swap_under_load(python, served, name, entry, sample, on_gpu):
    for swaps in (0, SWAPS):
        clients = [start(python, served, "load", name, 0) for _ in range(CLIENTS)]
        for client in clients:
            client.stdout.readline()
        for number in range(swaps):
            served.switch(name, entry | {"build": f"swap{number}", "version": number + 2}, sample)
            time.sleep(0.2)
            if number in (1, SWAPS // 2, SWAPS - 1):
                print(f"  after swap {number + 1}: {memory_mb(served, on_gpu)}")
        time.sleep(0 if swaps else 3)
        answers, failures, longest, versions = zip(*(json.loads(c.communicate()[0]) for c in clients), strict=True)
        outcome = f"{sum(answers)} answers from {max(versions)} versions, {sum(failures)} failed"
        print(f"{swaps} swaps of {name} under {CLIENTS} clients: {outcome}, longest {max(longest):.1f} ms", flush=True)


def soak(python, served, folder, requests, on_gpu):
    tiny = models.save(folder, [models.node("Relu", ["x"], ["y"])], {"x": [1, 4]}, {"y": [1, 4]})
    served.switch("tiny", served.build(tiny), models.X)
    done = 0
    for count in (requests // 100, requests // 2, requests // 2):
        clients = [start(python, served, "load", "tiny", count // CLIENTS) for _ in range(CLIENTS)]
        done += sum(json.loads(client.communicate()[0].splitlines()[-1])[0] for client in clients)
        print(f"After {done} requests: {memory_mb(served, on_gpu)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python")
    parser.add_argument("--cases", nargs="*", default=["50x1", "50x8", "18x1", "18x8"], help="DEPTHxBATCH")
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--timings", type=Path, help="a timing cache to use and keep, which shortens the builds")
    options = parser.parse_args()
    python, on_gpu = options.python or sys.executable, bool(options.python)
    if on_gpu:
        DriverCuda()
    with (
        tempfile.TemporaryDirectory() as scratch,
        Served((folder := Path(scratch)) / "state", python, "tensorrt" if on_gpu else "onnxruntime") as served,
        serve_http(0, (), served.folder, str) as url,
    ):
        print({key: served.facts.get(key) for key in ("gpu", "backend", "version", "python", "cuda_through")})
        for depth, batch in (map(int, case.split("x")) for case in options.cases):
            model, sample = write_resnet(folder, depth, batch), {"images": models.normal(batch, 3, 224, 224)}
            cache = options.timings if options.timings and options.timings.exists() else None
            entry = served.build(model, precision="fp16", timing_cache=cache, new_timing_cache=options.timings)
            served.switch(model.stem, entry, sample)
            compare(python, served, model.stem, entry, url)
            if (depth, batch) == SWAPPED:
                swap_under_load(python, served, model.stem, entry, sample, on_gpu)
        if options.requests:
            soak(python, served, folder, options.requests, on_gpu)


if __name__ == "__main__":
    main()
