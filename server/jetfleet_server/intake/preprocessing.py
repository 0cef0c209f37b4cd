"""Complete a task's preprocessing from the model's inputs, and refuse settings that they cannot fit."""

from collections.abc import Callable, Sequence
from typing import cast

from jetfleet_client.vision.tasks import (
    CLASSIFICATION,
    RAW,
    Defaults,
    defaults_of,
)
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import (
    Color,
    Filter,
    Layout,
    Preprocessing,
    Resize,
    Shape,
    format_shape,
)
from jetfleet_server.modelfiles.shapes import Input
from jetfleet_server.modelfiles.version_settings import VersionSettings

IMAGENET = {"rgb": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), "grey": ((0.449,), (0.226,))}
IMAGENET["bgr"] = (IMAGENET["rgb"][0][::-1], IMAGENET["rgb"][1][::-1])

PICTURE_SETTINGS = ("size", "resize", "filter", "crop_share", "pad", "color", "layout", "scale", "mean", "std")


def preprocessing_for(
    kind: str, settings: VersionSettings, inputs: Sequence[Input], usual_shape: Callable[[], Shape | None]
) -> Preprocessing | None:
    """Complete the preprocessing. `usual_shape` is that of the first input, from its range or its samples."""
    asked = any(getattr(settings, name) is not None for name in PICTURE_SETTINGS)
    usual = defaults_of(kind)
    if kind == RAW and not asked:
        return None
    layout = _layout(settings, inputs)
    if layout is None:
        if kind == CLASSIFICATION and not asked:
            return None
        taken = ", ".join(f"{given.name} as {given.dtype} {format_shape(given.shape)}" for given in inputs)
        raise JetfleetError(
            f"The model takes {taken}: not a picture{f' in {settings.layout}' if settings.layout else ''}.",
            "A picture is N x 3 x H x W or N x H x W x 3, with 1 for grey. Push it as --task raw, with .npz samples.",
        )
    image = inputs[0]
    channels = image.shape[1 if layout == "nchw" else 3]
    color = settings.color or ("grey" if channels == 1 else cast(Color, usual.color))
    if channels not in (-1, 1 if color == "grey" else 3):
        raise JetfleetError(
            f"Input {image.name!r} has {channels} channels, so it cannot be {color}.", "Correct --color."
        )
    width, height = _size(usual, settings, image, layout, usual_shape)
    scale, mean, std = _normalisation(kind, settings, image, color)
    return Preprocessing(
        width=width,
        height=height,
        resize=settings.resize or cast(Resize, usual.resize),
        filter=settings.filter or cast(Filter, usual.filter),
        truncate=usual.truncate if settings.truncate is None else settings.truncate,
        crop_share=settings.crop_share or 1,
        pad=usual.pad if settings.pad is None else settings.pad,
        layout=layout,
        color=color,
        scale=scale,
        mean=mean,
        std=std,
    )


def takes_picture(inputs: Sequence[Input]) -> bool:
    return _layout(VersionSettings(), inputs) is not None


def _layout(settings: VersionSettings, inputs: Sequence[Input]) -> Layout | None:
    image, *others = inputs
    can_be_filled = all(
        ("mask" in name and len(shape) == 3) or ("size" in name and shape[1:] == (2,))
        for name, shape in ((other.name.lower(), other.shape) for other in others)
    )
    if len(image.shape) != 4 or not can_be_filled or not (image.dtype.startswith("float") or image.dtype == "uint8"):
        return None
    channels: dict[Layout, int] = {"nchw": image.shape[1], "nhwc": image.shape[3]}
    allowed = [layout for layout in channels if settings.layout in (None, layout)]
    return next((layout for sizes in ((1, 3), (-1,)) for layout in allowed if channels[layout] in sizes), None)


def _size(
    defaults: Defaults, settings: VersionSettings, image: Input, layout: Layout, usual_shape: Callable[[], Shape | None]
) -> tuple[int, int]:
    def sides(shape: Shape) -> tuple[int, int]:
        return (shape[3], shape[2]) if layout == "nchw" else (shape[2], shape[1])

    declared = sides(image.shape)
    if settings.size and any(fixed not in (-1, side) for fixed, side in zip(declared, settings.size, strict=True)):
        raise JetfleetError(
            f"The size is {format_shape(settings.size)}, but input {image.name!r} is {format_shape(declared)}.",
            "Sizes are width by height. Leave it out to take the model's.",
        )
    if settings.size or -1 not in declared:
        return settings.size or declared
    if usual := usual_shape():
        return sides(usual)
    guess = tuple(side if side > 0 else defaults.side for side in declared)
    raise JetfleetError(
        f"Input {image.name!r} is {format_shape(image.shape)}, so the size for pictures is not known.",
        f"Add --size {format_shape(guess)}, with the width and height that it was trained at.",
    )


def _normalisation(
    kind: str, settings: VersionSettings, image: Input, color: str
) -> tuple[float, tuple[float, ...], tuple[float, ...]]:
    if image.dtype == "uint8":
        if settings.scale not in (None, 1) or any(settings.mean or ()) or set(settings.std or (1,)) != {1}:
            raise JetfleetError(f"Input {image.name!r} takes bytes as they are.", "Leave out scale, mean and std.")
        return 1, (0,), (1,)
    if color == "grey" and max(len(settings.mean or ()), len(settings.std or ())) > 1:
        raise JetfleetError("The picture is grey, and the mean or std has three values.", "Give one.")
    usual = defaults_of(kind)
    if settings.scale is None and usual.scale < 1 and max((*(settings.mean or ()), *(settings.std or ()), 0)) > 1:
        raise JetfleetError(
            "The mean or std is over 1, but pixels are first scaled to run from 0 to 1.",
            "Add --scale 1 if they are for pixels from 0 to 255, or else --scale 1/255.",
        )
    scale, plain = settings.scale or usual.scale, ((0.0,), (1.0,))
    own = IMAGENET[color] if usual.imagenet else plain
    kept, dropped = ((scale, settings.mean or mean, settings.std or std) for mean, std in (own, plain))
    if kept != dropped and (settings.scale or settings.mean or settings.std):
        raise JetfleetError(
            f"{kind} normalises by ImageNet's mean and std, and only some of scale, mean and std are given.",
            f"Give all three. To keep ImageNet's numbers for the rest:\n  {_as_flags(*kept)}\n"
            f"To do without them:\n  {_as_flags(*dropped)}",
        )
    return kept


def _as_flags(scale: float, mean: Sequence[float], std: Sequence[float]) -> str:
    means, stds = (",".join(f"{value:.9g}" for value in values) for values in (mean, std))
    return f"--scale {'1/255' if scale == 1 / 255 else repr(scale)} --mean {means} --std {stds}"
