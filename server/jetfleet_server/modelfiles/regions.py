"""Where tensors lie in a model's files, and which of an earlier version's they are likely to resemble."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from posixpath import normpath
from typing import NamedTuple

from jetfleet_protocol.patches import Piece
from jetfleet_server.modelfiles.protobuf import mapped
from jetfleet_server.modelfiles.weights import stored_tensors

LEAST_BYTES = 256
WIDTHS = {1: 4, 2: 1, 3: 1, 4: 2, 5: 2, 6: 4, 7: 8, 9: 1, 10: 2, 11: 8, 12: 4, 13: 8, 16: 2}  # by ONNX data type


class Region(NamedTuple):
    start: int
    length: int
    name: str
    width: int | None


def regions_of(graph: Path, weight_file: str | None, size: int) -> list[Region]:
    """Divide the graph, or one of its weight files, into regions. What lies before a tensor is named after it."""
    with mapped(graph) as content:
        tensors = [
            tensor
            for tensor in stored_tensors(content)
            if (tensor.location and normpath(tensor.location)) == weight_file
        ]
    regions, at = [], 0
    for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
        length = size - tensor.offset if tensor.length is None else tensor.length
        if length >= LEAST_BYTES and at <= tensor.offset <= size - length:
            regions.append(Region(at, tensor.offset - at, f"\0{tensor.name}", 1))
            regions.append(Region(tensor.offset, length, tensor.name, WIDTHS.get(tensor.data_type)))
            at = tensor.offset + length
    return [region for region in (*regions, Region(at, size - at, "\0\0", None)) if region.length]


def matched(new: Sequence[Region], old: Sequence[Region]) -> Iterator[Piece]:
    """Pair regions by name and size. Exporters renumber some tensors each time, so the rest are paired in order."""
    names = {(region.name, region.length) for region in new} & {(region.name, region.length) for region in old}

    def key(region: Region) -> tuple[str | None, int]:
        return region.name if (region.name, region.length) in names else None, region.length

    starts: dict[tuple[str | None, int], deque[int]] = defaultdict(deque)
    for region in old:
        starts[key(region)].append(region.start)
    for region in new:
        yield Piece(region.length, region.width, alike.popleft() if (alike := starts[key(region)]) else None)
