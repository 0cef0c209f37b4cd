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


def _with_tail(table, tail):
    """Give the three objects' rows these further values."""
    more = np.zeros((*table.shape[:2], np.shape(tail)[1]), np.float32)
    more[0, : len(tail)] = tail
    return np.concatenate([table, more], axis=2)


def _prototypes():
    """The first is positive left of x = 16, and the second everywhere."""
    planes = np.ones((1, 2, 16, 16), np.float32)
    planes[0, 0, :, 4:] = -1
    return planes


def _undecoded():
    table = _dense(CELLS, objectness=1)
    table[0, :, :4] = np.random.default_rng(0).uniform(0.1, 1, (CELLS, 4))
    scores, table[0, :3, 4:] = table[0, :3, 4:].copy(), 0.001
    # Their cells: column 1 of row 3 at stride 8, column 2 of row 2 at stride 16, and the first at stride 32.
    for (x, y, width, height), own, (row, column, line, stride) in zip(
        _centred(WITH_TWIN), scores, [(25, 1, 3, 8), (74, 2, 2, 16), (80, 0, 0, 32)], strict=True
    ):
        table[0, row] = x / stride - column, y / stride - line, np.log(width / stride), np.log(height / stride), *own
    return {"output": table}


def _queries(first=0):
    logits, boxes = np.full((1, 10, 3 + first), -6, np.float32), np.full((1, 10, 4), 0.5, np.float32)
    logits[0, range(2), OBJECTS[:, 5].astype(int) + first] = np.log(OBJECTS[:, 4] / (1 - OBJECTS[:, 4]))
    boxes[0, :2] = _centred(OBJECTS) / 64
    return {"logits": logits, "pred_boxes": boxes}


def _channels_first(table):
    return table.transpose(0, 2, 1).copy()


WEIGHTS, ANGLES = [[3, 0], [0, 3], [3, 0]], [[0], [np.pi], [0]]
POINTS = np.tile(np.float32([[10, 22, 0.9], [40, 30, 0.8], [10, 22, 0.9]]), 17)
_CENTRED = np.hstack([_centred(OBJECTS), OBJECTS[:, 4:]])
_LISTS = {"labels": OBJECTS[:, 5].astype(np.int64), "boxes": OBJECTS[:, :4], "scores": OBJECTS[:, 4]}
_V8, _V5, _E2E = _dense(CELLS, objectness=0), _dense(3 * CELLS, objectness=1), _padded(OBJECTS, 30)
MORE_OUTPUTS = {
    "yolo-seg": {"output0": _channels_first(_with_tail(_V8, WEIGHTS)), "output1": _prototypes()},
    "yolo-seg-e2e": {"output0": _with_tail(_E2E, WEIGHTS), "output1": _prototypes()},
    "yolov5-seg": {"output0": _with_tail(_V5, WEIGHTS), "output1": _prototypes()},
    "yolo-pose": {"output0": _channels_first(_with_tail(_V8, POINTS))},
    "yolo-pose-e2e": {"output0": _with_tail(_E2E, POINTS)},
    "yolo-obb": {"output0": _channels_first(_with_tail(_V8, ANGLES))},
    "yolo-obb-e2e": {"output0": _with_tail(_padded(_CENTRED, 30), ANGLES)},
    "yolox": _undecoded(),
    "yolox-decoded": {"output": _dense(CELLS, objectness=1)},
    "yolov7-e2e": {"output": np.hstack([np.zeros((2, 1), "f"), OBJECTS[:, [0, 1, 2, 3, 5, 4]]])},
    "rt-detr": _queries(),
    "rf-detr": dict(reversed(_queries().items())),
    "rt-detr-ultralytics": {"output0": _padded(_CENTRED / np.float32([64] * 4 + [1] * 2), 30)},
    "boxes": _LISTS,
    "boxes-normalised": {name: array[None] for name, array in (_LISTS | {"boxes": OBJECTS[:, :4] / 64}).items()},
    "boxes-tensorflow": {
        "detection_boxes": _padded(WITH_TWIN, 4)[..., [1, 0, 3, 2]] / 64,
        "detection_classes": _padded(WITH_TWIN, 4)[..., 5],
        "detection_scores": _padded(WITH_TWIN, 4)[..., 4],
        "num_detections": np.float32([2]),
    },
}
BACKGROUND_FIRST = _queries(first=1)
EVERY_FAMILY = OUTPUTS | MORE_OUTPUTS
