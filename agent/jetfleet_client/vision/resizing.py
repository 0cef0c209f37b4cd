"""Bilinear resizing, as OpenCV does it and as Pillow does. The two give different pictures when they shrink."""

import math
from typing import Callable, Dict, NamedTuple, Tuple

import numpy as np

from jetfleet_client.vision.geometry import NV12
from jetfleet_client.vision.settings import Array

OPENCV_ONE = 2048  # OpenCV's weights are whole numbers of 11 bits
PILLOW_ONE = 1 << 22
LONGEST_FOR_FLOAT32 = 8192  # along a longer side, its rounding would move a crop enough to change the pixels
BLOCK = 8  # pixels that one small matrix product makes; a whole row's matrix would be nearly all zeros
STRIP_VALUES = 1 << 18  # so that a large picture is never held as floats


class Axis(NamedTuple):
    """The pixels that are wanted along one axis of the resized picture."""

    source: int  # the length before resizing
    resized: int
    start: int
    end: int


def resize(frame: Array, color: str, across: Axis, down: Axis, filter: str) -> Array:
    """Return rows by columns by channels. The channels are the frame's own, or RGB for NV12."""
    return FILTERS[filter](frame, color, across, down)


def _pixels(frame: Array, color: str, rows: Array, columns: Array) -> Array:
    if color == NV12:
        return _from_nv12(frame, rows, columns)
    step = frame.size // (frame.shape[0] * frame.shape[1])
    # Taking single bytes from whole rows is several times as fast as taking pixels.
    wanted = (columns[:, None] * step + np.arange(step)).ravel()
    return frame[rows].reshape(len(rows), -1).take(wanted, axis=1).reshape(len(rows), len(columns), step)


def _from_nv12(frame: Array, rows: Array, columns: Array) -> Array:
    """Convert by BT.601 for the range 16 to 235, in 20-bit fixed point, as OpenCV does."""
    plane = frame.reshape(frame.shape[:2])
    chroma = plane[len(plane) * 2 // 3 + rows // 2]
    y = np.maximum(plane[rows].take(columns, axis=1).astype(np.int32) - 16, 0) * 1220542 + (1 << 19)
    u, v = (chroma.take(columns // 2 * 2 + offset, axis=1).astype(np.int32) - 128 for offset in (0, 1))
    rgb = np.stack([y + 1673527 * v, y - 852492 * v - 409993 * u, y + 2116026 * u], axis=-1)
    return np.clip(rgb >> 20, 0, 255).astype(np.uint8)


def _two_nearest(axis: Axis) -> Tuple[Array, Array, Array]:
    """Return each pixel's two sources, and the weight of the second."""
    centres = ((np.arange(axis.start, axis.end) + 0.5) * (axis.source / axis.resized) - 0.5).astype(np.float32)
    first = np.floor(centres).astype(np.intp)
    weights = np.rint((centres - first) * OPENCV_ONE).astype(np.int32)
    return np.maximum(first, 0), np.minimum(first + 1, axis.source - 1), weights


def _opencv(frame: Array, color: str, across: Axis, down: Axis) -> Array:
    """Blend the two nearest pixels, however much the picture shrinks: INTER_LINEAR."""
    (left, right, rightward), (upper, lower, downward) = _two_nearest(across), _two_nearest(down)
    if not (rightward.any() or downward.any()):  # as from 1920x1080 to 640x360
        return _pixels(frame, color, upper, left)

    def blended(rows: Array, share: Array) -> Array:
        one, other = (_pixels(frame, color, rows, side).reshape(len(rows), -1) for side in (left, right))
        weights = rightward.repeat(one.shape[1] // len(left))
        values = one * (OPENCV_ONE - weights)
        values += other * weights
        values >>= 4
        values *= share[:, None]
        values >>= 16
        return values

    values = blended(upper, OPENCV_ONE - downward)
    values += blended(lower, downward)
    values += 2
    values >>= 2
    return values.astype(np.uint8).reshape(len(upper), len(left), -1)


def _triangle(axis: Axis, start: int) -> Tuple[slice, Array]:
    """Return the sources of the block of pixels at `start`, and their weights as sources by pixels."""
    # Pillow holds the ends of a crop as float32, and its weights in 22 bits. This gives the same bytes, except where
    # Pillow 13 takes the columns first, as for a tall picture. They then differ by one level at most.
    as_held = np.float32 if axis.source <= LONGEST_FOR_FLOAT32 else np.float64
    first, last = (as_held(end * (axis.source / axis.resized)) for end in (axis.start, axis.end))
    scale, pixels = float(last - first) / (axis.end - axis.start), np.arange(start, min(start + BLOCK, axis.end))
    reach, centres = max(scale, 1), float(first) + (pixels - axis.start + 0.5) * scale
    low, high = max(0, math.floor(centres[0] - reach)), min(axis.source, math.ceil(centres[-1] + reach))
    weights = np.maximum(0, 1 - np.abs(np.arange(low, high)[:, None] + 0.5 - centres) / reach)
    return slice(low, high), np.floor(weights / weights.sum(axis=0) * PILLOW_ONE + 0.5) / PILLOW_ONE


def _pillow(frame: Array, color: str, across: Axis, down: Axis) -> Array:
    """Average all the pixels that each new one covers, first along the rows: Pillow's BILINEAR."""
    rows, columns = (
        [_triangle(axis, start) for start in range(axis.start, axis.end, BLOCK)] for axis in (down, across)
    )
    top, bottom = rows[0][0].start, rows[-1][0].stop
    step = 3 if color == NV12 else frame.size // (frame.shape[0] * frame.shape[1])
    narrow = np.empty((across.end - across.start, bottom - top, step), np.uint8)
    height = max(1, STRIP_VALUES // (across.source * step))
    for start in range(top, bottom, height):
        end = min(start + height, bottom)
        strip = (
            _from_nv12(frame, np.arange(start, end), np.arange(across.source)) if color == NV12 else frame[start:end]
        )
        planes = strip.reshape(end - start, -1, step).transpose(0, 2, 1).astype(float, order="C")
        planes = planes.reshape(-1, across.source)
        values = np.concatenate([planes[:, sources] @ weights for sources, weights in columns], axis=1) + 0.5
        narrow[:, start - top : end - top] = values.T.reshape(-1, end - start, step)
    table = narrow.transpose(1, 0, 2).reshape(bottom - top, -1)
    blocks = [weights.T @ table[sources.start - top : sources.stop - top].astype(float) for sources, weights in rows]
    return (np.concatenate(blocks) + 0.5).astype(np.uint8).reshape(down.end - down.start, -1, step)


FILTERS: Dict[str, Callable[[Array, str, Axis, Axis], Array]] = {"opencv": _opencv, "pillow": _pillow}
