"""Decode a compressed picture."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from jetfleet_client.vision.geometry import MAX_PIXELS, MAX_SIDE
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.tensors import Array

FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")
ARRAYS_OR_PICTURES = f"Use .npy, .npz, or one of {', '.join(FORMATS)}."

# Pillow warns of odd EXIF data and large sizes. `catch_warnings` would not do, as it is not thread-safe.
warnings.filterwarnings("ignore", module=r"PIL\.")


def open_image(source: IO[bytes], what: str, remedy: str | None = None) -> Array:
    """Decode to what a viewer shows: upright 8-bit RGB, with white behind anything transparent."""
    with _opened(source, what, remedy) as image:
        image = _eight_bit(ImageOps.exif_transpose(image))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.asarray(image.convert("RGB"))


def upright_size(source: IO[bytes], what: str, remedy: str) -> tuple[int, int]:
    """Return the width and height that `open_image` would give."""
    with _opened(source, what, remedy) as image:
        sideways = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if sideways else image.size


def require_image(source: IO[bytes], what: str) -> None:
    """Judge a picture by its header alone."""
    with _opened(source, what, None):
        return


@contextmanager
def _opened(source: IO[bytes], what: str, remedy: str | None) -> Iterator[Image.Image]:
    try:
        image: Image.Image = Image.open(source, formats=FORMATS)
        if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
            raise ValueError(f"it has over {MAX_PIXELS // 10**6} million pixels, or over {MAX_SIDE} on a side")
        yield image
    except Exception as error:  # each of Pillow's decoders has its own
        reason = "its format is unknown" if isinstance(error, UnidentifiedImageError) else str(error)
        raise JetfleetError(f"{what} cannot be read as an image: {reason}.", remedy or ARRAYS_OR_PICTURES) from None


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale a deep grey image to 8 bits. Pillow would clip it at 255, which turns it white."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values, white = np.asarray(image, np.float32), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values are not between 0 and {white}, so black and white are unknown")
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
