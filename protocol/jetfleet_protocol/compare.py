"""Deciding whether an engine's outputs are the reference's."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from jetfleet_protocol.manifest import Proof, format_shape
from jetfleet_protocol.tensors import Array, Tensors


class WrongOutput(Exception):
    """Says which output is wrong, and how."""


@dataclass(frozen=True)
class Measured:
    median: float
    max: float


def compare(proof: Proof, expected: Iterable[Tensors], actual: Iterable[Tensors]) -> Measured:
    """Return the worst output's error, or raise WrongOutput."""
    errors: dict[str, list[float]] = {}
    for number, (reference, answer) in enumerate(zip(expected, actual, strict=True), 1):
        for name, wanted in reference.items():
            try:
                errors.setdefault(name, []).append(_error(wanted, answer.get(name)))
            except WrongOutput as wrong:
                raise WrongOutput(f"Output {name!r} {wrong} on sample {number} of {proof.count}.") from None
    measured = {name: Measured(statistics.median(values), max(values)) for name, values in errors.items()}
    for name, error in measured.items():
        if error.median > proof.tolerance.median or error.max > proof.tolerance.max:
            raise WrongOutput(
                f"Output {name!r} differs from the reference by {error.median:.3g} at the median and {error.max:.3g} "
                f"at worst; the limits are {proof.tolerance.median:g} and {proof.tolerance.max:g}."
            )
    return Measured(max(error.median for error in measured.values()), max(error.max for error in measured.values()))


def _error(reference: Array, answer: Array | None) -> float:
    if answer is None:
        raise WrongOutput("is missing")
    if answer.shape != reference.shape:
        raise WrongOutput(f"has shape {format_shape(answer.shape)}, not {format_shape(reference.shape)},")
    finite = np.isfinite(reference)
    wanted, got = reference[finite].astype(np.float64), answer[finite].astype(np.float64)
    if not np.isfinite(got).all():
        raise WrongOutput("holds NaN or infinity")
    return float(np.linalg.norm(got - wanted) / max(float(np.linalg.norm(wanted)), 1e-12))
