"""A test set as it is stored and sent. Each picture is one line of JSON with its labels, and then its file's bytes."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated

from pydantic import Field

from jetfleet_protocol.encoding import Value

MAX_PICTURES = 20_000
MAX_SET_BYTES = 8 << 30
MAX_PICTURE_BYTES = 32 << 20
MAX_ANNOTATIONS = 2000  # in one picture
MAX_LINE_BYTES = 32 << 20

Pixel = Annotated[float, Field(gt=-1e5, lt=1e5)]


class Annotation(Value):
    """A class, and where it is in the picture's pixels. Without a box, it is the class of the whole picture."""

    label: int = Field(ge=0)  # a place in the set's classes
    box: tuple[Pixel, Pixel, Pixel, Pixel] | None = None  # x1, y1, x2, y2
    polygons: tuple[Annotated[tuple[tuple[Pixel, Pixel], ...], Field(min_length=3)], ...] = ()
    runs: tuple[Annotated[int, Field(ge=0)], ...] = ()  # a mask, as the lengths of empty and full runs down each column
    keypoints: tuple[tuple[Pixel, Pixel, float], ...] = ()  # x, y, and 0 for one that is not labelled
    area: float = Field(default=0, ge=0, lt=1e12)  # which sets how far a keypoint may be off
    crowd: bool = False


class Picture(Value):
    name: str = Field(max_length=1000)
    size: int = Field(ge=0, le=MAX_PICTURE_BYTES)
    annotations: tuple[Annotation, ...] = Field(default=(), max_length=MAX_ANNOTATIONS)


def write_picture(file: IO[bytes], picture: Picture, content: bytes) -> None:
    file.write(picture.model_dump_json(exclude_defaults=True).encode() + b"\n" + content)


def read_pictures(path: Path) -> Iterator[tuple[Picture, bytes]]:
    with path.open("rb") as file:
        while line := file.readline(MAX_LINE_BYTES):
            picture = Picture.model_validate_json(line)
            yield picture, file.read(picture.size)
