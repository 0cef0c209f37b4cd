"""Masks in a picture's own pixels: making them from a model's coarser grid, and their compact form in results."""

from typing import Any, Callable, Dict, List, Mapping, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from jetfleet_client.vision.geometry import Placement, Size
from jetfleet_client.vision.settings import Array

MAX_ENCODED_CHARS = 120_000  # for all of one answer's masks, so that its result fits a record


class Region(NamedTuple):
    """The part of a mask outside which it is empty."""

    left: int
    top: int
    pixels: Array


class Masks:
    """One mask for each prediction. They are made when they are first asked for, since that takes milliseconds."""

    def __init__(self, size: Size, make: Callable[[], List[Region]]) -> None:
        self._size, self._make = size, make
        self._regions: Optional[List[Region]] = None

    @property
    def regions(self) -> List[Region]:
        if self._regions is None:
            self._regions = self._make()
        return self._regions

    def dense(self) -> Array:
        whole = np.zeros((len(self.regions), self._size[1], self._size[0]), bool)
        for mask, (left, top, pixels) in zip(whole, self.regions):
            mask[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
        return whole

    def encoded(self) -> List[Dict[str, Any]]:
        """Give each in COCO's compressed run-length form. Masks too ragged for that are given at a smaller size."""
        step = 1
        while True:
            width, height = (-(-side // step) for side in self._size)
            runs = [_runs(_thinned(region, step), width, height) for region in self.regions]
            texts = [_as_text(each) for each in runs] if sum(map(len, runs)) <= MAX_ENCODED_CHARS else None
            if texts is not None and sum(map(len, texts)) <= MAX_ENCODED_CHARS:
                return [{"size": [height, width], "counts": text} for text in texts]
            step *= 2


def decoded(mask: Mapping[str, Any]) -> Array:
    """Read one mask of `Masks.encoded`."""
    runs = runs_in(mask["counts"])
    return (np.arange(len(runs)) % 2 == 1).repeat(runs).reshape(mask["size"][::-1]).T


def runs_in(text: str) -> List[int]:
    runs: List[int] = []
    value = shift = 0
    for code in (ord(character) - 48 for character in text):
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32:
            value -= (code & 16) << (shift - 4)
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs


def enlarged(grid: Array, at: Placement, size: Size, box: Sequence[int], blend: bool = True) -> Array:
    """Return a grid's values at the picture's pixels inside the box. The grid covers the whole input, of this size."""
    above, below, downward = _sources(len(grid), size[1], at.top, at.height, at.source[1], box[1], box[3])
    left, right, rightward = _sources(grid.shape[1], size[0], at.left, at.width, at.source[0], box[0], box[2])
    if not blend:
        return grid[np.where(downward < 0.5, above, below)].take(np.where(rightward < 0.5, left, right), axis=1)
    wide = grid[:, left] * (1 - rightward) + grid[:, right] * rightward
    return wide[above] * (1 - downward[:, None]) + wide[below] * downward[:, None]


def _sources(cells: int, side: int, start: int, length: int, source: int, low: int, high: int) -> Tuple[Array, ...]:
    """Along one axis, return each pixel's two cells and the weight of the second. The padding's cells are not read."""
    scale = cells / side
    centres = ((np.arange(low, high) + 0.5) * length / source + start) * scale - 0.5
    first, last = max(0, int(start * scale)), min(cells, int(np.ceil((start + length) * scale))) - 1
    centres = np.clip(centres, first, last)
    before = centres.astype(np.intp)
    return before, np.minimum(before + 1, last), (centres - before).astype(np.float32)


def _thinned(region: Region, step: int) -> Region:
    left, top, pixels = region
    return Region(-(-left // step), -(-top // step), pixels[-top % step :: step, -left % step :: step])


def _runs(region: Region, width: int, height: int) -> Array:
    """Return the lengths of the runs of empty and full pixels in turn, down each column of the picture."""
    bordered = np.zeros((region.pixels.shape[1], region.pixels.shape[0] + 2), bool)
    bordered[:, 1:-1] = region.pixels.T
    columns, rows = np.nonzero(bordered[:, 1:] != bordered[:, :-1])
    edges, counts = np.unique((columns + region.left) * height + rows + region.top, return_counts=True)
    edges = edges[(counts == 1) & (edges < width * height)]  # a run goes on from one column's foot to the next's head
    return np.diff(np.concatenate([[0], edges, [width * height]]))


def _as_text(runs: Array) -> str:
    """Write each run's difference from the run before last, as a signed number in groups of five bits."""
    values, codes = runs.copy(), bytearray()
    values[3:] -= runs[1:-2]
    for value in values.tolist():
        while not -16 <= value < 16:
            codes.append(48 + 32 + (value & 31))
            value >>= 5
        codes.append(48 + (value & 31))
    return codes.decode()
