"""Measure how far one output is from its reference. Zero means that they are equal."""

import numpy as np

from jetfleet_client.vision.decoder import Share
from jetfleet_protocol.tensors import Array

QUIET_CHANNEL_SHARE = 0.25


def relative(reference: Array, answer: Array) -> float:
    """L2 distance over the reference's L2 norm."""
    return float(np.linalg.norm(answer - reference) / max(float(np.linalg.norm(reference)), 1e-12))


def by_channel(reference: Array, answer: Array) -> float:
    """The worst channel's relative error.

    One norm over a YOLO output is all coordinates, and passes with every score at zero. The channels are taken to be
    the shortest axis after the batch, which holds for both of YOLO's layouts.
    """
    axes = [axis for axis in range(1, reference.ndim) if reference.shape[axis] > 1]
    if len(axes) < 2 or not reference.size:
        return relative(reference, answer)
    axis = min(axes, key=lambda axis: reference.shape[axis])
    wanted, got = (np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1) for array in (reference, answer))
    norms, large = np.linalg.norm(wanted, axis=1), np.abs(wanted).max(axis=1) > 1
    # A nearly silent channel holds only rounding. Scores are held to one sure detection, the rest to their peers.
    floors = np.where(large, QUIET_CHANNEL_SHARE * np.median(norms[large]) if large.any() else 0, 1)
    errors = np.linalg.norm(got - wanted, axis=1) / np.maximum(norms, floors)
    return float(errors.max())


def unequal(reference: Array, answer: Array) -> Share:
    return Share(int(np.count_nonzero(reference != answer)), reference.size)
