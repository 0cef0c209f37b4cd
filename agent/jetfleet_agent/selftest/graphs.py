"""Just enough of ONNX's protobuf to write small graphs, since a device has no onnx package."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jetfleet_protocol.manifest import TensorSpec
from jetfleet_protocol.tensors import Array, Tensors

DATA_TYPES = {"float32": 1, "int64": 7}
IR_VERSION, OPSET = 7, 13
INT, INTS = 2, 7  # types of attribute

Value = int | str | bytes


class Node(NamedTuple):
    operator: str
    inputs: Sequence[str]
    output: str
    attributes: Mapping[str, int | Sequence[int]] = {}


def model(
    nodes: Sequence[Node], weights: Tensors, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> bytes:
    graph = _message(
        *((1, _node(node)) for node in nodes),
        (2, "selftest"),
        *((5, _tensor(name, array)) for name, array in weights.items()),
        *((11, _value_info(spec)) for spec in inputs),
        *((12, _value_info(spec)) for spec in outputs),
    )
    return _message((1, IR_VERSION), (7, graph), (8, _message((2, OPSET))))


def _node(node: Node) -> bytes:
    attributes = (
        _message((1, name), (3, value), (20, INT))
        if isinstance(value, int)
        else _message((1, name), *((8, each) for each in value), (20, INTS))
        for name, value in node.attributes.items()
    )
    inputs = ((1, name) for name in node.inputs)
    return _message(*inputs, (2, node.output), (3, node.output), (4, node.operator), *((5, a) for a in attributes))


def _tensor(name: str, array: Array) -> bytes:
    dims = ((1, size) for size in array.shape)
    return _message(*dims, (2, DATA_TYPES[array.dtype.name]), (8, name), (9, array.tobytes()))


def _value_info(spec: TensorSpec) -> bytes:
    shape = _message(*((1, _message((2, "batch") if size < 0 else (1, size))) for size in spec.shape or ()))
    return _message((1, spec.name), (2, _message((1, _message((1, DATA_TYPES[spec.dtype]), (2, shape))))))


def _message(*fields: tuple[int, Value]) -> bytes:
    parts = []
    for number, value in fields:
        if isinstance(value, int):
            parts.append(_varint(number << 3) + _varint(value))
        else:
            content = value.encode() if isinstance(value, str) else value
            parts.append(_varint(number << 3 | 2) + _varint(len(content)) + content)
    return b"".join(parts)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
