"""Draw predictions on a picture. This module alone needs Pillow."""

import colorsys
from typing import Any, Mapping, Sequence, Tuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from jetfleet_client.vision.masks import decoded
from jetfleet_client.vision.settings import Array

GOLDEN_RATIO = 0.618  # steps of it round the colour wheel keep neighbouring classes apart


def draw(rgb: Array, predictions: Sequence[Mapping[str, Any]]) -> Image.Image:
    """Return a copy of the picture with the predictions on it. Labels that have no box are listed in the corner."""
    image = Image.fromarray(rgb).copy()
    unit = max(1, round(max(image.size) / 400))
    pen, font = ImageDraw.Draw(image), _font(max(12, 8 * unit))
    height = font.getmask("Ag").size[1] + 4 * unit
    for prediction in (each for each in predictions if "mask" in each):
        tint = Image.fromarray(np.ascontiguousarray(decoded(prediction["mask"])) * np.uint8(110))
        image.paste(_colour(prediction["index"]), mask=tint.resize(image.size, 0))
    for rank, prediction in reversed(list(enumerate(predictions))):  # the best ends up on top
        colour, text = _colour(prediction["index"]), "{label} {score:.2f}".format(**prediction)
        if not isinstance(font, ImageFont.FreeTypeFont):  # the other font has only Latin-1
            text = text.encode("latin-1", "replace").decode("latin-1")
        left, top, width = 0, rank * height, font.getmask(text).size[0] + 2 * unit
        if prediction.get("box"):
            x1, y1, x2, y2 = prediction["box"]
            outline = [tuple(point) for point in prediction.get("corners", [(x1, y1), (x2, y1), (x2, y2), (x1, y2)])]
            pen.line([*outline, outline[0]], colour, unit + 1)
            left, top = max(0, min(x1, image.width - width)), max(0, y1 - height)
        for x, y, score in prediction.get("keypoints", ()):
            if score >= 0.5:
                pen.ellipse((x - 2 * unit, y - 2 * unit, x + 2 * unit, y + 2 * unit), fill=colour, outline="black")
        pen.rectangle((left, top, left + width, top + height), fill=colour)
        pen.text((left + unit, top), text, fill="black", font=font)
    return image


def _colour(index: int) -> Tuple[int, ...]:
    return tuple(int(255 * part) for part in colorsys.hsv_to_rgb(index * GOLDEN_RATIO % 1, 0.7, 1))


def _font(size: int) -> Any:
    try:
        return ImageFont.load_default(size)
    except TypeError:  # before Pillow 10.1, as on JetPack 4 to 6, the font has one size
        return ImageFont.load_default()
