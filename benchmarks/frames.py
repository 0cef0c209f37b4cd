"""From a camera's frame to boxes, every way side by side; then overlap, swaps under load, and memory.

python -m benchmarks.frames --python /usr/bin/python3    # one that has tensorrt, pycuda and OpenCV
python -m benchmarks.frames                              # the CPU backend
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

from benchmarks import frame_application as application
from benchmarks.frame_application import BY_HAND, CAMERA, MODEL, PREDICT, RATE_S, SESSION, SIZES, TENSORS, frame_of
from benchmarks.serving import memory_mb
from benchmarks.yolo import TASK, write_large, write_yolo
from jetfleet_agent.answers.local_inference import LocalInference, Pixels
from jetfleet_agent.answers.request_samples import RequestSamples
from jetfleet_agent.jobs.run import Run
from jetfleet_agent.jobs.sources import Frame
from jetfleet_agent.state.database import Database
from jetfleet_agent.state.outbox import Outbox
from jetfleet_agent.work.shadow import Version, shadow_reports
from jetfleet_protocol.jobs import Job
from jetfleet_protocol.manifest import TensorSpec
from jetfleet_protocol.quality import ShadowReport
from jetfleet_runtime.cuda.driver import DriverCuda
from tests.support import frames, models
from tests.support.serving import Served
from tests.support.values import manifest

SWAPS, CLIENTS = 20, 4
SHADOW_ROUNDS, SHADOW_S = 3, 3
PARTS = ("ways", "job", "shadow", "overlap", "swaps", "memory")


class Benchmark:
    def __init__(self, served, folder, options):
        self.served, self.folder, self.options, self.python = served, folder, options, options.python or sys.executable
        model, self.sample = write_yolo(folder, frame_of(SIZES["1080p"]))
        self.entry = served.for_pictures(self.build(model), TASK)
        served.switch(MODEL, self.entry, self.sample)

    def build(self, model):
        timings = self.options.timings
        cache = timings if timings and timings.exists() else None
        return self.served.build(model, precision="fp16", timing_cache=cache, new_timing_cache=timings)

    def start(self, mode, *arguments):
        command = [self.python, application.__file__, mode, self.served.folder, *map(str, arguments)]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(self, mode, *arguments):
        return json.loads(self.start(mode, *arguments).communicate()[0].splitlines()[-1])

    @contextmanager
    def load(self, *ways):
        """Yields a list that holds each client's figures afterwards."""
        clients, figures = [self.start("load", way) for way in ways], []
        for client in clients:
            client.stdout.readline()
        yield figures
        for client in clients:
            client.stdin.close()
        figures += [json.loads(client.stdout.read()) for client in clients]

    def ways(self):
        for size in SIZES:
            times, found = self.ask("time", json.dumps(self.entry), size)
            print(f"\n{size}: {found}")
            for way, (median, p99) in times.items():
                print(f"  {way:28} median {median:8.3f} ms  p99 {p99:8.3f} ms")
            median = {way: pair[0] for way, pair in times.items()}
            print(f"  by hand / predict: {median[BY_HAND] / median[PREDICT]:.2f}")
            if "floor" in median:
                print(f"  predict / floor: {median[PREDICT] / median['floor']:.2f}")
                print(f"  the same, 33 ms apart: {median['predict, 33 ms apart'] / median['floor, 33 ms apart']:.2f}")
                print(f"  session / its floor: {median[SESSION] / (median[TENSORS] + median['upload alone']):.2f}")

    def job(self):
        """A job's whole work for a camera's frame, up to its result in the outbox."""
        slots = SimpleNamespace(current={MODEL: SimpleNamespace(manifest=manifest(task=TASK))})
        inference, frame = LocalInference(self.served.folder, slots, None), frame_of(SIZES["1080p"])
        with closing(Database(self.folder / "agent.db")) as database:
            job = Job(name="job", model=MODEL, source="camera", every_s=1, sample=1)
            run = Run(job, {}, None, inference, Outbox(database, None), lambda: False)
            ways = {"job": lambda: run._take(Frame(Pixels(frame, "bgr")))}
            times = application.time_ways(ways | {PREDICT: lambda: self.served.client.predict(MODEL, frame)})
        assert run.status.state == "running", run.status
        print(
            f"\nA job's frame at 1080p, median and p99: {times}; {times['job'][0] / times[PREDICT][0]:.2f} of predict"
        )

    def shadow(self):
        """One client's median, in turns without a shadow and with one, as the agent runs it."""
        inputs = [TensorSpec(**spec) for spec in self.entry["interface"]["inputs"]]
        version, medians = Version(manifest(name=MODEL, task=TASK, inputs=inputs), ()), defaultdict(list)
        with self.served.engine_process(self.entry) as process, closing(RequestSamples(self.served.folder)) as samples:
            report = ShadowReport()
            for way in [CAMERA, PREDICT] * SHADOW_ROUNDS:
                with self.load(way) as alone:
                    time.sleep(SHADOW_S)
                with self.load(way) as shadowed:
                    reports, end = shadow_reports(report, samples, version, version, process), report.seconds + SHADOW_S
                    report = next(each for each in reports if each.seconds > end)
                medians[way].append((alone[0][2], shadowed[0][2]))
        print(f"The shadow: {report}")
        for way, pairs in medians.items():
            alone, shadowed = map(statistics.median, zip(*pairs, strict=True))
            print(f"{way}: {alone:.3f} ms alone, {shadowed:.3f} ms shadowed: {shadowed / alone:.2f}; rounds {pairs}")

    def overlap(self):
        for way, own in self.ask("rates", json.dumps(self.entry)).items():
            for seconds in (1, RATE_S):  # the further streams are made during the first
                with self.load(*[way] * CLIENTS) as figures:
                    time.sleep(seconds)
            rates, streams = [round(each[0]) for each in figures], self.served.client.models()[MODEL]["streams"]
            print(f"{way}: {rates} a second on {streams} streams, {own:.0f} in one process: {sum(rates) / own:.2f}")
        tiny = models.save(self.folder, [models.node("Relu", ["x"], ["y"])], {"x": [1, 4]}, {"y": [1, 4]})
        self.served.switch("tiny", self.build(tiny), models.X)
        self.served.switch("large", self.build(write_large(self.folder)), {})
        for ways in (["tiny"], ["large", "tiny"], [PREDICT] * CLIENTS + ["tiny"]):
            with self.load(*ways) as figures:
                time.sleep(RATE_S)
            print("Medians in ms:", ", ".join(f"{way} {each[2]:.3f}" for way, each in zip(ways, figures, strict=True)))

    def swaps(self):
        with self.load(*[PREDICT] * CLIENTS) as figures:
            for number in range(SWAPS):
                self.served.switch(MODEL, self.entry | {"build": f"swap{number}", "version": number + 2}, self.sample)
                time.sleep(0.3)
                if number in (1, SWAPS - 1):
                    print(f"After swap {number + 1}: {self.memory_mb()}")
        _, failures, _, longest, versions = zip(*figures, strict=True)
        print(f"{SWAPS} swaps: {sum(failures)} failed, {min(versions)} versions seen, longest {max(longest):.1f} ms")

    def memory(self):
        frames.serve(self.served, "small", self.build(frames.spotter(self.folder)))
        done = 0
        for count in (self.options.frames // 20, self.options.frames):
            clients = [self.start("sizes", "small", count // CLIENTS) for _ in range(CLIENTS)]
            own, done = max(int(client.communicate()[0]) for client in clients), done + count
            print(f"After {done} frames of changing sizes: {self.memory_mb()}, a client {own} MiB")

    def memory_mb(self):
        return memory_mb(self.served, bool(self.options.python))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python")
    parser.add_argument("--parts", nargs="*", choices=PARTS, help="default: all, or on the CPU the first three")
    parser.add_argument("--frames", type=int, default=100_000, help="for the part on memory")
    parser.add_argument("--timings", type=Path, help="a timing cache to use and keep, which shortens the builds")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    python, backend = (options.python, "tensorrt") if options.python else (sys.executable, "onnxruntime")
    # The memory for overlap is what a board of 4 GB has by default.
    with (
        tempfile.TemporaryDirectory() as scratch,
        Served(Path(scratch, "state"), python, backend, overlap_memory_mb=256) as served,
    ):
        print({key: served.facts.get(key) for key in ("gpu", "backend", "version", "python", "cuda_through")})
        if options.python:
            DriverCuda()
            assert served.check_kernels() is None
        benchmark = Benchmark(served, Path(scratch), options)
        for part in options.parts or (PARTS if options.python else PARTS[:3]):
            getattr(benchmark, part)()


if __name__ == "__main__":
    main()
