"""The files beside a graph that hold its weights."""

import posixpath
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from jetfleet_protocol.errors import JetfleetError
from jetfleet_server.modelfiles.protobuf import BYTES, Buffer, Malformed, fields, mapped

MAX_DEPTH = 96
DATA_TYPE, NAME, EXTERNAL_DATA, DATA_LOCATION = 2, 8, 13, 14
DATA = (4, 9, 10)  # packed floats, raw bytes, packed doubles
# For each ONNX message, the fields that can lead to a tensor.
PATHS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}


class Stored(NamedTuple):
    name: str
    data_type: int
    location: str | None  # None for the graph's own file
    offset: int
    length: int | None

    @property
    def end(self) -> int:
        return self.offset + (1 if self.length is None else self.length)


def weight_files(graph: Path, name: str, size_of: Callable[[str], int | None]) -> list[str]:
    """Return the weight files' names relative to the graph's folder, once each is known to be there and whole."""
    farthest: dict[str, Stored] = {}
    with mapped(graph) as content:
        try:
            for reference in (tensor for tensor in stored_tensors(content) if tensor.location is not None):
                location = _inside_folder(reference, name)
                farthest[location] = max(reference, farthest.get(location, reference), key=lambda found: found.end)
        except (Malformed, ValueError):
            raise JetfleetError(
                f"{name} is damaged, or nests graphs over {MAX_DEPTH // 3} deep.", "Export or copy it again."
            ) from None
    sizes = {location: size_of(location) for location in sorted(farthest)}
    if missing := [location for location, size in sizes.items() if size is None]:
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        raise JetfleetError(
            f"{name} keeps its weights in {', '.join(missing[:3])}{more}, which "
            f"{'is' if len(missing) == 1 else 'are'} missing.",
            "Put the files that the export wrote beside the model, under those names.",
        )
    for location, size in sizes.items():
        if size is not None and size < (needed := farthest[location]).end:
            raise JetfleetError(
                f"The weight file {location} is cut short: it has {size:,} bytes, "
                f"and {needed.name!r} ends at {needed.end:,}.",
                "Copy it again" + (", or run `git lfs pull` if it is a Git LFS pointer." if size < 200 else "."),
            )
    return list(sizes)


def _inside_folder(reference: Stored, name: str) -> str:
    location = reference.location or ""
    if ".." in re.split(r"[/\\]", location) or re.match(r"[/\\]|[A-Za-z]:[/\\]|\.?$", location) or "\0" in location:
        raise JetfleetError(
            f"{name} keeps {reference.name!r} in {location!r}, which is outside the model's folder.",
            'Save it again with its weights beside it: onnx.save(..., save_as_external_data=True, location="weights").',
        )
    return posixpath.normpath(location)


def stored_tensors(content: Buffer) -> Iterator[Stored]:
    return _tensors(content, "model", 0, len(content), 0)


def _tensors(content: Buffer, message: str, start: int, end: int, depth: int) -> Iterator[Stored]:
    if depth > MAX_DEPTH:
        raise Malformed
    if message == "tensor":
        yield _tensor(content, start, end)
        return
    for field in fields(content, start, end):
        if field.kind == BYTES and (inner := PATHS[message].get(field.number)):
            yield from _tensors(content, inner, field.start, field.end, depth + 1)


def _tensor(content: Buffer, start: int, end: int) -> Stored:
    name, data_type, place, external, offset, length = "", 0, {}, False, 0, 0
    for field in fields(content, start, end):
        if field.number == NAME:
            name = content[field.start : field.end].decode(errors="replace")
        elif field.number == DATA_TYPE:
            data_type = field.value
        elif field.number in DATA:
            offset, length = field.start, field.end - field.start
        elif field.number == DATA_LOCATION:
            external = field.value == 1
        elif field.number == EXTERNAL_DATA:
            entry = {p.number: content[p.start : p.end].decode() for p in fields(content, field.start, field.end)}
            place[entry.get(1)] = entry.get(2, "")
    if not external:
        return Stored(name, data_type, None, offset, length)
    stated = int(place["length"]) if "length" in place else None
    return Stored(name, data_type, place.get("location", ""), int(place.get("offset", 0)), stated)
