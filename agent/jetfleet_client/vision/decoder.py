"""What every decoder does, and the predictions that it returns."""

from abc import ABC, abstractmethod
from typing import Any, Dict, Iterator, List, NamedTuple, Optional, Sequence

import numpy as np

from jetfleet_client.vision.geometry import Placement, Size
from jetfleet_client.vision.settings import Array, Arrays, Table, Task
from jetfleet_client.vision.tables import Rows


class OutputMismatch(Exception):
    """The outputs do not fit the task. The message says what they would have to be."""


class Found(NamedTuple):
    """The predictions for one picture, best first, in the picture's pixels."""

    scores: Array
    classes: Array
    boxes: Optional[Array] = None  # x1, y1, x2, y2
    masks: Any = None
    keypoints: Optional[Array] = None
    corners: Optional[Array] = None

    def labels(self, names: Sequence[str]) -> List[str]:
        return [names[index] if index < len(names) else str(index) for index in self.classes.tolist()]

    def predictions(self, names: Sequence[str]) -> List[Dict[str, Any]]:
        """Describe each prediction in plain values, as results and HTTP give it."""
        columns = {"index": self.classes.tolist(), "label": self.labels(names), "score": _rounded(self.scores, 4)}
        if self.boxes is not None:
            columns["box"] = _rounded(self.boxes, 1)
        return [dict(zip(columns, row)) for row in zip(*columns.values())]


class Item(NamedTuple):
    """The outputs for one picture of a batch."""

    outputs: Arrays
    size: Size  # of the model's input
    placement: Optional[Placement] = None  # with none, predictions stay in the input's pixels
    rows: Optional[Rows] = None  # the candidates, where they have been picked from the table already


class Classes(NamedTuple):
    number: Optional[int]  # None where the outputs hold class numbers, and so do not tell
    least: int = 0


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
    def recognise(self, task: Task, answers: Sequence[Arrays]) -> Classes:
        """Raise OutputMismatch unless the answers to a version's samples are this task's."""

    @abstractmethod
    def decode(self, task: Task, item: Item) -> Found: ...

    @abstractmethod
    def differences(self, task: Task, reference: Item, answer: Item, tolerance: Tolerance) -> Share:
        """Count the predictions on which an engine disagrees with the reference."""

    def table(self, task: Task, item: Item) -> Optional[Table]:
        """Find the output from which the GPU can pick the candidates, if there is one."""
        return None

    def split(self, outputs: Arrays) -> Iterator[Arrays]:
        """Yield the outputs for each item of the batch."""
        sizes = {len(array) if array.ndim else 0 for array in outputs.values()}
        if len(sizes) > 1 or 0 in sizes:
            raise OutputMismatch("outputs that all start with the batch")
        for index in range(sizes.pop() if sizes else 1):
            yield {name: array[index] for name, array in outputs.items()}

    def items(self, task: Task, outputs: Arrays, size: Optional[Size] = None) -> List[Item]:
        """Split a batch. `size` is the input's, where that is not the usual one."""
        usual = (task.preprocessing.width, task.preprocessing.height) if task.preprocessing else (0, 0)
        return [Item(own, size or usual) for own in self.split(outputs)]


def softmax(logits: Array) -> Array:
    raised = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return raised / raised.sum(axis=-1, keepdims=True)


def sigmoid(logits: Array) -> Array:
    return (1 + np.tanh(logits / 2)) / 2


def _rounded(values: Array, digits: int) -> Any:
    return values.astype(np.float64).round(digits).tolist()
