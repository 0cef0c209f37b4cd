"""Run a version over a test set, through its own preprocessing and decoder."""

import io
from collections.abc import Callable, Iterator, Sequence, Set
from pathlib import Path

import numpy as np

from jetfleet_client.vision.decoder import Found, OutputMismatch
from jetfleet_client.vision.geometry import frame_size, place
from jetfleet_client.vision.preprocessing import feed, normalise, to_pixels
from jetfleet_client.vision.settings import Task
from jetfleet_client.vision.tasks import decode_picture
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.images import open_image
from jetfleet_protocol.manifest import Manifest
from jetfleet_protocol.scoring import shapes
from jetfleet_protocol.scoring.metrics import OTHER, AveragePrecision, MeanIou, Metric, TopOne
from jetfleet_protocol.tensors import Array, Tensors
from jetfleet_protocol.testsets import read_pictures

CLASSES = "classes"  # beside the kinds of shape: each picture has one class as a whole
Infer = Callable[[Tensors], Tensors]


class Unsuited(JetfleetError):
    """The set's labels are not of a kind that the version predicts."""


class Scorer:
    """Scores one version on one set, whose labels are all of these `kinds`."""

    def __init__(self, manifest: Manifest, labels: Sequence[str], classes: Sequence[str], kinds: Set[str]) -> None:
        self._manifest, self._labels, self._classes, self._kinds = manifest, labels, classes, kinds
        self._metrics: list[Metric] = []

    def run(self, path: Path, infer: Infer) -> Iterator[float]:
        """Yield each picture's own score."""
        task, number_of = self._manifest.task.plain(), class_numbers(self._classes)
        for picture, content in read_pictures(path):
            frame = open_image(io.BytesIO(content), f"The test set's {picture.name}", "Replace it, or take it out.")
            try:
                found = predict(self._manifest, task, frame, "rgb", infer)
            except OutputMismatch as mismatch:
                cause = f"The model's outputs for {picture.name} are not {mismatch}."
                raise JetfleetError(cause, "Push it with that picture among its --samples, to see why.") from None
            self._metrics = self._metrics or self._metrics_for(found)
            found = found._replace(classes=np.array(list(map(number_of, found.labels(self._labels))), int))
            size = frame_size(frame.shape, "rgb")
            # Two classes of one name are one class.
            truths = [a.model_copy(update={"label": number_of(self._classes[a.label])}) for a in picture.annotations]
            yield min([metric.add(found, truths, size) for metric in self._metrics])

    def figures(self) -> dict[str, float]:
        return {name: round(value, 5) for metric in self._metrics for name, value in metric.overall().items()}

    def by_class(self) -> dict[str, dict[str, float]]:
        result: dict[str, dict[str, float]] = {}
        for metric in self._metrics:
            for label, figures in sorted(metric.by_class().items()):
                result.setdefault(self._classes[label], {}).update({n: round(v, 5) for n, v in figures.items()})
        return result

    def _metrics_for(self, found: Found) -> list[Metric]:
        metrics: dict[str, Metric]
        if found.boxes is not None:
            metrics = {kind: AveragePrecision(kind) for kind in shapes.kinds_in(found)}
        else:
            metrics = {shapes.MASKS: MeanIou()} if found.masks else {CLASSES: TopOne()}
        if not (fitting := [metric for kind, metric in metrics.items() if kind in self._kinds]):
            raise Unsuited(
                f"{self._manifest.name} predicts {next(iter(metrics))}, and the test set's labels are "
                f"{' and '.join(sorted(self._kinds))}.",
                "Give a folder for each class to a classifier, and YOLO or COCO labels to any other model.",
            )
        return fitting


def predict(manifest: Manifest, task: Task, frame: Array, color: str, infer: Infer) -> Found:
    assert task.preprocessing
    settings = task.preprocessing
    values = normalise(to_pixels(frame, color, settings), settings, manifest.inputs[0].dtype)
    outputs = infer(feed(values, manifest.picture_inputs, settings))
    if any(np.isnan(output).any() for output in outputs.values()):
        raise OutputMismatch("numbers, but NaN")
    return decode_picture(task, outputs, place(frame_size(frame.shape, color), settings))


def plain_name(label: str) -> str:
    """Class names match whatever their case, and a folder may have _ or - for a space."""
    return " ".join(label.casefold().replace("_", " ").replace("-", " ").split())


def class_numbers(classes: Sequence[str]) -> Callable[[str], int]:
    """Return a function from a model's label to the set's class. Of ImageNet's "tabby, tabby cat", "tabby" will do."""
    numbers = {plain_name(name): number for number, name in enumerate(classes)}
    return lambda label: numbers.get(plain_name(label), numbers.get(plain_name(label.partition(",")[0]), OTHER))
