"""Read COCO's JSON."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from jetfleet_client.vision.geometry import Size
from jetfleet_client.vision.masks import runs_in
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.testsets import Annotation, Pixel
from jetfleet_protocol.textfiles import describe, read_text
from jetfleet_server.modelfiles.testsets.folder import (
    PICTURE_SUFFIXES,
    Entry,
    Labelled,
    Placed,
    files_under,
    inside,
    require_within,
    split_of,
)

MAX_JSON_CHARS = 200_000_000
FORM = "In COCO's format a bbox is x, y, width and height in pixels."

Id = Annotated[str, BeforeValidator(str)]


class Image(BaseModel):
    id: Id
    file_name: str
    width: float | None = None
    height: float | None = None


class Category(BaseModel):
    id: Id
    name: Id


class Runs(BaseModel):
    size: tuple[int, int]
    counts: str | list[int]


class Object(BaseModel):
    category_id: Id
    bbox: tuple[Pixel, Pixel, Pixel, Pixel]
    segmentation: list[list[Pixel]] | Runs | None = None
    keypoints: list[Pixel] | None = None
    area: float | None = Field(default=None, ge=0, lt=1e12)
    iscrowd: bool | None = None


class Document(BaseModel):
    images: list[Image]
    categories: list[Category]
    annotations: list[Any]


def is_coco(path: Path) -> bool:
    """Judge by a key that only COCO has, and without parsing a file that may be the training split's."""
    with path.open("rb") as file:
        return b'"file_name"' in file.read(MAX_JSON_CHARS // 10)


def from_json(root: Path, path: Path) -> Labelled:
    try:
        document = Document.model_validate(json.loads(read_text(path, limit=MAX_JSON_CHARS)))
    except ValidationError as error:
        remedy = "COCO's JSON has images, annotations and categories."
        raise JetfleetError(f"{path}: {describe(error)}.", remedy) from None
    except (ValueError, RecursionError) as error:
        raise JetfleetError(f"{path} is not valid JSON: {error}.", "Export it again.") from None
    numbers = {category.id: number for number, category in enumerate(document.categories)}
    objects: dict[str, list[tuple[int, Any]]] = {image.id: [] for image in document.images}
    if len(objects) < len(document.images) or len(numbers) < len(document.categories):
        raise JetfleetError(f"{path} gives one id to two images or categories.", "Give each an id of its own.")
    for number, given in enumerate(document.annotations):
        if (image_id := str(given.get("image_id") if isinstance(given, dict) else None)) not in objects:
            cause = f"{path}, annotations[{number}], is of the image {image_id[:80]}, which is not among its images."
            raise JetfleetError(cause, "Add the image, or remove the annotation.")
        objects[image_id].append((number, given))
    by_name = cache(partial(_pictures_by_name, root))
    entries = []
    for number, image in enumerate(document.images):
        name, place = image.file_name.replace("\\", "/"), f"{path}, images[{number}],"
        if not (picture := inside(root, path.parent / name, place)).is_file():
            picture = _elsewhere(by_name()[PurePosixPath(name).name], name, split_of(path.stem), place)
        entries.append(Entry(picture, partial(_read, path, image, objects[image.id], numbers)))
    return Labelled([category.name for category in document.categories], entries, f"COCO labels of {path}")


def _pictures_by_name(root: Path) -> dict[str, list[Path]]:
    found = defaultdict(list)
    for path in files_under(root, root, PICTURE_SUFFIXES):
        found[path.name].append(path)
    return found


def _elsewhere(namesakes: Sequence[Path], name: str, split: int | None, place: str) -> Path:
    """COCO does not say in which folder the pictures are."""
    found = [path for path in namesakes if path.as_posix().endswith(f"/{PurePosixPath(name)}")] or namesakes
    found = [path for path in found if split is not None and split in map(split_of, path.parts[-3:-1])] or found
    if len(found) == 1:
        return found[0]
    if found:
        raise JetfleetError(f"{place} could be {found[0]} or {found[1]}.", "Keep the JSON file beside its pictures.")
    raise JetfleetError(f"{place} names the picture {name}, which is missing.", "Add it, or remove its entry.")


def _read(
    path: Path, image: Image, objects: Sequence[tuple[int, Any]], numbers: Mapping[str, int], size: Size
) -> list[Placed]:
    if image.width and image.height and (image.width, image.height) != size:
        raise JetfleetError(
            f"{path} has {image.file_name} as {image.width:g}x{image.height:g}, and it is {size[0]}x{size[1]}.",
            "Give the pictures as they were labelled: not resized, and not turned by an EXIF tag.",
        )
    found = []
    for number, given in objects:
        place = f"{path}, annotations[{number}],"
        try:
            found.append(Placed(_annotation(Object.model_validate(given), numbers, size, place), place))
        except ValidationError as error:
            raise JetfleetError(f"{place} is malformed: {describe(error)}.", FORM) from None
    return found


def _annotation(given: Object, numbers: Mapping[str, int], size: Size, place: str) -> Annotation:
    if given.category_id not in numbers:
        raise JetfleetError(f"{place} has the unknown category {given.category_id[:80]}.", "Add it to categories.")
    (x, y, width, height), outline, points = given.bbox, given.segmentation, given.keypoints or []
    if width < 0 or height < 0:
        raise JetfleetError(f"{place} has a negative width or height.", FORM)
    require_within([(x, y), (x + width, y + height)], size, place, FORM)
    runs, polygons = [], []
    if isinstance(outline, Runs):
        runs = runs_in(outline.counts) if isinstance(outline.counts, str) else outline.counts
        if outline.size[::-1] != size or sum(runs) != size[0] * size[1]:
            raise JetfleetError(f"{place} has a mask of another size than its picture.", "Export it again.")
    else:
        polygons = [tuple(zip(flat[::2], flat[1::2], strict=False)) for flat in outline or () if len(flat) >= 6]
    return Annotation(
        label=numbers[given.category_id],
        box=(x, y, x + width, y + height),
        polygons=tuple(polygons),
        runs=tuple(runs),
        keypoints=tuple(zip(points[::3], points[1::3], points[2::3], strict=False)),
        area=given.area or 0,
        crowd=bool(given.iscrowd),
    )
