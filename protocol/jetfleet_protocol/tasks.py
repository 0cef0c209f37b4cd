"""Turning a model's outputs into labels, and boxes in the picture's own pixels."""

from collections.abc import Sequence

import numpy as np

from jetfleet_protocol.boxes import Boxes, kept
from jetfleet_protocol.detectors import DETECTORS, OutputMismatch, Reading, items, softmax
from jetfleet_protocol.encoding import Value
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import Activation, BoxLimits, Task
from jetfleet_protocol.preprocessing import Placement
from jetfleet_protocol.tensors import Array, Tensors

RAW, CLASSIFICATION = "raw", "classification"
TASKS = (RAW, CLASSIFICATION, *DETECTORS)


Corners = tuple[float, float, float, float]  # x1, y1, x2, y2
Found = tuple[int, float, Corners | None]


class Prediction(Value):
    item: int | None = None  # of a batch of several
    index: int
    label: str
    score: float
    box: Corners | None = None


def predictions(
    task: Task,
    outputs: Tensors,
    labels: Sequence[str],
    placement: Placement | None,
    size: tuple[int, int] | None = None,
) -> list[Prediction] | None:
    """Decode outputs into predictions, best first for each item of the batch. Return None for raw tensors.

    A placement means one picture, repeated to fill the batch. With none, boxes are in the input's pixels. `size` is the
    input's, where that is not the usual one.
    """
    if task.kind not in TASKS or task.kind == RAW:
        return None
    items_wanted = slice(1 if placement else None)
    try:
        if task.kind == CLASSIFICATION:
            found = [_best_classes(task, row) for row in probabilities(outputs, task.decoding.activation)[items_wanted]]
        else:
            found = [_boxes(task, reading, placement, size) for reading in readings(task, outputs, size)[items_wanted]]
    except OutputMismatch as mismatch:
        raise JetfleetError(
            f"The model's answer is not what {task.kind} gives, which is {mismatch}.",
            "Push a version with samples like this input, so that the check covers it.",
        ) from None
    return [
        Prediction(
            item=item if len(found) > 1 else None,
            index=index,
            label=labels[index] if index < len(labels) else str(index),
            score=round(score, 4),
            box=box,
        )
        for item, rows in enumerate(found)
        for index, score, box in rows
    ]


def _best_classes(task: Task, scores: Array) -> list[Found]:
    best = np.argsort(-scores, kind="stable")[: task.decoding.max_results].tolist()
    return [
        (index, float(scores[index]), None) for index in best if scores[index] >= task.decoding.threshold_for(index)
    ]


def _boxes(task: Task, reading: Reading, placement: Placement | None, size: tuple[int, int] | None) -> list[Found]:
    found = detections(task, reading)
    corners = (placement.to_source(found.corners) if placement else found.corners).astype(np.float64).round(1)
    assert task.preprocessing
    height = placement.source[1] if placement else size[1] if size else task.preprocessing.height
    decoding, reported = task.decoding, list[Found]()
    for index, score, box in zip(found.classes.tolist(), found.scores.tolist(), corners.tolist(), strict=True):
        if box := _limited(box, decoding.class_box_limits.get(index, decoding.box_limits), height):
            reported.append((index, score, box))
    return reported


def _limited(box: Corners, limits: BoxLimits | None, picture_height: int) -> Corners | None:
    x1, y1, x2, y2 = box
    if limits:
        width, height = x2 - x1, y2 - y1
        if not limits.min_width <= width <= (limits.max_width or width):
            return None
        if not limits.min_height <= height <= (limits.max_height or height):
            return None
        inside = (
            max(y1, limits.top) if limits.top else y1,
            min(y2, picture_height - limits.bottom) if limits.bottom else y2,
        )
        if inside != (y1, y2) and not limits.clip:
            return None
        y1, y2 = inside
    return (x1, y1, x2, y2) if x2 > x1 and y2 > y1 else None


def probabilities(outputs: Tensors, activation: Activation) -> Array:
    """Return the scores of the first output, as an array of batch by classes."""
    output = np.atleast_2d(next(iter(outputs.values())))
    if output.dtype.kind != "f" or sum(size > 1 for size in output.shape[1:]) > 1 or not output.size:
        raise OutputMismatch("N x classes, as scores or logits")
    scores = output.reshape(len(output), -1).astype(np.float64)
    if not np.isfinite(scores).all():
        raise OutputMismatch("finite scores")
    if activation == "sigmoid":
        return np.asarray((1 + np.tanh(scores / 2)) / 2)
    return softmax(scores) if activation == "softmax" else scores


def readings(task: Task, outputs: Tensors, size: tuple[int, int] | None = None) -> list[Reading]:
    """Read a detector's outputs, for each item of the batch."""
    if task.preprocessing is None:
        raise OutputMismatch("a picture as the input")
    size = size or (task.preprocessing.width, task.preprocessing.height)
    return [DETECTORS[task.kind].read(item, size) for item in items(outputs)]


def detections(task: Task, reading: Reading) -> Boxes:
    return kept(reading.over(task.decoding.lowest_threshold), task.decoding, DETECTORS[task.kind].needs_nms)
