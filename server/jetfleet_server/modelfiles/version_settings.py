"""What an operator decides about a version, apart from its files. Values may be written as they are typed in flags."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from jetfleet_client.vision.tasks import TASKS
from jetfleet_protocol.manifest import Activation, BoxLimits, Color, Filter, Layout, Precision, Resize
from jetfleet_protocol.textfiles import Settings

MAX_SIDE = 16384
NEVER = 2.0  # the threshold of an excluded class, which no box reaches
BY_NUMBER = "id:"  # before a class's number, so that it is not taken for a label that is a number


def _lower(value: Any) -> Any:
    return value.strip().lower().replace("gray", "grey") if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return [str(item) for item in (value if isinstance(value, list | tuple) else [value])]


def _number(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    above, slash, below = value.partition("/")
    try:
        return float(above) / float(below if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise ValueError("write a number with a decimal point, or a fraction such as 1/255") from None


def _per_channel(value: Any) -> Any:
    parts = re.split(r"\s*[,;]\s*|\s+", value.strip("[](),; ")) if isinstance(value, str) else value
    parts = parts if isinstance(parts, list | tuple) else [parts]
    if len(parts) not in (1, 3):
        raise ValueError("give one number, or three with decimal points, as in 0.485,0.456,0.406")
    return list(map(_number, parts))


def _keypoints(value: Any) -> Any:
    parts = re.split(r"\s*[xX\u00d7*,]\s*", str(value).strip("[]() ")) if isinstance(value, str | int) else value
    if not (isinstance(parts, list | tuple) and len(parts) in (1, 2) and all(str(p).isdecimal() for p in parts)):
        raise ValueError("write it as COUNTx3, or as COUNTx2 for points with no score")
    return (*parts, 3)[:2]


def _size(value: Any) -> Any:
    sides = re.split(r"\s*[xX\u00d7*]\s*", str(value).strip()) if isinstance(value, str | int) else value
    if not (isinstance(sides, list | tuple) and len(sides) in (1, 2) and all(str(s).isdecimal() for s in sides)):
        raise ValueError("write it as WIDTHxHEIGHT, as in 640x480")
    return sides[0], sides[-1]


Lower = BeforeValidator(_lower)
Flags = Annotated[tuple[str, ...], BeforeValidator(_listed)]
Share = Annotated[float, BeforeValidator(_number), Field(ge=0, le=1)]
Positive = Annotated[float, BeforeValidator(_number), Field(gt=0)]
Side = Annotated[int, Field(gt=0, le=MAX_SIDE)]


class BoxSettings(BoxLimits, Settings):
    model_config = Settings.model_config


class VersionSettings(Settings):
    precision: Annotated[Precision, Lower] | None = None
    fp32_retry: bool = False
    shape: Flags = Field(default=(), max_length=256)
    max_batch: int | None = Field(default=None, ge=1, le=65536)
    dla_core: int | None = Field(default=None, ge=0, le=7)
    library_tactics: bool = False
    tolerance: Flags = Field(default=(), max_length=256)

    task: str | None = None  # with none, the model's metadata decides
    size: Annotated[tuple[Side, Side], BeforeValidator(_size)] | None = None
    resize: Annotated[Resize, Lower] | None = None
    filter: Annotated[Filter, Lower] | None = None
    truncate: bool | None = None
    crop_share: Annotated[Positive, Field(ge=0.1, le=1)] | None = None
    pad: int | None = Field(default=None, ge=0, le=255)
    color: Annotated[Color, Lower] | None = None
    layout: Annotated[Layout, Lower] | None = None
    scale: Positive | None = None
    mean: Annotated[tuple[float, ...], BeforeValidator(_per_channel)] | None = None
    std: Annotated[tuple[Positive, ...], BeforeValidator(_per_channel)] | None = None

    classes: int | None = Field(default=None, ge=1)
    keypoints: (
        Annotated[
            tuple[Annotated[int, Field(ge=1, le=1000)], Annotated[int, Field(ge=2, le=3)]], BeforeValidator(_keypoints)
        ]
        | None
    ) = None
    head: Flags = Field(default=(), max_length=256)
    activation: Annotated[Activation, Lower] | None = None
    threshold: float | None = Field(default=None, ge=0)  # over 1 turns off the classes that have none of their own
    class_thresholds: dict[str, Annotated[float, Field(ge=0)]] = Field(default_factory=dict, max_length=10_000)
    overlap: Share | None = None
    max_results: int | None = Field(default=None, ge=1, le=1000)
    max_per_class: int | None = Field(default=None, ge=1)
    exclude_classes: Flags = Field(default=(), max_length=10_000)
    box_limits: BoxSettings | None = None
    class_box_limits: dict[str, BoxSettings] = Field(default_factory=dict, max_length=10_000)

    @field_validator("task")
    @classmethod
    def _known_task(cls, text: str | None) -> str | None:
        if text is None:
            return None
        bare = re.sub(r"[-_\s]", "", text.lower())
        spellings = {
            task.replace("-", ""): task for name, row in TASKS.items() for task in (name, *row.families.split())
        }
        spellings |= {row.aliases: task for task, row in TASKS.items() if row.aliases}
        task = next((task for pattern, task in spellings.items() if re.fullmatch(pattern, bare)), None)
        if task is None:
            raise ValueError(f"choose one of {', '.join(TASKS)}")
        return task
