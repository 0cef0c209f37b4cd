"""Read the outputs of the YOLO families. Each function refuses another family's.

A `Tail` says how many values follow the scores in each row: mask weights, keypoints or an angle.
"""

import math
from typing import Callable, Iterator, List, Optional, Set, Tuple

import numpy as np

from jetfleet_client.vision.decoder import Item, OutputMismatch
from jetfleet_client.vision.detector import Reading, are_class_numbers, are_scores, from_centres
from jetfleet_client.vision.geometry import Size
from jetfleet_client.vision.settings import Array, Arrays, Table, Task

MAX_END_TO_END_ROWS = 2000  # more than this is one row for each cell, which still needs NMS
MAX_CELL_OFFSET = 16  # centres that all lie within this of zero are offsets from their cells
MAX_BATCH = 1024
STRIDES = (8, 16, 32, 64)

Tail = Callable[[Task, Item], Tuple[int, str]]  # the number, and its name in a message


def no_tail(task: Task, item: Item) -> Tuple[int, str]:
    return 0, ""


def mask_weights(task: Task, item: Item) -> Tuple[int, str]:
    prototypes = _prototypes(item)
    if prototypes is None:
        raise OutputMismatch("a table of boxes, and prototypes of masks as N x 32 x H x W")
    return len(item.outputs[prototypes]), " + mask weights"


def keypoint_values(task: Task, item: Item) -> Tuple[int, str]:
    count, width = task.decoding.keypoints
    return count * width, " + {} x {} for keypoints, which --keypoints sets".format(count, width)


def angle(task: Task, item: Item) -> Tuple[int, str]:
    return 1, " + an angle"


def locate_v5(task: Task, item: Item, tail: Tail = no_tail) -> Table:
    table = _with_objectness(task, item, tail)
    _require_decoded(item.outputs[table.output])
    return table


def locate_v8(task: Task, item: Item, tail: Tail = no_tail) -> Table:
    (name, rows), counts, (more, text) = _table(item), _cell_counts(item.size), tail(task, item)
    # Some exports put the channels last. YOLOv6's table has that shape too, with objectness: it is read as yolov5.
    channels_last = len(rows) in counts and not (rows.shape[1] == 6 and are_class_numbers(rows[:, 5]))
    rows = rows if channels_last else rows.T
    end = rows.shape[1] - more
    if not ((len(rows) in counts or len(rows) > rows.shape[1]) and end > 4 and are_scores(rows[:, 4:end])):
        raise OutputMismatch("N x (4 + classes{}) x cells, with scores from 0 to 1".format(text))
    _require_decoded(rows)
    return Table(name, not channels_last, 4, end)


def locate_x(task: Task, item: Item) -> Table:
    table, counts = _with_objectness(task, item, no_tail), np.cumsum(_cells(item.size))
    if len(item.outputs[table.output]) not in counts[2:]:
        raise OutputMismatch("one row for each cell of the strides 8, 16 and 32")
    return table


def locate_deepstream(task: Task, item: Item) -> Table:
    return Table(_ranked_columns(task, item, False, no_tail)[0], False, 4, 5)


def read_centred(task: Task, item: Item) -> Reading:
    assert item.rows
    rows, scores = item.rows, item.rows.scores
    if not are_scores(scores):
        raise OutputMismatch("scores from 0 to 1")
    reading = Reading([rows.table.output], from_centres(rows.values), scores, values=rows.values)
    return _with_prototypes(reading, item) if rows.table.end_score < rows.values.shape[1] else reading


def read_undecoded(task: Task, item: Item) -> Reading:
    """Read YOLOX's raw rows: an offset from the cell's corner, and the logarithm of the size, both in cells."""
    assert item.rows
    values, numbers, cells = item.rows.values, item.rows.numbers, _cells(item.size)
    level = np.searchsorted(np.cumsum(cells), numbers, side="right")
    stride, within = np.array(STRIDES)[level], numbers - np.cumsum([0, *cells])[level]
    row, column = np.divmod(within, -(-item.size[0] // stride))
    centred = np.stack([values[:, 0] + column, values[:, 1] + row, *np.exp(np.minimum(values[:, 2:4], 20)).T], axis=1)
    return read_centred(task, item)._replace(corners=from_centres(centred * stride[:, None]))


def read_deepstream(task: Task, item: Item) -> Reading:
    assert item.rows
    return _read_ranked(item.rows.table.output, item.rows.values)


def read_end_to_end(task: Task, item: Item, tail: Tail = no_tail) -> Reading:
    reading = _read_ranked(*_ranked_columns(task, item, True, tail))
    return reading if tail is no_tail else _with_prototypes(reading, item)


def split_v7(outputs: Arrays) -> Iterator[Arrays]:
    """YOLOv7's export with NMS lists the boxes of the whole batch together, each after its item's number."""
    name, rows = next(iter(outputs.items()))
    fits = rows.ndim == 2 and rows.shape[1] == 7 and are_class_numbers(rows[:, [0, 5]]) and are_scores(rows[:, 6])
    if not (fits and (rows[:, 0] < MAX_BATCH).all()):
        raise OutputMismatch("boxes x 7, as item, x1, y1, x2, y2, class number and score")
    for number in range(1 + int(max(rows[:, 0].tolist(), default=0))):
        yield {name: rows[rows[:, 0] == number]}


def read_v7(task: Task, item: Item) -> Reading:
    name, rows = _table(item)
    return Reading([name], rows[:, 1:5], rows[:, 6], np.rint(rows[:, 5]))


def confirm_decoded(readings: List[Reading]) -> bool:
    if _has_offsets(readings):
        raise OutputMismatch("centres in the input's pixels, not from 0 to 1 and not offsets from their cells")
    return True


def confirm_undecoded(readings: List[Reading]) -> bool:
    if not _has_offsets(readings):
        raise OutputMismatch("centres as offsets from their cells")
    return True


def confirm_v8(readings: List[Reading]) -> bool:
    scores = np.concatenate([reading.scores for reading in readings])
    return confirm_decoded(readings) and not (scores.shape[1] > 1 and _is_angle(scores[:, -1], scores[:, :-1]))


def confirm_oriented(readings: List[Reading]) -> bool:
    angles = _all_values(readings)[:, -1]
    if np.abs(angles).max() > 2 * math.pi:
        raise OutputMismatch("an angle in radians as the last value")
    return confirm_decoded(readings) and _is_angle(angles, np.concatenate([reading.scores for reading in readings]))


def confirm_pose(readings: List[Reading]) -> bool:
    values = _all_values(readings)
    if values[:, 4:].any() and are_scores(values[:, 6:]):
        raise OutputMismatch("keypoints in the input's pixels")
    return readings[0].prototypes is None


def _all_values(readings: List[Reading]) -> Array:
    return np.concatenate([reading.values for reading in readings if reading.values is not None])


def _has_offsets(readings: List[Reading]) -> bool:
    centres = np.abs(_all_values(readings)[:, :2])
    return bool(centres.max() < MAX_CELL_OFFSET and np.mean(centres > 0) > 0.5)


def _is_angle(values: Array, scores: Array) -> bool:
    """An angle is given for every cell, and a class scores in few."""
    return not are_scores(values) or bool(np.median(values) > 0.1 and np.median(scores) < 0.01)


def _with_objectness(task: Task, item: Item, tail: Tail) -> Table:
    (name, rows), (more, text) = _table(item), tail(task, item)
    end = rows.shape[1] - more
    if not (len(rows) > rows.shape[1] and end > 5 and are_scores(rows[:, 4:end])):
        raise OutputMismatch("N x rows x (5 + classes{}), with scores from 0 to 1".format(text))
    if end == 6 and are_class_numbers(rows[:, 5]) and rows[:, 5].min() == 0:
        raise OutputMismatch("a score in the last column, not a class number")
    return Table(name, False, 5, end, objectness=True)


def _ranked_columns(task: Task, item: Item, end_to_end: bool, tail: Tail) -> Tuple[str, Array]:
    (name, rows), (more, text) = _table(item), tail(task, item)
    fits = rows.shape[1] == 6 + more and are_scores(rows[:, 4]) and are_class_numbers(rows[rows[:, 4] > 0, 5])
    if not fits or end_to_end == (len(rows) in _cell_counts(item.size) or len(rows) > MAX_END_TO_END_ROWS):
        wanted = "N x {} x (6{}), as the box, its score and its class number"
        raise OutputMismatch(wanted.format("boxes" if end_to_end else "cells", text))
    return name, rows


def _read_ranked(name: str, rows: Array) -> Reading:
    return Reading([name], rows[:, :4], rows[:, 4], np.rint(rows[:, 5]), values=rows)


def _prototypes(item: Item) -> Optional[str]:
    names = [name for name, array in item.outputs.items() if array.ndim == 3]
    return names[0] if len(names) == 1 else None


def _with_prototypes(reading: Reading, item: Item) -> Reading:
    name = _prototypes(item)
    if name is None:
        return reading
    return reading._replace(outputs=[*reading.outputs, name], prototypes=np.asarray(item.outputs[name], np.float32))


def _table(item: Item) -> Tuple[str, Array]:
    """Find the output that holds the boxes. YOLOv5 can be exported with its raw heads beside it."""
    tables = [(name, np.asarray(array, np.float32)) for name, array in item.outputs.items() if array.ndim == 2]
    if len(tables) != 1:
        raise OutputMismatch("one output of three dimensions")
    return tables[0]


def _cells(size: Size, strides: Tuple[int, ...] = STRIDES) -> List[int]:
    return [math.ceil(size[0] / stride) * math.ceil(size[1] / stride) for stride in strides]


def _cell_counts(size: Size) -> Set[int]:
    """List the possible numbers of grid cells: for the usual strides, with and without a finer or a coarser one."""
    cells = _cells(size, (4, *STRIDES))
    return {sum(cells[1:4]), sum(cells[:4]), sum(cells[1:])}


def _require_decoded(rows: Array) -> None:
    if np.mean(rows[:, 2:4] < 0) > 0.1:
        raise OutputMismatch("decoded boxes, whose widths are not negative")
