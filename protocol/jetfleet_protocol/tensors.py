"""Named arrays as .npz files. Nothing here unpickles."""

import io
import math
import zipfile
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import TensorSpec

Array = NDArray[Any]
Tensors = dict[str, Array]

MAX_UNPACKED_BYTES = 1 << 30
MAX_ARRAYS = 1024
UNNAMED = ""


def is_numpy(content: bytes) -> bool:
    return content.startswith((b"\x93NUMPY", b"PK\x03\x04"))


def pack(tensors: Mapping[str, Array]) -> bytes:
    buffer = io.BytesIO()
    _write(buffer, tensors.items())
    return buffer.getvalue()


def peek(source: IO[bytes], what: str) -> Tensors:
    """Read only a file's headers. The arrays have the right names, types and shapes, hold zeros and take no memory."""
    with _reading(what):
        size, _ = source.seek(0, io.SEEK_END), source.seek(0)
        is_zip, _ = source.read(2) == b"PK", source.seek(0)
        if not is_zip:
            return {UNNAMED: _header(source, size)}
        with zipfile.ZipFile(source) as archive:
            members, arrays = archive.infolist(), {}
            if len(members) > MAX_ARRAYS:
                raise JetfleetError(f"{what} holds over {MAX_ARRAYS} arrays.", "Save one for each of the model's.")
            if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
                raise JetfleetError(f"{what} unpacks to over {MAX_UNPACKED_BYTES >> 20} MiB.", "Use fewer samples.")
            if not members or not all(member.filename.endswith(".npy") for member in members):
                raise ValueError("it holds something other than arrays")
            for member in members:
                with archive.open(member) as file:
                    arrays[member.filename.removesuffix(".npy")] = _header(file, member.file_size)
        return arrays


def unpack(source: IO[bytes], what: str) -> Tensors:
    """Read an .npz, or an .npy, whose one array is named UNNAMED."""
    peek(source, what)
    source.seek(0)
    with _reading(what):
        loaded = np.load(source, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {UNNAMED: loaded}
        with loaded:
            return dict(loaded)


def _header(file: IO[bytes], size: int) -> Array:
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read(file)
    if dtype.hasobject:
        raise ValueError("it holds Python objects")
    if math.prod(shape) * dtype.itemsize > size - file.tell():
        raise ValueError("it ends before its array does")
    return np.broadcast_to(np.zeros((), dtype), shape)


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except JetfleetError:
        raise
    except Exception as error:  # zipfile, its codecs and NumPy's header parser each have their own
        raise JetfleetError(
            f"{what} is not a readable NumPy file: {error}.", "Save plain arrays with np.savez(path, name=array)."
        ) from None


def bind(tensors: Tensors, specs: Iterable[TensorSpec], what: str) -> Tensors:
    """Give arrays the model's names and types."""
    specs = list(specs)
    tensors = named(tensors, specs, what)
    return {spec.name: _converted(tensors[spec.name], spec, what) for spec in specs}


def named(tensors: Tensors, specs: Iterable[TensorSpec], what: str) -> Tensors:
    """Give arrays the model's names. One array for one tensor needs no name."""
    wanted = [spec.name for spec in specs]
    if len(wanted) == 1 and set(tensors) in ({UNNAMED}, {"arr_0"}):
        tensors = dict(zip(wanted, tensors.values(), strict=True))
    if set(tensors) != set(wanted):
        raise JetfleetError(
            f"{what} holds {', '.join(name or 'one unnamed array' for name in tensors)}, "
            f"but the model has {', '.join(wanted)}.",
            "Save an .npz keyed by those names: np.savez(path, **{name: array}).",
        )
    return tensors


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
