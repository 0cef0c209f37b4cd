"""Read the outputs of each family of detectors. A reader takes one item of a batch, and refuses another family's."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jetfleet_protocol.boxes import Boxes
from jetfleet_protocol.preprocessing import Size
from jetfleet_protocol.tensors import Array, Tensors

SCORE_SLACK = 0.02  # INT8 can take a sigmoid slightly past its ends
DETECTNET_BOX_SCALE = 35
MAX_END_TO_END_ROWS = 2000  # more than this is one row for each cell, which still needs NMS


class OutputMismatch(Exception):
    """The outputs do not fit the task. The message says what they would have to be."""


class Reading(NamedTuple):
    corners: Array
    scores: Array  # rows by classes; or one for each row, whose class is then in `classes`
    classes: Array | None = None
    class_slots: int | None = None

    @property
    def class_count(self) -> int | None:
        """Return the number of classes, or None where the outputs hold class numbers and so do not tell."""
        return self.scores.shape[1] if self.classes is None else self.class_slots

    def over(self, floor: float) -> Boxes:
        found = np.nonzero(self.scores >= max(floor, 1e-6))
        rows, classes = found[0], found[1] if self.classes is None else self.classes[found[0]]
        boxes = Boxes(self.corners[rows], self.scores[found], classes.astype(int), rows)
        return boxes.take(np.flatnonzero((boxes.corners[:, 2:] > boxes.corners[:, :2]).all(axis=1)))


class Detector(NamedTuple):
    read: Callable[[Tensors, Size], Reading]
    needs_nms: bool
    ranked: bool = False  # rows are ordered by score, so rounding reorders them


def items(outputs: Tensors) -> Iterator[Tensors]:
    sizes = {len(array) if array.ndim else 0 for array in outputs.values()}
    if len(sizes) != 1 or 0 in sizes:
        raise OutputMismatch("outputs that all start with the batch")
    for index in range(sizes.pop()):
        yield {name: np.asarray(array[index], np.float32) for name, array in outputs.items()}


def softmax(logits: Array) -> Array:
    raised = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(raised / raised.sum(axis=-1, keepdims=True))


def _yolov5(outputs: Tensors, size: Size) -> Reading:
    rows = _table(outputs)
    if not (len(rows) > rows.shape[1] > 5 and _are_scores(rows[:, 4:])):
        raise OutputMismatch("N x rows x (5 + classes), with scores from 0 to 1")
    if rows.shape[1] == 6 and _are_class_numbers(rows[:, 5]) and rows[:, 5].min() == 0:
        raise OutputMismatch("a score in the last column, not a class number")
    return Reading(_corners(rows[:, :4]), rows[:, 4:5] * rows[:, 5:])


def _yolov8(outputs: Tensors, size: Size) -> Reading:
    rows = _table(outputs)
    # Some exports put the channels last. YOLOv6's table has that shape too, with objectness: it is read as yolov5.
    channels_last = len(rows) in _cell_counts(size) and not (rows.shape[1] == 6 and _are_class_numbers(rows[:, 5]))
    if not channels_last:
        rows = rows.T
    has_cells = len(rows) in _cell_counts(size) or len(rows) > rows.shape[1]
    if not (has_cells and rows.shape[1] > 4 and _are_scores(rows[:, 4:])):
        raise OutputMismatch("N x (4 + classes) x cells, with scores from 0 to 1")
    return Reading(_corners(rows[:, :4]), rows[:, 4:])


def _six_columns(outputs: Tensors, end_to_end: bool, size: Size) -> Reading:
    rows = _table(outputs)
    fits = rows.shape[1] == 6 and _are_scores(rows[:, 4]) and _are_class_numbers(rows[rows[:, 4] > 0, 5])
    if not fits or end_to_end == (len(rows) in _cell_counts(size) or len(rows) > MAX_END_TO_END_ROWS):
        raise OutputMismatch(f"N x {'boxes' if end_to_end else 'cells'} x 6, as x1, y1, x2, y2, score and class number")
    return Reading(rows[:, :4], rows[:, 4], np.rint(rows[:, 5]))


def _efficient_nms(outputs: Tensors, _: Size) -> Reading:
    wanted = OutputMismatch("four outputs in this order: a count, boxes, scores from 0 to 1, and class numbers")
    if len(outputs) != 4:
        raise wanted
    count, corners, scores, classes = outputs.values()
    if count.size != 1 or corners.shape != (scores.size, 4) or classes.size != scores.size:
        raise wanted
    found = slice(max(0, int(count.item())))
    if not (_are_scores(scores.ravel()[found]) and _are_class_numbers(classes.ravel()[found])):
        raise wanted
    return Reading(corners[found], scores.ravel()[found], classes.ravel()[found])


def _detectnet_v2(outputs: Tensors, size: Size) -> Reading:
    grids = sorted((array for array in outputs.values() if array.ndim == 3), key=len)
    if len(grids) != 2 or grids[1].shape != (4 * len(grids[0]), *grids[0].shape[1:]) or not _are_scores(grids[0]):
        raise OutputMismatch("coverage as N x classes x H x W, from 0 to 1, and boxes as N x (4 * classes) x H x W")
    coverage, offsets = grids
    classes, height, width = coverage.shape
    y, x = np.mgrid[:height, :width]
    anchors = np.stack([x * math.ceil(size[0] / width), y * math.ceil(size[1] / height)], axis=-1) + 0.5
    reach = offsets.reshape(classes, 4, height, width).transpose(0, 2, 3, 1) * DETECTNET_BOX_SCALE
    corners = np.concatenate([anchors - reach[..., :2], anchors + reach[..., 2:]], axis=-1).reshape(-1, 4)
    return Reading(np.clip(corners, 0, size * 2), coverage.ravel(), np.arange(classes).repeat(height * width), classes)


def _detr(outputs: Tensors, size: Size) -> Reading:
    tables = [array for array in outputs.values() if array.ndim == 2]
    boxes = next((array for array in tables if array.shape[1] == 4 and _are_scores(array)), None)
    logits = next((a for a in tables if boxes is not None and a is not boxes and len(a) == len(boxes)), None)
    if boxes is None or logits is None or logits.shape[1] < 2:
        raise OutputMismatch("logits as N x queries x (classes + 1), and boxes as N x queries x 4, from 0 to 1")
    return Reading(_corners(boxes * (size * 2)), softmax(logits)[:, :-1])  # the last class is "nothing"


DETECTORS = {
    "yolov5": Detector(_yolov5, needs_nms=True),
    "yolov8": Detector(_yolov8, needs_nms=True),
    "yolo-e2e": Detector(lambda outputs, size: _six_columns(outputs, True, size), needs_nms=False, ranked=True),
    "yolo-deepstream": Detector(lambda outputs, size: _six_columns(outputs, False, size), needs_nms=True),
    "efficient-nms": Detector(_efficient_nms, needs_nms=False, ranked=True),
    "detectnet-v2": Detector(_detectnet_v2, needs_nms=True),
    "detr": Detector(_detr, needs_nms=False),
}


def _table(outputs: Tensors) -> Array:
    """Find the output that holds the boxes. YOLOv5 can be exported with its raw heads beside it."""
    tables = [array for array in outputs.values() if array.ndim == 2]
    if len(tables) != 1:
        raise OutputMismatch("one output of three dimensions")
    return tables[0]


def _cell_counts(size: Size) -> set[int]:
    """List the possible numbers of grid cells: for the usual strides, with and without a finer or a coarser one."""
    cells = [math.ceil(size[0] / stride) * math.ceil(size[1] / stride) for stride in (4, 8, 16, 32, 64)]
    return {sum(cells[1:4]), sum(cells[:4]), sum(cells[1:])}


def _corners(centred: Array) -> Array:
    centres, halves = centred[:, :2], centred[:, 2:] / 2
    if halves.size and np.mean(halves < 0) > 0.1:
        raise OutputMismatch("decoded boxes, whose widths are not negative")
    return np.concatenate([centres - halves, centres + halves], axis=1)


def _are_scores(values: Array) -> bool:
    return bool(((values >= -SCORE_SLACK) & (values <= 1 + SCORE_SLACK)).all())


def _are_class_numbers(values: Array) -> bool:
    return bool(((values >= 0) & (np.abs(values - np.rint(values)) < 1e-6)).all())
