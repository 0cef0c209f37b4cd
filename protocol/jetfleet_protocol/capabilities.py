"""What an agent must be able to do to honour a version. An agent that ignored a setting would answer wrongly."""

from collections.abc import Iterator, Mapping, Set
from typing import NamedTuple

from pydantic import BaseModel

from jetfleet_client.vision.tasks import TASKS
from jetfleet_protocol.manifest import Manifest


class Capability(NamedTuple):
    text: str
    # A manifest needs it if it sets one of these: CLASS.FIELD to anything but its default, or CLASS.FIELD=VALUE.
    settings: frozenset[str]


TOGETHER, ZONES, THRESHOLDS = "together", "zones", "thresholds"
FIRST_TASKS = "raw classification yolov5 yolov8 yolo-e2e yolo-deepstream efficient-nms detectnet-v2 detr"

# Every field and value that a manifest has gained since protocol 1 was released belongs to one. A test holds to that.
CAPABILITIES = {
    TOGETHER: Capability("a switch together with other models", frozenset()),  # no manifest needs these three
    ZONES: Capability("a window in a named time zone", frozenset()),
    THRESHOLDS: Capability("thresholds from `model set`", frozenset()),
    "box_limits": Capability("limits on boxes", frozenset({"Decoding.box_limits", "Decoding.class_box_limits"})),
    "opencv_filter": Capability("OpenCV's resize filter", frozenset({"Preprocessing.filter"})),
    "exact_sizes": Capability(
        "its framework's own resized sizes", frozenset({"Preprocessing.truncate", "Preprocessing.crop_share"})
    ),
    "heads": Capability("several outputs of a classifier", frozenset({"Decoding.heads"})),
    "keypoints": Capability("keypoints", frozenset({"Decoding.keypoints"})),
    "pixels": Capability("a comparison of pixels", frozenset({"Comparator.kind=pixels"})),
    **{
        f"task:{kind}": Capability(f"the task {kind}", frozenset({f"Task.kind={kind}"}))
        for kind in TASKS
        if kind not in FIRST_TASKS.split()
    },
}


def needs_of(manifest: Manifest) -> set[str]:
    used = set(_settings(manifest))
    return {name for name, capability in CAPABILITIES.items() if capability.settings & used}


def described(names: Set[str]) -> str:
    return " and ".join(CAPABILITIES[name].text for name in sorted(names))


def _settings(value: object) -> Iterator[str]:
    if isinstance(value, BaseModel):
        for name, field in type(value).model_fields.items():
            if (inner := getattr(value, name)) != field.get_default(call_default_factory=True):
                yield (setting := f"{type(value).__name__}.{name}")
                yield from [f"{setting}={inner}"] if isinstance(inner, str) else _settings(inner)
    elif isinstance(value, tuple | Mapping):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _settings(inner)
