"""Named arrays as .npz files. Nothing here unpickles."""

import io
import zipfile
from collections.abc import Container, Generator, Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import TensorSpec

Array = NDArray[Any]
Tensors = dict[str, Array]

MAX_UNPACKED_BYTES = 1 << 30
UNNAMED = ""


def is_numpy(content: bytes) -> bool:
    return content.startswith((b"\x93NUMPY", b"PK\x03\x04"))


def pack(tensors: Mapping[str, Array]) -> bytes:
    buffer = io.BytesIO()
    _write(buffer, tensors.items())
    return buffer.getvalue()


def unpack(source: IO[bytes], what: str) -> Tensors:
    """Read an .npz, or an .npy, whose one array is named UNNAMED."""
    try:
        loaded = np.load(source, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {UNNAMED: loaded}
        with loaded:
            if sum(member.file_size for member in loaded.zip.infolist()) > MAX_UNPACKED_BYTES:
                raise JetfleetError(f"{what} unpacks to over {MAX_UNPACKED_BYTES >> 20} MiB.", "Use fewer samples.")
            tensors = dict(loaded)
        if not tensors or not all(isinstance(array, np.ndarray) for array in tensors.values()):
            raise ValueError("it holds something other than arrays")
        return tensors
    except JetfleetError:
        raise
    except Exception as error:  # zipfile, its codecs and NumPy's header parser each have their own
        reason = "it holds Python objects" if "pickle" in str(error) else str(error)
        raise JetfleetError(
            f"{what} is not a readable NumPy file: {reason}.", "Save plain arrays with np.savez(path, name=array)."
        ) from None


def bind(tensors: Tensors, specs: Iterable[TensorSpec], what: str) -> Tensors:
    """Give arrays the model's names and types. One array for one tensor needs no name."""
    wanted = {spec.name: spec for spec in specs}
    if len(wanted) == 1 and set(tensors) in ({UNNAMED}, {"arr_0"}):
        tensors = dict(zip(wanted, tensors.values(), strict=True))
    if set(tensors) != set(wanted):
        raise JetfleetError(
            f"{what} holds {', '.join(name or 'one unnamed array' for name in tensors)}, "
            f"but the model has {', '.join(wanted)}.",
            "Save an .npz keyed by those names: np.savez(path, **{name: array}).",
        )
    return {name: _converted(tensors[name], spec, what) for name, spec in wanted.items()}


def _converted(array: Array, spec: TensorSpec, what: str) -> Array:
    """Convert an array's width, since NumPy defaults to 64 bits.

    Its kind must match, as bytes are seldom meant as floats.
    """
    target = np.dtype(spec.dtype)
    if array.dtype.kind == target.kind == "f":
        return array.astype(target, copy=False)
    if array.dtype.kind in "biu" and target.kind in "biu" and np.array_equal(array.astype(target), array):
        return array.astype(target, copy=False)
    raise JetfleetError(
        f"{spec.name!r} in {what} is {array.dtype.name}, but the model has {spec.dtype}.",
        f"Prepare it as the model expects, and save it as {spec.dtype}.",
    )


def require_finite(outputs: Tensors, infinite: Container[str]) -> None:
    """Refuse outputs that hold NaN or infinity. `infinite` names those in which the reference has infinities too."""
    for name, array in outputs.items():
        if np.isnan(array).any() if name in infinite else not np.isfinite(array).all():
            raise JetfleetError(
                f"The model answered NaN or infinity in output {name!r}.",
                "Check the input. If it is sound, the model overflows on it: push a version with samples like it.",
            )


def write_series(path: Path, series: Iterable[Tensors]) -> None:
    """Store several sets of tensors in one .npz, keyed INDEX/NAME."""
    with path.open("wb") as file:
        _write(file, ((f"{i}/{name}", array) for i, tensors in enumerate(series) for name, array in tensors.items()))


def read_series(path: Path) -> Generator[Tensors, None, None]:
    with np.load(path, allow_pickle=False) as archive:
        keys: dict[str, list[str]] = {}
        for key in archive.files:
            keys.setdefault(key.partition("/")[0], []).append(key)
        for group in keys.values():
            yield {key.partition("/")[2]: archive[key] for key in group}


def _write(file: IO[bytes], arrays: Iterable[tuple[str, Array]]) -> None:
    # np.savez takes names as keyword arguments, and so cannot store a tensor called "file".
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=3) as archive:
        for name, array in arrays:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
