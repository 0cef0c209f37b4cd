"""Find the task that a model's outputs fit, and complete its decoding and labels."""

from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

from jetfleet_client.vision.classifier import holds_classes
from jetfleet_client.vision.decoder import Fit, OutputMismatch
from jetfleet_client.vision.tasks import CLASSIFICATION, RAW, TASKS, decoder_of, defaults_of, finds_boxes
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import Activation, BoxLimits, Decoding, Preprocessing, Task, format_shape
from jetfleet_protocol.tensors import Array, Tensors
from jetfleet_server.modelfiles.version_settings import BY_NUMBER, NEVER, VersionSettings

BACKGROUND = "background"


class Evidence(NamedTuple):
    """The reference's answers to the samples, and what the graph says about them."""

    answers: Sequence[Tensors]
    batches: Sequence[int]
    activated: Set[str]  # the outputs that have been through a softmax or a sigmoid


class Fitted(NamedTuple):
    task: Task
    labels: list[str]
    warnings: list[str]


class NoTaskFits(JetfleetError):
    pass


def fitting_kind(
    kinds: Sequence[str],
    in_order: bool,
    settings: VersionSettings,
    preprocessing: Preprocessing | None,
    evidence: Evidence,
) -> str:
    """Choose among the tasks that were asked for. A refusal names the others that fit, but vouches for none."""
    if RAW in kinds:
        return RAW
    fits = {kind: _fit(_draft(kind, settings, preprocessing, evidence, ()), evidence) for kind in TASKS if kind != RAW}
    possible = [kind for kind in kinds if isinstance(fits[kind], Fit)]
    likely = [kind for kind, fit in fits.items() if isinstance(fit, Fit) and fit.likely]
    wanted = [kind for kind in possible if kind in likely] or [k for k in possible if in_order or k == settings.task]
    if len(wanted) == 1 or (wanted and (in_order or wanted[0] == settings.task)):
        return wanted[0]
    shapes = ", ".join(f"{name} {format_shape(array.shape)}" for name, array in evidence.answers[0].items())
    if wanted:
        raise NoTaskFits(
            f"The outputs ({shapes}) fit {' and '.join(wanted)}, which give different answers.",
            "Name the one that the model was trained as, with --task.",
        )
    need = f"{kinds[0]}, which needs {fits[kinds[0]]}" if settings.task in fits else f"any task of {settings.task}"
    raise NoTaskFits(
        f"The outputs ({shapes}) do not fit {need}.",
        f"They have the form of {' and of '.join(likely)}. Name the one that it was trained as, or else use --task raw."
        if likely
        else "They fit no other task either: push it with --task raw, and decode them in the application.",
    )


def fitted_task(
    kind: str,
    settings: VersionSettings,
    preprocessing: Preprocessing | None,
    evidence: Evidence,
    labels: list[str],
    from_one: bool,
) -> Fitted:
    if kind == RAW:
        return Fitted(Task(preprocessing=preprocessing, decoding=_decoding(settings, kind, labels)), labels, [])
    draft = _draft(kind, settings, preprocessing, evidence, labels)
    fit = decoder_of(kind).recognise(draft.plain(), evidence.answers)
    labels, warnings = _numbered(kind, fit, labels, from_one)
    _require_class_count(kind, fit, labels, settings.classes)
    if unread := [repr(name) for name in evidence.answers[0] if name not in fit.outputs]:
        warnings.append(f"As {kind}, the output {' and '.join(unread)} is not decoded. `infer` still returns it.")
    if not fit.likely:
        warnings.append(f"The outputs are not quite like {kind}'s. Try it with `jetfleet infer --draw`.")
    activations = {
        name: settings.activation or _activation(rows, name in evidence.activated) for name, rows in fit.values.items()
    }
    only_first = list(activations) == list(evidence.answers[0])[:1]
    decoding = _decoding(settings, kind, labels).model_copy(
        update={
            "keypoints": settings.keypoints if settings.keypoints and "pose" in kind else Decoding().keypoints,
            "activation": next(iter(activations.values()), "none"),
            "heads": {} if only_first else activations,
        }
    )
    return Fitted(Task(kind=kind, preprocessing=preprocessing, decoding=decoding), labels, warnings)


def _draft(
    kind: str, settings: VersionSettings, preprocessing: Preprocessing | None, evidence: Evidence, labels: Sequence[str]
) -> Task:
    """Make a task with only what is needed to read the outputs."""
    heads = _heads(settings, evidence.answers[0], labels) if kind == CLASSIFICATION else ()
    decoding = Decoding(keypoints=settings.keypoints or Decoding().keypoints, heads=dict.fromkeys(heads, "none"))
    return Task(kind=kind, preprocessing=preprocessing, decoding=decoding)


def _heads(settings: VersionSettings, answer: Tensors, labels: Sequence[str]) -> Sequence[str]:
    """Choose a classifier's outputs: those named, or the first if the labels are for it alone, or else all."""
    if unknown := [name for name in settings.head if name not in answer]:
        raise JetfleetError(f"The model has no output {unknown[0]!r}.", f"Give --head one of {', '.join(answer)}.")
    first = np.atleast_2d(next(iter(answer.values())))
    if settings.head or not holds_classes(first) or len(labels) == first[0].size:
        return settings.head
    return [
        name
        for name, output in answer.items()
        if holds_classes(head := np.atleast_2d(output)) and len(head) == len(first)
    ]


def _fit(task: Task, evidence: Evidence) -> Fit | str:
    decoder, plain = decoder_of(task.kind), task.plain()
    try:
        for answer, batch in zip(evidence.answers, evidence.batches, strict=True):
            if task.preprocessing and len(decoder.items(plain, answer)) > batch:
                raise OutputMismatch(
                    f"one answer for each picture, of which there {'is' if batch == 1 else 'are'} {batch}"
                )
        return decoder.recognise(plain, evidence.answers)
    except OutputMismatch as mismatch:
        return str(mismatch)


def _activation(rows: Array, activated: bool) -> Activation:
    """Decide the activation once for the version, since a single answer's logits can happen to lie between 0 and 1."""
    classes = rows.shape[1]
    if activated or (
        classes > 1 and rows.min() >= 0 and rows.max() <= 1 and np.allclose(rows.sum(axis=1), 1, atol=0.01)
    ):
        return "none"
    return "softmax" if classes > 1 else "sigmoid"


def _numbered(kind: str, fit: Fit, labels: list[str], from_one: bool) -> tuple[list[str], list[str]]:
    """Put a label for class 0 before a list that starts after it. Return the labels, and any doubt about that."""
    one_short = bool(labels) and len(labels) + 1 in (fit.classes, fit.classes is None and fit.least_classes)
    if (one_short and (from_one or TASKS[kind].background == 0)) or (from_one and kind == "boxes-tensorflow"):
        return [BACKGROUND, *labels], []
    if from_one and fit.classes is None:
        return labels, [
            f"The label map counts from 1, and the outputs do not show whether the model does. {labels[0]!r} is taken "
            "for its class 0. If that is wrong, add an item with the id 0."
        ]
    return labels, []


def _decoding(settings: VersionSettings, kind: str, labels: Sequence[str]) -> Decoding:
    def index_of(name: str, setting: str) -> int:
        if name not in labels and not name.removeprefix(BY_NUMBER).isdecimal():
            raise JetfleetError(f"{setting} names {name!r}, which is no label.", "Use a label, or its number.")
        return labels.index(name) if name in labels else int(name.removeprefix(BY_NUMBER))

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
        threshold=usual.threshold if settings.threshold is None else settings.threshold,
        class_thresholds=thresholds,
        overlap=usual.overlap if settings.overlap is None else settings.overlap,
        max_results=settings.max_results or usual.max_results,
        max_per_class=settings.max_per_class,
        box_limits=box_limits,
        class_box_limits=class_box_limits,
    )


def _require_class_count(kind: str, fit: Fit, labels: Sequence[str], declared: int | None) -> None:
    count, least, spare = fit.classes, fit.least_classes, TASKS[kind].background == -1
    ends = f" (from {labels[0]!r} to {labels[-1]!r})" if labels else ""
    for number, what, remedy in (
        (len(labels), f"There are {len(labels)} labels{ends}", "Give one label for each class, in the model's order."),
        (declared, f"{declared} classes are declared", "Correct num-detected-classes, or --task."),
    ):
        if number and (number < least if count is None else number - count not in (0, spare)):
            raise JetfleetError(f"{what}, but as {kind} the model has {count or f'at least {least}'}.", remedy)
