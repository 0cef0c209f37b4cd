"""Holding a declared task to the model's tensors."""

from collections.abc import Sequence

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import Preprocessing, format_shape
from jetfleet_protocol.tensors import Tensors
from jetfleet_server.rules.shapes import Input
from jetfleet_server.schemas import VersionSettings

TASKS = ("raw", "classification")
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def preprocessing_for(settings: VersionSettings, inputs: Sequence[Input]) -> Preprocessing | None:
    if settings.task not in TASKS:
        raise JetfleetError(f"There is no task {settings.task!r}.", f"Choose one of {', '.join(TASKS)}.")
    shape = inputs[0].shape
    if settings.task == "raw" or len(inputs) != 1 or len(shape) != 4 or shape[1] != 3 or -1 in shape[1:]:
        return None
    return Preprocessing(width=shape[3], height=shape[2], scale=1 / 255, mean=IMAGENET_MEAN, std=IMAGENET_STD)


def require_fitting_outputs(task: str, outputs: Tensors, labels: Sequence[str]) -> None:
    scores = next(iter(outputs.values()))
    if task == "classification" and labels and scores.shape[-1] != len(labels):
        raise JetfleetError(
            f"There are {len(labels)} labels, but the output is {format_shape(scores.shape)}.", "Give one label a line."
        )
