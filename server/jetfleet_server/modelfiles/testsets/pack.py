"""Tell a test set's format from its files, and write it as the one file that the server stores."""

import io
import unicodedata
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from jetfleet_client.vision.geometry import Size
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.images import upright_size
from jetfleet_protocol.testsets import (
    MAX_ANNOTATIONS,
    MAX_PICTURE_BYTES,
    MAX_PICTURES,
    MAX_SET_BYTES,
    Annotation,
    Picture,
    write_picture,
)
from jetfleet_server.modelfiles.testsets import coco, yolo
from jetfleet_server.modelfiles.testsets.folder import (
    PICTURE_SUFFIXES,
    TRAINING,
    Entry,
    Labelled,
    Placed,
    files_under,
    held_out,
    inside,
    is_hidden,
    split_of,
    subfolders,
)

FORMATS = "Give a folder for each class, YOLO's text files with or without data.yaml, or COCO's JSON."


class Packed(NamedTuple):
    classes: tuple[str, ...] | None  # None where they are the numbers of the model's own labels
    first_uses: dict[int, str]  # the file and line at which each class first occurs
    source: str


def pack_test_set(
    given: Path, destination: Path, keypoints: yolo.Keypoints, track: Callable[[list[Entry]], Iterable[Entry]] = iter
) -> Packed:
    """The pictures are shuffled by their names, so that the first ones are a fair part of the whole."""
    root, labelled = _read(given, keypoints)
    _require_size(given, labelled.entries)
    first_uses: dict[int, str] = {}
    with destination.open("wb") as file:
        for entry in track(sorted(labelled.entries, key=lambda entry: zlib.crc32(_name(root, entry.picture).encode()))):
            content = inside(root, entry.picture, f"The link {entry.picture}").read_bytes()
            placed = entry.annotate(upright_size(io.BytesIO(content), str(entry.picture), "Save it as JPEG or PNG."))
            if len(placed) > MAX_ANNOTATIONS:
                raise JetfleetError(f"{entry.picture} has over {MAX_ANNOTATIONS:,} labels.", "Cut it into tiles.")
            first_uses = {each.annotation.label: _text(each.place) for each in reversed(placed)} | first_uses
            annotations = tuple(each.annotation for each in placed)
            write_picture(
                file, Picture(name=_name(root, entry.picture), size=len(content), annotations=annotations), content
            )
    if not first_uses:
        raise JetfleetError(f"No picture in {given} has a label.", FORMATS)
    return Packed(
        None if labelled.classes is None else tuple(map(_text, labelled.classes)), first_uses, labelled.source
    )


def _read(given: Path, keypoints: yolo.Keypoints) -> tuple[Path, Labelled]:
    if not given.exists():
        raise JetfleetError(f"{given} is missing.", "Check the path of --test-set.")
    if not given.is_dir():
        if given.suffix.lower() in (".yaml", ".yml"):
            return given.parent, yolo.from_yaml(given, keypoints)
        if given.suffix.lower() != ".json":
            raise JetfleetError(
                f"{given} is not a folder, a data.yaml or COCO's JSON.", "Unpack it, and name the folder."
            )
        root = given.absolute().parent.parent if given.absolute().parent.name == "annotations" else given.parent
        return root, coco.from_json(root, given)
    if path := _the_one(_files_in([given], ".yaml", ".yml")):
        return given, yolo.from_yaml(path, keypoints)
    split = held_out(given)
    if path := _the_one([p for p in _files_in([split, given, given / "annotations"], ".json") if coco.is_coco(p)]):
        return given, coco.from_json(given, path)
    if yolo.has_labels(given):
        return given, yolo.from_folder(given, keypoints)
    return given, _by_folders(given, split)


def _files_in(folders: Iterable[Path], *suffixes: str) -> list[Path]:
    paths = (path for folder in dict.fromkeys(folders) if folder.is_dir() for path in sorted(folder.iterdir()))
    return [path for path in paths if path.suffix.lower() in suffixes and path.is_file() and not is_hidden(path.name)]


def _the_one(paths: list[Path]) -> Path | None:
    def rank(path: Path) -> float:
        split = split_of(path.stem)
        return -1 if path.stem == "data" else TRAINING - 0.5 if split is None else split

    if len(paths := [path for path in paths if rank(path) == min(map(rank, paths))]) > 1:
        raise JetfleetError(f"The labels could be {paths[0]} or {paths[1]}.", "Give that file itself to --test-set.")
    return paths[0] if paths else None


def _by_folders(root: Path, folder: Path) -> Labelled:
    classes = {own: pictures for own in subfolders(folder) if (pictures := files_under(root, own, PICTURE_SUFFIXES))}
    if loose := _files_in([folder], *PICTURE_SUFFIXES):
        raise JetfleetError(f"{loose[0]} has no labels, and lies in no class's folder.", FORMATS)
    if len(classes) == 1:
        raise JetfleetError(f"No labels were found for the pictures in {next(iter(classes))}.", FORMATS)
    entries = [
        Entry(picture, partial(_whole, number, f"The folder {own}"))
        for number, (own, pictures) in enumerate(classes.items())
        for picture in pictures
    ]
    return Labelled([own.name for own in classes], entries, f"a folder for each class in {folder}")


def _whole(label: int, place: str, size: Size) -> list[Placed]:
    return [Placed(Annotation(label=label), place)]


def _require_size(given: Path, entries: list[Entry]) -> None:
    if not entries:
        raise JetfleetError(f"{given} holds no pictures.", FORMATS)
    if missing := next((entry.picture for entry in entries if not entry.picture.is_file()), None):
        raise JetfleetError(f"The picture {missing} is missing, or is no file.", "Add it, or take it out.")
    sizes = {entry.picture: entry.picture.stat().st_size for entry in entries}
    if len(entries) > MAX_PICTURES or sum(sizes.values()) > MAX_SET_BYTES:
        raise JetfleetError(
            f"{given} holds {len(entries):,} pictures in {sum(sizes.values()) >> 20:,} MiB.",
            f"A test set may have {MAX_PICTURES:,} in {MAX_SET_BYTES >> 30} GiB. Leave the training pictures out.",
        )
    if sizes[largest := max(sizes, key=sizes.__getitem__)] > MAX_PICTURE_BYTES:
        raise JetfleetError(f"{largest} is over {MAX_PICTURE_BYTES >> 20} MiB.", "Save it as a JPEG.")


def _name(root: Path, picture: Path) -> str:
    return _text(picture.absolute().relative_to(root.absolute()).as_posix())


def _text(name: str) -> str:
    """macOS spells accents apart in file names, and a name need not be valid text at all."""
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode())[-1000:]
