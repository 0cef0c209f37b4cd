"""Tensors as the application, the agent and the runtime pass them, and frames of them in files.

The runtime imports this under a Python that may have no NumPy, so a tensor is plain bytes here.
"""

import json
import struct
from typing import Any, Dict, Iterator, Mapping, NamedTuple, Optional, Sequence, Tuple

MAGIC = b"JFT1"
PREFIX = struct.Struct("<4sI")
MAX_HEADER_BYTES = 1 << 20
MAX_TENSOR_BYTES = 1 << 30  # of all tensors in one frame
MAX_PICTURE_BYTES = 32 << 20  # compressed
MAX_RANK = 16
ITEM_BYTES = {
    "bool": 1,
    "int8": 1,
    "uint8": 1,
    "int16": 2,
    "uint16": 2,
    "float16": 2,
    "int32": 4,
    "uint32": 4,
    "float32": 4,
    "int64": 8,
    "uint64": 8,
    "float64": 8,
}

# What `predict` adds to a request and its answer. No ONNX exporter puts a space in a tensor's name.
TIMES = "jetfleet times"  # the client's milliseconds before this request's engine, and after the last one's
TIMES_FORMAT = struct.Struct("=dd")
THUMBNAIL = "jetfleet thumbnail"  # a few of the frame's pixels, by which a black or frozen camera is noticed
THUMBNAIL_SIDE = 12
FRAME = "jetfleet frame"  # the frame beside the inputs that the client has made of it, when the agent wants a sample
CANDIDATES = "jetfleet candidates"
CHANGED = "changed"  # the error for a request that was prepared for another version
FRAME_FOLLOWS = b"!"  # a packet that wakes the serving process while the client is still copying

Header = Dict[str, Any]


class BadFrame(Exception):
    """The stream does not hold a frame, or holds one past the limits."""


class Tensor(NamedTuple):
    dtype: str
    shape: Tuple[int, ...]
    data: Any  # a flat buffer of bytes, in C order


Layout = Sequence[Tuple[str, str, Tuple[int, ...]]]  # names, types and shapes
Frame = Tuple[Header, Dict[str, Tensor]]


def byte_count(dtype: str, shape: Sequence[int]) -> int:
    count = ITEM_BYTES[dtype]
    for size in shape:
        count *= size
    return count


def from_array(array: Any) -> Tensor:
    import numpy as np

    array = np.asarray(array)
    native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    return Tensor(array.dtype.name, array.shape, native.reshape(-1).view(np.uint8).data)


def to_array(tensor: Tensor) -> Any:
    import numpy as np

    if not len(tensor.data):
        return np.empty(tensor.shape, tensor.dtype)
    return np.frombuffer(tensor.data, tensor.dtype).reshape(tensor.shape)


def layout_of(tensors: Mapping[str, Tensor]) -> Layout:
    return [(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()]


def write_frame(stream: Any, header: Header, tensors: Optional[Mapping[str, Tensor]] = None) -> None:
    tensors = tensors or {}
    text = json.dumps(dict(header, tensors=layout_of(tensors))).encode()
    stream.write(PREFIX.pack(MAGIC, len(text)) + text)
    for tensor in tensors.values():
        stream.write(tensor.data)
    stream.flush()


def read_frame(stream: Any) -> Frame:
    """Read from a buffered stream. Raises EOFError where it ends."""
    magic, length = PREFIX.unpack(_read(stream, PREFIX.size))
    if magic != MAGIC or length > MAX_HEADER_BYTES:
        raise BadFrame("This is not a jetfleet frame.")
    header, layout = parse_header(bytes(_read(stream, length)))
    return header, {
        name: Tensor(dtype, shape, _read(stream, byte_count(dtype, shape))) for name, dtype, shape in layout
    }


def parse_header(text: bytes) -> Tuple[Header, Layout]:
    try:
        header = json.loads(text.decode())
        layout = [(str(name), dtype, _shape(shape)) for name, dtype, shape in header.pop("tensors")]
        total = sum(byte_count(dtype, shape) for _, dtype, shape in layout)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise BadFrame("The frame's header is malformed: {!r}.".format(error)) from None
    if total > MAX_TENSOR_BYTES:
        raise BadFrame("The tensors exceed {} MiB.".format(MAX_TENSOR_BYTES >> 20))
    return header, layout


def read_frames(path: str) -> Iterator[Frame]:
    with open(path, "rb") as stream:
        while stream.peek(1):
            yield read_frame(stream)


def _shape(sizes: Any) -> Tuple[int, ...]:
    if len(sizes) > MAX_RANK or not all(type(size) is int and 0 <= size <= MAX_TENSOR_BYTES for size in sizes):
        raise ValueError("impossible shape")
    return tuple(sizes)


def _read(stream: Any, count: int) -> bytearray:
    buffer = bytearray(count)
    if count and stream.readinto(buffer) != count:
        raise EOFError
    return buffer
