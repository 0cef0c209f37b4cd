"""Work out the shape ranges that an engine is built for, from --shape flags and samples."""

import difflib
import re
import shlex
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import Profile, Shape, ShapeRange, TensorSpec, format_shape

MAX_SIZE = (1 << 31) - 1  # TensorRT 8 counts in int32
MAX_PROFILES = 16

_SHAPE = r"\d{1,10}(?:[xX\u00d7*]\d{1,10})*"
_RANGE = re.compile(rf"(.+)[:,]({_SHAPE})[:,]({_SHAPE})[:,]({_SHAPE})")
_SINGLE = re.compile(rf"(.+)[:,]({_SHAPE})")
_NOT_A_BATCH = re.compile(r"seq|time|len|frame|token|step|box|point|node|height|width", re.I)


class Input(NamedTuple):
    name: str
    dtype: str
    shape: Shape
    symbols: tuple[str, ...] = ()  # the exporter's names for the dimensions

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(name=self.name, dtype=self.dtype, shape=self.shape)

    @property
    def dynamic(self) -> bool:
        return -1 in self.shape

    @property
    def has_dynamic_batch(self) -> bool:
        return self.shape[:1] == (-1,) and not _NOT_A_BATCH.search("".join(self.symbols[:1]))


def parse_ranges(flags: Sequence[str], inputs: Sequence[Input]) -> dict[str, list[ShapeRange]]:
    """Parse flags of the form NAME:MIN:OPT:MAX or NAME:SHAPE. Each repeat of a name belongs to a further profile."""
    by_name = {given.name: given for given in inputs}
    ranges: dict[str, list[ShapeRange]] = {}
    for flag in flags:
        name, shapes = _split(flag.strip(), by_name)
        limits = ShapeRange(min=shapes[0], opt=shapes[len(shapes) // 2], max=shapes[-1])
        _check_range(by_name[name], limits)
        if by_name[name].dynamic:
            ranges.setdefault(name, []).append(limits)
    counts = {len(given) for given in ranges.values()} - {1}
    if len(counts) > 1 or max(counts, default=1) > MAX_PROFILES:
        raise JetfleetError(
            f"The inputs have different numbers of --shape flags, or over {MAX_PROFILES}.",
            "Give an input once for all profiles, or once for each.",
        )
    return ranges


def from_trtexec(smallest: str | None, usual: str | None, largest: str | None) -> list[str]:
    """Convert --minShapes, --optShapes and --maxShapes to --shape values.

    As in trtexec, --optShapes alone fixes the shape.
    """
    ends = [_trtexec_list(text) for text in (smallest, usual, largest)]
    flags = []
    for name in dict.fromkeys(name for end in ends for name in end):
        given = [end.get(name) for end in ends]
        if not given[1] or bool(given[0]) != bool(given[2]):
            raise JetfleetError(
                f"Input {name!r} is not in all of --minShapes, --optShapes and --maxShapes.",
                "Give it in all three, or in --optShapes alone.",
            )
        flags.append(":".join([name, *filter(None, given)]))
    return flags


def _trtexec_list(text: str | None) -> dict[str, str]:
    entries = [re.fullmatch(rf"(.+):({_SHAPE})", entry.strip()) for entry in (text or "").split(",") if entry.strip()]
    if not all(entries):
        raise JetfleetError(f"{text!r} cannot be read as shapes.", "Write them as images:1x3x224x224,mask:1x224x224.")
    return {entry[1].strip("'\""): entry[2] for entry in entries if entry}


def _split(flag: str, inputs: Mapping[str, Input]) -> tuple[str, list[Shape]]:
    # A name may hold colons itself, so the reading that names a real input wins.
    readings = [found.groups() for pattern in (_RANGE, _SINGLE) if (found := pattern.fullmatch(flag))]
    for name, *shapes in readings:
        if name.strip("'\"") in inputs:
            return name.strip("'\""), [tuple(map(int, re.findall(r"\d+", shape))) for shape in shapes]
    example = next((given for given in inputs.values() if given.dynamic), next(iter(inputs.values())))
    if not readings or any(readings[0][0].startswith(f"{name}:") for name in inputs):
        raise JetfleetError(f"--shape {flag[:200]!r} cannot be read.", f"Write it as {example_flag(example)}.")
    close = difflib.get_close_matches(readings[0][0], list(inputs), n=1)
    raise JetfleetError(
        f"The model has no input {readings[0][0]!r}; its inputs are {', '.join(inputs)}.",
        f"Did you mean {close[0]}?" if close else f"Write it as {example_flag(example)}.",
    )


def _check_range(given: Input, limits: ShapeRange) -> None:
    declared = f"Input {given.name!r} is {format_shape(given.shape)}"
    for shape in (limits.min, limits.opt, limits.max):
        if len(shape) != len(given.shape):
            raise JetfleetError(
                f"{declared}, with {len(given.shape)} dimensions, but --shape gives {format_shape(shape)}.",
                f"Write it as {example_flag(given)}." if given.dynamic else "Leave --shape out.",
            )
        for axis, (fixed, size) in enumerate(zip(given.shape, shape, strict=True)):
            if fixed not in (-1, size):
                raise JetfleetError(
                    f"{declared}: dimension {axis} is fixed at {fixed}, but --shape gives {size}.",
                    f"Keep it at {fixed}, or export the model with that axis dynamic.",
                )
    for axis, (low, best, high) in enumerate(zip(limits.min, limits.opt, limits.max, strict=True)):
        if not 1 <= low <= best <= high <= MAX_SIZE:
            raise JetfleetError(
                f"Dimension {axis} of {given.name!r} has min {low}, opt {best} and max {high}.",
                f"Give them in rising order, from 1 to {MAX_SIZE}.",
            )


def example_flag(given: Input) -> str:
    guess = 224 if len(given.shape) >= 4 else 128
    sizes = [size if size > 0 else guess for size in given.shape]
    shape = format_shape((1, *sizes[1:]) if given.has_dynamic_batch else tuple(sizes))
    return f"--shape {shlex.quote(f'{given.name}:{shape}:{shape}:{shape}')}"


def resolve_profiles(
    inputs: Sequence[Input],
    ranges: Mapping[str, Sequence[ShapeRange]],
    samples: Sequence[Mapping[str, Shape]],
    max_batch: int | None = None,
) -> tuple[Profile, ...]:
    """Complete the profiles.

    A dynamic batch is 1 to `max_batch`. Other dynamic sizes span the samples, or must be given.
    """
    count = max(map(len, ranges.values()), default=int(any(given.dynamic for given in inputs)))
    profiles = []
    for index in range(count):
        profile = {name: limits[index % len(limits)] for name, limits in ranges.items()}
        named = {  # TensorRT requires dimensions of one name to be equal
            symbol: span
            for given in inputs
            if (limits := profile.get(given.name))
            for symbol, span in zip(given.symbols, zip(limits.min, limits.opt, limits.max, strict=True), strict=False)
            if symbol
        }
        rest = [given for given in inputs if given.dynamic and given.name not in profile]
        spanned = {given.name: _spanning(given, named, samples, max_batch) for given in rest}
        if unknown := [given for given in rest if spanned[given.name] is None]:
            described = ", ".join(f"{given.name!r} is {format_shape(given.shape)}" for given in unknown)
            raise JetfleetError(
                f"TensorRT needs to know the sizes to build for, and input {described}.",
                f"Add --samples, or {' '.join(map(example_flag, unknown))} with your least, usual and largest sizes.",
            )
        profiles.append(profile | {name: limits for name, limits in spanned.items() if limits})
    return tuple(profiles)


def _spanning(
    given: Input, named: Mapping[str, Shape], samples: Sequence[Mapping[str, Shape]], max_batch: int | None
) -> ShapeRange | None:
    spans = []
    for axis, size in enumerate(given.shape):
        seen, is_batch = [sample[given.name][axis] for sample in samples], axis == 0 and given.has_dynamic_batch
        if size > 0 or (is_batch and (max_batch or not seen)):
            seen = [size] if size > 0 else [1, max_batch or 1]
        span = named.get("".join(given.symbols[axis : axis + 1]))
        if not (span or seen):
            return None
        spans.append(span or (min(seen), statistics.median_high(seen), max(seen)))
    smallest, usual, largest = zip(*spans, strict=True)
    return ShapeRange(min=smallest, opt=usual, max=largest)


def unmet_batch(inputs: Sequence[Input], profiles: Sequence[Profile], max_batch: int | None) -> list[str]:
    first = inputs[0]
    largest = max((p[first.name].max[0] for p in profiles if first.name in p), default=(*first.shape, 1)[0])
    if (max_batch or 1) <= largest:
        return []
    return [f"The largest batch is {largest}, not {max_batch}: the model or a --shape fixes it."]


def admitted(profiles: Sequence[Profile], shapes: Mapping[str, Shape]) -> bool:
    return not profiles or any(all(r.admits(shapes[name]) for name, r in profile.items()) for profile in profiles)
