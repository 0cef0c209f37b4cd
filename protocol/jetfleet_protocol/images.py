"""Turning an image file into a model's input."""

from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import Preprocessing, TensorSpec
from jetfleet_protocol.tensors import Array

MAX_PIXELS = 64_000_000
FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")


def open_image(source: IO[bytes], what: str) -> Image.Image:
    """Decode to upright 8-bit RGB."""
    try:
        image = Image.open(source, formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"it has over {MAX_PIXELS // 10**6} million pixels")
        return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "its format is unknown" if isinstance(error, UnidentifiedImageError) else str(error)
        raise JetfleetError(
            f"{what} cannot be read as an image: {reason}.", f"Use .npy, .npz, or one of {', '.join(FORMATS)}."
        ) from None


def preprocess(image: Image.Image, settings: Preprocessing, spec: TensorSpec) -> Array:
    image = image.resize((settings.width, settings.height), Image.Resampling.BILINEAR)
    pixels = np.atleast_3d(np.asarray(image.convert("L") if settings.color == "grey" else image, np.float32))
    if settings.color == "bgr":
        pixels = pixels[..., ::-1]
    values = (pixels * settings.scale - np.asarray(settings.mean)) / np.asarray(settings.std)
    if settings.layout == "nchw":
        values = values.transpose(2, 0, 1)
    return np.ascontiguousarray(values[None], spec.dtype)
