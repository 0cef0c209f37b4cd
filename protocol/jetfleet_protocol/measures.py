"""Measure how far one answer is from its reference, for each kind of comparator. Zero means that they are equal."""

from typing import NamedTuple

import numpy as np

from jetfleet_protocol.boxes import overlaps
from jetfleet_protocol.detectors import Reading
from jetfleet_protocol.manifest import Comparator, Task
from jetfleet_protocol.tasks import detections, probabilities, readings
from jetfleet_protocol.tensors import Array, Tensors

QUIET_CHANNEL_SHARE = 0.25


class Share(NamedTuple):
    wrong: int
    of: int


def relative(reference: Array, answer: Array) -> float:
    """L2 distance over the reference's L2 norm."""
    return float(np.linalg.norm(answer - reference) / max(float(np.linalg.norm(reference)), 1e-12))


def by_channel(reference: Array, answer: Array) -> float:
    """The worst channel's relative error.

    One norm over a YOLO output is all coordinates, and passes with every score at zero. The channels are taken to be
    the shortest axis after the batch, which holds for both of YOLO's layouts.
    """
    axes = [axis for axis in range(1, reference.ndim) if reference.shape[axis] > 1]
    if len(axes) < 2 or not reference.size:
        return relative(reference, answer)
    axis = min(axes, key=lambda axis: reference.shape[axis])
    wanted, got = (np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1) for array in (reference, answer))
    norms, large = np.linalg.norm(wanted, axis=1), np.abs(wanted).max(axis=1) > 1
    # A nearly silent channel holds only rounding. Scores are held to one sure detection, the rest to their peers.
    floors = np.where(large, QUIET_CHANNEL_SHARE * np.median(norms[large]) if large.any() else 0, 1)
    errors = np.linalg.norm(got - wanted, axis=1) / np.maximum(norms, floors)
    return float(errors.max())


def unequal(reference: Array, answer: Array) -> Share:
    return Share(int(np.count_nonzero(reference != answer)), reference.size)


def misranked(comparator: Comparator, task: Task, reference: Tensors, answer: Tensors) -> Share:
    """Items whose best k classes are not the reference's. Classes that are nearly tied may change places."""
    wanted, got = (probabilities(side, task.decoding.activation) for side in (reference, answer))
    picked = np.take_along_axis(wanted, np.argsort(-got, axis=1, kind="stable")[:, : comparator.k], axis=1)
    deserved = -np.sort(-wanted, axis=1)[:, : comparator.k]
    return Share(int((picked < deserved - np.abs(deserved) * comparator.margin - 0.005).any(axis=1).sum()), len(wanted))


def unmatched(comparator: Comparator, task: Task, reference: Tensors, answer: Tensors) -> Share:
    """Boxes on either side that the other lacks, in any order."""
    pairs = list(zip(readings(task, reference), readings(task, answer), strict=True))
    shares = [_lacking(comparator, task, *sides) for pair in pairs for sides in (pair, pair[::-1])]
    return Share(sum(share.wrong for share in shares), sum(share.of for share in shares))


def _lacking(comparator: Comparator, task: Task, one: Reading, other: Reading) -> Share:
    # Against all of the other's candidates, since rounding can change which of two near twins survives NMS.
    found, candidates = detections(task, one), other.over(task.decoding.lowest_threshold - comparator.margin)
    wrong = counted = 0
    for corners, score, index in zip(found.corners, found.scores, found.classes, strict=True):
        alike = (candidates.classes == index) & (np.abs(candidates.scores - score) <= comparator.margin)
        matched = (overlaps(corners, candidates.corners[alike]) >= comparator.overlap).any()
        # A model that applies a threshold itself may drop a box that only just reaches it.
        if matched or score >= task.decoding.threshold_for(index) + comparator.margin:
            wrong, counted = wrong + (not matched), counted + 1
    return Share(wrong, counted)
