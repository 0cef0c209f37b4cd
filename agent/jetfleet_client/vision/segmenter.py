"""Decode semantic segmentation, into one prediction with a mask for each class that is seen."""

from functools import partial
from typing import Iterator, List, Optional, Sequence, Tuple

import numpy as np

from jetfleet_client.vision.boxes import to_source
from jetfleet_client.vision.decoder import (
    Decoder,
    Fit,
    Found,
    Item,
    OutputMismatch,
    Share,
    Tolerance,
    activated,
    by_first_axis,
)
from jetfleet_client.vision.geometry import Placement, Size
from jetfleet_client.vision.masks import Masks, Region, enlarged
from jetfleet_client.vision.settings import Array, Arrays, Task

LIKELY_STRIDE, MAX_STRIDE = 8, 16  # a coarser grid is a map of features
MAX_CLASS_NUMBER = 65535


class Segmenter(Decoder):
    comparator = "pixels"

    def split(self, task: Task, outputs: Arrays) -> Iterator[Arrays]:
        return by_first_axis(dict(list(outputs.items())[:1]))

    def recognise(self, task: Task, answers: Sequence[Arrays]) -> Fit:
        grids, name = [_grid(item) for answer in answers for item in self.items(task, answer)], next(iter(answers[0]))
        likely = grids[0].shape[1] * LIKELY_STRIDE >= (task.preprocessing.height if task.preprocessing else 0)
        if grids[0].dtype.kind != "f":
            return Fit([name], None, 1 + max(int(grid.max()) for grid in grids), likely)
        values = np.concatenate([grid.reshape(len(grid), -1).T[:: 1 + grid[0].size // 4096] for grid in grids])
        return Fit([name], len(grids[0]), 0, likely, {name: values})

    def decode(self, task: Task, item: Item) -> Found:
        grid, at, decoding = _grid(item), item.at, task.decoding
        (width, height), rows, columns = item.size, grid.shape[1], grid.shape[2]
        seen = grid[
            :,
            max(0, at.top * rows // height) : -(-(at.top + at.height) * rows // height),
            max(0, at.left * columns // width) : -(-(at.left + at.width) * columns // width),
        ]
        best, scores = _best(task, seen)
        counts = np.bincount(best.ravel() + 1)[1:]
        present = np.flatnonzero(counts)
        means = np.bincount(best.ravel() + 1, scores.ravel())[1:][present] / counts[present]
        order = np.argsort(-means, kind="mergesort")
        order = order[means[order] >= [decoding.threshold_for(index) for index in present[order].tolist()]]
        order = order[: decoding.max_results]
        rivals = grid[present] if len(grid) > 1 else grid.copy()  # a copy, since the outputs' memory is used again
        make = partial(_regions, rivals, present, present[order], None if len(grid) > 1 else _half(task), at, item.size)
        return Found(means[order].astype(np.float32), present[order], masks=Masks(at.source, make))

    def differences(self, task: Task, reference: Item, answer: Item, tolerance: Tolerance) -> Share:
        """Count the pixels of another class than the reference's, unless it rates the two nearly alike."""
        grids = _grid(reference), _grid(answer)
        if grids[0].shape != grids[1].shape:
            raise OutputMismatch("a grid of the reference's size")
        (wanted, sureness), got = _best(task, grids[0]), _best(task, grids[1])[0]
        rival = 0
        if len(grids[0]) > 1:
            rows, columns = np.indices(got.shape)
            rival = activated(grids[0].transpose(1, 2, 0), task.decoding.activation)[rows, columns, got]
        elif grids[0].dtype.kind == "f":
            rival = 1 - sureness
        return Share(int(((wanted != got) & (np.abs(sureness - rival) > tolerance.margin)).sum()), got.size)


def _grid(item: Item) -> Array:
    """Return the first output as channels by rows by columns. Whole numbers are the classes themselves."""
    output, (width, height) = next(iter(item.outputs.values())), item.size
    for grid in [output[None]] if output.ndim == 2 else [output, output.transpose(2, 0, 1)] if output.ndim == 3 else ():
        rows, columns = grid.shape[1:]
        covers = 0 < height <= rows * MAX_STRIDE and abs(rows * width - columns * height) <= max(width, height)
        if covers and grid.size and grid.dtype.kind == "f":
            return np.asarray(grid, np.float32)
        if covers and len(grid) == 1 and 0 <= grid.min() <= grid.max() <= MAX_CLASS_NUMBER:
            return grid
    raise OutputMismatch(
        "N x classes x H x W or N x H x W x classes, or class numbers as N x H x W, in the input's proportions"
    )


def _half(task: Task) -> float:
    """Return the value of a single channel at which a pixel is as likely in the mask as not."""
    return 0 if task.decoding.activation == "sigmoid" else 0.5


def _best(task: Task, grid: Array) -> Tuple[Array, Array]:
    """Return each cell's class, or -1 outside a single channel's mask, and its score."""
    if grid.dtype.kind != "f":
        return grid[0].astype(np.intp), np.ones(grid.shape[1:])
    if len(grid) == 1:
        return (grid[0] > _half(task)) - 1, activated(grid[0], task.decoding.activation)
    top = grid.max(axis=0)
    scores = (
        1 / np.exp(grid - top).sum(axis=0)
        if task.decoding.activation == "softmax"
        else activated(top, task.decoding.activation)
    )
    return grid.argmax(axis=0), scores


def _regions(
    grid: Array, present: Array, wanted: Array, half: Optional[float], at: Placement, size: Size
) -> List[Region]:
    """`grid` holds the channels of the classes that are `present`, or else the model's one channel."""
    box = np.clip(np.rint(to_source(np.array([0, 0, *size]), at)), 0, at.source * 2).astype(int).tolist()
    if grid.dtype.kind != "f":
        best = enlarged(grid[0], at, size, box, blend=False)
    elif half is not None:
        best = (enlarged(grid[0], at, size, box) > half) - 1
    else:
        best, top = np.zeros((box[3] - box[1], box[2] - box[0]), np.uint16), -np.inf
        for index, channel in zip(present, grid):
            values = enlarged(channel, at, size, box)
            best[values > top], top = index, np.maximum(top, values)
    return [Region(box[0], box[1], best == index) for index in wanted]
