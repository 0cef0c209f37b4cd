"""Turn a frame into a model's input. This is the reference for the kernel that does the same on the GPU."""

from typing import List, Optional, Sequence

import numpy as np

from jetfleet_client.vision.geometry import COLORS, NV12, Placement, Spec, filling, frame_size, input_shape, place
from jetfleet_client.vision.resizing import Axis, resize
from jetfleet_client.vision.settings import Array, Arrays, Preprocessing

LUMA = (19595, 38470, 7471)  # BT.601, of 65536


def to_pixels(frame: Array, color: str, settings: Preprocessing) -> Array:
    """Return a batch of one, as bytes in the model's size, colour order and layout."""
    at = place(frame_size(frame.shape, color), settings)
    left, top = max(0, at.left), max(0, at.top)
    right, bottom = min(settings.width, at.left + at.width), min(settings.height, at.top + at.height)
    # Only the part that is seen is made, since a long thin picture would grow without bound before it is cropped.
    across = Axis(at.source[0], at.width, left - at.left, right - at.left)
    down = Axis(at.source[1], at.height, top - at.top, bottom - at.top)
    resized = resize(frame, color, across, down, settings.filter)
    channels = [resized[..., index] for index in COLORS["rgb" if color == NV12 else color][1:]]
    if settings.color == "grey":
        channels = [(sum(c.astype(np.int32) * weight for c, weight in zip(channels, LUMA)) + 32768) >> 16]
    pixels = np.full(input_shape(settings, 1), settings.pad, np.uint8)
    planes = pixels[0] if settings.layout == "nchw" else pixels[0].transpose(2, 0, 1)
    for plane, values in zip(planes, channels[::-1] if settings.color == "bgr" else channels):
        plane[top:bottom, left:right] = values
    return pixels


def rows_used(color: str, at: Placement, settings: Preprocessing) -> List[slice]:
    """List the rows of a frame that its input depends on.

    OpenCV's filter skips most rows when it shrinks by a whole factor: two in three, from 1080 to 360.
    """
    factor, rest = divmod(at.source[1], at.height)
    if rest or factor < 3 or color == NV12 or settings.filter != "opencv":
        return [slice(None)]
    return [slice(first, None, factor) for first in range((factor - 1) // 2, factor // 2 + 1)]


def to_rgb(frame: Array, color: str) -> Array:
    width, height = frame_size(frame.shape, color)
    return to_pixels(frame, color, Preprocessing(width, height, filter="opencv", layout="nhwc"))[0]


def normalise(pixels: Array, settings: Preprocessing, dtype: str, out: Optional[Array] = None) -> Array:
    """Apply scale, mean and std to bytes that already have the model's size, colour order and layout."""
    out = np.empty(pixels.shape, dtype) if out is None else out
    values = pixels
    if dtype != "uint8":
        values = np.multiply(pixels, np.float32(settings.scale), out=out if dtype == "float32" else None)
        per_channel = (-1, 1, 1) if settings.layout == "nchw" else (-1,)
        if any(settings.mean) or set(settings.std) != {1}:
            values -= np.array(settings.mean, np.float32).reshape(per_channel)
            values /= np.array(settings.std, np.float32).reshape(per_channel)
    if values is not out:
        out[...] = values
    return out


def feed(image: Array, shapes: Sequence[Spec], settings: Preprocessing) -> Arrays:
    """Make a whole request for `request_shapes`, with the picture repeated to fill the batch."""
    (name, _, shape), *others = shapes
    filled = {other: np.full(own, filling(own, settings), dtype) for other, dtype, own in others}
    return {name: np.repeat(image, shape[0], axis=0), **filled}
