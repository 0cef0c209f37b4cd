"""The same two objects, and a weaker twin of the first, as each family of detector gives them for a 64x64 input."""

import numpy as np

CELLS = 8 * 8 + 4 * 4 + 2 * 2
# x1, y1, x2, y2, score, class
OBJECTS = np.float32([[8, 20, 24, 40, 0.9, 0], [32, 24, 60, 44, 0.8, 2]])
WITH_TWIN = np.vstack([OBJECTS, np.float32([9, 20, 25, 40, 0.75, 0])])
LABELS = ("person", "bicycle", "car")


def _centred(rows):
    return np.hstack([(rows[:, :2] + rows[:, 2:4]) / 2, rows[:, 2:4] - rows[:, :2]])


def _dense(count, objectness):
    table = np.full((count, 4 + objectness + 3), 0.001, np.float32)
    table[:, :4] = np.random.default_rng(0).uniform(4, 60, (count, 4))
    table[:3, :4] = _centred(WITH_TWIN)
    if objectness:
        table[:3, 4] = 0.95
    table[range(3), 4 + objectness + WITH_TWIN[:, 5].astype(int)] = WITH_TWIN[:, 4] / (0.95 if objectness else 1)
    return table[None]


def _padded(rows, count):
    return np.vstack([rows, np.zeros((count - len(rows), 6), np.float32)])[None]


def _detectnet():
    coverage, offsets = np.zeros((1, 3, 4, 4), np.float32), np.zeros((1, 12, 4, 4), np.float32)
    for (*box, score, index), (column, row) in zip(WITH_TWIN, [(1, 2), (3, 2), (1, 1)], strict=True):
        coverage[0, int(index), row, column] = score
        anchor = np.array([column, row] * 2) * 16 + 0.5
        offsets[0, 4 * int(index) : 4 * int(index) + 4, row, column] = (box - anchor) * [-1, -1, 1, 1] / 35
    return {"output_cov/Sigmoid:0": coverage, "output_bbox/BiasAdd:0": offsets}


def _detr():
    shares = np.full((1, 10, 4), 1e-9, np.float32)
    shares[0, range(2), OBJECTS[:, 5].astype(int)] = OBJECTS[:, 4]
    shares[..., 3] = 1 - shares.sum(axis=-1)
    boxes = np.full((1, 10, 4), 0.5, np.float32)
    boxes[0, :2] = _centred(OBJECTS) / 64
    return {"logits": np.log(shares), "pred_boxes": boxes}


def _efficient_nms():
    rows = _padded(WITH_TWIN, 5)  # the twin lies past the count, as stale memory would
    parts = {"boxes": rows[..., :4], "scores": rows[..., 4], "classes": rows[..., 5].astype(np.int32)}
    return {"count": np.int32([[2]])} | {name: array.copy() for name, array in parts.items()}


OUTPUTS = {
    "yolov5": {"output0": _dense(3 * CELLS, objectness=1)},
    "yolov8": {"output0": _dense(CELLS, objectness=0).transpose(0, 2, 1).copy()},
    "yolo-e2e": {"output0": _padded(OBJECTS, 30)},
    "yolo-deepstream": {"output": _padded(WITH_TWIN, CELLS)},
    "efficient-nms": _efficient_nms(),
    "detectnet-v2": _detectnet(),
    "detr": _detr(),
}
