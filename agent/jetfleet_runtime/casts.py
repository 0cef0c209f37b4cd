"""Converting between the ONNX model's types and the narrower ones that an engine may use."""

import array
import struct
from typing import Any

from jetfleet_client.wire import Tensor, byte_count, from_array, to_array
from jetfleet_runtime.faults import BAD_INPUT, Fault

CODES = {
    "bool": "B",
    "int8": "b",
    "uint8": "B",
    "int16": "h",
    "uint16": "H",
    "int32": "i",
    "uint32": "I",
    "int64": "q",
    "uint64": "Q",
    "float16": "e",
    "float32": "f",
    "float64": "d",
}


def _numpy_works() -> bool:
    try:
        import numpy  # noqa: F401
    except Exception:
        return False
    return True


HAS_NUMPY = _numpy_works()


def cast(name: str, tensor: Tensor, dtype: str) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    try:
        return with_numpy(tensor, dtype) if HAS_NUMPY else without_numpy(tensor, dtype)
    except (OverflowError, struct.error):
        raise Fault(
            BAD_INPUT, "{!r} holds a value beyond {}, which is what this TensorRT computes in.".format(name, dtype)
        ) from None


def with_numpy(tensor: Tensor, dtype: str) -> Tensor:
    source = to_array(tensor)
    converted = source.astype(dtype)
    if converted.dtype.kind in "iu" and (converted != source).any():
        raise OverflowError
    return from_array(converted)


def values_of(tensor: Tensor) -> Any:
    return struct.unpack("={}{}".format(byte_count("uint8", tensor.shape), CODES[tensor.dtype]), tensor.data)


def without_numpy(tensor: Tensor, dtype: str) -> Tensor:
    values = values_of(tensor)
    if dtype == "float32":  # struct refuses a double that rounds to infinity
        return Tensor(dtype, tensor.shape, array.array("f", values).tobytes())
    return Tensor(dtype, tensor.shape, struct.pack("={}{}".format(len(values), CODES[dtype]), *values))
