"""The shapes of frames, and where a frame lies in a model's input."""

from typing import Any, List, Mapping, NamedTuple, Optional, Sequence, Tuple

from jetfleet_client.vision.settings import Preprocessing

Size = Tuple[int, int]  # width, height
Spec = Tuple[str, str, Tuple[int, ...]]  # a tensor's name, type and shape

MAX_PIXELS = 64_000_000
MAX_SIDE = 65535
MAX_KERNEL_FRAME_BYTES = 40 << 20  # a larger frame is resized with NumPy, so the GPU never has to hold it
NV12 = "nv12"


class Packing(NamedTuple):
    """The bytes of one pixel: their number, and which of them are red, green and blue."""

    step: int
    red: int
    green: int
    blue: int


COLORS = {
    "bgr": Packing(3, 2, 1, 0),
    "rgb": Packing(3, 0, 1, 2),
    "bgra": Packing(4, 2, 1, 0),
    "rgba": Packing(4, 0, 1, 2),
    "grey": Packing(1, 0, 0, 0),
    NV12: Packing(1, 0, 0, 0),  # a plane of brightness, and under it half as many rows of U and V in turn
}


class BadPicture(ValueError):
    """A frame cannot be used. The message has the cause and the remedy."""


class Placement(NamedTuple):
    """Where a resized picture lies in the model's input. A cropped one starts outside it."""

    source: Size
    left: int
    top: int
    width: int
    height: int
    factor: Optional[float] = None  # by which predictions are scaled back, if not by the sides' own ratios


def place(source: Size, settings: Preprocessing) -> Placement:
    wanted, crop = (settings.width, settings.height), settings.resize == "crop"
    if settings.resize == "stretch":
        return Placement(source, 0, 0, *wanted)
    factors = [(int(side / settings.crop_share) if crop else side) / own for side, own in zip(wanted, source)]
    factor = max(factors) if crop else min(factors)
    width, height = (max(1, int(own * factor + 1e-9) if settings.truncate else round(own * factor)) for own in source)
    if settings.resize == "letterbox-corner":
        return Placement(source, 0, 0, width, height, factor if settings.truncate else None)
    spare = (wanted[0] - width, wanted[1] - height)
    left, top = (round(each / 2) if crop and settings.truncate else each // 2 for each in spare)
    return Placement(source, left, top, width, height)


def input_shape(settings: Preprocessing, batch: int) -> Tuple[int, ...]:
    channels, sides = 1 if settings.color == "grey" else 3, (settings.height, settings.width)
    return (batch, channels, *sides) if settings.layout == "nchw" else (batch, *sides, channels)


def request_shapes(settings: Preprocessing, inputs: Sequence[Mapping[str, Any]], batch: int) -> List[Spec]:
    """List the inputs of a request for one picture. Any after the first is filled by `filling`."""
    shapes = [input_shape(settings, batch)]
    for shape in (spec["shape"] for spec in inputs[1:]):
        usual = (batch, 2) if len(shape) == 2 else (batch, settings.height, settings.width)
        shapes.append(tuple(size if size > 0 else own for size, own in zip(shape, usual)))
    return [(spec["name"], spec["dtype"], shape) for spec, shape in zip(inputs, shapes)]


def filling(shape: Sequence[int], settings: Preprocessing) -> Tuple[int, ...]:
    """Return the values that are repeated through a further input.

    DETR's mask gets ones. The size to which RT-DETR and D-FINE scale their boxes is the input's own.
    """
    return (settings.width, settings.height) if len(shape) == 2 else (1,)


def input_size(shape: Sequence[int], settings: Preprocessing) -> Size:
    height, width = shape[2:] if settings.layout == "nchw" else shape[1:3]
    return width, height


def frame_shape(size: Size, color: str) -> Tuple[int, ...]:
    width, height = size
    step = _packing(color).step
    if color == NV12 and (width % 2 or height % 2):
        raise BadPicture("An NV12 frame has an even width and height, not {}x{}. Crop it.".format(width, height))
    return (height * 3 // 2 if color == NV12 else height, width) + (step,) * (step > 1)


def frame_size(shape: Sequence[int], color: str) -> Size:
    """Return the width and height of a frame of this shape, or raise BadPicture."""
    step, text = _packing(color).step, "x".join(map(str, shape)) or "one number"
    if min(shape, default=1) <= 0:
        raise BadPicture("The frame is empty ({}). Check that the camera's read succeeded.".format(text))
    channels = 1 if len(shape) == 2 else shape[2] if len(shape) == 3 else None
    if channels != step:
        wanted = "H x W" + " x {}".format(step) * (step > 1)
        raise BadPicture("A {} frame is {}, and this one is {}. {}".format(color, wanted, text, _remedy(shape)))
    if color == NV12 and (shape[0] % 3 or shape[1] % 2):
        raise BadPicture(
            "An NV12 frame has H * 3 / 2 rows of W bytes, with H and W even, and this one is {}. "
            "Give both planes in one array.".format(text)
        )
    width, height = shape[1], shape[0] * 2 // 3 if color == NV12 else shape[0]
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise BadPicture(
            "The frame is {}x{}, and the limit is {} million pixels, with {} on a side. Scale it down.".format(
                width, height, MAX_PIXELS // 10**6, MAX_SIDE
            )
        )
    return width, height


def _packing(color: str) -> Packing:
    if color not in COLORS:
        raise BadPicture("There is no colour order {!r}. Give one of {}.".format(color, ", ".join(COLORS)))
    return COLORS[color]


def _remedy(shape: Sequence[int]) -> str:
    by_channels = {1: '"grey" or "nv12"', 3: '"bgr" or "rgb"', 4: '"bgra" or "rgba"'}
    if len(shape) == 2 or (len(shape) == 3 and shape[2] in by_channels):
        return "Give color={}.".format(by_channels[shape[2] if len(shape) == 3 else 1])
    if len(shape) == 3 and shape[0] in by_channels:
        return "Put its channels last, with frame.transpose(1, 2, 0)."
    return "Give one picture, with no batch dimension."
