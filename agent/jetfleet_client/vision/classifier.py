"""Decode a classifier's scores. The classes of several outputs are numbered on from one output to the next."""

from typing import Dict, Iterator, Sequence

import numpy as np

from jetfleet_client.vision.decoder import (
    Decoder,
    Fit,
    Found,
    Item,
    OutputMismatch,
    Share,
    Tolerance,
    activated,
    by_first_axis,
)
from jetfleet_client.vision.settings import Array, Arrays, Task


class Classifier(Decoder):
    comparator = "top-k"

    def split(self, task: Task, outputs: Arrays) -> Iterator[Arrays]:
        heads = {name: np.atleast_2d(outputs[name]) for name in task.decoding.heads or list(outputs)[:1]}
        if not all(map(holds_classes, heads.values())):
            raise OutputMismatch("N x classes, as scores or logits")
        return by_first_axis({name: head.reshape(len(head), -1) for name, head in heads.items()})

    def recognise(self, task: Task, answers: Sequence[Arrays]) -> Fit:
        items = [item.outputs for answer in answers for item in self.items(task, answer)]
        if any(head.shape != items[0][name].shape for item in items for name, head in item.items()):
            raise OutputMismatch("the same number of classes in every answer")
        values = {name: np.array([item[name] for item in items]) for name in items[0]}
        if not all(np.isfinite(rows).all() for rows in values.values()):
            raise OutputMismatch("finite scores")
        return Fit(list(values), sum(rows.shape[1] for rows in values.values()), values=values)

    def decode(self, task: Task, item: Item) -> Found:
        decoding, heads, first, chosen = task.decoding, _scores(task, item), 0, []
        for name, scores in heads.items():
            best = np.argsort(-scores, kind="mergesort")[: decoding.max_results if len(heads) == 1 else 1].tolist()
            chosen += [(scores[i], first + i, name) for i in best if scores[i] >= decoding.threshold_for(first + i)]
            first += len(scores)
        found = Found(np.array([row[0] for row in chosen], np.float32), np.array([row[1] for row in chosen], int))
        return found._replace(outputs=[row[2] for row in chosen]) if len(heads) > 1 else found

    def differences(self, task: Task, reference: Item, answer: Item, tolerance: Tolerance) -> Share:
        """Count the outputs whose best k classes are not the reference's. Near ties may change places."""
        wrong = []
        for wanted, got in zip(_scores(task, reference).values(), _scores(task, answer).values()):
            picked = wanted[np.argsort(-got, kind="mergesort")[: tolerance.k]]
            deserved = -np.sort(-wanted)[: tolerance.k]
            wrong.append(bool((picked < deserved - np.abs(deserved) * tolerance.margin - 0.005).any()))
        return Share(sum(wrong), len(wrong))


def holds_classes(output: Array) -> bool:
    return bool(output.dtype.kind == "f" and output.size and sum(size > 1 for size in output.shape[1:]) <= 1)


def _scores(task: Task, item: Item) -> Dict[str, Array]:
    if not all(np.isfinite(head).all() for head in item.outputs.values()):
        raise OutputMismatch("finite scores")
    decoding = task.decoding
    return {
        name: activated(head.astype(np.float64), decoding.heads.get(name, decoding.activation))
        for name, head in item.outputs.items()
    }
