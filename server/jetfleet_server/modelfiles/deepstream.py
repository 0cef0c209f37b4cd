"""A version's settings from a DeepStream nvinfer file, in its INI or YAML form."""

import configparser
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.textfiles import read_text
from jetfleet_server.modelfiles.version_settings import BY_NUMBER
from jetfleet_server.modelfiles.yamlfiles import load_yaml

T = TypeVar("T")

PROPERTY, ALL_CLASSES = "property", "class-attrs-all"
OTHER_MODELS = ("tlt-encoded-model", "uff-file", "model-file", "model-engine-file")
PARSERS = {  # by a pattern in the function's name
    "efficientnms": "efficient-nms",
    "ddetr": "tao-detr",
    "yolo.*seg": "yolo-seg",
    "yolo.*pose": "yolo-pose",
    "yolo.*obb": "yolo-obb",
    "yolox": "yolox",
    "yolo": "yolo",
    "rt_?detr|dfine": "rt-detr",
    "rf_?detr": "rf-detr",
}
CLASSIFIER, SEMANTIC, INSTANCES = 1, 2, 3
GROUPING, DBSCAN, NMS, HYBRID, NO_CLUSTERING = "rectangle grouping", "DBSCAN", "NMS", "DBSCAN and then NMS", "none"
BILINEAR = 1
BOX_LIMITS = {
    "detected-min-w": "min_width",
    "detected-min-h": "min_height",
    "detected-max-w": "max_width",
    "detected-max-h": "max_height",
    "roi-top-offset": "top",
    "roi-bottom-offset": "bottom",
}

_YAML_GROUP = re.compile(r"^property\s*:", re.M)


class Imported(NamedTuple):
    settings: dict[str, Any]
    ignored: list[str]


class _Entries:
    """The keys of a section. It remembers which were asked for."""

    def __init__(self, path: Path, decided: Mapping[str, Any]) -> None:
        self.path, self.decided = path, decided
        self.unmet: list[str] = []
        self.used: set[tuple[str, str]] = set()
        text = read_text(path)
        groups = _from_yaml(text, path) if _YAML_GROUP.search(text) else _from_ini(text, path)
        self.values = {
            (group.strip().lower(), key.lower()): value.strip(" \t;,").strip("\"'\u201c\u201d").strip(" \t;,")
            for group, entries in groups.items()
            for key, value in entries.items()
        }

    def get(self, key: str, convert: Callable[[str], T], default: T, group: str = PROPERTY) -> T:
        self.used.add((group, key))
        text = self.values.get((group, key), "")
        try:
            return convert(text) if text else default
        except (ValueError, KeyError):
            raise JetfleetError(
                f"{self.path}, in [{group}]: {key} cannot be {text[:80]!r}.",
                "Write numbers with a decimal point, lists with semicolons, and choices as DeepStream numbers them.",
            ) from None

    def choice(self, key: str, *options: T) -> T:
        return self.get(key, lambda text: dict(enumerate(options))[_whole(text)], options[0])

    def file(self, key: str) -> Path | None:
        return self.get(key, lambda text: self.path.parent / text.replace("\\", "/"), None)

    def require(self, reason: str, *settings: str) -> None:
        """Refuse a key that changes answers and has no counterpart here, unless flags say what to do in its place."""
        if missing := [f"--{setting.replace('_', '-')}" for setting in settings if setting not in self.decided]:
            self.unmet.append(f"{reason} Add {' and '.join(missing)}.")


def _from_ini(text: str, path: Path) -> Mapping[str, Mapping[str, str]]:
    # As in DeepStream, a repeated key counts last, and an indented line is no continuation.
    parser = configparser.ConfigParser(
        strict=False, interpolation=None, comment_prefixes=("#", ";", "//"), inline_comment_prefixes=("#",)
    )
    try:
        parser.read_file(map(str.strip, text.split("\n")), path.name)
    except configparser.Error as error:
        problem = " ".join(str(error).split())[:300]
        raise JetfleetError(
            f"{path} cannot be read: {problem}.", "Write each line as key=value, under [property]."
        ) from None
    return parser


def _from_yaml(text: str, path: Path) -> Mapping[str, Mapping[str, str]]:
    def as_text(value: Any) -> str:
        items = value if isinstance(value, list) else [value]
        return ";".join(item if isinstance(item, str) else "{...}" for item in items[:1000])

    document = load_yaml(text, path)
    groups = document.items() if isinstance(document, dict) else ()
    return {name: {key: as_text(v) for key, v in group.items()} for name, group in groups if isinstance(group, dict)}


def read_deepstream(path: Path, decided: Mapping[str, Any]) -> Imported:
    """Read an nvinfer file.

    `decided` holds the settings that come from elsewhere, whose keys need not be understood.
    """
    entries = _Entries(path, decided)
    if not any(group == PROPERTY for group, _ in entries.values):
        raise JetfleetError(
            f"{path} has no [property] group, so it is not an nvinfer file.",
            "In an application's configuration, config-file under [primary-gie] names the right one.",
        )
    settings = _model(entries) | _build(entries) | _preprocessing(entries) | _task(entries)
    if entries.unmet:
        raise JetfleetError(
            "\n  ".join([f"{path} would give other answers here than in DeepStream:", *entries.unmet]) + "\n",
            "Those flags say what to do in its place.",
        )
    ignored = [
        key if group == PROPERTY else f"[{group}] {key}"
        for group, key in entries.values
        if (group, key) not in entries.used
    ]
    return Imported({key: value for key, value in settings.items() if value is not None}, ignored)


def _model(entries: _Entries) -> dict[str, Any]:
    model = entries.file("onnx-file")
    other = next((key for key in OTHER_MODELS if (PROPERTY, key) in entries.values), None)
    if other and not model and "model" not in entries.decided:
        raise JetfleetError(
            f"{entries.path} gives its model as {other}, not as onnx-file.",
            "Export the model to ONNX (for TAO: `tao model NETWORK export` in TAO 5), and name that file too.",
        )
    return {"model": model, "labels": entries.file("labelfile-path")}


def _build(entries: _Entries) -> dict[str, Any]:
    precision = entries.choice("network-mode", "fp32", "int8", "fp16", "fp16")
    if entries.get("layer-device-precision", str, ""):
        entries.require("layer-device-precision is not supported: the whole model gets one precision.", "precision")
    return {
        "precision": None if entries.choice("strongly-typed", False, True) else precision,
        "calibration_cache": entries.file("int8-calib-file") if precision == "int8" else None,
        "max_batch": entries.get("batch-size", _whole, None),
        "dla_core": entries.get("use-dla-core", _whole, 0) if entries.choice("enable-dla", False, True) else None,
    }


def _preprocessing(entries: _Entries) -> dict[str, Any]:
    scale, offsets = entries.get("net-scale-factor", _number, 1.0), entries.get("offsets", _numbers, [0.0])
    if entries.file("mean-file"):
        entries.require("A mean-file is not supported, only a mean for each channel.", "mean")
    elif any(offsets) and "scale" in entries.decided:
        entries.require("The offsets go with net-scale-factor, which --scale replaces.", "mean")
    if entries.choice("input-tensor-from-meta", False, True):
        reason = "With input-tensor-from-meta, nvdspreprocess prepares the picture, and its settings are not read."
        entries.require(reason, "scale", "mean", "color", "resize")
    if entries.get("scaling-filter", _whole, BILINEAR) != BILINEAR:
        entries.require("That scaling-filter is not supported: resizing is bilinear.", "resize")
    legacy_size = entries.get("uff-input-dims", _size, entries.get("input-dims", _size, None))
    letterbox = entries.choice("symmetric-padding", "letterbox-corner", "letterbox")
    return {
        "size": entries.get("infer-dims", _size, legacy_size),
        "resize": entries.choice("maintain-aspect-ratio", "stretch", letterbox),
        "pad": 0,
        "color": entries.choice("model-color-format", "rgb", "bgr", "grey"),
        "layout": entries.get("network-input-order", {"0": "nchw", "1": "nhwc"}.__getitem__, None),
        "scale": scale,
        "mean": [offset * scale for offset in offsets],
        "std": [1.0],
    }


def _task(entries: _Entries) -> dict[str, Any]:
    network = entries.get("network-type", _whole, entries.choice("is-classifier", 0, 1))
    if network == CLASSIFIER:
        return _classifier(entries)
    if network not in (0, SEMANTIC, INSTANCES) or str(entries.decided.get("task")).lower() == "raw":
        return {"task": "raw"}
    if network == SEMANTIC:
        if parser := entries.get("parse-segmentation-func-name", str, ""):
            entries.require(f"It decodes with {parser}, whose layout is unknown here.", "task")
        if entries.get("segmentation-threshold", _number, 0.0) > 0:
            entries.require("segmentation-threshold holds for each pixel, and here for a class's mean.", "threshold")
        return {"task": "semantic"}
    if network == INSTANCES:
        parser = entries.get("parse-bbox-instance-mask-func-name", str, "")
        return _detector(entries, parser or "DeepStream's own parser for masks")
    return _detector(entries, entries.get("parse-bbox-func-name", str, ""))


def _classifier(entries: _Entries) -> dict[str, Any]:
    if parser := entries.get("parse-classifier-func-name", str, ""):
        entries.require(f"It decodes with {parser}, whose layout is unknown here.", "task")
    threshold = entries.get("classifier-threshold", _number, None)
    # DeepStream's own parser holds the output itself to the threshold, with no softmax.
    activation = "none" if threshold and not parser else None
    return {"task": "classification", "threshold": threshold, "activation": activation}


def _detector(entries: _Entries, parser: str) -> dict[str, Any]:
    named = (task for pattern, task in PARSERS.items() if re.search(pattern, parser, re.I))
    task = next(named, None) if parser else "detectnet-v2"
    if task is None:
        entries.require(f"It decodes with {parser}, whose layout is unknown here.", "task")
    groups = {
        BY_NUMBER + found[1]: group
        for group, _ in entries.values
        if (found := re.fullmatch(r"class-attrs-(\d+)", group))
    }
    clustered = _clustering(entries, [ALL_CLASSES, *groups.values()]) != NO_CLUSTERING
    threshold = _threshold(entries, ALL_CLASSES, {"pre": 0.2, "post": 0.0})
    limits = _box_limits(entries, ALL_CLASSES, {})

    def cut(thresholds: Mapping[str, float]) -> float:
        return max(thresholds.values()) if clustered else thresholds["pre"]

    def shared(key: str, convert: Callable[[str], T], default: T, setting: str) -> T:
        value = entries.get(key, convert, default, ALL_CLASSES)
        if any(entries.get(key, convert, value, group) != value for group in groups.values()):
            entries.require(f"{key} differs between classes, and here all share one.", setting)
        return value

    most = shared("topk", _whole, -1, "max_per_class")
    return {
        "task": task,
        "classes": entries.get("num-detected-classes", _whole, None),
        "threshold": cut(threshold),
        "class_thresholds": {n: cut(_threshold(entries, group, threshold)) for n, group in groups.items()},
        "overlap": shared("nms-iou-threshold", _number, 0.3, "overlap") if clustered else 1.0,
        "max_per_class": most if most > 0 else None,
        "exclude_classes": entries.get("filter-out-class-ids", _class_numbers, None),
        "box_limits": limits or None,
        "class_box_limits": {
            n: own for n, group in groups.items() if (own := _box_limits(entries, group, limits)) != limits
        },
    }


def _clustering(entries: _Entries, groups: Sequence[str]) -> str:
    """Read how boxes are clustered.

    With no cluster-mode, older releases group rectangles if told how, and newer use NMS.
    """
    modes = dict(enumerate((GROUPING, DBSCAN, NMS, HYBRID, NO_CLUSTERING)))
    mode = entries.get("cluster-mode", lambda text: modes[_whole(text)], None)
    if mode is None:
        grouped = any(entries.get("group-threshold", _whole, 0, group) for group in groups)
        mode = DBSCAN if entries.choice("enable-dbscan", False, True) else GROUPING if grouped else NMS
    if mode not in (NMS, NO_CLUSTERING):
        entries.require(
            f"It merges boxes by {mode}, and here only NMS can, at an IoU threshold such as 0.45.", "overlap"
        )
    return mode


def _box_limits(entries: _Entries, group: str, inherited: Mapping[str, float]) -> dict[str, float]:
    limits = {name: entries.get(key, _number, inherited.get(name, 0), group) for key, name in BOX_LIMITS.items()}
    limits["clip"] = entries.choice("crop-objects-to-roi-boundary", False, True) and bool(
        limits["top"] or limits["bottom"]
    )
    return {name: value for name, value in limits.items() if value}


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


def _class_numbers(text: str) -> list[str]:
    return [f"{BY_NUMBER}{int(part)}" for part in re.split("[;,]", text.strip("[]"))]


def _size(text: str) -> str:
    _, height, width = _numbers(text)[:3]  # the older keys add the order
    return f"{width:g}x{height:g}"
