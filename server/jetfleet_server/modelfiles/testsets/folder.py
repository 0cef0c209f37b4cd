"""The folder of a test set, and what each of its formats is read into."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jetfleet_client.vision.geometry import Size
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.testsets import MAX_PICTURES, Annotation

# Some of these cannot be decoded, and are listed so that they are refused and not skipped.
PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"),
    *(".heic", ".heif", ".avif", ".jxl", ".jp2", ".dng"),
)
SPLITS = (r"test(ing)?", r"val(id|idation)?", r"train(ing)?")  # the best for scoring comes first
TRAINING = len(SPLITS) - 1
MAX_FILES = 10 * MAX_PICTURES
SLACK = 0.01  # of the picture's side, by which rounding may take a label past its edge


class Placed(NamedTuple):
    annotation: Annotation
    place: str  # its file and line


class Entry(NamedTuple):
    picture: Path
    annotate: Callable[[Size], list[Placed]]


class Labelled(NamedTuple):
    classes: Sequence[str] | None  # None where they are the numbers of the model's own labels
    entries: list[Entry]
    source: str


def inside(root: Path, path: Path, place: str) -> Path:
    """Refuse a path that leaves the set's folder, so that a set from elsewhere cannot have other files uploaded.

    Return it as a path that starts with `root`.
    """
    if "\0" in str(path) or not (real := Path(os.path.realpath(path))).is_relative_to(os.path.realpath(root)):
        raise JetfleetError(
            f"{place} leads out of {root}, to {str(path)!r}.",
            "Name a folder that holds both the labels and the pictures. `cp -rL` copies what links point to.",
        )
    is_plain = (
        path.is_relative_to(root)
        and path.is_absolute() == root.is_absolute()
        and ".." not in path.relative_to(root).parts
    )
    return path if is_plain else root / real.relative_to(os.path.realpath(root))


def is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX", "__pycache__", "@eaDir"))


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not is_hidden(path.name))


def files_under(root: Path, folder: Path, suffixes: Sequence[str]) -> list[Path]:
    found = []
    for count, path in enumerate(_walk(root, folder), 1):
        if count > MAX_FILES:
            raise JetfleetError(f"{folder} holds over {MAX_FILES:,} files.", "Name the folder of the test set alone.")
        if path.suffix.lower() in suffixes:
            found.append(path)
    return sorted(found)


def split_of(name: str) -> int | None:
    """Return the place in SPLITS of the split that a name such as val2017 or instances_test stands for."""
    words = re.findall(r"[a-z]+", name.lower())
    return next((place for place, split in enumerate(SPLITS) if any(re.fullmatch(split, w) for w in words)), None)


def held_out(folder: Path) -> Path:
    """Go into the test or validation split, if the folder has one beside a training split, or nothing but splits."""
    # Only whole names count, since "test tube" and "freight train" are classes.
    splits = {
        path: split_of(path.name) if re.fullmatch(r"[a-z]+[_-]?\d*", path.name.lower()) else None
        for path in subfolders(folder)
    }
    others = {path: place for path, place in splits.items() if place is not None and place < TRAINING}
    has_splits = others and (TRAINING in splits.values() or len(others) == len(splits))
    return min(others, key=others.__getitem__) if has_splits else folder


def require_within(points: Sequence[tuple[float, float]], size: Size, place: str, remedy: str) -> None:
    for x, y in points:
        if not all(
            -1 - SLACK * side <= value <= side * (1 + SLACK) + 1 for value, side in zip((x, y), size, strict=True)
        ):
            raise JetfleetError(
                f"{place} reaches outside its picture of {size[0]}x{size[1]}, to the pixel {x:.0f}, {y:.0f}.", remedy
            )


def _walk(root: Path, folder: Path) -> Iterator[Path]:
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # a link to a folder that has been read, or a loop
            folders.clear()
            continue
        seen.add(real)
        inside(root, Path(parent), f"The link {parent}")
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        yield from (Path(parent, name) for name in files if not is_hidden(name))
