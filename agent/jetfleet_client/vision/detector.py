"""Decode a detector's boxes. Each family has a function that reads its outputs; the rest is the same for all."""

from typing import Callable, List, NamedTuple, Optional, Sequence

import numpy as np

from jetfleet_client.vision.boxes import Boxes, kept, overlaps, to_source, within_limits
from jetfleet_client.vision.decoder import Classes, Decoder, Found, Item, OutputMismatch, Share, Tolerance
from jetfleet_client.vision.settings import LEAST_SCORE, Array, Arrays, Table, Task
from jetfleet_client.vision.tables import all_rows, candidates

SCORE_SLACK = 0.02  # INT8 can take a sigmoid slightly past its ends
MAX_NORMALISED_CORNER = 2


class Reading(NamedTuple):
    corners: Array
    scores: Array  # rows by classes; or one for each row, whose class is then in `classes`
    classes: Optional[Array] = None
    class_slots: Optional[int] = None

    def over(self, floor: float) -> Boxes:
        """Return a box for each class of each row that reaches this score."""
        found = np.nonzero(self.scores >= max(floor, LEAST_SCORE))
        classes = found[1] if self.classes is None else self.classes[found[0]]
        return self._sized(Boxes(self.corners[found[0]], self.scores[found], classes.astype(int), found[0]), True)

    def best(self, floor: float) -> Boxes:
        """Return a box for the best class of each row, where that reaches this score."""
        if self.classes is not None:
            return self.over(floor)
        rows, classes = np.arange(len(self.scores)), self.scores.argmax(axis=1)
        scores = self.scores[rows, classes]
        return self._sized(Boxes(self.corners, scores, classes, rows), scores >= max(floor, LEAST_SCORE))

    def _sized(self, boxes: Boxes, wanted: Array) -> Boxes:
        x1, y1, x2, y2 = boxes.corners.T
        wanted = wanted & (x2 > x1) & (y2 > y1)
        return boxes if wanted.all() else boxes.take(wanted)


class Detector(Decoder):
    """`locate` finds the table of a family that has one, and `read` then gets its rows.

    `confirm` raises OutputMismatch on what holds over all samples, though not for every picture.
    """

    comparator = "detections"

    def __init__(
        self,
        read: Callable[[Task, Item], Reading],
        locate: Optional[Callable[[Task, Item], Table]] = None,
        confirm: Callable[[List[Reading]], None] = lambda readings: None,
        needs_nms: bool = False,
        ranked: bool = False,
    ) -> None:
        self._read, self._locate, self._confirm = read, locate, confirm
        self.needs_nms, self.ranked = needs_nms, ranked

    def table(self, task: Task, item: Item) -> Optional[Table]:
        return self._locate(task, item) if self._locate else None

    def recognise(self, task: Task, answers: Sequence[Arrays]) -> Classes:
        if task.preprocessing is None:
            raise OutputMismatch("a picture as the input")
        found = [self._reading(task, item, None) for answer in answers for item in self.items(task, answer)]
        if 0 < max(r.corners.max() if r.corners.size else 0 for r in found) <= MAX_NORMALISED_CORNER:
            raise OutputMismatch("boxes in the input's pixels, not from 0 to 1")
        self._confirm(found)
        highest = max(max(reading.over(0.01).classes.tolist(), default=0) for reading in found)
        return Classes(found[0].scores.shape[1] if found[0].classes is None else found[0].class_slots, highest + 1)

    def decode(self, task: Task, item: Item) -> Found:
        boxes, at = self._detections(task, self._reading(task, item, task.decoding.lowest_threshold)), item.placement
        corners = np.minimum(np.maximum(to_source(boxes.corners, at), 0), at.source * 2) if at else boxes.corners
        corners, shown = within_limits(corners, boxes.classes, task.decoding, at.source[1] if at else item.size[1])
        return Found(boxes.scores[shown], boxes.classes[shown], corners[shown].astype(np.float32))

    def differences(self, task: Task, reference: Item, answer: Item, tolerance: Tolerance) -> Share:
        """Count the boxes on either side that the other lacks, in any order."""
        floor = task.decoding.lowest_threshold - tolerance.margin
        pair = [self._reading(task, side, floor) for side in (reference, answer)]
        shares = [self._lacking(task, one, other, tolerance) for one, other in (pair, pair[::-1])]
        return Share(*map(sum, zip(*shares)))

    def _reading(self, task: Task, item: Item, floor: Optional[float]) -> Reading:
        """Read the outputs. Of a table, only the rows that reach `floor` are read."""
        if self._locate and item.rows is None:
            table = self._locate(task, item)
            output = item.outputs[table.output]
            item = item._replace(rows=all_rows(output, table) if floor is None else candidates(output, table, floor))
        return self._read(task, item)

    def _detections(self, task: Task, reading: Reading) -> Boxes:
        return kept(reading.best(task.decoding.lowest_threshold), task.decoding, self.needs_nms)

    def _lacking(self, task: Task, one: Reading, other: Reading, tolerance: Tolerance) -> Share:
        # Against all of the other's candidates, since rounding can change which of two near twins survives NMS.
        found, others = self._detections(task, one), other.over(task.decoding.lowest_threshold - tolerance.margin)
        wrong = counted = 0
        for corners, score, index in zip(found.corners, found.scores, found.classes):
            alike = (others.classes == index) & (np.abs(others.scores - score) <= tolerance.margin)
            matched = (overlaps(corners[None], others.corners[alike]) >= tolerance.overlap).any()
            # A model that applies a threshold itself may drop a box that only just reaches it.
            if matched or score >= task.decoding.threshold_for(index) + tolerance.margin:
                wrong, counted = wrong + (not matched), counted + 1
        return Share(wrong, counted)


def from_centres(centred: Array) -> Array:
    """Convert rows of x, y, width and height to corners."""
    centres, halves = centred[:, :2], centred[:, 2:4] / 2
    return np.concatenate([centres - halves, centres + halves], axis=1)


def are_scores(values: Array) -> bool:
    return not values.size or bool(values.min() >= -SCORE_SLACK and values.max() <= 1 + SCORE_SLACK)


def are_class_numbers(values: Array) -> bool:
    return bool(((values >= 0) & (np.abs(values - np.rint(values)) < 1e-6)).all())


def floats(item: Item) -> List[Array]:
    return [np.asarray(array, np.float32) for array in item.outputs.values()]
