"""Decode a classifier's scores."""

from typing import Iterator, Sequence

import numpy as np

from jetfleet_client.vision.decoder import (
    Classes,
    Decoder,
    Found,
    Item,
    OutputMismatch,
    Share,
    Tolerance,
    sigmoid,
    softmax,
)
from jetfleet_client.vision.settings import Array, Arrays, Task


class Classifier(Decoder):
    comparator = "top-k"

    def split(self, outputs: Arrays) -> Iterator[Arrays]:
        name, output = next(iter(outputs.items()))
        output = np.atleast_2d(output)
        if output.dtype.kind != "f" or sum(size > 1 for size in output.shape[1:]) > 1 or not output.size:
            raise OutputMismatch("N x classes, as scores or logits")
        for row in output.reshape(len(output), -1):
            yield {name: row}

    def recognise(self, task: Task, answers: Sequence[Arrays]) -> Classes:
        rows = [probabilities(item, "none") for answer in answers for item in self.items(task, answer)]
        return Classes(len(rows[0]))

    def decode(self, task: Task, item: Item) -> Found:
        decoding, scores = task.decoding, probabilities(item, task.decoding.activation)
        best = np.argsort(-scores, kind="mergesort")[: decoding.max_results]
        best = best[scores[best] >= [decoding.threshold_for(index) for index in best.tolist()]]
        return Found(scores[best].astype(np.float32), best)

    def differences(self, task: Task, reference: Item, answer: Item, tolerance: Tolerance) -> Share:
        """Count the item if its best k classes are not the reference's. Near ties may change places."""
        wanted, got = (probabilities(side, task.decoding.activation) for side in (reference, answer))
        picked, deserved = wanted[np.argsort(-got, kind="mergesort")[: tolerance.k]], -np.sort(-wanted)[: tolerance.k]
        return Share(int((picked < deserved - np.abs(deserved) * tolerance.margin - 0.005).any()), 1)


def probabilities(item: Item, activation: str) -> Array:
    scores = next(iter(item.outputs.values())).astype(np.float64)
    if not np.isfinite(scores).all():
        raise OutputMismatch("finite scores")
    return sigmoid(scores) if activation == "sigmoid" else softmax(scores) if activation == "softmax" else scores
