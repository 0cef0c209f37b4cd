"""What every decoder does, and the predictions that it returns."""

from abc import ABC, abstractmethod
from typing import Any, Dict, Iterator, List, Mapping, NamedTuple, Optional, Sequence

import numpy as np

from jetfleet_client.vision.geometry import Placement, Size
from jetfleet_client.vision.masks import Masks
from jetfleet_client.vision.settings import Array, Arrays, Table, Task
from jetfleet_client.vision.tables import Rows


class OutputMismatch(Exception):
    """The outputs do not fit the task. The message says what they would have to be."""


class Found(NamedTuple):
    """The predictions for one picture, best first, in the picture's pixels."""

    scores: Array
    classes: Array
    boxes: Optional[Array] = None  # x1, y1, x2, y2
    masks: Optional[Masks] = None
    keypoints: Optional[Array] = None  # N x K x 3, as x, y and score
    corners: Optional[Array] = None  # N x 4 x 2, of oriented boxes
    outputs: Optional[List[str]] = None  # the one that each came from, for a classifier with several

    def labels(self, names: Sequence[str]) -> List[str]:
        return [names[index] if index < len(names) else str(index) for index in self.classes.tolist()]

    def predictions(self, names: Sequence[str]) -> List[Dict[str, Any]]:
        """Describe each prediction in plain values, as results and HTTP give it."""
        columns = {"index": self.classes.tolist(), "label": self.labels(names), "score": _rounded(self.scores, 4)}
        for name, values, digits in (
            ("box", self.boxes, 1),
            ("keypoints", self.keypoints, 2),
            ("corners", self.corners, 1),
        ):
            if values is not None:
                columns[name] = _rounded(values, digits)
        if self.masks:
            columns["mask"] = self.masks.encoded()
        if self.outputs is not None:
            columns["output"] = self.outputs
        return [dict(zip(columns, row)) for row in zip(*columns.values())]


class Item(NamedTuple):
    """The outputs for one picture of a batch."""

    outputs: Arrays
    size: Size  # of the model's input
    placement: Optional[Placement] = None  # with none, predictions stay in the input's pixels
    rows: Optional[Rows] = None  # the candidates, where they have been picked from the table already

    @property
    def at(self) -> Placement:
        return self.placement or Placement(self.size, 0, 0, *self.size)


class Fit(NamedTuple):
    """What a decoder makes of the answers to a version's samples."""

    outputs: Sequence[str]  # those that it reads
    classes: Optional[int]  # None where the outputs hold class numbers, and so do not tell
    least_classes: int = 0
    likely: bool = True  # if not, the task is taken only when it is named
    values: Mapping[str, Array] = {}  # rows by classes, of each output that may need a softmax or a sigmoid


class Share(NamedTuple):
    wrong: int
    of: int


class Tolerance(NamedTuple):
    margin: float  # by how much scores may differ
    overlap: float
    k: int


class Decoder(ABC):
    comparator: str  # the name under which the output check runs `differences`
    ranked = False  # the outputs are ordered by score, so rounding reorders them
    needs_nms = False

    @abstractmethod
    def recognise(self, task: Task, answers: Sequence[Arrays]) -> Fit:
        """Raise OutputMismatch unless the answers to a version's samples are this task's."""

    @abstractmethod
    def decode(self, task: Task, item: Item) -> Found: ...

    @abstractmethod
    def differences(self, task: Task, reference: Item, answer: Item, tolerance: Tolerance) -> Share:
        """Count the predictions on which an engine disagrees with the reference."""

    def table(self, task: Task, item: Item) -> Optional[Table]:
        """Find the output from which the GPU can pick the candidates, if there is one."""
        return None

    def split(self, task: Task, outputs: Arrays) -> Iterator[Arrays]:
        """Yield the outputs for each item of the batch."""
        return by_first_axis(outputs)

    def items(self, task: Task, outputs: Arrays, size: Optional[Size] = None) -> List[Item]:
        """Split a batch. `size` is the input's, where that is not the usual one."""
        usual = (task.preprocessing.width, task.preprocessing.height) if task.preprocessing else (0, 0)
        return [Item(own, size or usual) for own in self.split(task, outputs)]


def by_first_axis(outputs: Arrays) -> Iterator[Arrays]:
    sizes = {len(array) if array.ndim else 0 for array in outputs.values()}
    if len(sizes) > 1 or 0 in sizes:
        raise OutputMismatch("outputs that all start with the batch")
    for index in range(sizes.pop() if sizes else 1):
        yield {name: array[index] for name, array in outputs.items()}


def activated(values: Array, activation: str) -> Array:
    return sigmoid(values) if activation == "sigmoid" else softmax(values) if activation == "softmax" else values


def softmax(logits: Array) -> Array:
    raised = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return raised / raised.sum(axis=-1, keepdims=True)


def sigmoid(logits: Array) -> Array:
    return (1 + np.tanh(logits / 2)) / 2


def _rounded(values: Array, digits: int) -> Any:
    return values.astype(np.float64).round(digits).tolist()
