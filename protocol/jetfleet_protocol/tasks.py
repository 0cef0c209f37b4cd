"""Turning a model's outputs into labels."""

from collections.abc import Sequence

import numpy as np

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.manifest import Task
from jetfleet_protocol.tensors import Tensors

TOP_CLASSES = 5


class Prediction(Value):
    index: int
    label: str
    score: float


def predictions(task: Task, outputs: Tensors, labels: Sequence[str]) -> list[Prediction] | None:
    """What the first item of the batch shows, best first; None for raw tensors."""
    if task.kind != "classification":
        return None
    output = next(iter(outputs.values()))
    scores = np.atleast_2d(output)[0].ravel().astype(np.float64)
    if not np.isfinite(scores).all():
        return []
    if scores.min() < 0 or scores.max() > 1:
        scores = np.exp(scores - scores.max())
        scores /= scores.sum()
    return [
        Prediction(index=index, label=labels[index] if labels else str(index), score=round(float(scores[index]), 4))
        for index in np.argsort(-scores, kind="stable")[:TOP_CLASSES].tolist()
    ]
