"""A detector of YOLOv8n's size, with its input and output: 3.3 million weights in 62 convolutions.

The weights are random, which takes as long as trained ones. It has ReLU for SiLU and repeats a few kinds of layer,
because TensorRT 8.5 takes over seven minutes to build the real thing. That makes it quicker, and so the work around it
counts for more.
"""

import itertools

import numpy as np

from jetfleet_client.vision.preprocessing import normalise, to_pixels
from jetfleet_protocol.manifest import Decoding, Preprocessing, Task
from tests.support import models

SIDE, CLASSES, CANDIDATES = 640, 80, 100
TASK = Task(
    kind="yolov8",
    preprocessing=Preprocessing(width=SIDE, height=SIDE, resize="letterbox", filter="opencv", pad=114, scale=1 / 255),
    decoding=Decoding(threshold=0.25, max_results=300),
)


class Network:
    def __init__(self):
        self.nodes, self.weights, self._numbers = [], {}, itertools.count()
        self.channels = {"images": 3}

    def add(self, operator, *inputs, channels=None, **attributes):
        names = [given if isinstance(given, str) else self._constant(given) for given in inputs]
        self.nodes.append(models.node(operator, names, [name := f"t{next(self._numbers)}"], **attributes))
        self.channels[name] = channels or self.channels.get(names[0])
        return name

    def conv(self, x, width, side=1, stride=1, gain=1.5, activate=True):
        shape = (width, self.channels[x], side, side)
        weights = models.normal(*shape, scale=gain * np.prod(shape[1:]) ** -0.5, seed=len(self.nodes))
        y = self.add(
            "Conv", x, weights, np.zeros(width, "f"), channels=width, strides=[stride] * 2, pads=[side // 2] * 4
        )
        return self.add("Relu", y) if activate else y

    def part(self, x, start, end):
        return self.add("Slice", x, np.int64([start]), np.int64([end]), np.int64([1]), channels=end - start)

    def _constant(self, array):
        self.weights[name := f"w{next(self._numbers)}"] = array
        return name


def write_yolo(folder, frame):
    """Its scores are shifted so that about a hundred cells of this frame pass the threshold, as in a street scene."""
    net, cells = Network(), sum((SIDE // stride) ** 2 for stride in (8, 16, 32))

    x, maps = net.conv("images", 8, 3, 2), []
    for width, blocks in ((16, 2), (32, 8), (64, 9), (128, 8)):
        x = net.conv(x, width, 3, 2)
        for _ in range(blocks):
            x = net.add("Relu", net.add("Add", x, net.conv(net.conv(x, width, 3), width, 3, gain=0.3, activate=False)))
        if width > 16:
            maps.append(net.add("Reshape", net.conv(x, 4 + CLASSES, activate=False), np.int64([1, 4 + CLASSES, -1])))
    raw = net.add("Concat", *maps, axis=2)
    grids = [(np.mgrid[: SIDE // s, : SIDE // s][::-1].reshape(2, -1) + 0.5) * s for s in (8, 16, 32)]
    anchors = np.float32(np.vstack([np.hstack(grids), np.full((2, cells), 200)]))
    boxes, logits = net.add("Add", net.part(raw, 0, 4), anchors[None]), net.part(raw, 4, 4 + CLASSES)

    settings, inputs = TASK.plain().preprocessing, {"images": [1, 3, SIDE, SIDE]}
    sample = {"images": normalise(to_pixels(frame, "bgr", settings), settings, "float32")}
    seen = models.reference(models.save(folder, net.nodes, inputs, {logits: [1, CLASSES, cells]}, net.weights), sample)
    best = np.sort(seen[logits][0].max(axis=0))
    gain = 3 / (best[-1] - best[-CANDIDATES])
    shifted = net.add(
        "Add", net.add("Mul", logits, np.float32(gain)), np.float32(np.log(1 / 3) - gain * best[-CANDIDATES])
    )
    net.nodes.append(models.node("Concat", [boxes, net.add("Sigmoid", shifted)], ["output0"], axis=1))
    return models.save(folder, net.nodes, inputs, {"output0": [1, 4 + CLASSES, cells]}, net.weights), sample


def write_large(folder):
    """It keeps the whole GPU busy for some milliseconds, and has next to no input or output."""
    net = Network()
    x = net.conv(net.add("Tile", "images", np.int64([1, 1, 40, 40])), 128)
    for _ in range(40):
        x = net.conv(x, 128, 3)
    net.nodes.append(models.node("GlobalAveragePool", [x], ["y"]))
    return models.save(folder, net.nodes, {"images": [1, 3, 8, 8]}, {"y": [1, 128, 1, 1]}, net.weights)
