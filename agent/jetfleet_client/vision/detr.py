"""Read the outputs of the DETR families, whose boxes are centres and sizes from 0 to 1."""

from typing import List, Tuple

import numpy as np

from jetfleet_client.vision.decoder import Item, OutputMismatch, sigmoid, softmax
from jetfleet_client.vision.detector import Reading, are_class_numbers, are_scores, floats, from_centres
from jetfleet_client.vision.settings import Array, Task

LEAST_EMPTY_QUERIES = 0.2
BOX_SLACK = 1  # RF-DETR's boxes come from no sigmoid, and can reach past the picture
MAX_QUERIES = 2000


def read_softmax(task: Task, item: Item) -> Reading:
    names, corners, logits = _boxes_and_logits(item, "(classes + 1)", 2)
    return Reading(names, corners, softmax(logits)[:, :-1])  # the last class is "nothing"


def read_sigmoid(task: Task, item: Item) -> Reading:
    names, corners, logits = _boxes_and_logits(item, "classes", 1)
    return Reading(names, corners, sigmoid(logits))


def read_background_first(task: Task, item: Item) -> Reading:
    """As TAO's parser does, take each query's best class, and drop the query if that is class 0."""
    names, corners, logits = _boxes_and_logits(item, "(1 + classes)", 2)
    classes = logits.argmax(axis=1)
    return Reading(names, corners, sigmoid(logits.max(axis=1)) * (classes > 0), classes, logits.shape[1])


def read_ultralytics(task: Task, item: Item) -> Reading:
    """Older exports give each class's score, and newer ones the best score and its class."""
    name, rows = next(iter(floats(item).items()))
    fits = rows.ndim == 2 and len(rows) <= MAX_QUERIES and rows.shape[1] > 4 and are_scores(rows[:, :5])
    if fits and rows.shape[1] == 6 and are_class_numbers(rows[:, 5]):
        return Reading([name], from_centres(rows[:, :4] * (item.size * 2)), rows[:, 4], np.rint(rows[:, 5]))
    if not (fits and are_scores(rows)):
        raise OutputMismatch("N x queries x (4 + classes) or N x queries x 6, with boxes and scores from 0 to 1")
    return Reading([name], from_centres(rows[:, :4] * (item.size * 2)), rows[:, 4:])


def confirm_softmax(readings: List[Reading]) -> bool:
    if np.mean([reading.scores.sum(axis=1) < 0.5 for reading in readings]) < LEAST_EMPTY_QUERIES:
        raise OutputMismatch('a last class for "nothing", which RT-DETR and Deformable DETR lack')
    return True


def confirm_sigmoid(readings: List[Reading]) -> bool:
    scores = np.concatenate([reading.scores for reading in readings])
    odds = scores.astype(float) / np.maximum(1 - scores, 1e-9)  # with these, the scores that a softmax would give
    empty = (odds[:, -1] > odds[:, :-1].sum(axis=1)) & (scores.shape[1] > 1)
    if np.mean(empty & (scores[:, -1] > 0.5)) > 0.5:
        raise OutputMismatch('a score for each class alone, with no last class for "nothing"')
    return bool(np.mean(empty) < 0.5)


def confirm_background_first(readings: List[Reading]) -> bool:
    """Most queries find nothing. In DETR, most have the last class."""
    found = [(reading.scores > 0.5) | (reading.classes == (reading.class_slots or 0) - 1) for reading in readings]
    return bool(np.mean(found) < 0.5)


def _boxes_and_logits(item: Item, classes: str, least: int) -> Tuple[List[str], Array, Array]:
    tables = {name: array for name, array in floats(item).items() if array.ndim == 2}
    fitting = [name for name, a in tables.items() if a.shape[1] == 4 and (np.abs(a - 0.5) <= 0.5 + BOX_SLACK).all()]
    # With four classes the logits have the same shape.
    boxes = min(fitting, key=lambda name: not are_scores(tables[name]), default=None)
    logits = next((n for n, a in tables.items() if boxes and n != boxes and len(a) == len(tables[boxes])), None)
    if boxes is None or logits is None or tables[logits].shape[1] < least:
        raise OutputMismatch("logits as N x queries x {}, and boxes as N x queries x 4, from 0 to 1".format(classes))
    return [logits, boxes], from_centres(tables[boxes] * (item.size * 2)), tables[logits]
