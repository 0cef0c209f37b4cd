"""What an exporter says about its model: Ultralytics in the ONNX file, and Hugging Face in files beside it."""

import ast
import json
import re
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.textfiles import describe, read_text
from jetfleet_server.modelfiles.labels import MAX_LABELS, MAX_LITERAL_CHARS, labels_in_literal
from jetfleet_server.modelfiles.protobuf import BYTES, Malformed, fields, mapped
from jetfleet_server.modelfiles.version_settings import VersionSettings

METADATA_PROPS = 14  # the field of ONNX's ModelProto
BILINEAR = 2
UNIT = {"scale": 1 / 255, "mean": (0,), "std": (1,)}
ULTRALYTICS: dict[str | None, tuple[tuple[str, ...], dict[str, Any]]] = {
    None: (("yolov5", "yolov5-seg"), {}),  # YOLOv5's own exporter writes only the names and the stride
    "detect": (("yolov8", "yolo-e2e", "rt-detr-ultralytics"), {}),
    "segment": (("yolo-seg", "yolo-seg-e2e"), {}),
    "pose": (("yolo-pose", "yolo-pose-e2e"), {}),
    "obb": (("yolo-obb", "yolo-obb-e2e"), {}),
    "classify": (("classification",), UNIT | {"truncate": True}),
    "semantic": (("semantic",), UNIT | {"resize": "letterbox", "filter": "opencv", "pad": 114}),
}
HUGGING_FACE = {  # by a pattern in the architecture's name
    "ForImageClassification": "classification",
    "ForSemanticSegmentation": "semantic",
    "^(Detr|Yolos|TableTransformer)ForObjectDetection": "detr",
    "^RfDetrForObjectDetection": "rf-detr",
    "^(RTDetr(V2)?|DFine|(Lw|Deformable|Conditional|Dab)Detr)ForObjectDetection": "rt-detr",
}


class Metadata(Value):
    source: str = Field(max_length=200)
    kinds: tuple[str, ...] = Field(default=(), max_length=16)  # the tasks that it can be, likeliest first
    settings: VersionSettings = VersionSettings()
    labels: tuple[str, ...] = Field(default=(), max_length=MAX_LABELS)
    warnings: tuple[str, ...] = Field(default=(), max_length=16)


def in_onnx(model: Path) -> Metadata | None:
    entries, source = _entries(model), "the model's metadata"
    if "names" not in entries and entries.get("author") != "Ultralytics":
        return None
    labels, task = tuple(labels_in_literal(entries.get("names", ""))), entries.get("task")
    if task not in ULTRALYTICS or not (task or "stride" in entries):
        warnings = (f"The model's metadata names the task {task[:40]!r}, which is not decoded.",) if task else ()
        return Metadata(source=source, labels=labels, warnings=warnings)
    kinds, usual = ULTRALYTICS[task]
    if entries.get("end2end") == "True":
        kinds = tuple(sorted(kinds, key=lambda kind: not kind.endswith("e2e")))
    try:
        size, keypoints = (ast.literal_eval(entries.get(key, "None")) for key in ("imgsz", "kpt_shape"))
        stated = {"size": size[::-1] if isinstance(size, list | tuple) else size, "keypoints": keypoints}
        settings = VersionSettings(**usual, **{key: value for key, value in stated.items() if value})
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        return Metadata(source=source, labels=labels, warnings=("The model's imgsz or kpt_shape cannot be read.",))
    return Metadata(source=source, kinds=kinds, settings=settings, labels=labels)


def beside(model: Path) -> Metadata | None:
    """Read Hugging Face's two files. Its hub keeps ONNX files in a folder named onnx, one below them."""
    folders = [model.parent, *[model.absolute().parent.parent] * (model.absolute().parent.name == "onnx")]
    names = ("config.json", "preprocessor_config.json")
    folder = next((each for each in folders if all((each / name).is_file() for name in names)), None)
    if folder is None:
        return None
    config, processor = (read_text(folder / name) for name in names)
    try:
        return _from_hugging_face(json.loads(config), json.loads(processor), tuple(labels_in_literal(config)))
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError, ArithmeticError) as error:
        problem = describe(error) if isinstance(error, ValidationError) else str(error)
        raise JetfleetError(
            f"The {' or '.join(names)} in {folder} cannot be read as Hugging Face's: {problem}.",
            "Correct it, or move the model to a folder of its own.",
        ) from None


def _entries(model: Path) -> dict[str, str]:
    entries = {}
    with mapped(model) as content:
        try:
            for entry in (f for f in fields(content, 0, len(content)) if (f.number, f.kind) == (METADATA_PROPS, BYTES)):
                texts = {
                    f.number: content[f.start : min(f.end, f.start + MAX_LITERAL_CHARS)]
                    for f in fields(content, entry.start, entry.end)
                }
                entries[texts.get(1, b"").decode(errors="replace")] = texts.get(2, b"").decode(errors="replace")
        except Malformed:  # the push says what is wrong with the file
            return {}
    return entries


def _from_hugging_face(config: dict[str, Any], processor: dict[str, Any], labels: tuple[str, ...]) -> Metadata:
    source, architecture = "config.json and preprocessor_config.json", str((config.get("architectures") or [""])[0])
    kind = next((kind for pattern, kind in HUGGING_FACE.items() if re.search(pattern, architecture)), None)
    if kind is None:
        warning = f"config.json names the architecture {architecture[:60]!r}, which is not decoded."
        return Metadata(source=source, labels=labels, warnings=(warning,))
    settings, warnings = _geometry(processor, kind), []
    if processor.get("resample", BILINEAR) != BILINEAR:
        warnings.append(
            "preprocessor_config.json asks for a resize other than bilinear, so scores will differ a little."
        )
    if settings.pop("keeps_proportions", False):
        warnings.append(
            "Hugging Face keeps each picture's proportions for this model. Here it is stretched to one size."
        )
    normalised = processor.get("do_normalize", True)
    settings |= {
        "scale": processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1,
        "mean": processor["image_mean"] if normalised and "image_mean" in processor else (0,),
        "std": processor["image_std"] if normalised and "image_std" in processor else (1,),
        "color": "bgr" if processor.get("do_flip_channel_order") else None,
        "activation": "sigmoid" if config.get("problem_type") == "multi_label_classification" else None,
    }
    given = VersionSettings(**{key: value for key, value in settings.items() if value is not None})
    return Metadata(source=source, kinds=(kind,), settings=given, labels=labels, warnings=tuple(warnings))


def _geometry(processor: dict[str, Any], kind: str) -> dict[str, Any]:
    def sides(size: Any) -> tuple[int, int]:
        if isinstance(size, int):
            return size, size
        return (size["width"], size["height"]) if size.get("width") else (size["shortest_edge"],) * 2

    size = processor.get("size")
    if not size:
        return {}
    by_shorter_side, share = isinstance(size, dict) and not size.get("width"), processor.get("crop_pct")
    cropped = {"resize": "crop", "truncate": True}
    if share:  # ConvNeXt's processor, which ResNets use too, crops only below 384
        return {"size": sides(size)} | (
            cropped | {"crop_share": share} if sides(size)[0] < 384 else {"resize": "stretch"}
        )
    if processor.get("do_center_crop") and (crop := processor.get("crop_size")):
        return cropped | {"size": sides(crop), "crop_share": min(1, min(sides(crop)) / min(sides(size)))}
    keeps_proportions = by_shorter_side or (kind == "detr" and isinstance(size, int))
    return {"size": sides(size), "resize": "stretch", "keeps_proportions": keeps_proportions}
