"""Predictions and labels in one form, and how alike two of them are, by COCO's definitions."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from jetfleet_client.vision.decoder import Found
from jetfleet_client.vision.geometry import Size
from jetfleet_client.vision.masks import Region
from jetfleet_protocol.tensors import Array
from jetfleet_protocol.testsets import Annotation

BOXES, MASKS, KEYPOINTS, ORIENTED = "boxes", "masks", "keypoints", "oriented boxes"
# How far COCO's annotators differ on each of a person's keypoints, as a share of the person's size.
COCO_SIGMAS = np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1000
BODY_SHARE = 0.53  # of its box, which stands for an object's area where there is no mask
FINER = 5  # COCO traces a polygon on a grid that is so much finer than the pixels


class Shape(NamedTuple):
    """One prediction or label. It has only the details that were asked for."""

    box: Array
    region: Region | None = None
    keypoints: Array | None = None
    corners: Array | None = None
    area: float = 0
    crowd: bool = False


def kinds_in(found: Found) -> list[str]:
    """List the kinds of shape that a detector gives."""
    details = {MASKS: found.masks, KEYPOINTS: found.keypoints, ORIENTED: found.corners}
    return [BOXES, *(kind for kind, values in details.items() if values is not None)]


def kinds_of(annotation: Annotation) -> set[str]:
    """Say by which kinds of shape a label can be matched. A crowd is never counted, so it needs no details."""
    has = {
        BOXES: True,
        MASKS: annotation.polygons or annotation.runs,
        KEYPOINTS: annotation.keypoints or annotation.crowd,
        ORIENTED: [len(polygon) for polygon in annotation.polygons] == [4],
    }
    return {kind for kind, given in has.items() if given and annotation.box}


def predicted(found: Found, kind: str) -> list[Shape]:
    assert found.boxes is not None
    shapes = [Shape(box, area=BODY_SHARE * _area(box)) for box in found.boxes.astype(np.float64)]
    if kind == MASKS and found.masks:
        return [shape._replace(region=own) for shape, own in zip(shapes, found.masks.regions, strict=True)]
    if kind == KEYPOINTS and found.keypoints is not None:
        return [shape._replace(keypoints=own) for shape, own in zip(shapes, found.keypoints, strict=True)]
    if kind == ORIENTED and found.corners is not None:
        return [shape._replace(corners=own) for shape, own in zip(shapes, found.corners, strict=True)]
    return shapes


def labelled(annotation: Annotation, kind: str, size: Size) -> Shape:
    box = np.array(annotation.box)
    return Shape(
        box,
        region=region_of(annotation, size) if kind == MASKS else None,
        keypoints=np.array(annotation.keypoints).reshape(-1, 3) if kind == KEYPOINTS else None,
        corners=np.array(annotation.polygons[0]) if kind == ORIENTED else None,
        area=annotation.area or BODY_SHARE * _area(box),
        crowd=annotation.crowd,
    )


def likeness(shapes: Sequence[Shape], truths: Sequence[Shape]) -> Array:
    """Return the IoU, or for keypoints the OKS, of each shape with each truth. A crowd need only cover a shape."""
    result = np.zeros((len(shapes), len(truths)))
    boxes = np.array([shape.box for shape in shapes]).reshape(-1, 4)
    for column, truth in enumerate(truths if shapes else ()):
        if truth.keypoints is not None:
            result[:, column] = _keypoint_likeness(np.array([shape.keypoints for shape in shapes]), truth)
            continue
        sides = np.minimum(boxes[:, 2:], truth.box[2:]) - np.maximum(boxes[:, :2], truth.box[:2])
        shared, own, other = sides.clip(0).prod(axis=1), _area(boxes.T), _area(truth.box)
        if truth.region is not None:
            regions = [shape.region for shape in shapes if shape.region]
            shared = np.array([_shared_pixels(region, truth.region) for region in regions])
            own, other = np.array([np.count_nonzero(r.pixels) for r in regions]), np.count_nonzero(truth.region.pixels)
        elif truth.corners is not None:
            outlines = [shape.corners for shape in shapes if shape.corners is not None]
            shared = np.array(
                [near and _shared_area(o, truth.corners) for o, near in zip(outlines, shared, strict=True)]
            )
            own, other = np.abs([_signed_area(outline) for outline in outlines]), abs(_signed_area(truth.corners))
        result[:, column] = shared / np.maximum(own if truth.crowd else own + other - shared, 1e-12)
    return result


def region_of(annotation: Annotation, size: Size) -> Region:
    width, height = size
    if annotation.runs:
        full = np.arange(len(annotation.runs)) % 2 == 1
        return Region(0, 0, full.repeat(annotation.runs).reshape(width, height).T)
    crossings = [_crossings(np.array(polygon), size) for polygon in annotation.polygons]
    if not (every := np.concatenate(crossings)).size:
        return Region(0, 0, np.zeros((0, 0), bool))
    (left, top), (right, bottom) = every.min(axis=0).tolist(), every.max(axis=0).tolist()
    pixels = np.zeros((bottom - top, right - left + 1), bool)
    for own in crossings:
        flips = np.zeros((bottom - top + 1, right - left + 1), bool)
        np.logical_xor.at(flips, (own[:, 1] - top, own[:, 0] - left), True)
        pixels |= np.logical_xor.accumulate(flips)[:-1]
    return Region(left, top, pixels)


def paint(picture: Array, region: Region, value: int) -> None:
    left, top, pixels = region
    picture[top : top + pixels.shape[0], left : left + pixels.shape[1]][pixels] = value


def _crossings(polygon: Array, size: Size) -> Array:
    """Return the column and row at which the outline crosses the middle of each column, rounded as COCO does."""
    corners, found = (polygon * FINER + 0.5).astype(int), []
    for start, end in pairwise([*corners, corners[0]]):
        along = int(abs(end[1] - start[1]) > abs(end[0] - start[0]))
        start, end = (start, end) if start[along] <= end[along] else (end, start)
        steps = np.arange((length := end[along] - start[along]) + 1)
        x, y = (start[:, None] + (end - start)[:, None] / max(length, 1) * steps + 0.5).astype(int)
        before, higher = np.minimum(x[1:], x[:-1]), np.minimum(y[1:], y[:-1])
        crosses = (x[1:] != x[:-1]) & (before % FINER == FINER // 2) & (before >= 0) & (before < size[0] * FINER)
        rows = np.ceil(((higher[crosses] + 0.5) / FINER - 0.5).clip(0, size[1])).astype(int)
        found.append(np.stack([before[crosses] // FINER, rows], axis=1))
    return np.concatenate(found)


def _area(box: Array) -> Any:
    return (box[2] - box[0]) * (box[3] - box[1])


def _shared_pixels(one: Region, other: Region) -> int:
    left, top = max(one.left, other.left), max(one.top, other.top)
    first, second = (region.pixels[top - region.top :, left - region.left :] for region in (one, other))
    rows, columns = np.minimum(first.shape, second.shape)
    return int(np.count_nonzero(first[:rows, :columns] & second[:rows, :columns]))


def _signed_area(outline: Array) -> float:
    x, y = outline.astype(np.float64).T
    return float(x @ np.roll(y, -1) - y @ np.roll(x, -1)) / 2


def _shared_area(convex: Array, outline: Array) -> float:
    """Cut the outline along each side of the convex one, and measure what is left."""
    inward = np.sign(_signed_area(convex))
    for start, end in pairwise([*convex, convex[0]]):
        depths = inward * (outline - start) @ np.array([start[1] - end[1], end[0] - start[0]])
        kept = []
        for (point, depth), (following, its_depth) in pairwise(
            zip([*outline, outline[0]], [*depths, depths[0]], strict=True)
        ):
            kept += [point] * bool(depth >= 0)
            if depth * its_depth < 0:
                kept.append(point + (following - point) * depth / (depth - its_depth))
        if not kept:
            return 0
        outline = np.array(kept)
    return abs(_signed_area(outline)) if inward else 0


def _keypoint_likeness(points: Array, truth: Shape) -> Array:
    assert truth.keypoints is not None
    count = points.shape[1]
    sigmas = COCO_SIGMAS if count == len(COCO_SIGMAS) else np.full(count, 1 / count)
    if len(truth.keypoints) not in (0, count):
        return np.zeros(len(points))
    if (counted := truth.keypoints[:, 2] > 0).any():
        apart = points[..., :2] - truth.keypoints[:, :2]
    else:  # a prediction near an object with no labelled keypoints is excused
        low, high = truth.box[:2], truth.box[2:]
        apart = points[..., :2] - points[..., :2].clip(2 * low - high, 2 * high - low)
        counted = np.ones(count, bool)
    near: Array = np.exp(-(apart**2).sum(axis=2) / (8 * sigmas**2 * (truth.area + 1e-12)))[:, counted].mean(axis=1)
    return near
