"""A detector that really looks at its frame, and checks that run on the stand-ins and on a GPU alike."""

import threading
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np

from jetfleet_agent.rules.kernel_cases import Case
from jetfleet_client import Client
from jetfleet_client.vision import settings
from jetfleet_client.vision.geometry import COLORS, frame_shape
from jetfleet_protocol.manifest import Decoding, Preprocessing, Task
from tests.support import models
from tests.support.fleet import wait_for

LABELS = ("red", "green", "blue")
CELL = 8
# In a frame of 320x160, each fills one cell of an input of 64x64.
PATCHES = {"red": (40, 0, 80, 40), "blue": (200, 80, 240, 120)}


def spotter(folder, side=64, factor=1.0):
    """In YOLOv8's layout, it scores each cell by how much more it has of one colour than of the others."""
    cells = side // CELL
    y, x = (np.mgrid[:cells, :cells].reshape(2, -1) + 0.5) * CELL
    nodes = [
        models.node("AveragePool", ["images"], ["means"], kernel_shape=[CELL] * 2, strides=[CELL] * 2),
        models.node("Conv", ["means", "contrast"], ["excess"]),
        models.node("Relu", ["excess"], ["grid"]),
        models.node("Reshape", ["grid", "flat"], ["scores"]),
        models.node("Concat", ["boxes", "scores"], ["output0"], axis=1),
    ]
    weights = {
        "contrast": np.float32((2 * np.eye(3) - 1) * factor).reshape(3, 3, 1, 1),
        "flat": np.int64([1, 3, -1]),
        "boxes": np.float32([[x, y, np.full_like(x, CELL), np.full_like(x, CELL)]]),
    }
    return models.save(folder, nodes, {"images": [1, 3, side, side]}, {"output0": [1, 7, cells**2]}, weights)


def task(side=64, filter="opencv", **decoding):
    preprocessing = Preprocessing(width=side, height=side, resize="letterbox", filter=filter, pad=114, scale=1 / 255)
    decoding = Decoding(**{"threshold": 0.5, "max_results": 1000} | decoding)
    return Task(kind="yolov8", preprocessing=preprocessing, decoding=decoding)


def scene(scale=1):
    """As BGR. The red is brighter, and so comes first."""
    frame = np.zeros((160, 320, 3), np.uint8)
    for (x1, y1, x2, y2), colour in zip(PATCHES.values(), ((0, 0, 250), (210, 0, 0)), strict=True):
        frame[y1:y2, x1:x2] = colour
    return frame.repeat(scale, axis=0).repeat(scale, axis=1)


def nv12(bgr):
    planar, height = cv2.cvtColor(bgr, cv2.COLOR_BGR2YUV_I420), len(bgr)
    return np.vstack([planar[:height], planar[height:].reshape(2, -1).T.reshape(height // 2, -1)])


def found(answer, scale=1):
    return dict(zip(answer.labels, map(tuple, (answer.boxes / scale).round(1).tolist()), strict=True))


def serve(served, name, entry, labels=LABELS, **options):
    side = entry["interface"]["inputs"][0]["shape"][2]
    sample = {"images": np.zeros((1, 3, side, side), "f")}
    served.switch(name, served.for_pictures(entry, task(side, **options), labels), sample)


def check_colours_and_strides(client, name):
    bgr = scene()
    bgra, padded = cv2.cvtColor(bgr, cv2.COLOR_BGR2BGRA), np.pad(bgr, ((3, 5), (7, 9), (0, 0)), constant_values=255)
    frames = [
        (bgr, "bgr", 1),
        (bgr[..., ::-1], "rgb", 1),
        (bgra, "bgra", 1),
        (bgra, "bgr", 1),
        (bgra[..., [2, 1, 0, 3]], "RGBA", 1),
        (nv12(bgr), "nv12", 1),
        (padded[3:-5, 7:-9], "bgr", 1),
        (np.asfortranarray(bgr), "bgr", 1),
        (scene(6), "bgr", 6),
        (scene(6)[::2, ::2], "bgr", 3),
        (scene(17), "bgr", 17),  # too large for the kernels
    ]
    for frame, color, scale in frames:
        for _ in range(3):  # whole, then picked, then as a graph
            assert found(client.predict(name, frame, color), scale) == PATCHES, (frame.shape, color)
    assert len(client.predict(name, bgr[..., 2], "gray")) == 0
    assert client.predict(name, bgr, threshold=0.9).labels == ["red"]


def check_every_cell_is_a_candidate(client, name, side):
    for _ in range(4):
        answer = client.predict(name, np.full((90, 90, 3), (0, 255, 0), np.uint8))
        assert (len(answer), set(answer.labels)) == (min(1000, (side // CELL) ** 2), {"green"})
        assert len(np.unique(answer.boxes, axis=0)) == len(answer)


def check_swaps_under_load(served, small, large, swaps):
    """The versions differ in input size and labels. In the larger, each patch fills four cells."""
    stop, seen, name = threading.Event(), set(), "swapped"
    shouted = tuple(label.upper() for label in LABELS)

    def ask(number):
        with Client(served.folder, reconnect_for=0) as client, client.frame_session(name, 320, 160) as session:
            session.frame[...] = scene()
            while not stop.is_set():
                answer = session.predict() if number % 2 else client.predict(name, scene(2))
                wanted = ["red", "blue"] if answer.version % 2 else ["RED"] * 4 + ["BLUE"] * 4
                assert answer.labels == wanted
                assert tuple(answer.boxes[0, :2] / (2 - number % 2)) == PATCHES["red"][:2]
                seen.add((number, answer.version))

    serve(served, name, small | {"version": 1})
    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(ask, number) for number in range(4)]
        try:
            for version in range(2, swaps + 2):
                entry = (small if version % 2 else large) | {"version": version, "build": f"swap{version}"}
                serve(served, name, entry, LABELS if version % 2 else shouted)
                wait_for(lambda v=version: any(c.done() for c in clients) or all((n, v) in seen for n in range(4)))
        finally:
            stop.set()
    assert [client.result() for client in clients] == [None] * 4


def odd_cases(count, longest):
    """Frames of one pixel, slivers and any size between; outputs of NaN, and with every row over the threshold."""
    random = np.random.default_rng(count)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def side(most):
        return int(pick(1, 2, 3, most, random.integers(1, most), random.integers(1, most)))

    for _ in range(count):
        color, dtype = pick(*COLORS), pick("float32", "float16", "uint8")
        size = pick((side(longest), side(longest)), (side(65534), side(4)), (side(4), side(65534)))
        size = tuple(each + each % 2 for each in size) if color == "nv12" else size
        preprocessing = settings.Preprocessing(
            side(70),
            side(70),
            pick("stretch", "letterbox", "letterbox-corner", "crop"),
            pick("opencv", "pillow"),
            int(random.integers(256)),
            pick("nchw", "nhwc"),
            pick("rgb", "bgr", "grey"),
            *(() if dtype == "uint8" else (1 / 255, (0.4,), (0.3,))),
        )
        rows, first, transposed = side(20_000), int(random.integers(1, 6)), pick(False, True)
        table = settings.Table("output", transposed, first, first + side(8), pick(False, True))
        shape = (rows, table.end_score + pick(0, 1, 30))
        output = random.random((1, *(shape[::-1] if transposed else shape))).astype(pick("f4", "f2"))
        output[random.random(output.shape) < pick(0, 0, 0, 0.01, 1)] = pick(np.nan, np.inf, -np.inf)
        frame = random.integers(0, 256, frame_shape(size, color), np.uint8)
        yield Case(frame, color, preprocessing, pick(1, 1, 3), dtype, output, table, pick(1e-6, 0.5, 0.99, 1))
