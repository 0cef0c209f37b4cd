"""Read the outputs of the detectors other than YOLO. Each function refuses another family's."""

import math
from typing import List

import numpy as np

from jetfleet_client.vision.decoder import Item, OutputMismatch, softmax
from jetfleet_client.vision.detector import Reading, are_class_numbers, are_scores, floats, from_centres
from jetfleet_client.vision.settings import Task

DETECTNET_BOX_SCALE = 35
LEAST_EMPTY_QUERIES = 0.2


def read_efficient_nms(task: Task, item: Item) -> Reading:
    wanted = OutputMismatch("four outputs in this order: a count, boxes, scores from 0 to 1, and class numbers")
    if len(item.outputs) != 4:
        raise wanted
    count, corners, scores, classes = floats(item)
    if count.size != 1 or corners.shape != (scores.size, 4) or classes.size != scores.size:
        raise wanted
    found = slice(max(0, int(count.item())))
    if not (are_scores(scores.ravel()[found]) and are_class_numbers(classes.ravel()[found])):
        raise wanted
    return Reading(corners[found], scores.ravel()[found], classes.ravel()[found])


def read_detectnet_v2(task: Task, item: Item) -> Reading:
    grids, size = sorted((array for array in floats(item) if array.ndim == 3), key=len), item.size
    if len(grids) != 2 or grids[1].shape != (4 * len(grids[0]), *grids[0].shape[1:]) or not are_scores(grids[0]):
        raise OutputMismatch("coverage as N x classes x H x W, from 0 to 1, and boxes as N x (4 * classes) x H x W")
    coverage, offsets = grids
    classes, height, width = coverage.shape
    y, x = np.mgrid[:height, :width]
    anchors = np.stack([x * math.ceil(size[0] / width), y * math.ceil(size[1] / height)], axis=-1) + 0.5
    reach = offsets.reshape(classes, 4, height, width).transpose(0, 2, 3, 1) * DETECTNET_BOX_SCALE
    corners = np.concatenate([anchors - reach[..., :2], anchors + reach[..., 2:]], axis=-1).reshape(-1, 4)
    return Reading(np.clip(corners, 0, size * 2), coverage.ravel(), np.arange(classes).repeat(height * width), classes)


def read_detr(task: Task, item: Item) -> Reading:
    tables = [array for array in floats(item) if array.ndim == 2]
    boxes = next((array for array in tables if array.shape[1] == 4 and are_scores(array)), None)
    logits = next((a for a in tables if boxes is not None and a is not boxes and len(a) == len(boxes)), None)
    if boxes is None or logits is None or logits.shape[1] < 2:
        raise OutputMismatch("logits as N x queries x (classes + 1), and boxes as N x queries x 4, from 0 to 1")
    return Reading(from_centres(boxes * (item.size * 2)), softmax(logits)[:, :-1])  # the last class is "nothing"


def confirm_detr(readings: List[Reading]) -> None:
    if np.mean([reading.scores.sum(axis=1) < 0.5 for reading in readings]) < LEAST_EMPTY_QUERIES:
        raise OutputMismatch('a last class for "nothing", which RT-DETR and Deformable DETR lack')
