"""Deciding whether an engine's outputs are the reference's."""

import statistics
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from jetfleet_client.vision import settings
from jetfleet_client.vision.decoder import OutputMismatch, Share, Tolerance
from jetfleet_client.vision.tasks import TASKS
from jetfleet_protocol import measures
from jetfleet_protocol.manifest import Comparator, Task, format_shape
from jetfleet_protocol.tensors import Tensors

RELATIVE, CHANNELS, EXACT, TOP_K, DETECTIONS = "relative", "channels", "exact", "top-k", "detections"
PIXELS = "pixels"
DISTANCES = {RELATIVE: measures.relative, CHANNELS: measures.by_channel}
COMPLAINTS = {
    EXACT: "Output {output!r} differs from the reference in {wrong} of {of} values",
    TOP_K: "The best classes differ from the reference's on {wrong} of {of} samples",
    DETECTIONS: "{wrong} of {of} boxes have no match of the same class, place, shape and score on the other side",
    PIXELS: "{wrong} of {of} pixels are of another class than in the reference",
}


class WrongOutput(Exception):
    """Says which output is wrong, and how."""


def compare(
    comparators: Sequence[Comparator], task: Task, expected: Iterable[Tensors], actual: Iterable[Tensors]
) -> dict[str, float]:
    """Return each comparator's error by its title, or raise WrongOutput. Samples are read one at a time."""
    measured: list[list[Any]] = [[] for _ in comparators]
    held_to_shape, plain = {comparator.output for comparator in comparators}, task.plain()
    for number, (reference, answer) in enumerate(zip(expected, actual, strict=True), 1):
        try:
            answer = _sound(reference, answer, held_to_shape)
            for comparator, values in zip(comparators, measured, strict=True):
                values.append(_measure(comparator, plain, reference, answer))
        except WrongOutput as wrong:
            raise WrongOutput(f"{wrong} on sample {number}.") from None
        except OutputMismatch as mismatch:
            raise WrongOutput(f"The outputs for sample {number} are not {mismatch}.") from None
    return {c.title: _judged(c, values) for c, values in zip(comparators, measured, strict=True)}


def _sound(reference: Tensors, answer: Tensors, held_to_shape: set[str | None]) -> Tensors:
    """Return the answer in the reference's order, once it is known to be whole and finite."""
    for name, wanted in reference.items():
        if (got := answer.get(name)) is None:
            raise WrongOutput(f"Output {name!r} is missing")
        same_shape = got.shape == wanted.shape
        if not same_shape and (name in held_to_shape or got.ndim != wanted.ndim):
            raise WrongOutput(f"Output {name!r} has shape {format_shape(got.shape)}, not {format_shape(wanted.shape)},")
        if not np.isfinite(got[np.isfinite(wanted)] if same_shape else got).all():
            raise WrongOutput(f"Output {name!r} holds NaN or infinity")
    return {name: answer[name] for name in reference}


def _measure(comparator: Comparator, task: settings.Task, reference: Tensors, answer: Tensors) -> float | Share:
    if (decoder := TASKS[task.kind].decoder) and comparator.kind == decoder.comparator:
        tolerance = Tolerance(comparator.margin, comparator.overlap, comparator.k)
        sides = decoder.items(task, reference), decoder.items(task, answer)
        # A list of the whole batch's boxes does not show the last items if they have none.
        nothing = sides[0][0]._replace(outputs={name: array[:0] for name, array in reference.items() if array.ndim})
        pairs = zip_longest(*sides, fillvalue=nothing)
        return Share(*map(sum, zip(*(decoder.differences(task, *pair, tolerance) for pair in pairs), strict=True)))
    if comparator.output is None or comparator.kind not in (EXACT, *DISTANCES):
        raise WrongOutput(f"This agent must be upgraded to use the comparator {comparator.kind!r}")
    wanted, got = reference[comparator.output], answer[comparator.output]
    if comparator.kind == EXACT:
        return measures.unequal(wanted, got)
    finite = np.isfinite(wanted)
    return DISTANCES[comparator.kind](*(np.where(finite, array, 0).astype(np.float64) for array in (wanted, got)))


def _judged(comparator: Comparator, values: list[Any]) -> float:
    if comparator.kind in COMPLAINTS:
        wrong, of = map(sum, zip(*values, strict=True))
        if wrong > comparator.limit * of:
            complaint = COMPLAINTS[comparator.kind].format(output=comparator.output, wrong=wrong, of=of)
            raise WrongOutput(f"{complaint}; the limit is {comparator.limit * 100:g}%.")
        return float(wrong / max(of, 1))
    median, worst = statistics.median(values), float(max(values))
    median_limit = comparator.limit if comparator.median is None else comparator.median
    if median > median_limit or worst > comparator.limit:
        subject = "A channel of" if comparator.kind == CHANNELS else "Output"
        raise WrongOutput(
            f"{subject} {comparator.output!r} differs from the reference by {median:.3g} at the median and {worst:.3g} "
            f"at worst; the limits are {median_limit:g} and {comparator.limit:g}."
        )
    return worst
