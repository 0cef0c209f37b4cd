"""Detectors that find more than boxes: masks, keypoints or angles. Those are the last values of each row."""

import math
from functools import partial, reduce
from typing import List, Tuple

import numpy as np

from jetfleet_client.vision.boxes import BLOCK, Boxes, kept, ranking, to_source
from jetfleet_client.vision.decoder import Found, Item, sigmoid
from jetfleet_client.vision.detector import Detector, Reading
from jetfleet_client.vision.geometry import Placement, Size
from jetfleet_client.vision.masks import Masks, Region, enlarged
from jetfleet_client.vision.settings import Array, Task

MAX_ORIENTED_CANDIDATES = 3000  # each is compared with all the others
KEYPOINT_SLACK = 0.2  # of a box's diagonal, which is a likeness of 0


class MaskDetector(Detector):
    """Each row weighs the prototypes into a mask, which is cut to its box."""

    def _with_details(self, task: Task, item: Item, reading: Reading, rows: Array, found: Found) -> Found:
        make = partial(_regions, _logits(reading, rows), found.boxes, item.at, item.size)
        return found._replace(masks=Masks(item.at.source, make))

    def _same_details(self, task: Task, one: Reading, row: int, other: Reading, other_row: int, least: float) -> bool:
        assert task.preprocessing
        grids = _logits(one, [row])[0], _logits(other, [other_row])[0]
        scale = (grids[0].shape[1] / task.preprocessing.width, len(grids[0]) / task.preprocessing.height)
        x1, y1, x2, y2 = np.maximum(one.corners[row] * (scale * 2), 0).astype(int)
        ours, theirs = (sigmoid(grid[y1 : y2 + 1, x1 : x2 + 1]) for grid in grids)
        # Of scores, and not of yes and no, so that a pixel which is in doubt on both sides counts for little.
        return bool(np.minimum(ours, theirs).sum() + 1 >= least * (np.maximum(ours, theirs).sum() + 1))


class PoseDetector(Detector):
    def _with_details(self, task: Task, item: Item, reading: Reading, rows: Array, found: Found) -> Found:
        points = keypoints(task, reading, rows)
        if item.placement:
            points[..., :2] = np.clip(to_source(points[..., :2], item.placement), 0, item.placement.source)
        return found._replace(keypoints=points)

    def _same_details(self, task: Task, one: Reading, row: int, other: Reading, other_row: int, least: float) -> bool:
        ours, theirs = keypoints(task, one, [row])[0], keypoints(task, other, [other_row])[0]
        slack = max(4, KEYPOINT_SLACK * np.hypot(*(one.corners[row, 2:] - one.corners[row, :2])))
        moved = np.hypot(*(ours - theirs)[:, :2].T) / slack * np.maximum(ours[:, 2], theirs[:, 2])
        return bool(max(moved.max(), np.abs(ours - theirs)[:, 2].max()) <= 1 - least)


class OrientedDetector(Detector):
    """Rows start with the centre and size, and end with the angle. `boxes` holds the upright box around each."""

    def _reading(self, task: Task, item: Item, floor: "float | None") -> Reading:
        reading = super()._reading(task, item, floor)
        points = _corner_points(reading.values)
        return reading._replace(corners=np.concatenate([points.min(axis=1), points.max(axis=1)], axis=1))

    def _detections(self, task: Task, reading: Reading) -> Boxes:
        boxes = reading.best(task.decoding.lowest_threshold)
        if self.needs_nms:
            # As these models are run and scored, a box that is itself dropped still drops others.
            boxes = boxes.take(ranking(boxes, task.decoding)[:MAX_ORIENTED_CANDIDATES])
            shapes, ranks = _gaussians(reading, boxes.rows), np.arange(len(boxes.rows))
            dropped = np.zeros(len(ranks), bool)
            for block in (slice(start, start + BLOCK) for start in ranks[::BLOCK]):
                rivals = (ranks[block, None] < ranks) & (boxes.classes[block, None] == boxes.classes)
                dropped |= (rivals & (_likeness(shapes[:, block, None], shapes) > task.decoding.overlap)).any(axis=0)
            boxes = boxes.take(~dropped)
        return kept(boxes, task.decoding, suppress=False)

    def _with_details(self, task: Task, item: Item, reading: Reading, rows: Array, found: Found) -> Found:
        assert reading.values is not None
        values, at = reading.values[rows], item.at
        if task.preprocessing and task.preprocessing.resize == "stretch":
            points = to_source(_corner_points(values), at)
        else:  # the two axes' scales differ only by rounding, and this keeps the corners square
            values[:, :2], values[:, 2:4] = (
                to_source(values[:, :2], at),
                to_source(values[:, 2:4], at._replace(left=0, top=0)),
            )
            points = _corner_points(values)
        return found._replace(corners=points.astype(np.float32))

    def _same_details(self, task: Task, one: Reading, row: int, other: Reading, other_row: int, least: float) -> bool:
        return bool(_likeness(_gaussians(one, [row]), _gaussians(other, [other_row]))[0] >= least)


def keypoints(task: Task, reading: Reading, rows: Array) -> Array:
    """Return rows by keypoints by x, y and score. A model that gives no scores is sure of every point."""
    assert reading.values is not None
    (count, width), values = task.decoding.keypoints, reading.values[rows]
    points = np.ones((len(values), count, 3), np.float32)
    points[..., :width] = values[:, -count * width :].reshape(-1, count, width)
    return points


def _logits(reading: Reading, rows: Array) -> Array:
    assert reading.values is not None
    assert reading.prototypes is not None
    count, height, width = reading.prototypes.shape
    return (reading.values[rows][:, -count:] @ reading.prototypes.reshape(count, -1)).reshape(-1, height, width)


def _regions(grids: Array, boxes: Array, at: Placement, size: Size) -> List[Region]:
    inside = np.clip(np.ceil(boxes), 0, at.source * 2).astype(int).tolist()
    rows, columns = grids.shape[1:]
    # Ultralytics first refines the grid until the picture's edges lie between cells, which rounds the outlines.
    stride = max(1, size[0] // columns)
    factor = stride // reduce(math.gcd, (at.left, at.top, at.width, at.height), stride)
    finer = Placement((columns * factor, rows * factor), 0, 0, *size)
    grids = (enlarged(grid, finer, size, (0, 0, *finer.source)) if factor > 1 else grid for grid in grids)
    return [Region(box[0], box[1], enlarged(grid, at, size, box) > 0) for grid, box in zip(grids, inside)]


def _corner_points(values: Array) -> Array:
    cosine, sine = np.cos(values[:, -1:]), np.sin(values[:, -1:])
    along, across = values[:, 2:3] / 2 * [1, 1, -1, -1], values[:, 3:4] / 2 * [1, -1, -1, 1]
    return np.stack([along * cosine - across * sine, along * sine + across * cosine], axis=-1) + values[:, None, :2]


def _gaussians(reading: Reading, rows: Array) -> Array:
    """Describe each box by the mean and covariance of its points: x, y, and the variances xx, yy and xy."""
    assert reading.values is not None
    values = reading.values[rows].astype(np.float64)
    (along, across), cosine, sine = values[:, 2:4].T ** 2 / 12, np.cos(values[:, -1]), np.sin(values[:, -1])
    spread: Tuple[Array, ...] = (along * cosine**2 + across * sine**2, along * sine**2 + across * cosine**2)
    return np.stack([values[:, 0], values[:, 1], *spread, (along - across) * cosine * sine])


def _likeness(one: Array, other: Array) -> Array:
    """Return ProbIoU, with which these models are trained: one less the Hellinger distance of two Gaussians."""
    x, y = one[0] - other[0], one[1] - other[1]
    xx, yy, xy = ((one[index] + other[index]) / 2 for index in (2, 3, 4))
    shared, first, second = (np.maximum(a * b - c * c, 1e-9) for a, b, c in ((xx, yy, xy), one[2:], other[2:]))
    coefficient = (
        np.exp(-(yy * x * x - 2 * xy * x * y + xx * y * y) / (8 * shared)) * (first * second) ** 0.25 / shared**0.5
    )
    return 1 - np.sqrt(np.maximum(1 - coefficient, 0))
