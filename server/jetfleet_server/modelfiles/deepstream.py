"""A version's settings from a DeepStream nvinfer file, in its INI or YAML form."""

import math
import re
from collections.abc import Callable, Mapping, Set
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.textfiles import read_text

T = TypeVar("T")

PROPERTY, ALL_CLASSES = "property", "class-attrs-all"
OTHER_MODELS = ("tlt-encoded-model", "uff-file", "model-file", "model-engine-file")
PARSERS = {"efficientnms": "efficient-nms", "yolo": "yolo"}  # by a part of the function's name
NO_CLUSTERING = 4

_GROUP = re.compile(r"\[\s*([\w-]+)\s*\]|(property|class-attrs-\w+|user-configs)\s*:")
_ENTRY = re.compile(r"([\w-]+)\s*[=:]\s*(.*)")


class Imported(NamedTuple):
    settings: dict[str, Any]
    ignored: list[str]


class _Entries:
    """Remembers which keys were asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.values: dict[tuple[str, str], tuple[str, int]] = {}
        self.used: set[tuple[str, str]] = set()
        group = ""
        for number, raw in enumerate(read_text(path).split("\n"), 1):
            line = re.sub(r"(^|\s)#.*|^\s*(;|//).*", "", raw).strip()
            if header := _GROUP.fullmatch(line):
                group = (header[1] or header[2]).lower()
            elif entry := _ENTRY.fullmatch(line):  # a repeated key counts last, as in DeepStream
                value = entry[2].strip(" \t;,").strip("\"'\u201c\u201d").strip(" \t;,")
                self.values[group, entry[1].lower()] = (value, number)
            elif line and line != "---":
                raise JetfleetError(f"{path}, line {number}: {line[:80]!r} cannot be read.", "Write it as key=value.")

    def get(self, key: str, convert: Callable[[str], T], default: T, group: str = PROPERTY) -> T:
        self.used.add((group, key))
        text, number = self.values.get((group, key), ("", 0))
        try:
            return convert(text) if text else default
        except (ValueError, KeyError):
            raise JetfleetError(
                f"{self.path}, line {number}: {key} cannot be {text[:80]!r}.",
                "Write numbers with a decimal point, lists with semicolons, and choices as DeepStream numbers them.",
            ) from None

    def choice(self, key: str, *options: T) -> T:
        return self.get(key, lambda text: dict(enumerate(options))[_whole(text)], options[0])

    def file(self, key: str) -> Path | None:
        return self.get(key, lambda text: self.path.parent / text.replace("\\", "/"), None)


def read_deepstream(path: Path, decided: Set[str]) -> Imported:
    """`decided` names the settings that come from elsewhere, for which this file need not be understood."""
    entries = _Entries(path)
    if not any(group == PROPERTY for group, _ in entries.values):
        raise JetfleetError(
            f"{path} has no [property] group, so it is not an nvinfer file.",
            "In an application's configuration, config-file under [primary-gie] names the right one.",
        )
    settings = _model(entries, decided) | _build(entries) | _preprocessing(entries, decided) | _task(entries, decided)
    ignored = [
        key if group == PROPERTY else f"[{group}] {key}"
        for group, key in entries.values
        if (group, key) not in entries.used
    ]
    return Imported({key: value for key, value in settings.items() if value is not None}, ignored)


def _model(entries: _Entries, decided: Set[str]) -> dict[str, Any]:
    model = entries.file("onnx-file")
    other = next((key for key in OTHER_MODELS if (PROPERTY, key) in entries.values), None)
    if other and not model and "model" not in decided:
        raise JetfleetError(
            f"{entries.path} gives its model as {other}, not as onnx-file.",
            "Export the model to ONNX (for TAO: `tao model NETWORK export` in TAO 5), and name that file too.",
        )
    return {"model": model, "labels": entries.file("labelfile-path")}


def _build(entries: _Entries) -> dict[str, Any]:
    precision = entries.choice("network-mode", "fp32", "int8", "fp16", "fp16")
    return {
        "precision": precision,
        "calibration_cache": entries.file("int8-calib-file") if precision == "int8" else None,
        "max_batch": entries.get("batch-size", _whole, None),
        "dla_core": entries.get("use-dla-core", _whole, 0) if entries.choice("enable-dla", False, True) else None,
    }


def _preprocessing(entries: _Entries, decided: Set[str]) -> dict[str, Any]:
    if "mean" not in decided and entries.file("mean-file"):
        raise JetfleetError(
            f"{entries.path} has a mean-file, and only a mean for each channel is supported.",
            "Give its averages as offsets, or as --mean.",
        )
    scale = entries.get("net-scale-factor", _number, 1.0)
    letterbox = entries.choice("symmetric-padding", "letterbox-corner", "letterbox")
    return {
        "size": entries.get("infer-dims", _size, None),
        "resize": entries.choice("maintain-aspect-ratio", "stretch", letterbox),
        "pad": 0,
        "color": entries.choice("model-color-format", "rgb", "bgr", "grey"),
        "layout": entries.get("network-input-order", {"0": "nchw", "1": "nhwc"}.__getitem__, None),
        "scale": scale,
        "mean": [offset * scale for offset in entries.get("offsets", _numbers, [0.0])],
        "std": [1.0],
    }


def _task(entries: _Entries, decided: Set[str]) -> dict[str, Any]:
    network = entries.get("network-type", _whole, entries.choice("is-classifier", 0, 1))
    if network == 1:
        return {"task": "classification", "threshold": entries.get("classifier-threshold", _number, None)}
    if network:
        return {"task": "raw"}
    parser = entries.get("parse-bbox-func-name", str, "")
    task = next((task for part, task in PARSERS.items() if part in parser.lower()), None) if parser else "detectnet-v2"
    if task is None and "task" not in decided:
        raise JetfleetError(
            f"{entries.path} decodes with {parser}, whose layout is unknown here.", "Say what it is with --task."
        )
    threshold = _threshold(entries, ALL_CLASSES, {"pre": 0.2, "post": 0.0})
    per_class = {found[1] for group, _ in entries.values if (found := re.fullmatch(r"class-attrs-(\d+)", group))}
    overlap = entries.get("nms-iou-threshold", _number, 0.3, ALL_CLASSES)
    most = entries.get("topk", _whole, -1, ALL_CLASSES)
    return {
        "task": task,
        "classes": entries.get("num-detected-classes", _whole, None),
        "threshold": max(threshold.values()),
        "class_thresholds": {n: max(_threshold(entries, f"class-attrs-{n}", threshold).values()) for n in per_class},
        "overlap": 1.0 if entries.get("cluster-mode", _whole, 0) == NO_CLUSTERING else overlap,
        "max_per_class": most if most > 0 else None,
    }


def _threshold(entries: _Entries, group: str, inherited: Mapping[str, float]) -> dict[str, float]:
    before = entries.get("threshold", _number, inherited["pre"], group)  # its name up to DeepStream 4
    return {
        "pre": entries.get("pre-cluster-threshold", _number, before, group),
        "post": entries.get("post-cluster-threshold", _number, inherited["post"], group),
    }


def _number(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


def _whole(text: str) -> int:
    return int({"true": "1", "false": "0"}.get(text.lower(), text))


def _numbers(text: str) -> list[float]:
    return [_number(part) for part in text.strip("[]").split(";" if ";" in text or text.count(",") != 2 else ",")]


def _size(text: str) -> str:
    _, height, width = _numbers(text)
    return f"{width:g}x{height:g}"
