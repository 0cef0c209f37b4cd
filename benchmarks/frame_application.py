"""The measuring half of benchmarks.frames. It runs under the system Python, as an application would."""

import ctypes
import json
import select
import sys
import threading
import time
from pathlib import Path

import cv2
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "agent"))
from jetfleet_client import Client, InferenceError, wire
from jetfleet_client.answer import decode
from jetfleet_client.vision.geometry import place
from jetfleet_client.vision.settings import Table, task_from
from jetfleet_runtime.backend import Picture
from jetfleet_runtime.cuda.base import Buffer
from jetfleet_runtime.cuda.graphs import capture
from jetfleet_runtime.cuda.kernels import Kernels, describe
from jetfleet_runtime.trt.backend import new_stream
from jetfleet_runtime.trt.release import Release

MODEL, SIDE, COLUMNS, CELLS, FETCHED = "yolo", 640, 84, 8400, 400
TABLE = Table("output0", True, 4, COLUMNS)
SIZES = {"720p": (1280, 720), "1080p": (1920, 1080)}
ROUNDS, RUNS, ROUND_S, FRAME_GAP_S, RATE_S = 10, 60, 0.3, 0.033, 3
PREDICT, BY_HAND, SESSION, TENSORS = "predict", "OpenCV by hand", "frame session, filled", "Session.run on tensors"


CAMERA = "predict, 33 ms apart"


def frame_of(size):
    """The same soft blobs at any size, so that the model finds the same things."""
    blobs = np.random.default_rng(0).integers(0, 256, (18, 32, 3), np.uint8)
    return cv2.resize(blobs, size, interpolation=cv2.INTER_CUBIC)


class Floor:
    """In this process: a copy to pinned memory, one CUDA graph with the copies, kernels and engine, and NMS."""

    def __init__(self, entry, frame):

        self.cuda, self.release = (cuda := new_stream()), Release()
        self.runtime = self.release.trt.Runtime(self.release.logger)
        self.engine = self.runtime.deserialize_cuda_engine(Path(entry["folder"], "plan").read_bytes())
        self.context, self.kernels = self.engine.create_execution_context(), Kernels(cuda)
        self.task, self.frame, self.buffers = task_from(entry["task"]), frame, [Buffer(cuda), Buffer(cuda)]
        self.placement = place(frame.shape[1::-1], self.task.preprocessing)
        addresses = [b.reserve(4 * count) for b, count in zip(self.buffers, (3 * SIDE**2, COLUMNS * CELLS))]
        for name, address in zip(("images", "output0"), addresses):
            self.context.set_tensor_address(name, address)
        inputs = {"images": wire.Tensor("float32", (1, 3, SIDE, SIDE), b"")}
        picture = Picture("images", inputs, "bgr", self.task.preprocessing, TABLE, self.task.decoding.threshold)
        self.hosts = up, down = (
            cuda.allocate_pinned(frame.size),
            cuda.allocate_pinned(4 * (COLUMNS + 1) * (FETCHED + 1)),
        )
        self.pinned, self.written = (
            np.asarray(up.view).reshape(frame.shape),
            np.frombuffer(down.view, "f").reshape(-1, COLUMNS + 1),
        )
        self.kernels.frame.reserve(frame.size)
        job = describe(picture, wire.from_array(frame), "float32", (CELLS, COLUMNS), "float32")
        self.kernels.send_job(job, *addresses, self.kernels.candidates.reserve(4 * (COLUMNS + 1) * (CELLS + 1)))

        def enqueue():
            cuda.upload(self.kernels.frame.device, up, frame.size)
            self.kernels.prepare_frame(picture)
            self.context.execute_async_v3(cuda.stream)
            self.kernels.pick_candidates()
            cuda.download(down, self.kernels.candidates.device, self.written.nbytes)
            return True

        enqueue()
        cuda.synchronize()
        self.graph = capture(cuda.stream, enqueue)
        self.engine_graph = capture(cuda.stream, lambda: self.context.execute_async_v3(cuda.stream))
        self()

    def __call__(self):
        self.pinned[...] = self.frame
        self.graph.launch()
        self.cuda.synchronize()
        return self.boxes()

    def boxes(self):
        return decode(self.task, {wire.CANDIDATES: self.written}, (), self.placement, TABLE)[0].boxes

    def engine_alone(self):
        self.engine_graph.launch()
        self.cuda.synchronize()

    def upload_alone(self):
        self.cuda.upload(self.kernels.frame.device, self.hosts[0], self.frame.size)
        self.cuda.synchronize()


def by_hand(client, frame):
    """As an application that knows the version's settings would do it around `Client.infer`."""
    height, width = frame.shape[:2]
    factor = SIDE / max(height, width)
    small = cv2.resize(frame, (round(width * factor), round(height * factor)))
    top = (SIDE - len(small)) // 2
    padded = cv2.copyMakeBorder(small, top, SIDE - len(small) - top, 0, 0, cv2.BORDER_CONSTANT, value=(114,) * 3)
    output = client.infer(MODEL, {"images": cv2.dnn.blobFromImage(padded, 1 / 255, swapRB=True)})["output0"][0]
    rows = output[:, output[4:].max(axis=0) >= 0.25].T
    boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]])
    chosen = cv2.dnn.NMSBoxesBatched(boxes, rows[:, 4:].max(axis=1), rows[:, 4:].argmax(axis=1), 0.25, 0.45)
    boxes = boxes[np.array(chosen, int)]
    corners = (np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]) - (0, top, 0, top)) / factor
    corners = np.clip(corners, 0, (width, height) * 2)
    return corners[(corners[:, 2:] > corners[:, :2]).all(axis=1)]


def time_ways(ways):
    """Take the ways in turns, so that a change of clock speed meets all alike."""
    times = {way: [] for way in ways}
    for way, ask in list(ways.items()) * ROUNDS:
        for _ in range(3):
            ask()
        deadline = time.perf_counter() + ROUND_S * (1 + ("33 ms" in way))
        for _ in range(RUNS):
            if "33 ms" in way:
                time.sleep(FRAME_GAP_S)
            start = time.perf_counter()
            ask()
            times[way].append(1e3 * (time.perf_counter() - start))
            if start > deadline:
                break
    return {way: np.percentile(values, (50, 99)).tolist() for way, values in times.items()}


def time_all(state, entry, size):
    client, frame, entry = Client(state), frame_of(SIZES[size]), json.loads(entry)
    session, tensors = client.frame_session(MODEL, *SIZES[size]), client.session(MODEL)
    session.frame[...] = frame
    ways = {PREDICT: lambda: client.predict(MODEL, frame).boxes, BY_HAND: lambda: by_hand(client, frame)}
    ways[SESSION], found = lambda: session.predict().boxes, {}
    if client.models()[MODEL]["kernels"]:
        floor = ways["floor"] = Floor(entry, frame)
        found["candidates"] = int(floor.written[0, :1].view(np.int32)[0])
    right = ways[PREDICT]()
    for ask in ways.values():
        np.testing.assert_allclose(np.sort(ask(), axis=0), np.sort(right, axis=0), atol=1)
    if found:
        ways.update({"floor, 33 ms apart": floor, "predict, 33 ms apart": ways[PREDICT], TENSORS: tensors.run})
        ways.update({"engine alone": floor.engine_alone, "upload alone": floor.upload_alone})
    times = time_ways(ways)
    answers = [client.predict(MODEL, frame) for _ in range(RUNS)]
    for part in ("before_ms", "latency_ms", "after_ms"):
        times[f"  of predict: {part}"] = np.percentile([getattr(a, part) for a in answers], (50, 99)).tolist()
    return times, dict(found, boxes=len(right))


def rates_in_process(state, entry):
    """Frames a second on four streams: with a thread for each, and with filled frames that one thread keeps queued."""
    floors, counts = [Floor(json.loads(entry), frame_of(SIZES["1080p"])) for _ in range(4)], []
    finished, end = threading.Semaphore(0), time.perf_counter() + RATE_S

    def loop(floor):
        floor.cuda.enter()
        count = 0
        while time.perf_counter() < end:
            floor()
            count += 1
        counts.append(count)
        finished.release()
        threading.Event().wait()  # pycuda aborts when a thread ends with its context current

    for floor in floors:
        threading.Thread(target=loop, args=(floor,), daemon=True).start()
    for _ in floors:
        finished.acquire()
    filled, end = 0, time.perf_counter() + RATE_S
    while time.perf_counter() < end:
        floor = floors[filled % 4]
        floor.cuda.synchronize()
        floor.boxes()
        floor.graph.launch()
        filled += 1
    return {PREDICT: sum(counts) / RATE_S, SESSION: filled / RATE_S}


def load(state, way):
    """Ask until standard input ends. Return the rate, the failures, the median and longest in ms, and the versions."""
    client, frame = Client(state, reconnect_for=0), frame_of(SIZES["1080p"])
    if way == SESSION:
        session = client.frame_session(MODEL, *SIZES["1080p"])
        session.frame[...], ask = frame, session.predict
    else:
        ask = (lambda: client.predict(MODEL, frame)) if way in (PREDICT, CAMERA) else client.session(way).run
    for _ in range(20):
        ask()
    print(flush=True)
    times, failures, versions, began = [], 0, set(), time.perf_counter()
    while len(times) % 16 or not select.select([sys.stdin], [], [], 0)[0]:
        start = time.perf_counter()
        try:
            versions.add(ask().version)
        except InferenceError:
            failures += 1
        times.append(1e3 * (time.perf_counter() - start))
        if way == CAMERA:
            time.sleep(0.033)
    return len(times) / (time.perf_counter() - began), failures, np.median(times), max(times), len(versions)


def changing_sizes(state, model, count):
    client, frame, random = Client(state), frame_of(SIZES["720p"]), np.random.default_rng(int(count))
    for width, height in random.integers(1, SIZES["720p"], (int(count), 2)):
        client.predict(model, frame[:height, :width])
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 >> 20


if __name__ == "__main__":
    modes = {"time": time_all, "rates": rates_in_process, "load": load, "sizes": changing_sizes}
    print(json.dumps(modes[sys.argv[1]](*sys.argv[2:])), flush=True)
    ctypes.CDLL(None)._exit(0)  # pycuda aborts at an ordinary exit while its context is current
