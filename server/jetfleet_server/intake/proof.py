"""The reference outputs and comparators with which a version's engines are checked."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jetfleet_client.vision.tasks import RAW, decode_batch
from jetfleet_protocol.compare import DETECTIONS, DISTANCES, WrongOutput, compare
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import Comparator, Manifest, Task
from jetfleet_protocol.tensors import Tensors
from jetfleet_server.intake.operator_table import OperatorUsage
from jetfleet_server.intake.reference import CannotLoad, run_reference
from jetfleet_server.intake.samples import Sample

REWRITE_LIMIT = 1e-3
MADE_UP = (
    "With no --samples, devices check made-up inputs and report smoke_only. "
    "That misses FP16 overflow, which often shows only on real data, and wrong preprocessing."
)


class References(NamedTuple):
    expected: list[Tensors]
    computed: list[Tensors] | None  # by ONNX Runtime, if it can run the model


def references(
    path: Path, operator_usage: OperatorUsage, samples: Sequence[Sample], given: list[Tensors] | None
) -> References:
    try:
        computed = run_reference(path, samples)
    except CannotLoad as error:
        if given:
            return References(given, None)
        foreign = next((use for use in operator_usage.uses if use.introduced is None and not use.form), None)
        if foreign is None:
            raise
        raise CannotLoad(
            f"ONNX Runtime has no {foreign.operator} (node {foreign.node!r}), so the server cannot compute the "
            "outputs that devices are held to.",
            error.remedy,
        ) from None
    return References(given or computed, computed)


def require_numbers(samples: Sequence[Sample], expected: Sequence[Tensors]) -> None:
    """Refuse reference outputs that hold NaN, since nothing can be compared with them."""
    for sample, answer in zip(samples, expected, strict=True):
        for name, array in answer.items():
            if np.isnan(array).any() or (array.size and np.isinf(array).all()):
                raise JetfleetError(
                    f"Output {name!r} is not a number for {sample.source}, even in the reference.",
                    "Give --samples that suit the model, and check their preprocessing.",
                )


def doubts(
    comparators: Sequence[Comparator],
    task: Task,
    found: References,
    ranked: Sequence[str],
    real: bool,
    calibrated: bool,
) -> tuple[list[str], bool]:
    """Return warnings about what the check can show, and whether it shows more than that the engine runs."""
    warnings = [] if real else [MADE_UP]
    if found.computed and found.computed is not found.expected:
        try:
            compare(comparators, task, found.expected, found.computed)
        except WrongOutput as wrong:
            warnings.append(f"ONNX Runtime does not give the --expected outputs, so devices may refuse too. {wrong}")
    if in_order := [name for name in ranked if any(comparator.output == name for comparator in comparators)]:
        warnings.append(
            f"Output {in_order[0]!r} is ordered by score, and rounding can reorder it, which the check would take for "
            f"an error. Declare a --task, or add --tolerance {in_order[0]}=skip."
        )
    matching = next((comparator for comparator in comparators if comparator.kind == DETECTIONS), None)
    if real and matching and not _has_sure_box(task, found.expected, matching.margin):
        real = any(comparator.output for comparator in comparators) and not calibrated  # there, only boxes tell
        effect = "no boxes are compared" if real else "devices report smoke_only"
        warnings.append(
            f"The model finds nothing in any sample with any confidence, so {effect}. "
            "Use pictures of its objects, and check the preprocessing."
        )
    return warnings, real


def _has_sure_box(task: Task, expected: Sequence[Tensors], margin: float) -> bool:
    """Say whether the reference has a box well over the threshold. Only such a box fails an engine that loses it."""
    # The limits on boxes are in the picture's pixels, and the check does not apply them.
    plain = task.plain()
    plain = plain._replace(decoding=plain.decoding._replace(box_limits=None, class_box_limits={}))
    for boxes in (found for answer in expected for found in decode_batch(plain, answer, None)):
        if any(s >= plain.decoding.threshold_for(c) + margin for s, c in zip(boxes.scores, boxes.classes, strict=True)):
            return True
    return False


def require_same_answers(
    path: Path,
    samples: Sequence[Sample],
    manifest: Manifest,
    original: list[Tensors],
    exact: bool,
    ranked: Sequence[str],
) -> None:
    """Check that a derived graph answers as the original does. An exact rewrite may differ only by rounding."""
    # Q/DQ and FP16 magnify rounding, and then the device's own limits are the tightest that hold.
    tighter = {"limit": REWRITE_LIMIT} if exact and manifest.original.precision == "fp32" else {}
    by_row = {c.output for c in manifest.proof.comparators if c.kind in DISTANCES and c.output in ranked}
    comparators = [
        c.model_copy(update=tighter) if c.kind in DISTANCES and c.output not in by_row else c
        for c in manifest.proof.comparators
    ]

    def in_any_order(answer: Tensors) -> Tensors:
        """Rounding can swap rows that were chosen by score, so each column is compared as a sorted list."""
        return answer | {n: np.sort(a, axis=max(0, a.ndim - 2)) for n, a in answer.items() if n in by_row and a.ndim}

    sides = (original, run_reference(path, samples))
    compare(
        comparators, manifest.task, *(map(in_any_order, side) if manifest.task.kind == RAW else side for side in sides)
    )
