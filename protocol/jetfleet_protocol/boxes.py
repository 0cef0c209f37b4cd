"""Boxes with classes and scores: their overlap, and choosing which to keep."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from jetfleet_protocol.manifest import Decoding
from jetfleet_protocol.tensors import Array

MAX_CANDIDATES = 10_000


class Boxes(NamedTuple):
    corners: Array  # x1, y1, x2, y2 in the input's pixels
    scores: Array
    classes: Array
    rows: Array  # boxes from one row of the output are one object under several classes

    def take(self, chosen: Array) -> "Boxes":
        return Boxes(*(column[chosen] for column in self))


def overlaps(box: Array, others: Array) -> Array:
    """Intersection over union."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = np.clip(sides, 0, None).prod(axis=1)
    union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(axis=1) - shared
    return np.asarray(shared / np.maximum(union, 1e-12))


def kept(candidates: Boxes, decoding: Decoding, suppress: bool) -> Boxes:
    """Apply the thresholds and NMS to each row's best class, and return the boxes that remain, best first."""
    boxes = candidates.take(np.argsort(-candidates.scores, kind="stable")[:MAX_CANDIDATES])
    boxes = boxes.take(np.sort(np.unique(boxes.rows, return_index=True)[1]))
    thresholds = list(map(decoding.threshold_for, boxes.classes.tolist()))
    alive = boxes.scores >= np.array(thresholds, np.float32)
    chosen: list[int] = []
    counts: Counter[int] = Counter()
    while alive.any() and len(chosen) < decoding.max_results:
        best = int(alive.argmax())
        chosen.append(best)
        alive[best] = False
        same_class = boxes.classes == boxes.classes[best]
        counts[int(boxes.classes[best])] += 1
        if counts[int(boxes.classes[best])] == decoding.max_per_class:
            alive &= ~same_class
        elif suppress:
            alive &= ~(same_class & (overlaps(boxes.corners[best], boxes.corners) > decoding.overlap))
    return boxes.take(np.array(chosen, int))
