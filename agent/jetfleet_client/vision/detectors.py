"""Read the outputs of detectors that list their boxes, and of DetectNet_v2. Each function refuses another family's."""

import math
import re
from typing import Callable, Iterator, List, Optional

import numpy as np

from jetfleet_client.vision.decoder import Item, OutputMismatch, by_first_axis
from jetfleet_client.vision.detector import MAX_NORMALISED_CORNER, Reading, are_class_numbers, are_scores, floats
from jetfleet_client.vision.settings import Array, Arrays, Task

DETECTNET_BOX_SCALE = 35
TENSORFLOW_BOXES = re.compile("detection_boxes|TFLite_Detection")


def read_efficient_nms(task: Task, item: Item) -> Reading:
    wanted = OutputMismatch("four outputs in this order: a count, boxes, scores from 0 to 1, and class numbers")
    if len(item.outputs) != 4:
        raise wanted
    count, corners, scores, classes = floats(item).values()
    if count.size != 1 or corners.shape != (scores.size, 4) or classes.size != scores.size:
        raise wanted
    found = slice(max(0, int(count.item())))
    if not (are_scores(scores.ravel()[found]) and are_class_numbers(classes.ravel()[found])):
        raise wanted
    return Reading(list(item.outputs), corners[found], scores.ravel()[found], classes.ravel()[found])


def split_lists(outputs: Arrays) -> Iterator[Arrays]:
    """torchvision's lists are for one picture, and have no axis for the batch."""
    unbatched = any(array.ndim == 2 and array.shape[1] == 4 for array in outputs.values())
    return iter([outputs]) if unbatched and sum(a.ndim == 1 for a in outputs.values()) > 1 else by_first_axis(outputs)


def read_lists(task: Task, item: Item) -> Reading:
    """Find boxes, scores, class numbers and perhaps a count, in any order. Names decide where the values cannot."""
    left = dict(item.outputs)

    def take(
        pattern: str, fits: Callable[[Array], bool], unlikely: Callable[[Array], bool] = lambda _: False
    ) -> Optional[str]:
        names = [name for name, array in left.items() if fits(array)]
        name = min(names, key=lambda n: (not re.search(pattern, n, re.I), unlikely(left[n]), len(n)), default=None)
        if name:
            del left[name]
        return name

    boxes = take("box", lambda array: array.ndim == 2 and array.shape[1] == 4 and array.dtype.kind == "f")
    shape = (len(item.outputs[boxes]),) if boxes else None
    spare = sum(array.shape == shape for array in left.values()) > 2  # one box's score and class look like a count
    count = take("num|count", lambda a: a.size == 1 and are_class_numbers(a) and (a.shape != shape or spare))
    found = slice(int(item.outputs[count].item()) if count else None)
    classes = take("label|class", lambda array: array.shape == shape and array.dtype.kind in "iu")
    # The class numbers 0 and 1 could be scores too, so unless names decide, a list with fractions comes first.
    scores = take(
        "score|conf",
        lambda array: array.shape == shape and array.dtype.kind == "f" and are_scores(array[found]),
        lambda array: are_class_numbers(array[found]),
    )
    classes = classes or take("label|class", lambda array: array.shape == shape and are_class_numbers(array[found]))
    if not (boxes and scores and classes):
        raise OutputMismatch("three outputs: boxes as N x boxes x 4, scores from 0 to 1, and class numbers")
    corners, values, numbers = (np.array(item.outputs[name][found], np.float32) for name in (boxes, scores, classes))
    return Reading([boxes, scores, classes, *([count] if count else ())], corners, values, numbers)


def read_normalised_lists(task: Task, item: Item) -> Reading:
    reading = read_lists(task, item)
    if (reading.corners > MAX_NORMALISED_CORNER).any():
        raise OutputMismatch("boxes from 0 to 1")
    return reading._replace(corners=reading.corners * (item.size * 2))


def read_tensorflow_lists(task: Task, item: Item) -> Reading:
    """TensorFlow gives y before x."""
    reading = read_normalised_lists(task, item._replace(size=item.size[::-1]))
    return reading._replace(corners=reading.corners[:, [1, 0, 3, 2]])


def confirm_lists(readings: List[Reading]) -> bool:
    return len(readings[0].outputs) == 3 and not is_tensorflows(readings)  # with a count first, it is efficient-nms


def confirm_normalised_lists(readings: List[Reading]) -> bool:
    return any(reading.corners.any() for reading in readings) and not is_tensorflows(readings)


def is_tensorflows(readings: List[Reading]) -> bool:
    return bool(TENSORFLOW_BOXES.search(readings[0].outputs[0]))


def read_detectnet_v2(task: Task, item: Item) -> Reading:
    arrays, size = floats(item), item.size
    names = sorted((name for name, array in arrays.items() if array.ndim == 3), key=lambda name: len(arrays[name]))
    grids = [arrays[name] for name in names]
    if len(grids) != 2 or grids[1].shape != (4 * len(grids[0]), *grids[0].shape[1:]) or not are_scores(grids[0]):
        raise OutputMismatch("coverage as N x classes x H x W, from 0 to 1, and boxes as N x (4 * classes) x H x W")
    coverage, offsets = grids
    classes, height, width = coverage.shape
    y, x = np.mgrid[:height, :width]
    anchors = np.stack([x * math.ceil(size[0] / width), y * math.ceil(size[1] / height)], axis=-1) + 0.5
    reach = offsets.reshape(classes, 4, height, width).transpose(0, 2, 3, 1) * DETECTNET_BOX_SCALE
    corners = np.concatenate([anchors - reach[..., :2], anchors + reach[..., 2:]], axis=-1).reshape(-1, 4)
    numbers = np.arange(classes).repeat(height * width)
    return Reading(names, np.clip(corners, 0, size * 2), coverage.ravel(), numbers, classes)
