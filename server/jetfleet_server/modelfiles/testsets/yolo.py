"""Read YOLO's labels: a text file for each picture, and perhaps a data.yaml."""

import math
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePosixPath

from jetfleet_client.vision.geometry import Size
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.testsets import Annotation
from jetfleet_protocol.textfiles import read_text
from jetfleet_server.modelfiles.labels import read_labels
from jetfleet_server.modelfiles.testsets.folder import (
    PICTURE_SUFFIXES,
    Entry,
    Labelled,
    Placed,
    files_under,
    held_out,
    inside,
    require_within,
    subfolders,
)
from jetfleet_server.modelfiles.yamlfiles import load_yaml

HELD_OUT = ("test", "val", "valid", "validation")
LISTS_OF_CLASSES = ("classes.txt", "obj.names", "_darknet.labels", "labels.txt")
FORM = "Write a class number and then shares of the picture's size: x, y, width and height, or a polygon's corners."

Keypoints = tuple[int, int] | None  # their number, and the values of each


def from_yaml(path: Path, keypoints: Keypoints) -> Labelled:
    root, text = path.parent, read_text(path)
    document, names = load_yaml(text, path), read_labels(path).names
    settings = document if isinstance(document, dict) else {}
    if shape := settings.get("kpt_shape"):
        if not (isinstance(shape, list) and len(shape) == 2 and str(shape[0]).isdecimal() and shape[1] in ("2", "3")):
            raise JetfleetError(f"{_line_of('kpt_shape', text, path)} is not understood.", "Write kpt_shape: [17, 3].")
        keypoints = int(shape[0]), int(shape[1])
    splits = [split for split in HELD_OUT if settings.get(split) not in (None, "", "null", "~", [])]
    if not splits:
        return from_folder(root, keypoints, names)
    for split in splits:
        sources, place = _sources(root, settings, split), _line_of(split, text, path)
        if split != splits[-1] and not all(map(os.path.exists, sources)):
            continue  # exports name a test split also where it is missing or has no labels
        entries = [entry for source in sources for entry in _in_source(root, source, names, keypoints, place)]
        if any(_label_file(root, entry.picture).is_file() for entry in entries):
            break
    return Labelled(names, entries, f"YOLO labels of the split {split}")


def _in_source(root: Path, source: Path, names: Sequence[str], keypoints: Keypoints, place: str) -> list[Entry]:
    if not (source := inside(root, source, place)).exists():
        raise JetfleetError(f"{place} names {source}, which is missing.", "Correct the path.")
    if source.is_dir():
        return _in_folder(root, source, names, keypoints)
    return [_entry(root, picture, names, keypoints) for picture in _listed(root, source)]


def from_folder(root: Path, keypoints: Keypoints, names: Sequence[str] | None = None) -> Labelled:
    folder = held_out(next((path for path in subfolders(root) if path.name.lower() == "images"), root))
    if names is None:
        lists = (place / name for place in (root, root / "labels", folder) for name in LISTS_OF_CLASSES)
        names = next((read_labels(path).names for path in lists if path.is_file()), None)
    return Labelled(names, _in_folder(root, folder, names, keypoints), f"YOLO labels of {folder}")


def has_labels(root: Path) -> bool:
    """Say whether any picture has a text file of its own."""
    return any(_label_file(root, picture).is_file() for picture in files_under(root, root, PICTURE_SUFFIXES))


def _sources(root: Path, settings: dict[str, object], split: str) -> list[Path]:
    """Find a split's folders or lists of pictures."""
    given = settings[split]
    starts = (root, root / str(settings.get("path") or ""))
    texts = given if isinstance(given, list) else [given]
    return [_found(starts, PurePosixPath(str(text).replace("\\", "/"))) for text in texts]


def _found(starts: Sequence[Path], written: PurePosixPath) -> Path:
    """Paths are often another machine's, or start with a needless "..". So their ends are tried inside the folder."""
    parts = [part for part in written.parts if part not in ("/", "..")]
    tails = [parts[first:] for first in range(max(1, len(parts) - 1))]
    tried = (start.joinpath(*tail) for start in starts for tail in tails)
    return next((path for path in tried if os.path.exists(path)), starts[0] / written)


def _line_of(key: str, text: str, path: Path) -> str:
    number = next((n for n, line in enumerate(text.split("\n"), 1) if line.lstrip(" \"'").startswith(key)), 1)
    return f"{path}, line {number},"


def _listed(root: Path, source: Path) -> list[Path]:
    pictures = []
    for number, line in enumerate(read_text(source).split("\n"), 1):
        if name := line.strip().replace("\\", "/"):
            picture = inside(
                root, _found([source.parent, root], PurePosixPath(name)), place := f"{source}, line {number},"
            )
            if not picture.is_file():
                raise JetfleetError(
                    f"{place} names the picture {name}, which is missing.", "Add it, or remove the line."
                )
            pictures.append(picture)
    return pictures


def _in_folder(root: Path, folder: Path, names: Sequence[str] | None, keypoints: Keypoints) -> list[Entry]:
    pictures = files_under(root, folder, PICTURE_SUFFIXES)
    used = {_label_file(root, picture) for picture in pictures}
    for labels in {path.parent for path in used if path.parent.is_dir()}:
        for path in sorted(set(labels.glob("[!.]*.txt")) - used):
            if path.name not in LISTS_OF_CLASSES and read_text(path).lstrip()[:1].isdecimal():
                raise JetfleetError(f"{path} labels a picture that is missing.", "Add the picture, or remove the file.")
    return [_entry(root, picture, names, keypoints) for picture in pictures]


def _label_file(root: Path, picture: Path) -> Path:
    """Look in the `labels` that stands for the last `images`, then beside the picture, then in `labels` there."""
    parts = (beside := picture.with_suffix(".txt")).relative_to(root).parts
    for place in (place for place in reversed(range(len(parts))) if parts[place].lower() == "images"):
        for name in ("labels", "Labels"):
            if (apart := root.joinpath(*parts[:place], name, *parts[place + 1 :])).parent.is_dir():
                return apart
    return (
        below if not beside.exists() and (below := beside.parent / "labels" / beside.name).parent.is_dir() else beside
    )


def _entry(root: Path, picture: Path, names: Sequence[str] | None, keypoints: Keypoints) -> Entry:
    path = _label_file(root, picture)
    return Entry(picture, partial(_read, inside(root, path, f"The link {path}"), names, keypoints))


def _read(path: Path, names: Sequence[str] | None, keypoints: Keypoints, size: Size) -> list[Placed]:
    """A picture without a file has no objects."""
    found = []
    for number, line in enumerate(read_text(path).split("\n") if path.exists() else (), 1):
        if words := line.partition("#")[0].split():
            place = f"{path}, line {number},"
            found.append(Placed(annotation := _annotation(words, keypoints, size, place), place))
            if names is not None and annotation.label >= len(names):
                raise JetfleetError(
                    f"{place} has the class {annotation.label}, and the set names only {len(names)} classes.",
                    "Number the classes from 0, and name every one.",
                )
    return found


def _annotation(words: Sequence[str], keypoints: Keypoints, size: Size, place: str) -> Annotation:
    try:
        label, *values = (float(word.rstrip(",;").replace(",", ".")) for word in words)
        if not (label.is_integer() and 0 <= label < 1e6 and all(abs(value) < 1e6 for value in values)):
            raise ValueError
    except ValueError:
        raise JetfleetError(f"{place} is not a class number followed by numbers.", FORM) from None
    extra = values[4:]
    if keypoints is None and len(extra) % 3 == 0 and set(extra[2::3]) <= {0, 1, 2} and len(values) % 2:
        keypoints = len(extra) // 3, 3  # an odd count of values is no polygon
    if len(values) == 4 or (keypoints and len(extra) == math.prod(keypoints)):
        x, y, width, height = values[:4]
        corners, polygons = _in_pixels([x - width / 2, y - height / 2, x + width / 2, y + height / 2], size), []
        if width < 0 or height < 0:
            raise JetfleetError(f"{place} has a negative width or height.", FORM)
    elif len(values) >= 6 and len(values) % 2 == 0 and not keypoints:
        polygons = [corners := _in_pixels(values, size)]
    else:
        wanted = f"a box with {keypoints[0]} keypoints" if keypoints else "a box or a polygon"
        raise JetfleetError(f"{place} has {len(values)} values after its class, which is not {wanted}.", FORM)
    require_within(corners, size, place, FORM)
    step, points = keypoints[1] if keypoints else 3, []
    for start in range(0, 0 if polygons else len(extra), step):
        point = _in_pixels(extra[start : start + 2], size)[0]
        if seen := extra[start + 2] if step == 3 else float(min(point) >= 0 and any(point)):
            require_within([point], size, place, FORM)
        points.append((*point, seen) if seen else (0, 0, 0))
    xs, ys = zip(*corners, strict=True)
    box = min(xs), min(ys), max(xs), max(ys)
    return Annotation(label=int(label), box=box, polygons=tuple(map(tuple, polygons)), keypoints=tuple(points))


def _in_pixels(shares: Sequence[float], size: Size) -> list[tuple[float, float]]:
    return [(round(x * size[0], 3), round(y * size[1], 3)) for x, y in zip(shares[::2], shares[1::2], strict=True)]
