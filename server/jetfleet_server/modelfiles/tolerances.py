"""Which comparators prove a version, by its task and precision, and the operator's changes to their limits."""

import re
from collections.abc import Sequence, Set
from typing import NamedTuple

from jetfleet_client.vision.tasks import TASKS
from jetfleet_protocol.compare import CHANNELS, DETECTIONS, DISTANCES, EXACT, PIXELS, RELATIVE, TOP_K
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import Comparator, Manifest, Precision
from jetfleet_protocol.tensors import Tensors

SKIP = "skip"
MANY_DECISIONS = 1000
_LIMIT = r"(\d*\.?\d+(?:e-?\d+)?)\s*(%?)"
_TOLERANCE = re.compile(rf"(?:(.+?)\s*=\s*)?(?:({SKIP})|{_LIMIT}(?:\s*:\s*{_LIMIT})?)", re.I)


class Limits(NamedTuple):
    median: float
    worst: float
    flipped: float  # of an ArgMax's many decisions
    misranked: float
    rank_margin: float
    unmatched: float
    score_margin: float
    overlap: float


FLOAT = Limits(0.02, 0.10, flipped=0.01, misranked=0, rank_margin=0.3, unmatched=0.05, score_margin=0.1, overlap=0.7)
# The reference is the Q/DQ graph itself, so only values that round the other way differ.
QUANTISED = Limits(0.10, 0.25, 0.05, misranked=0.15, rank_margin=0.6, unmatched=0.2, score_margin=0.25, overlap=0.5)
# Against FP32 no distance tells good INT8 from a broken model, so these are loose and the task's measure decides.
# A sound TensorRT calibration swaps classes that the reference rates 0.53 and 0.2, so ranks get more room as well.
CALIBRATED = QUANTISED._replace(median=0.25, worst=0.5, rank_margin=0.7)


def limits_for(precision: Precision, declared: Precision) -> Limits:
    return QUANTISED if declared == "int8" else CALIBRATED if precision == "int8" else FLOAT


def weakness(manifest: Manifest) -> JetfleetError | None:
    """Why an engine could pass this version's check and still be ruined by its precision."""
    proof, precision = manifest.proof, manifest.recipe.precision
    if precision == "fp32":
        return None
    if not proof.real:
        return JetfleetError(
            f"{manifest.reference} is {precision} and smoke_only: its check cannot see overflow on real data.",
            "Push it again with --samples, a few real inputs in which the model finds something.",
        )
    by_task = any(comparator.kind in (TOP_K, DETECTIONS, PIXELS) for comparator in proof.comparators)
    loose = [c.output for c in proof.comparators if (c.median, c.limit) == (CALIBRATED.median, CALIBRATED.worst)]
    if limits_for(precision, manifest.original.precision) == CALIBRATED and loose and not by_task:
        return JetfleetError(
            f"{manifest.reference} is calibrated INT8, and its check lets output {loose[0]!r} be wrong by half.",
            "Push it again with a --task, or with the --tolerance that its application can bear, as in 0.05.",
        )
    return None


def default_comparators(task: str, limits: Limits, outputs: Tensors, decided: Set[str], real: bool) -> list[Comparator]:
    """Choose the comparators.

    `decided` names the outputs of an ArgMax or a comparison, where a near tie can go either way.
    """
    decoder = TASKS[task].decoder
    comparators = []
    for name, array in () if decoder and decoder.ranked else outputs.items():
        if array.dtype.kind == "f":
            comparators.append(Comparator(kind=RELATIVE, output=name, median=limits.median, limit=limits.worst))
            # INT8 is too coarse for a quiet channel: good DETR reaches 1.1.
            if limits == FLOAT and sum(size > 1 for size in array.shape[1:]) > 1:
                comparators.append(Comparator(kind=CHANNELS, output=name, median=0.08, limit=0.25))
        else:
            many = name in decided and array.size >= MANY_DECISIONS
            comparators.append(Comparator(kind=EXACT, output=name, limit=limits.flipped if many else 0))
    by_task = decoder and decoder.comparator
    if by_task == DETECTIONS:
        margin, overlap = limits.score_margin, limits.overlap
        comparators.append(Comparator(kind=DETECTIONS, limit=limits.unmatched, margin=margin, overlap=overlap))
    elif by_task == PIXELS and real:
        comparators.append(Comparator(kind=PIXELS, limit=limits.flipped, margin=limits.score_margin))
    elif by_task == TOP_K and real:  # on noise every class is tied
        comparators.append(Comparator(kind=TOP_K, limit=limits.misranked, margin=limits.rank_margin, k=3))
    return comparators


def overridden(comparators: Sequence[Comparator], flags: Sequence[str]) -> tuple[Comparator, ...]:
    """Apply --tolerance flags: [WHAT=]LIMIT, [WHAT=]MEDIAN:WORST or WHAT=skip. WHAT is an output or a comparator."""
    names = list(dict.fromkeys(name for c in comparators for name in (c.output, c.kind) if name))
    current: list[Comparator | None] = list(comparators)
    for flag in flags:
        what, limits = _parse(flag, names)
        kinds = DISTANCES if any(c.kind in DISTANCES for c in comparators) else {c.kind for c in comparators}
        for index, comparator in enumerate(comparators):
            if what in (comparator.output, comparator.kind) if what else comparator.kind in kinds:
                current[index] = _limited(comparator, *limits, named=what == comparator.kind) if limits else None
    if not any(current):
        raise JetfleetError("--tolerance skips every comparison, so nothing would be proved.", "Keep at least one.")
    return tuple(filter(None, current))


def _limited(comparator: Comparator, median: float, worst: float, named: bool) -> Comparator:
    if comparator.kind == CHANNELS and not named:  # the worst channel is always further off than the whole
        median, worst = max(median, comparator.median or 0), max(worst, comparator.limit)
    return comparator.model_copy(update={"limit": worst, "median": median if comparator.kind in DISTANCES else None})


def _parse(flag: str, names: Sequence[str]) -> tuple[str | None, tuple[float, float] | None]:
    found = _TOLERANCE.fullmatch(flag.strip())
    if not found:
        raise JetfleetError(
            f"--tolerance {flag[:200]!r} cannot be read.",
            f"Write it as 0.05, as MEDIAN:WORST, or for one comparison as {names[0]}=0.05 or {names[0]}={SKIP}.",
        )
    what, skip, *numbers = found.groups()
    if what and what not in names:
        raise JetfleetError(f"--tolerance names {what!r}, which is not compared.", f"Name one of {', '.join(names)}.")
    values = [float(n) / (100 if percent else 1) for n, percent in zip(numbers[::2], numbers[1::2], strict=True) if n]
    if not skip and not values[0] <= values[-1] < 1:
        raise JetfleetError(
            f"--tolerance {flag!r} must rise from median to worst, and stay below 1, which an answer of zeros passes.",
            "Write a share, as in 0.05 or 5%.",
        )
    return what, None if skip else (values[0], values[-1])
