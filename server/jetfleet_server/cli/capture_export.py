"""Write captures as a data set, with each label marked as a model's prediction."""

import io
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jetfleet_client.vision.masks import Masks, Region, decoded
from jetfleet_protocol.captures import Mask, Prediction
from jetfleet_protocol.images import upright_size
from jetfleet_server.schemas.captures import CaptureView

NOTICE = "These labels are a model's own predictions. No person has checked them."
LEAST_SEEN = 0.5  # the score from which a keypoint counts as labelled


def write_dataset(
    folder: Path,
    format: str,
    captures: Sequence[CaptureView],
    labels: Sequence[str],
    fetch: Callable[[CaptureView], bytes],
) -> None:
    """Classes keep the numbers that the model's latest version has for them."""
    names = list(labels) + sorted({p.label for each in captures for p in each.predictions} - set(labels))
    numbers, sizes = {name: number for number, name in reversed(list(enumerate(names)))}, {}
    for each in captures:
        jpeg = fetch(each)
        folder.mkdir(0o700, parents=True, exist_ok=True)
        sizes[each.id] = upright_size(
            io.BytesIO(jpeg), f"Capture {each.id}", f"Run `jetfleet captures delete {each.id}`."
        )
        _write(folder / _file_name(each), jpeg)
    if format == "coco":
        _write(folder / "annotations.json", json.dumps(_coco(captures, names, numbers, sizes), indent=1).encode())
        return
    for each in captures:
        lines = (
            f"{numbers[p.label]} {' '.join(f'{v:.6g}' for v in _yolo_values(p, each))}\n" for p in _labels_of(each)
        )
        _write(folder / "labels" / f"{Path(_file_name(each)).stem}.txt", "".join(lines).encode())
    points = next((len(p.keypoints) for each in captures for p in each.predictions if p.keypoints), None)
    settings: dict[str, object] = {
        "labelled_by": sorted(set(map(_source, captures))),
        "train": "images",
        "val": "images",
        "names": names,
    }
    settings |= {"kpt_shape": [points, 3]} if points else {}
    lines = (f"{key}: {json.dumps(value, ensure_ascii=False)}\n" for key, value in settings.items())
    _write(folder / "data.yaml", f"# {NOTICE}\n{''.join(lines)}".encode())


def _coco(
    captures: Sequence[CaptureView], names: Sequence[str], numbers: dict[str, int], sizes: dict[int, tuple[int, int]]
) -> dict[str, Any]:
    images, annotations = [], list[dict[str, Any]]()
    for each in captures:
        (width, height), origin = sizes[each.id], {"device": each.device, "date_captured": each.time.isoformat()}
        images.append(
            {"id": each.id, "file_name": _file_name(each), "width": width, "height": height, "reason": each.reason}
            | origin
        )
        for prediction in _labels_of(each):
            ids = {"id": len(annotations) + 1, "image_id": each.id, "category_id": numbers[prediction.label] + 1}
            own = {"score": prediction.score, "labelled_by": _source(each), "iscrowd": 0}
            annotations.append(ids | _coco_shapes(prediction, each, (width, height)) | own)
    categories = [{"id": number, "name": name} for number, name in enumerate(names, 1)]
    return {"info": {"description": NOTICE}, "images": images, "annotations": annotations, "categories": categories}


def _coco_shapes(prediction: Prediction, capture: CaptureView, size: tuple[int, int]) -> dict[str, Any]:
    scale = np.divide(size, (capture.width, capture.height))
    low, high = _box(prediction, capture) * scale
    shapes = {"bbox": np.round([*low, *(high - low)], 1).tolist(), "area": round(float((high - low).prod()), 1)}
    if prediction.corners:
        shapes["segmentation"] = [(scale * np.array(prediction.corners)).round(1).ravel().tolist()]
    if prediction.mask:
        shapes["segmentation"] = _resized(prediction.mask, size)
    if prediction.keypoints:
        points = _keypoints(prediction, scale).round(1)
        shapes |= {"keypoints": points.ravel().tolist(), "num_keypoints": int(np.count_nonzero(points[:, 2]))}
    return shapes


def _yolo_values(prediction: Prediction, capture: CaptureView) -> list[float]:
    scale = 1 / np.array([capture.width, capture.height])
    if prediction.corners:
        return list((prediction.corners * scale).clip(0, 1).ravel())
    low, high = _box(prediction, capture) * scale
    return [*(low + high) / 2, *(high - low), *(_keypoints(prediction, scale).ravel() if prediction.keypoints else ())]


def _labels_of(capture: CaptureView) -> Sequence[Prediction]:
    """Of a classifier's best classes, only the first of each output is its answer."""
    if any(prediction.box or prediction.mask for prediction in capture.predictions):
        return capture.predictions
    return list({prediction.output: prediction for prediction in reversed(capture.predictions)}.values())


def _box(prediction: Prediction, capture: CaptureView) -> Any:
    return np.reshape(prediction.box or (0, 0, capture.width, capture.height), (2, 2))


def _keypoints(prediction: Prediction, scale: Any) -> Any:
    points = np.array(prediction.keypoints)
    return np.where(points[:, 2:] >= LEAST_SEEN, np.column_stack([points[:, :2] * scale, np.full(len(points), 2)]), 0)


def _resized(mask: Mask, size: tuple[int, int]) -> dict[str, Any]:
    pixels = np.asarray(Image.fromarray(decoded(mask.model_dump())).resize(size, Image.Resampling.NEAREST))
    return Masks(size, lambda: [Region(0, 0, pixels)]).encoded()[0]


def _file_name(capture: CaptureView) -> str:
    return f"images/{capture.device}-{capture.id}.jpg"


def _source(capture: CaptureView) -> str:
    return f"{capture.model}:{capture.version}"


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
