"""Top-1 accuracy, COCO's mean average precision and mean IoU, gathered one picture at a time."""

from abc import ABC, abstractmethod
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from jetfleet_client.vision.decoder import Found
from jetfleet_client.vision.geometry import Size
from jetfleet_protocol.scoring import shapes
from jetfleet_protocol.scoring.shapes import BOXES, KEYPOINTS, MASKS, ORIENTED
from jetfleet_protocol.tensors import Array
from jetfleet_protocol.testsets import Annotation

OTHER = -1  # the class of a prediction that the set does not have
IOU_THRESHOLDS, RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)
MOST_DETECTIONS = {BOXES: 100, MASKS: 100, ORIENTED: 100, KEYPOINTS: 20}  # of one class in one picture
PREFIXES = {BOXES: "", MASKS: "mask ", KEYPOINTS: "keypoint ", ORIENTED: "oriented "}
MISS, HIT, EXCUSED = 0, 1, 2


class Metric(ABC):
    @abstractmethod
    def add(self, found: Found, annotations: Sequence[Annotation], size: Size) -> float:
        """Count one picture, whose predictions have the set's class numbers. Return its own score, from 0 to 1."""

    @abstractmethod
    def by_class(self) -> dict[int, dict[str, float]]:
        """Return the figures of each class that the set has labels of."""

    def overall(self) -> dict[str, float]:
        classes = list(self.by_class().values())
        return {name: float(np.mean([own[name] for own in classes])) for name in (classes[0] if classes else ())}


class TopOne(Metric):
    def __init__(self) -> None:
        self._right, self._seen = Counter[int](), Counter[int]()

    def add(self, found: Found, annotations: Sequence[Annotation], size: Size) -> float:
        label = annotations[0].label
        right = label in (found.classes if found.outputs else found.classes[:1])  # each output gives only its best
        self._seen[label] += 1
        self._right[label] += right
        return right

    def by_class(self) -> dict[int, dict[str, float]]:
        return {label: {"top-1": self._right[label] / seen} for label, seen in self._seen.items()}

    def overall(self) -> dict[str, float]:
        return {"top-1": self._right.total() / self._seen.total()}


class MeanIou(Metric):
    """Pixels with no label belong to none of the set's classes, and those of a crowd are left out."""

    def __init__(self) -> None:
        self._shared, self._labelled, self._predicted = Counter[int](), Counter[int](), Counter[int]()

    def add(self, found: Found, annotations: Sequence[Annotation], size: Size) -> float:
        crowd = OTHER - 1
        truth, answer = np.full((2, size[1], size[0]), OTHER, np.int32)
        for each in annotations:
            shapes.paint(truth, shapes.region_of(each, size), crowd if each.crowd else each.label)
        for label, region in zip(found.classes, found.masks.regions if found.masks else (), strict=True):
            shapes.paint(answer, region, label)
        shared, labelled, predicted = map(_pixels_by_class, (truth[truth == answer], truth, answer[truth != crowd]))
        self._shared += shared
        self._labelled += labelled
        self._predicted += predicted
        return shared.total() / united if (united := (labelled + predicted - shared).total()) else 1

    def by_class(self) -> dict[int, dict[str, float]]:
        united = self._labelled + self._predicted - self._shared
        return {label: {"mIoU": self._shared[label] / united[label]} for label in self._labelled}


class AveragePrecision(Metric):
    """It keeps 14 bytes for each prediction, since precision needs them all in the order of their scores."""

    def __init__(self, kind: str) -> None:
        self._kind, self._labels = kind, Counter[int]()
        self._scores = defaultdict[int, "array[float]"](lambda: array("f"))
        self._outcomes = defaultdict[int, bytearray](bytearray)  # one for each threshold

    def add(self, found: Found, annotations: Sequence[Annotation], size: Size) -> float:
        """A picture's own score is its F1 at an IoU of 0.5."""
        predictions, hits, counted = shapes.predicted(found, self._kind), 0, 0
        for label in {*found.classes.tolist(), *(each.label for each in annotations)} - {OTHER}:
            rows = np.flatnonzero(found.classes == label)[: MOST_DETECTIONS[self._kind]]
            truths = [shapes.labelled(each, self._kind, size) for each in annotations if each.label == label]
            crowds = np.array([truth.crowd for truth in truths], bool)
            unseen = np.array([t.keypoints is not None and not t.keypoints[:, 2].any() for t in truths], bool)
            outcomes = _matched(shapes.likeness([predictions[row] for row in rows], truths), crowds, crowds | unseen)
            self._labels[label] += (wanted := int(np.count_nonzero(~(crowds | unseen))))
            self._scores[label].extend(found.scores[rows].tolist())
            self._outcomes[label] += outcomes.tobytes()
            hits += int(np.count_nonzero(outcomes[:, 0] == HIT))
            counted += int(np.count_nonzero(outcomes[:, 0] != EXCUSED)) + wanted
        return 2 * hits / counted if counted else 1

    def by_class(self) -> dict[int, dict[str, float]]:
        prefix, result = PREFIXES[self._kind], {}
        for label, count in (+self._labels).items():
            order = np.argsort(-np.array(self._scores[label]), kind="stable")
            outcomes = np.array(self._outcomes[label], np.uint8).reshape(-1, len(IOU_THRESHOLDS))[order]
            precisions = [_average_precision(column[column != EXCUSED], count) for column in outcomes.T]
            result[label] = {f"{prefix}mAP50": precisions[0], f"{prefix}mAP50-95": float(np.mean(precisions))}
        return result


def _pixels_by_class(classes: Array) -> Counter[int]:
    return +Counter(dict(enumerate(np.bincount(classes[classes >= 0]).tolist())))


def _matched(likeness: Array, crowds: Array, excusing: Array) -> Array:
    """Give each prediction, best first, the likest free label at each threshold. A label that counts is preferred."""
    outcomes = np.full((len(likeness), len(IOU_THRESHOLDS)), MISS, np.uint8)
    taken = np.zeros((len(IOU_THRESHOLDS), len(crowds)), bool)
    for row in np.flatnonzero((likeness >= IOU_THRESHOLDS[0]).any(axis=1)):
        free = (likeness[row] >= IOU_THRESHOLDS[:, None]) & (crowds | ~taken)
        found = free.any(axis=1)
        best = len(crowds) - 1 - np.where(free, likeness[row] + 2 * ~excusing, 0)[found, ::-1].argmax(axis=1)
        taken[found, best] = True
        outcomes[row, found] = np.where(excusing[best], EXCUSED, HIT)
    return outcomes


def _average_precision(outcomes: Array, labels: int) -> float:
    hits = np.cumsum(outcomes == HIT)
    precision = np.maximum.accumulate((hits / np.arange(1, len(hits) + 1))[::-1])[::-1]
    return float(np.append(precision, 0)[np.searchsorted(hits / labels, RECALLS)].mean())
