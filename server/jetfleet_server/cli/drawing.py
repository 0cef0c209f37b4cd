"""A picture with a model's answer drawn on it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from jetfleet_client.vision.drawing import draw
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.images import FORMATS, open_image
from jetfleet_protocol.tensors import is_numpy


class Drawing:
    def __init__(self, source: Path, target: Path) -> None:
        """Check both paths, so that a mistake is reported before a device is asked."""
        if Image.registered_extensions().get(target.suffix.lower()) not in FORMATS:
            raise JetfleetError(
                f"{target} is not the name of an image.", "Give --draw a file name that ends in .png or .jpg."
            )
        if target.exists() and target.samefile(source):
            raise JetfleetError("--draw would overwrite the input.", "Give --draw another file name.")
        with source.open("rb") as file:
            if is_numpy(file.read(8)):
                raise JetfleetError(f"--draw needs an image, and {source} holds arrays.", "Leave --draw out.")
            self._image, self._target = open_image(file, str(source)), target

    def save(self, answer: Mapping[str, Any]) -> None:
        if answer.get("predictions") is None:
            raise JetfleetError("The model gives raw tensors, so there is nothing to draw.", "Push it with --task.")
        draw(self._image, answer["predictions"]).save(self._target)
