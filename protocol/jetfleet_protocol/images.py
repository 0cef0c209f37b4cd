"""Decoding a picture, and fitting it to a model's input."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import Preprocessing, TensorSpec
from jetfleet_protocol.preprocessing import place
from jetfleet_protocol.tensors import Array, Tensors

MAX_PIXELS = 64_000_000
FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")


def open_image(source: IO[bytes], what: str) -> Image.Image:
    """Decode to what a viewer shows: upright 8-bit RGB, with white behind anything transparent."""
    with _opened(source, what) as image:
        image = _eight_bit(ImageOps.exif_transpose(image))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def require_image(source: IO[bytes], what: str) -> None:
    """Judge a picture by its header alone."""
    with _opened(source, what):
        return


@contextmanager
def _opened(source: IO[bytes], what: str) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about odd EXIF data and large sizes
            image: Image.Image = Image.open(source, formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has over {MAX_PIXELS // 10**6} million pixels")
            yield image
    except Exception as error:  # each of Pillow's decoders has its own
        reason = "its format is unknown" if isinstance(error, UnidentifiedImageError) else str(error)
        raise JetfleetError(
            f"{what} cannot be read as an image: {reason}.", f"Use .npy, .npz, or one of {', '.join(FORMATS)}."
        ) from None


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale a deep grey image to 8 bits. Pillow would clip it at 255, which turns it white."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values, white = np.asarray(image, np.float32), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values are not between 0 and {white}, so black and white are unknown")
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))


def to_pixels(image: Image.Image, settings: Preprocessing) -> Array:
    """A batch of one, as bytes in the model's size, colour order and layout."""
    at, size = place(image.size, settings), (settings.width, settings.height)
    if settings.resize == "crop":  # cut first, since a long thin picture would grow without bound
        x1, y1, x2, y2 = at.to_source(np.array([0, 0, *size])).tolist()
        canvas = image.resize(size, Image.Resampling.BILINEAR, (x1, y1, x2, y2))
    else:
        canvas = Image.new("RGB", size, (settings.pad,) * 3)
        canvas.paste(image.resize((at.width, at.height), Image.Resampling.BILINEAR), (at.left, at.top))
    pixels = np.atleast_3d(np.asarray(canvas.convert("L") if settings.color == "grey" else canvas))
    if settings.color == "bgr":
        pixels = pixels[..., ::-1]
    return np.ascontiguousarray((pixels.transpose(2, 0, 1) if settings.layout == "nchw" else pixels)[None])


def feed(image_input: Array, settings: Preprocessing, inputs: Sequence[TensorSpec], batch: int) -> Tensors:
    """Make a whole request: the picture, repeated for the smallest batch, and a mask of ones where DETR wants one."""
    request = {inputs[0].name: np.repeat(image_input, batch, axis=0)}
    for mask in inputs[1:]:
        usual = (batch, settings.height, settings.width)
        shape = [size if size > 0 else default for size, default in zip(mask.shape or usual, usual, strict=True)]
        request[mask.name] = np.ones(shape, mask.dtype)
    return request
