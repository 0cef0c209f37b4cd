"""Read the outputs of the YOLO families. Each function refuses another family's."""

import math
from typing import Set, Tuple

import numpy as np

from jetfleet_client.vision.decoder import Item, OutputMismatch
from jetfleet_client.vision.detector import Reading, are_class_numbers, are_scores, from_centres
from jetfleet_client.vision.geometry import Size
from jetfleet_client.vision.settings import Array, Table, Task

MAX_END_TO_END_ROWS = 2000  # more than this is one row for each cell, which still needs NMS


def locate_v5(task: Task, item: Item) -> Table:
    name, rows = _table(item)
    if not (len(rows) > rows.shape[1] > 5 and are_scores(rows[:, 4:])):
        raise OutputMismatch("N x rows x (5 + classes), with scores from 0 to 1")
    if rows.shape[1] == 6 and are_class_numbers(rows[:, 5]) and rows[:, 5].min() == 0:
        raise OutputMismatch("a score in the last column, not a class number")
    _require_decoded(rows)
    return Table(name, False, 5, rows.shape[1], objectness=True)


def locate_v8(task: Task, item: Item) -> Table:
    (name, rows), counts = _table(item), _cell_counts(item.size)
    # Some exports put the channels last. YOLOv6's table has that shape too, with objectness: it is read as yolov5.
    channels_last = len(rows) in counts and not (rows.shape[1] == 6 and are_class_numbers(rows[:, 5]))
    rows = rows if channels_last else rows.T
    if not ((len(rows) in counts or len(rows) > rows.shape[1]) and rows.shape[1] > 4 and are_scores(rows[:, 4:])):
        raise OutputMismatch("N x (4 + classes) x cells, with scores from 0 to 1")
    _require_decoded(rows)
    return Table(name, not channels_last, 4, rows.shape[1])


def read_centred(task: Task, item: Item) -> Reading:
    assert item.rows
    scores = item.rows.scores
    if not are_scores(scores):
        raise OutputMismatch("scores from 0 to 1")
    return Reading(from_centres(item.rows.values), scores)


def locate_deepstream(task: Task, item: Item) -> Table:
    return Table(_six_columns(item, end_to_end=False)[0], False, 4, 5)


def read_deepstream(task: Task, item: Item) -> Reading:
    assert item.rows
    return _read_six_columns(item.rows.values)


def read_end_to_end(task: Task, item: Item) -> Reading:
    return _read_six_columns(_six_columns(item, end_to_end=True)[1])


def _six_columns(item: Item, end_to_end: bool) -> Tuple[str, Array]:
    name, rows = _table(item)
    fits = rows.shape[1] == 6 and are_scores(rows[:, 4]) and are_class_numbers(rows[rows[:, 4] > 0, 5])
    if not fits or end_to_end == (len(rows) in _cell_counts(item.size) or len(rows) > MAX_END_TO_END_ROWS):
        raise OutputMismatch(
            "N x {} x 6, as x1, y1, x2, y2, score and class number".format("boxes" if end_to_end else "cells")
        )
    return name, rows


def _read_six_columns(rows: Array) -> Reading:
    return Reading(rows[:, :4], rows[:, 4], np.rint(rows[:, 5]))


def _table(item: Item) -> Tuple[str, Array]:
    """Find the output that holds the boxes. YOLOv5 can be exported with its raw heads beside it."""
    tables = [(name, np.asarray(array, np.float32)) for name, array in item.outputs.items() if array.ndim == 2]
    if len(tables) != 1:
        raise OutputMismatch("one output of three dimensions")
    return tables[0]


def _cell_counts(size: Size) -> Set[int]:
    """List the possible numbers of grid cells: for the usual strides, with and without a finer or a coarser one."""
    cells = [math.ceil(size[0] / stride) * math.ceil(size[1] / stride) for stride in (4, 8, 16, 32, 64)]
    return {sum(cells[1:4]), sum(cells[:4]), sum(cells[1:])}


def _require_decoded(rows: Array) -> None:
    if np.mean(rows[:, 2:4] < 0) > 0.1:
        raise OutputMismatch("decoded boxes, whose widths are not negative")
