"""What a version's engines are held to: the reference outputs, and the comparators."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jetfleet_protocol.compare import DISTANCES, WrongOutput, compare
from jetfleet_protocol.detectors import DETECTORS
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import Comparator, Manifest, Task
from jetfleet_protocol.tasks import detections, readings
from jetfleet_protocol.tensors import Tensors
from jetfleet_server.intake.reference import CannotLoad, run_reference
from jetfleet_server.intake.samples import Sample
from jetfleet_server.rules.operators import Census

REWRITE_LIMIT = 1e-3
MADE_UP = (
    "With no --samples, devices check made-up inputs and report smoke_only. "
    "That misses FP16 overflow, which often shows only on real data, and wrong preprocessing."
)


class References(NamedTuple):
    expected: list[Tensors]
    computed: list[Tensors] | None  # by ONNX Runtime, if it can run the model


def references(path: Path, census: Census, samples: Sequence[Sample], given: list[Tensors] | None) -> References:
    try:
        computed = run_reference(path, samples)
    except CannotLoad as error:
        if given:
            return References(given, None)
        foreign = next((use for use in census.uses if use.introduced is None and not use.form), None)
        if foreign is None:
            raise
        raise JetfleetError(
            f"ONNX Runtime has no {foreign.operator} (node {foreign.node!r}), so the server cannot compute the "
            "outputs that devices are held to.",
            error.remedy,
        ) from None
    return References(given or computed, computed)


def doubts(
    comparators: Sequence[Comparator], task: Task, found: References, ranked: Sequence[str], real: bool
) -> tuple[list[str], bool]:
    """Warnings about what the check can show, and whether it can show more than that the engine runs."""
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
    sees_nothing = task.kind in DETECTORS and not any(
        len(detections(task, reading).scores) for answer in found.expected for reading in readings(task, answer)
    )
    if real and sees_nothing:
        real = any(comparator.output for comparator in comparators)
        effect = "no boxes are compared" if real else "devices report smoke_only"
        warnings.append(
            f"The model finds nothing in any sample, so {effect}. "
            "Use pictures of its objects, and check the preprocessing."
        )
    return warnings, real


def require_same_answers(path: Path, samples: Sequence[Sample], manifest: Manifest, original: list[Tensors]) -> None:
    """For a rewritten graph, which may differ from the original only by rounding."""
    # Q/DQ and FP16 magnify rounding, and then the device's own limits are the tightest that hold.
    tighter = {"limit": REWRITE_LIMIT} if manifest.original.precision == "fp32" else {}
    comparators = [c.model_copy(update=tighter) if c.kind in DISTANCES else c for c in manifest.proof.comparators]
    compare(comparators, manifest.task, original, run_reference(path, samples))
