"""The arithmetic between a picture and a model's input. Decoding pictures is in `images`."""

from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jetfleet_protocol.manifest import Manifest, Preprocessing, Shape
from jetfleet_protocol.tensors import Array, Tensors, read_series

Size = tuple[int, int]  # width, height


class Placement(NamedTuple):
    """Where a resized picture lies in the model's input. A cropped one starts outside it."""

    source: Size
    left: int
    top: int
    width: int
    height: int

    def to_source(self, corners: Array) -> Array:
        """Convert rows of x1, y1, x2, y2 from the input's pixels to the picture's own."""
        scale = np.array(self.source * 2) / np.array((self.width, self.height) * 2)
        return np.asarray(np.clip((corners - (self.left, self.top) * 2) * scale, 0, self.source * 2))


def place(source: Size, settings: Preprocessing) -> Placement:
    if settings.resize == "stretch":
        return Placement(source, 0, 0, settings.width, settings.height)
    factor = (max if settings.resize == "crop" else min)(settings.width / source[0], settings.height / source[1])
    width, height = (max(1, round(side * factor)) for side in source)
    if settings.resize == "letterbox-corner":
        return Placement(source, 0, 0, width, height)
    return Placement(source, (settings.width - width) // 2, (settings.height - height) // 2, width, height)


def normalise(pixels: Array, settings: Preprocessing, dtype: str) -> Array:
    """Apply scale, mean and std to bytes that already have the model's size, colour order and layout."""
    if dtype == "uint8":
        return pixels
    per_channel = (-1, 1, 1) if settings.layout == "nchw" else (-1,)
    mean, std = (np.array(values, np.float32).reshape(per_channel) for values in (settings.mean, settings.std))
    return np.ascontiguousarray((pixels * np.float32(settings.scale) - mean) / std, dtype)


def input_size(shape: Shape, settings: Preprocessing) -> Size:
    height, width = shape[2:] if settings.layout == "nchw" else shape[1:3]
    return width, height


def read_samples(path: Path, manifest: Manifest) -> Generator[Tensors, None, None]:
    """Yield the samples as inputs. Pictures travel as resized bytes, which are small and need no second resize."""
    settings = manifest.task.preprocessing
    for sample in read_series(path):
        if settings and sample[(image := manifest.inputs[0]).name].dtype == np.uint8:
            sample[image.name] = normalise(sample[image.name], settings, image.dtype)
        yield sample
