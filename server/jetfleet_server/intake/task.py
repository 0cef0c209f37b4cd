"""Completing a declared task from the model's tensors, and refusing one that they cannot fit."""

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from jetfleet_client.vision.classifier import probabilities
from jetfleet_client.vision.decoder import OutputMismatch
from jetfleet_client.vision.tasks import ANY_YOLO, CLASSIFICATION, RAW, TASKS, decoder_of, defaults_of, finds_boxes
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import (
    Activation,
    BoxLimits,
    Decoding,
    Filter,
    Layout,
    Preprocessing,
    Resize,
    Shape,
    Task,
    format_shape,
)
from jetfleet_protocol.tensors import Tensors
from jetfleet_server.modelfiles.shapes import Input
from jetfleet_server.modelfiles.version_settings import VersionSettings

IMAGENET = {"rgb": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), "grey": ((0.449,), (0.226,))}
IMAGENET["bgr"] = (IMAGENET["rgb"][0][::-1], IMAGENET["rgb"][1][::-1])

NEVER = 2.0  # a threshold that no box reaches
PICTURE_SETTINGS = ("size", "resize", "filter", "pad", "color", "layout", "scale", "mean", "std")


def preprocessing_for(
    settings: VersionSettings, inputs: Sequence[Input], usual_shape: Callable[[], Shape | None]
) -> Preprocessing | None:
    """Complete the preprocessing. `usual_shape` is that of the first input, from its range or its samples."""
    asked = any(getattr(settings, name) is not None for name in PICTURE_SETTINGS)
    if settings.task == RAW and not asked:
        return None
    layout = _layout(settings, inputs)
    if layout is None:
        if settings.task == CLASSIFICATION and not asked:
            return None
        taken = ", ".join(f"{given.name} as {given.dtype} {format_shape(given.shape)}" for given in inputs)
        raise JetfleetError(
            f"The model takes {taken}: not a picture{f' in {settings.layout}' if settings.layout else ''}.",
            "A picture is N x 3 x H x W or N x H x W x 3, with 1 for grey. Push it as --task raw, with .npz samples.",
        )
    image = inputs[0]
    channels = image.shape[1 if layout == "nchw" else 3]
    color = settings.color or ("grey" if channels == 1 else "rgb")
    if channels not in (-1, 1 if color == "grey" else 3):
        raise JetfleetError(
            f"Input {image.name!r} has {channels} channels, so it cannot be {color}.", "Correct --color."
        )
    width, height = _size(settings, image, layout, usual_shape)
    scale, mean, std = _normalisation(settings, image, color)
    usual = defaults_of(settings.task)
    return Preprocessing(
        width=width,
        height=height,
        resize=settings.resize or cast(Resize, usual.resize),
        filter=settings.filter or cast(Filter, usual.filter),
        pad=usual.pad if settings.pad is None else settings.pad,
        layout=layout,
        color=color,
        scale=scale,
        mean=mean,
        std=std,
    )


def _layout(settings: VersionSettings, inputs: Sequence[Input]) -> Layout | None:
    image, *others = inputs
    masks_only = all("mask" in other.name.lower() and len(other.shape) == 3 for other in others)
    if len(image.shape) != 4 or not masks_only or not (image.dtype.startswith("float") or image.dtype == "uint8"):
        return None
    channels: dict[Layout, int] = {"nchw": image.shape[1], "nhwc": image.shape[3]}
    allowed = [layout for layout in channels if settings.layout in (None, layout)]
    return next((layout for sizes in ((1, 3), (-1,)) for layout in allowed if channels[layout] in sizes), None)


def _size(
    settings: VersionSettings, image: Input, layout: Layout, usual_shape: Callable[[], Shape | None]
) -> tuple[int, int]:
    def sides(shape: Shape) -> tuple[int, int]:
        return (shape[3], shape[2]) if layout == "nchw" else (shape[2], shape[1])

    declared = sides(image.shape)
    if settings.size and any(fixed not in (-1, side) for fixed, side in zip(declared, settings.size, strict=True)):
        raise JetfleetError(
            f"The size is {format_shape(settings.size)}, but input {image.name!r} is {format_shape(declared)}.",
            "Sizes are width by height. Leave it out to take the model's.",
        )
    if settings.size or -1 not in declared:
        return settings.size or declared
    if usual := usual_shape():
        return sides(usual)
    guess = tuple(side if side > 0 else defaults_of(settings.task).side for side in declared)
    raise JetfleetError(
        f"Input {image.name!r} is {format_shape(image.shape)}, so the size for pictures is not known.",
        f"Add --size {format_shape(guess)}, with the width and height that it was trained at.",
    )


def _normalisation(
    settings: VersionSettings, image: Input, color: str
) -> tuple[float, tuple[float, ...], tuple[float, ...]]:
    if image.dtype == "uint8":
        if settings.scale not in (None, 1) or any(settings.mean or ()) or set(settings.std or (1,)) != {1}:
            raise JetfleetError(f"Input {image.name!r} takes bytes as they are.", "Leave out scale, mean and std.")
        return 1, (0,), (1,)
    if color == "grey" and max(len(settings.mean or ()), len(settings.std or ())) > 1:
        raise JetfleetError("The picture is grey, and the mean or std has three values.", "Give one.")
    if settings.scale is None and max((*(settings.mean or ()), *(settings.std or ()), 0)) > 1:
        raise JetfleetError(
            "The mean or std is over 1, but pixels are first scaled to run from 0 to 1.",
            "Add --scale 1 if they are for pixels from 0 to 255, or else --scale 1/255.",
        )
    scale, plain = settings.scale or 1 / 255, ((0.0,), (1.0,))
    own = IMAGENET[color] if defaults_of(settings.task).imagenet else plain
    kept, dropped = ((scale, settings.mean or mean, settings.std or std) for mean, std in (own, plain))
    if kept != dropped and (settings.scale or settings.mean or settings.std):
        raise JetfleetError(
            f"{settings.task} normalises by ImageNet's mean and std, and only some of scale, mean and std are given.",
            f"Give all three. To keep ImageNet's numbers for the rest:\n  {_as_flags(*kept)}\n"
            f"To do without them:\n  {_as_flags(*dropped)}",
        )
    return kept


def _as_flags(scale: float, mean: Sequence[float], std: Sequence[float]) -> str:
    means, stds = (",".join(f"{value:.9g}" for value in values) for values in (mean, std))
    return f"--scale {'1/255' if scale == 1 / 255 else repr(scale)} --mean {means} --std {stds}"


def fitted_task(
    settings: VersionSettings,
    preprocessing: Preprocessing | None,
    outputs: Sequence[Tensors],
    labels: Sequence[str],
    ends_in_scores: bool,
) -> Task:
    misfits = {kind: _mismatch(Task(kind=kind, preprocessing=preprocessing), outputs) for kind in TASKS if kind != RAW}
    fitting = [kind for kind, mismatch in misfits.items() if not mismatch]
    kind = settings.task
    if kind == ANY_YOLO and len(yolos := [kind for kind in fitting if TASKS[kind].family == ANY_YOLO]) == 1:
        kind = yolos[0]
    if kind != RAW and kind not in fitting:
        shapes = ", ".join(f"{name} {format_shape(array.shape)}" for name, array in outputs[0].items())
        need = f"{kind}, which needs {misfits[kind]}" if kind in misfits else "just one family of YOLO"
        raise JetfleetError(
            f"The outputs ({shapes}) do not fit {need}.",
            f"They fit {' and '.join(fitting)}: push it with --task {' or '.join(fitting)}."
            if fitting
            else "They fit no other task either: push it with --task raw, and decode them in the application.",
        )
    activation = settings.activation or _activation(outputs, ends_in_scores) if kind == CLASSIFICATION else "none"
    task = Task(kind=kind, preprocessing=preprocessing, decoding=_decoding(settings, kind, labels, activation))
    if kind != RAW:
        _require_class_count(task, outputs, labels, settings.classes)
    return task


def _mismatch(task: Task, outputs: Sequence[Tensors]) -> str | None:
    try:
        decoder_of(task.kind).recognise(task.plain(), outputs)
    except OutputMismatch as mismatch:
        return str(mismatch)
    return None


def _activation(outputs: Sequence[Tensors], ends_in_scores: bool) -> Activation:
    """Decide the activation once for the version, since a single answer's logits can happen to lie between 0 and 1."""
    items = (item for answer in outputs for item in decoder_of(CLASSIFICATION).items(Task().plain(), answer))
    values = [probabilities(item, "none") for item in items]
    classes = len(values[0])
    are_shares = all(row.min() >= 0 and row.max() <= 1 and np.isclose(row.sum(), 1, atol=0.01) for row in values)
    if ends_in_scores or (classes > 1 and are_shares):
        return "none"
    return "softmax" if classes > 1 else "sigmoid"


def _decoding(settings: VersionSettings, kind: str, labels: Sequence[str], activation: Activation) -> Decoding:
    def index_of(name: str, setting: str) -> int:
        if name not in labels and not name.isdecimal():
            raise JetfleetError(f"{setting} names {name!r}, which is no label.", "Use a label, or its number.")
        return labels.index(name) if name in labels else int(name)

    thresholds = {index_of(name, "class_thresholds"): value for name, value in settings.class_thresholds.items()}
    box_limits, class_box_limits = None, {}
    if finds_boxes(kind):
        thresholds |= {index_of(name, "exclude_classes"): NEVER for name in settings.exclude_classes}
        box_limits = settings.box_limits and BoxLimits(**dict(settings.box_limits))
        for name, limits in settings.class_box_limits.items():
            class_box_limits[index_of(name, "class_box_limits")] = BoxLimits(**dict(limits))
    elif settings.exclude_classes or settings.box_limits or settings.class_box_limits:
        raise JetfleetError(
            f"Excluded classes and limits on boxes are for detectors, and the task is {kind}.",
            "Leave them out, or correct --task.",
        )
    usual = defaults_of(kind)
    return Decoding(
        activation=activation,
        threshold=usual.threshold if settings.threshold is None else settings.threshold,
        class_thresholds=thresholds,
        overlap=usual.overlap if settings.overlap is None else settings.overlap,
        max_results=settings.max_results or usual.max_results,
        max_per_class=settings.max_per_class,
        box_limits=box_limits,
        class_box_limits=class_box_limits,
    )


def _require_class_count(task: Task, outputs: Sequence[Tensors], labels: Sequence[str], declared: int | None) -> None:
    count, least = decoder_of(task.kind).recognise(task.plain(), outputs)
    ends = f" (from {labels[0]!r} to {labels[-1]!r})" if labels else ""
    for number, what, remedy in (
        (len(labels), f"There are {len(labels)} labels{ends}", "Give one label for each class, in the model's order."),
        (declared, f"{declared} classes are declared", "Correct num-detected-classes, or --task."),
    ):
        # DETR's lists come with and without its last class, "nothing".
        if number and (number < least if count is None else number - count not in (0, task.kind == "detr")):
            raise JetfleetError(f"{what}, but as {task.kind} the model has {count or f'at least {least}'}.", remedy)
