"""A picture with a model's answer drawn on it."""

import colorsys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.images import FORMATS, open_image
from jetfleet_protocol.tensors import is_numpy

GOLDEN_RATIO = 0.618  # steps of it round the colour wheel keep neighbouring classes apart


class Drawing:
    def __init__(self, source: Path, target: Path) -> None:
        """Check both paths, so that a mistake is reported before a device is asked."""
        if Image.registered_extensions().get(target.suffix.lower()) not in FORMATS:
            raise JetfleetError(f"{target} is not the name of an image.", "End it in .png or .jpg.")
        if target.exists() and target.samefile(source):
            raise JetfleetError("--draw would overwrite the input.", "Give it another name.")
        with source.open("rb") as file:
            if is_numpy(file.read(8)):
                raise JetfleetError(f"--draw needs an image, and {source} holds arrays.", "Leave --draw out.")
            self._image, self._target = open_image(file, str(source)), target

    def save(self, answer: Mapping[str, Any]) -> None:
        if answer.get("predictions") is None:
            raise JetfleetError("The model gives raw tensors, so there is nothing to draw.", "Push it with --task.")
        _draw(self._image, answer["predictions"])
        self._image.save(self._target)


def _draw(image: Image.Image, predictions: Sequence[Mapping[str, Any]]) -> None:
    """Draw the predictions. Labels that have no box are listed in the corner."""
    unit = max(1, round(max(image.size) / 400))
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(max(12, 8 * unit))
    for rank, prediction in reversed(list(enumerate(predictions))):  # the best ends up on top
        red, green, blue = (
            int(255 * part) for part in colorsys.hsv_to_rgb(prediction["index"] * GOLDEN_RATIO % 1, 0.7, 1)
        )
        text = f"{prediction['label']} {prediction['score']:.2f}"
        width, height = pen.textlength(text, font) + 2 * unit, pen.textbbox((0, 0), "Ag", font)[3] + 2 * unit
        left, top = 0.0, rank * height
        if box := prediction.get("box"):
            pen.rectangle(box, outline=(red, green, blue), width=unit + 1)
            left, top = max(0, min(box[0], image.width - width)), max(0, box[1] - height)
        pen.rectangle((left, top, left + width, top + height), fill=(red, green, blue))
        pen.text((left + unit, top + unit), text, fill="black", font=font)
