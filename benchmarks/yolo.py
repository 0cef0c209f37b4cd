"""A detector with the layers and output of YOLOv8n at 640x640. Its random weights take as long as trained ones."""

import itertools

import numpy as np

from jetfleet_client.vision.preprocessing import normalise, to_pixels
from jetfleet_protocol.manifest import Decoding, Preprocessing, Task
from tests.support import models

SIDE, CLASSES, BINS, CANDIDATES = 640, 80, 16, 100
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
        return self.add("Mul", y, self.add("Sigmoid", y)) if activate else y

    def join(self, *parts):
        return self.add("Concat", *parts, channels=sum(self.channels[part] for part in parts), axis=1)

    def part(self, x, start, end):
        return self.add("Slice", x, np.int64([start]), np.int64([end]), np.int64([1]), channels=end - start)

    def block(self, x, width, repeats=1, residual=False):
        x, half = self.conv(x, width), width // 2
        parts = [self.part(x, 0, half), self.part(x, half, width)]
        for _ in range(repeats):
            y = self.conv(self.conv(parts[-1], half, 3), half, 3)
            parts.append(self.add("Add", parts[-1], y) if residual else y)
        return self.conv(self.join(*parts), width)

    def doubled(self, x):
        return self.add(
            "Resize",
            x,
            "",
            np.float32([1, 1, 2, 2]),
            mode="nearest",
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        )

    def _constant(self, array):
        self.weights[name := f"w{next(self._numbers)}"] = array
        return name


def features(net):
    x, levels = net.conv("images", 16, 3, 2), []
    for width, repeats in ((32, 1), (64, 2), (128, 2), (256, 1)):
        levels.append(x := net.block(net.conv(x, width, 3, 2), width, repeats, residual=True))
    pools = [net.conv(x, 128)]
    for _ in range(3):
        pools.append(net.add("MaxPool", pools[-1], kernel_shape=[5, 5], pads=[2] * 4))
    coarse = net.conv(net.join(*pools), 256)
    middle = net.block(net.join(net.doubled(coarse), levels[2]), 128)
    fine = net.block(net.join(net.doubled(middle), levels[1]), 64)
    middle = net.block(net.join(net.conv(fine, 64, 3, 2), middle), 128)
    return fine, middle, net.block(net.join(net.conv(middle, 128, 3, 2), coarse), 256)


def write_yolo(folder, frame):
    """Its scores are shifted so that about a hundred cells of this frame pass the threshold, as in a street scene."""
    net, cells = Network(), sum((SIDE // stride) ** 2 for stride in (8, 16, 32))

    def head(levels, width):
        maps = [net.conv(net.conv(net.conv(x, width, 3), width, 3), width, activate=False) for x in levels]
        return net.add("Concat", *(net.add("Reshape", x, np.int64([1, width, -1])) for x in maps), axis=2)

    bins, logits = head(levels := features(net), 4 * BINS), head(levels, CLASSES)
    shares = net.add("Transpose", net.add("Reshape", bins, np.int64([1, 4, BINS, cells])), perm=[0, 2, 1, 3])
    reach = net.add("Conv", net.add("Softmax", shares, axis=1), np.arange(BINS, dtype="f").reshape(1, BINS, 1, 1))
    reach = net.add("Reshape", reach, np.int64([1, 4, cells]))
    grids = [
        (np.mgrid[: SIDE // s, : SIDE // s][::-1].reshape(2, -1) + 0.5, np.full((SIDE // s) ** 2, s))
        for s in (8, 16, 32)
    ]
    anchors, strides = (np.float32(np.concatenate(parts, axis=-1)) for parts in zip(*grids, strict=True))
    low, high = (
        net.add("Sub", anchors[None], net.part(reach, 0, 2)),
        net.add("Add", anchors[None], net.part(reach, 2, 4)),
    )
    centres = net.add("Mul", net.add("Add", low, high), np.float32(0.5))
    boxes = net.add("Mul", net.add("Concat", centres, net.add("Sub", high, low), axis=1), strides[None, None])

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
        x = net.add("Relu", net.conv(x, 128, 3, activate=False))
    net.nodes.append(models.node("GlobalAveragePool", [x], ["y"]))
    return models.save(folder, net.nodes, {"images": [1, 3, 8, 8]}, {"y": [1, 128, 1, 1]}, net.weights)
