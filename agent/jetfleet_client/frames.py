"""Check what an application gives to `predict`, and say how to mend what cannot be used."""

import numbers
import os
from typing import Any, Optional, Tuple

import numpy as np

from jetfleet_client import wire
from jetfleet_client.errors import BadInput
from jetfleet_client.vision.geometry import BadPicture, frame_shape, frame_size


def checked_color(color: Any) -> str:
    name = str(color).lower().replace("gray", "grey")
    try:
        frame_shape((2, 2), name)
    except BadPicture as error:
        raise _bad(str(error)) from None
    return name


def checked_frame(frame: Any, color: str) -> Tuple[Any, str]:
    """Return the frame, and its colour order. The order of a fourth channel goes without saying."""
    if frame is None:
        raise _bad("The frame is None. Check that the camera's read, or cv2.imread, succeeded.")
    if not isinstance(frame, np.ndarray):
        raise _bad(
            "The frame is a {}. Give a NumPy array, the bytes of a JPEG or PNG, or a path. For a Pillow image, give "
            'np.asarray(image) with color="rgb".'.format(type(frame).__name__)
        )
    if frame.dtype != np.uint8 and frame.size:
        raise _bad(
            "The frame is {}. Give its pixels as uint8, from 0 to 255: the version's settings scale and normalise "
            "them. Prepared tensors go to `infer`.".format(frame.dtype)
        )
    color = checked_color(color)
    color += "a" * (color in ("bgr", "rgb") and frame.shape[2:] == (4,))
    try:
        frame_size(frame.shape, color)
    except BadPicture as error:
        raise _bad(str(error)) from None
    return frame, color


def new_frame_shape(width: Any, height: Any, color: str) -> Tuple[int, ...]:
    if not (isinstance(width, numbers.Integral) and isinstance(height, numbers.Integral)):
        raise _bad("The frame's width and height must be whole numbers. cv2 gives floats: wrap them in int().")
    try:
        shape = frame_shape((int(width), int(height)), color)
        frame_size(shape, color)
    except BadPicture as error:
        raise _bad(str(error)) from None
    return shape


def checked_threshold(threshold: Any) -> Optional[float]:
    if threshold is not None and not (isinstance(threshold, numbers.Real) and 0 <= float(threshold) <= 1):
        raise _bad("The threshold is {!r}. Give a score from 0 to 1, as in 0.5.".format(threshold))
    return None if threshold is None else float(threshold)


def compressed(picture: Any) -> Optional[bytes]:
    """Return the bytes of a picture that is given as bytes or as a path, or None for anything else."""
    if isinstance(picture, (str, os.PathLike)):
        try:
            with open(picture, "rb") as file:
                picture = file.read(wire.MAX_PICTURE_BYTES + 1)
        except (OSError, ValueError) as error:
            raise _bad("The picture cannot be read: {}. Give the path of a JPEG or PNG file.".format(error)) from None
    if not isinstance(picture, (bytes, bytearray, memoryview)):
        return None
    content = bytes(picture)
    if not 0 < len(content) <= wire.MAX_PICTURE_BYTES:
        size = "over {} MiB".format(wire.MAX_PICTURE_BYTES >> 20) if content else "empty"
        raise _bad("The picture is {}. Give one whole JPEG or PNG, or the frame as an array.".format(size))
    return content


def _bad(text: str) -> BadInput:
    return BadInput(text, "bad_input")
