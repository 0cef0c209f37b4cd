"""Sample inputs and expected outputs, cut into the requests that a device will run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jetfleet_client.vision.geometry import filling, request_shapes
from jetfleet_client.vision.preprocessing import feed, normalise, to_pixels
from jetfleet_protocol import tensors
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.images import open_image, require_image
from jetfleet_protocol.manifest import Manifest, Preprocessing, Profile, Shape, ShapeRange, TensorSpec, format_shape
from jetfleet_protocol.samples import read_samples
from jetfleet_protocol.tensors import Array, Tensors
from jetfleet_server.modelfiles.shapes import Input, admitted
from jetfleet_server.schemas.models import MAX_SAMPLES

MADE_UP_COUNT = 2
MAX_SAMPLE_BYTES = 2 << 30

Ranges = Mapping[str, Sequence[ShapeRange]]


class Sample(NamedTuple):
    source: str
    arrays: Tensors
    pixels: Tensors | None = None  # a picture's bytes, from which a device makes the same arrays

    @property
    def stored(self) -> Tensors:
        return self.pixels or self.arrays

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: array.shape for name, array in self.arrays.items()}


def load_samples(
    files: Sequence[tuple[str, Path]], inputs: Sequence[Input], ranges: Ranges, preprocessing: Preprocessing | None
) -> list[Sample]:
    samples: list[Sample] = []
    for name, path in files:
        if headers := _read_headers(name, path, inputs):
            # The headers are cut first, so that a file of the wrong shape or size is never unpacked.
            count = len(_cut(name, headers, inputs, ranges, alone=len(files) == 1))
            size = sum(headers[given.name].size * np.dtype(given.dtype).itemsize for given in inputs)
            _require_within_limits(len(samples) + count, size)
            arrays = _read_arrays(name, path, inputs)
            samples += [Sample(name, part) for part in _cut(name, arrays, inputs, ranges, alone=len(files) == 1)]
        else:
            samples.append(_read_picture(name, path, inputs, ranges, preprocessing))
        _require_within_limits(len(samples), sum(a.nbytes for s in samples for a in s.arrays.values()))
    return samples


def inherited_samples(
    base: Manifest, path: Path, inputs: Sequence[Input], ranges: Ranges, preprocessing: Preprocessing | None
) -> list[Sample]:
    """Make samples from a version's own. Its pictures were kept only as resized, so another size is made from those."""
    source, before, first = f"the samples of {base.reference}", base.task.preprocessing, base.inputs[0].name
    samples = []
    for stored, arrays in zip(tensors.read_series(path), read_samples(path, base), strict=True):
        is_picture = bool(before and stored[first].dtype == np.uint8)
        if not (base.proof.real or (is_picture and base.inputs[0].dtype != "uint8")):  # they were made up
            return []
        if before and preprocessing and is_picture:
            pixels = stored[first][0].transpose(1, 2, 0) if before.layout == "nchw" else stored[first][0]
            whole = preprocessing.model_copy(update={"crop_share": 1})  # it has been cropped already
            samples.append(_picture(source, pixels, inputs, ranges, whole, before.color))
        elif set(arrays) == {i.name for i in inputs} and all(_fits(arrays[i.name].shape, i.shape) for i in inputs):
            samples.append(Sample(source, tensors.bind(arrays, [given.spec for given in inputs], source)))
        else:
            raise JetfleetError(f"The model's inputs do not fit {source}.", "Give --samples for this one.")
    return samples


def _require_within_limits(count: int, size: int) -> None:
    if count > MAX_SAMPLES or size > MAX_SAMPLE_BYTES:
        raise JetfleetError(
            f"There are over {MAX_SAMPLES} samples, or over {MAX_SAMPLE_BYTES >> 30} GiB of them.",
            "Every device downloads them; eight are enough for the check.",
        )


def usual_shape(files: Sequence[tuple[str, Path]], inputs: Sequence[Input], ranges: Ranges) -> Shape | None:
    """Return the usual shape of the first input, from its range or else from the first file of arrays."""
    first = inputs[0].name
    if first in ranges:
        return ranges[first][0].opt
    for name, path in files:
        if headers := _read_headers(name, path, inputs):
            return _cut(name, headers, inputs, ranges, alone=True)[0][first].shape
    return None


def blank_picture(inputs: Sequence[Input], ranges: Ranges, preprocessing: Preprocessing) -> Sample:
    """Make a request from a blank picture, since the engine must take pictures whatever sizes the samples have."""
    return _picture("a picture", np.zeros((1, 1, 3), np.uint8), inputs, ranges, preprocessing)


def require_admitted(samples: Sequence[Sample], profiles: Sequence[Profile]) -> None:
    for sample in samples:
        if not admitted(profiles, sample.shapes):
            shapes = ", ".join(f"{name} is {format_shape(shape)}" for name, shape in sample.shapes.items())
            raise JetfleetError(
                f"In {sample.source}, {shapes}: outside the ranges to build for.",
                "Widen them, or change the samples or --size.",
            )


def made_up_samples(
    inputs: Sequence[Input], profiles: Sequence[Profile], preprocessing: Preprocessing | None
) -> list[Sample]:
    random = np.random.default_rng(0)

    def values(given: Input, shape: Shape) -> Array:
        if preprocessing and given != inputs[0]:
            return np.full(shape, filling(shape, preprocessing.plain()), given.dtype)
        if given.dtype.startswith("float"):
            return np.asarray(random.random(shape), given.dtype)
        # Other integers are mostly indices and masks, for which 1 is nearly always valid.
        return random.integers(0, 256, shape, np.uint8) if given.dtype == "uint8" else np.ones(shape, given.dtype)

    return [
        Sample("made-up inputs", {i.name: values(i, profile[i.name].opt if i.dynamic else i.shape) for i in inputs})
        for profile in profiles or [{}]
        for _ in range(MADE_UP_COUNT)
    ]


def load_expected(
    files: Sequence[tuple[str, Path]], outputs: Sequence[TensorSpec], samples: Sequence[Sample]
) -> list[Tensors]:
    """Load the expected outputs: one file for all samples, or one for each sample file, paired in order of name."""
    sources = list(dict.fromkeys(sample.source for sample in samples))
    if len(files) not in (1, len(sources)):
        raise JetfleetError(
            f"There are {len(files)} files of expected outputs for {len(sources)} files of samples.",
            "Give one for each, or one for all.",
        )
    counts = [len(samples)] if len(files) == 1 else [sum(s.source == source for s in samples) for source in sources]
    expected = []
    for (name, path), count in zip(files, counts, strict=True):
        with path.open("rb") as file:
            headers = tensors.named(tensors.peek(file, name), outputs, name)
            for spec in outputs:
                _share_out(name, headers[spec.name], spec, count)
            arrays = tensors.bind(tensors.unpack(file, name), outputs, name)
        parts = {spec.name: _share_out(name, arrays[spec.name], spec, count) for spec in outputs}
        expected += [{output: pieces[index] for output, pieces in parts.items()} for index in range(count)]
    return expected


def _share_out(name: str, array: Array, spec: TensorSpec, count: int) -> list[Array]:
    rank = array.ndim if spec.shape is None else len(spec.shape)
    if array.ndim == rank + 1:
        pieces = [np.asarray(piece) for piece in array[: count + 1]]
    elif count == 1:
        pieces = [array[None] if array.ndim + 1 == rank else array]
    else:
        pieces = np.split(array, count) if array.ndim and len(array) % count == 0 else []
    if len(pieces) != count or not (spec.shape is None or _fits(pieces[0].shape, spec.shape)):
        raise JetfleetError(
            f"{spec.name!r} in {name} is {format_shape(array.shape)}, "
            f"which is not {count} of {format_shape(spec.shape)}.",
            "Give one output for each sample, joined along the first axis.",
        )
    return pieces


def _read_headers(name: str, path: Path, inputs: Sequence[Input]) -> Tensors | None:
    with path.open("rb") as file:
        if not tensors.is_numpy(file.read(8)):
            return None
        return tensors.named(tensors.peek(file, name), [given.spec for given in inputs], name)


def _read_arrays(name: str, path: Path, inputs: Sequence[Input]) -> Tensors:
    with path.open("rb") as file:
        arrays = tensors.bind(tensors.unpack(file, name), [given.spec for given in inputs], name)
    for tensor, array in arrays.items():
        if not np.isfinite(array).all():
            raise JetfleetError(f"{tensor!r} in {name} holds NaN or infinity.", "Use real inputs.")
    return arrays


def _read_picture(
    name: str, path: Path, inputs: Sequence[Input], ranges: Ranges, preprocessing: Preprocessing | None
) -> Sample:
    with path.open("rb") as file:
        if preprocessing:
            return _picture(name, open_image(file, name), inputs, ranges, preprocessing)
        require_image(file, name)
    raise JetfleetError(
        f"{name} is an image, and nothing says how to turn it into the model's input.",
        "Add --task, or give the samples as .npz.",
    )


def _picture(
    name: str, frame: Array, inputs: Sequence[Input], ranges: Ranges, preprocessing: Preprocessing, color: str = "rgb"
) -> Sample:
    first, settings = inputs[0], preprocessing.plain()
    shapes = request_shapes(settings, [given.spec.model_dump() for given in inputs], _batch_size(first, ranges))
    pixels = feed(to_pixels(frame, color, settings), shapes, settings)
    return Sample(name, pixels | {first.name: normalise(pixels[first.name], settings, first.dtype)}, pixels)


def _cut(name: str, arrays: Tensors, inputs: Sequence[Input], ranges: Ranges, alone: bool) -> list[Tensors]:
    """Cut a file into requests.

    It may hold one, or many that are stacked on a new first axis or joined along the batch.
    """
    parts = {given.name: _pieces(name, arrays[given.name], given, ranges, alone) for given in inputs}
    count = max(map(len, parts.values()))
    if any(len(pieces) not in (1, count) for pieces in parts.values()):
        held = ", ".join(f"{len(pieces)} of {tensor!r}" for tensor, pieces in parts.items())
        raise JetfleetError(f"{name} holds {held}.", "Give every input the same number of samples.")
    return [{tensor: pieces[index % len(pieces)] for tensor, pieces in parts.items()} for index in range(count)]


def _pieces(name: str, array: Array, given: Input, ranges: Ranges, alone: bool) -> list[Array]:
    rank, batch = len(given.shape), _batch_size(given, ranges)
    batched = rank > 1 and (given.has_dynamic_batch or given.shape[0] > 0)
    # In a folder, a file that the ranges admit stays whole, so that larger batches can be checked too.
    stays_whole = not alone and any(limits.admits(array.shape) for limits in ranges.get(given.name, ()))
    pieces = [array]
    if array.ndim == rank + 1 and not len(array):
        raise JetfleetError(f"{given.name!r} in {name} holds no samples.", "Use real inputs.")
    if array.ndim == rank + 1:
        pieces = [np.asarray(piece) for piece in array[: MAX_SAMPLES + 1]]
    elif array.ndim == rank - 1:
        pieces = [array[None]]
    elif array.ndim == rank and batched and len(array) and len(array) % batch == 0 and not stays_whole:
        pieces = [array[start : start + batch] for start in range(0, len(array), batch)[: MAX_SAMPLES + 1]]
    if not _fits(pieces[0].shape, given.shape):
        channels_last = array.ndim > 2 and rank > 2 and array.shape[-1] == given.shape[-3] != given.shape[-1]
        raise JetfleetError(
            f"{given.name!r} in {name} is {format_shape(array.shape)}, not {format_shape(given.shape)}.",
            "Move the channels before height and width." if channels_last else "Prepare the samples in that shape.",
        )
    _require_within_limits(len(pieces), 0)
    return pieces


def _batch_size(given: Input, ranges: Ranges) -> int:
    if given.name in ranges:
        return max(1, min(limits.min[0] for limits in ranges[given.name]))
    return max(1, given.shape[0]) if given.shape else 1


def _fits(shape: Shape, declared: Shape) -> bool:
    return len(shape) == len(declared) and all(fixed in (-1, size) for size, fixed in zip(shape, declared, strict=True))
