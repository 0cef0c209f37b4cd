"""Boxes with classes and scores: their overlap, choosing which to keep, and their place in the picture."""

from collections import Counter
from typing import List, NamedTuple, Tuple

import numpy as np

from jetfleet_client.vision.geometry import Placement
from jetfleet_client.vision.settings import Array, BoxLimits, Decoding

MAX_CANDIDATES = 10_000
BLOCK = 128  # boxes whose overlaps are worked out at once


class Boxes(NamedTuple):
    corners: Array  # x1, y1, x2, y2 in the input's pixels
    scores: Array
    classes: Array
    rows: Array  # of the reading that they came from

    def take(self, chosen: Array) -> "Boxes":
        return Boxes(self.corners[chosen], self.scores[chosen], self.classes[chosen], self.rows[chosen])


def overlaps(boxes: Array, others: Array) -> Array:
    """Return the intersection over union of each box with each other box."""
    (x1, y1, x2, y2), (left, top, right, bottom) = boxes.T[:, :, None], np.ascontiguousarray(others.T)
    shared = np.maximum(np.minimum(x2, right) - np.maximum(x1, left), 0)
    shared *= np.maximum(np.minimum(y2, bottom) - np.maximum(y1, top), 0)
    return shared / np.maximum((x2 - x1) * (y2 - y1) + (right - left) * (bottom - top) - shared, 1e-12)


def ranking(boxes: Boxes, decoding: Decoding) -> Array:
    """Return the places of the boxes that reach their class's own threshold, best first."""
    order = np.argsort(-boxes.scores, kind="mergesort")
    if decoding.class_thresholds:
        thresholds = [decoding.threshold_for(index) for index in boxes.classes[order].tolist()]
        order = order[boxes.scores[order] >= np.array(thresholds, np.float32)]
    return order[:MAX_CANDIDATES]


def kept(boxes: Boxes, decoding: Decoding, suppress: bool) -> Boxes:
    """Apply the classes' own thresholds, NMS and the limits on numbers. Return what remains, best first."""
    waiting = ranking(boxes, decoding)
    chosen: List[int] = []
    counts: "Counter[int]" = Counter()
    while len(waiting) and len(chosen) < decoding.max_results:
        classes, dropped = boxes.classes[waiting].astype(np.int32), np.zeros(len(waiting), bool)
        same_class = classes[:BLOCK, None] == classes
        beats = same_class & _too_close(boxes.corners[waiting], decoding.overlap if suppress else 1)
        np.fill_diagonal(beats, False)
        has_rivals = beats.any(axis=1).tolist()
        for rank, number in enumerate(waiting[:BLOCK].tolist()):
            if dropped[rank]:
                continue
            chosen.append(number)
            if has_rivals[rank]:
                dropped |= beats[rank]
            if decoding.max_per_class:
                counts[classes[rank]] += 1
                dropped |= same_class[rank] & (counts[classes[rank]] == decoding.max_per_class)
        waiting = waiting[BLOCK:][~dropped[BLOCK:]]
    return boxes.take(np.array(chosen[: decoding.max_results], np.intp))


def _too_close(corners: Array, overlap: float) -> Array:
    """Say which boxes each one of the first block overlaps by more than this, in half the time of `overlaps`."""
    if overlap >= 1:
        return False
    low, high = np.ascontiguousarray(corners.T).reshape(2, 2, -1)
    sides = np.minimum(high[:, :BLOCK, None], high[:, None])
    sides -= np.maximum(low[:, :BLOCK, None], low[:, None])
    share = (high[0] - low[0]) * (high[1] - low[1]) * (overlap / (1 + overlap))
    return (sides[0] * sides[1] > share[:BLOCK, None] + share) & (sides[0] > 0)


def to_source(points: Array, at: Placement) -> Array:
    """Convert rows of x, y, x, y and so on from the input's pixels to the picture's own."""
    pairs = points.shape[-1] // 2
    scales = (1 / at.factor,) * 2 if at.factor else (at.source[0] / at.width, at.source[1] / at.height)
    return (points - (at.left, at.top) * pairs) * (scales * pairs)


def within_limits(corners: Array, classes: Array, decoding: Decoding, picture_height: int) -> Tuple[Array, Array]:
    """Return the boxes as the limits cut them, and which of them are reported."""
    reported = True
    if decoding.box_limits or decoding.class_box_limits:
        usual = decoding.box_limits or BoxLimits()
        table = np.array([decoding.class_box_limits.get(index, usual) for index in classes.tolist()], float)
        limits, (x1, y1, x2, y2) = BoxLimits(*table.reshape(-1, len(usual)).T), corners.round(1).T
        for side, least, most in (
            (x2 - x1, limits.min_width, limits.max_width),
            (y2 - y1, limits.min_height, limits.max_height),
        ):
            reported &= (side >= least) & ((side <= most) | (most == 0))
        top = np.where(limits.top, limits.top, -np.inf)
        bottom = np.where(limits.bottom, picture_height - limits.bottom, np.inf)
        reported &= (limits.clip != 0) | ((y1 >= top) & (y2 <= bottom))
        corners = np.stack(
            [corners[:, 0], np.maximum(corners[:, 1], top), corners[:, 2], np.minimum(corners[:, 3], bottom)], 1
        )
    return corners, reported & (corners[:, 2] > corners[:, 0]) & (corners[:, 3] > corners[:, 1])
