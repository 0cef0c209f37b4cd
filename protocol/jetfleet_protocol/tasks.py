"""Turning a model's outputs into labels, and boxes in the picture's own pixels."""

from collections.abc import Sequence

import numpy as np

from jetfleet_protocol.boxes import Boxes, kept
from jetfleet_protocol.detectors import DETECTORS, Misfit, Reading, items, softmax
from jetfleet_protocol.encoding import Value
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import Activation, Task
from jetfleet_protocol.preprocessing import Placement
from jetfleet_protocol.tensors import Array, Tensors

RAW, CLASSIFICATION = "raw", "classification"
TASKS = (RAW, CLASSIFICATION, *DETECTORS)


class Prediction(Value):
    index: int
    label: str
    score: float
    box: tuple[float, float, float, float] | None = None  # x1, y1, x2, y2


def predictions(
    task: Task,
    outputs: Tensors,
    labels: Sequence[str],
    placement: Placement | None,
    size: tuple[int, int] | None = None,
) -> list[Prediction] | None:
    """What the first item of the batch shows, best first; None for raw tensors.

    With no placement, boxes are in the input's pixels. `size` is the input's, where that is not the usual one.
    """

    def named(index: int, score: float, box: Sequence[float] | None = None) -> Prediction:
        label = labels[index] if index < len(labels) else str(index)
        corners = box and tuple(round(value, 1) for value in box)
        return Prediction.model_validate({"index": index, "label": label, "score": round(score, 4), "box": corners})

    if task.kind not in TASKS or task.kind == RAW:
        return None
    try:
        if task.kind == CLASSIFICATION:
            scores = probabilities(outputs, task.decoding.activation)[0]
            best = np.argsort(-scores, kind="stable")[: task.decoding.max_results].tolist()
            return [named(index, float(scores[index])) for index in best if scores[index] >= task.decoding.threshold]
        found = detections(task, readings(task, outputs, size)[0])
    except Misfit as misfit:
        raise JetfleetError(
            f"The model's answer is not what {task.kind} gives, which is {misfit}.",
            "Push a version with samples like this input, so that the check covers it.",
        ) from None
    corners = placement.to_source(found.corners) if placement else found.corners
    rows = zip(found.classes.tolist(), found.scores.tolist(), corners.tolist(), strict=True)
    return [named(index, score, box) for index, score, box in rows if box[2] > box[0] and box[3] > box[1]]


def probabilities(outputs: Tensors, activation: Activation) -> Array:
    """Batch by classes, from the first output."""
    output = np.atleast_2d(next(iter(outputs.values())))
    if output.dtype.kind != "f" or sum(size > 1 for size in output.shape[1:]) > 1 or not output.size:
        raise Misfit("N x classes, as scores or logits")
    scores = output.reshape(len(output), -1).astype(np.float64)
    if not np.isfinite(scores).all():
        raise Misfit("finite scores")
    if activation == "sigmoid":
        return np.asarray((1 + np.tanh(scores / 2)) / 2)
    return softmax(scores) if activation == "softmax" else scores


def readings(task: Task, outputs: Tensors, size: tuple[int, int] | None = None) -> list[Reading]:
    """One for each item of the batch."""
    if task.preprocessing is None:
        raise Misfit("a picture as the input")
    size = size or (task.preprocessing.width, task.preprocessing.height)
    return [DETECTORS[task.kind].read(item, size) for item in items(outputs)]


def detections(task: Task, reading: Reading) -> Boxes:
    return kept(reading.over(task.decoding.lowest_threshold), task.decoding, DETECTORS[task.kind].needs_nms)
