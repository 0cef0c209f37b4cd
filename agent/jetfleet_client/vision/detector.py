"""Decode a detector's boxes. Each family has a function that reads its outputs; the rest is the same for all."""

from typing import Callable, Iterator, List, NamedTuple, Optional, Sequence

import numpy as np

from jetfleet_client.vision.boxes import Boxes, kept, overlaps, to_source, within_limits
from jetfleet_client.vision.decoder import Decoder, Fit, Found, Item, OutputMismatch, Share, Tolerance, by_first_axis
from jetfleet_client.vision.settings import LEAST_SCORE, Array, Arrays, Table, Task
from jetfleet_client.vision.tables import all_rows, candidates

SCORE_SLACK = 0.02  # INT8 can take a sigmoid slightly past its ends
MAX_NORMALISED_CORNER = 2


class Reading(NamedTuple):
    outputs: Sequence[str]  # from which it was read
    corners: Array
    scores: Array  # rows by classes; or one for each row, whose class is then in `classes`
    classes: Optional[Array] = None
    class_slots: Optional[int] = None
    values: Optional[Array] = None  # each row as the model gave it, where that holds more than a box
    prototypes: Optional[Array] = None  # of masks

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


Read = Callable[[Task, Item], Reading]
Confirm = Callable[[List[Reading]], bool]


class Detector(Decoder):
    """`locate` finds the table of a family that has one, and `read` then gets its rows.

    `confirm` raises OutputMismatch on what holds over all samples, though not for every picture. It returns False if
    the outputs fit, but are more likely another task's. With `every_class`, a row gives a box for each class.
    """

    comparator = "detections"

    def __init__(
        self,
        read: Read,
        locate: Optional[Callable[[Task, Item], Table]] = None,
        confirm: Confirm = lambda readings: True,
        split: Callable[[Arrays], Iterator[Arrays]] = by_first_axis,
        needs_nms: bool = False,
        ranked: bool = False,
        every_class: bool = False,
    ) -> None:
        self._read, self._locate, self._confirm, self._split = read, locate, confirm, split
        self.needs_nms, self.ranked, self._every_class = needs_nms, ranked, every_class

    def split(self, task: Task, outputs: Arrays) -> Iterator[Arrays]:
        return self._split(outputs)

    def table(self, task: Task, item: Item) -> Optional[Table]:
        return self._locate(task, item) if self._locate else None

    def recognise(self, task: Task, answers: Sequence[Arrays]) -> Fit:
        if task.preprocessing is None:
            raise OutputMismatch("a picture as the input")
        found = [self._reading(task, item, None) for answer in answers for item in self.items(task, answer)]
        first, likely = found[0], self._confirm(found)
        if 0 < max(r.corners.max() if r.corners.size else 0 for r in found) <= MAX_NORMALISED_CORNER:
            raise OutputMismatch("boxes in the input's pixels, not from 0 to 1")
        highest = max(max(reading.over(0.01).classes.tolist(), default=0) for reading in found)
        return Fit(
            first.outputs, first.scores.shape[1] if first.classes is None else first.class_slots, highest + 1, likely
        )

    def decode(self, task: Task, item: Item) -> Found:
        reading, at = self._reading(task, item, task.decoding.lowest_threshold), item.placement
        boxes = self._detections(task, reading)
        corners = np.minimum(np.maximum(to_source(boxes.corners, at), 0), at.source * 2) if at else boxes.corners
        corners, shown = within_limits(corners, boxes.classes, task.decoding, item.at.source[1])
        found = Found(boxes.scores[shown], boxes.classes[shown], corners[shown].astype(np.float32))
        return self._with_details(task, item, reading, boxes.rows[shown], found)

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
        boxes = (reading.over if self._every_class else reading.best)(task.decoding.lowest_threshold)
        return kept(boxes, task.decoding, self.needs_nms)

    def _with_details(self, task: Task, item: Item, reading: Reading, rows: Array, found: Found) -> Found:
        """Add what the task finds beside boxes, for these rows."""
        return found

    def _same_details(self, task: Task, one: Reading, row: int, other: Reading, other_row: int, least: float) -> bool:
        """Say whether two rows with like boxes agree in the rest, to a likeness of at least this."""
        return True

    def _lacking(self, task: Task, one: Reading, other: Reading, tolerance: Tolerance) -> Share:
        # Against all of the other's candidates, since rounding can change which of two near twins survives NMS.
        found, others = self._detections(task, one), other.over(task.decoding.lowest_threshold - tolerance.margin)
        wrong = counted = 0
        for corners, score, index, row in zip(*found):
            alike = (others.classes == index) & (np.abs(others.scores - score) <= tolerance.margin)
            near = others.rows[alike][overlaps(corners[None], others.corners[alike])[0] >= tolerance.overlap]
            matched = any(self._same_details(task, one, row, other, each, tolerance.overlap) for each in near)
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


def floats(item: Item) -> Arrays:
    return {name: np.asarray(array, np.float32) for name, array in item.outputs.items()}
