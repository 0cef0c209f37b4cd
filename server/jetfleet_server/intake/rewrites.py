"""Newer operators written out exactly in older ones."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from jetfleet_server.intake.constants import Constants
from jetfleet_server.intake.dataflow import SIZED_BY_DATA
from jetfleet_server.intake.graph import (
    attribute,
    graphs,
    inferred_types,
    is_standard,
    node_name,
    nodes,
    opset_of,
    reads,
)
from jetfleet_server.intake.limits import ALLOWZERO_OPSET

AXES_AS_INPUT = 18
ONLY_MOVE = {"Transpose", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Gather", "Identity"}


class Replacement:
    """The nodes that take one node's place."""

    def __init__(self, node: onnx.NodeProto, context: "Context") -> None:
        self.node, self.context = node, context
        self.nodes: list[onnx.NodeProto] = []
        self.type = context.type_of(node.input[0]) or TensorProto.FLOAT

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        step = f"{operator}_{len(self.nodes)}"
        output = f"{self.node.output[0]}/{step}"
        self.nodes.append(helper.make_node(operator, inputs, [output], f"{node_name(self.node)}/{step}", **attributes))
        return output

    def constant(self, value: Any, kind: int | None = None) -> str:
        array = np.array(value, helper.tensor_dtype_to_np_dtype(kind or self.type))
        return self.add("Constant", value=onnx.numpy_helper.from_array(array))

    def mean(self, source: str, axes: list[int]) -> str:
        if self.context.opset >= AXES_AS_INPUT:
            return self.add("ReduceMean", source, self.constant(axes, TensorProto.INT64))
        return self.add("ReduceMean", source, axes=axes)


class Context:
    def __init__(self, model: onnx.ModelProto, constants: Constants) -> None:
        self.opset, self.constants, self.types = opset_of(model), constants, inferred_types(model)
        self.has_empty_tensors = any(node.op_type in SIZED_BY_DATA for node in nodes(model))

    def type_of(self, name: str) -> int | None:
        return self.types[name].elem_type if name in self.types else self.constants.type_of(name)

    def rank_of(self, name: str) -> int | None:
        return len(self.types[name].shape.dim) if name in self.types and self.types[name].HasField("shape") else None


def rewrite_operators(model: onnx.ModelProto, constants: Constants) -> None:
    context = Context(model, constants)
    for graph in list(graphs(model.graph))[::-1]:
        rewritten: list[onnx.NodeProto] = []
        for node in graph.node:
            replacement = None
            if is_standard(node) and node.op_type in REWRITES:
                REWRITES[node.op_type](replacement := Replacement(node, context))
            if replacement and replacement.nodes:
                replacement.nodes[-1].output[0] = node.output[0]
            rewritten += replacement.nodes if replacement and replacement.nodes else [node]
        graph.ClearField("node")
        graph.node.extend(rewritten)


def cast_bytes_first(model: onnx.ModelProto) -> None:
    """Move the Cast of a uint8 input before the nodes that only rearrange it, since only a Cast may read uint8."""
    graph = model.graph
    for given in (value for value in graph.input if value.type.tensor_type.elem_type == TensorProto.UINT8):
        moved, readers = {given.name}, []
        for node in (node for node in graph.node if reads(node) & moved and node.op_type != "Shape"):
            if node.op_type in ONLY_MOVE and not moved & set(node.input[1:]):
                moved.update(node.output)
            else:
                readers.append(node)
        only_casts = all(node.op_type == "Cast" for node in readers)
        if len(moved) > 1 and only_casts and not moved & {output.name for output in graph.output}:
            # Every byte is exact as a float, and the later Casts then convert from that.
            for node in (node for node in graph.node if node.input[:1] == [given.name]):
                node.input[0] = f"{given.name}/float"
            graph.node.insert(0, helper.make_node("Cast", [given.name], [f"{given.name}/float"], to=TensorProto.FLOAT))
            for value in (value for value in graph.value_info if value.name in moved - {given.name}):
                value.type.tensor_type.elem_type = TensorProto.FLOAT


def _layer_normalization(new: Replacement) -> None:
    source, scale, bias = [*new.node.input, ""][:3]
    axis, rank = attribute(new.node, "axis", -1), new.context.rank_of(source)
    first = axis if axis < 0 else None if rank is None else axis - rank
    if first is None or any(new.node.output[1:]):
        return
    axes, kind = list(range(first, 0)), new.context.type_of(scale) or new.type
    # The operator takes its statistics in float32, whatever it is given.
    values = source if kind == TensorProto.FLOAT else new.add("Cast", source, to=TensorProto.FLOAT)
    centred = new.add("Sub", values, new.mean(values, axes))
    variance = new.mean(new.add("Pow", centred, new.constant(2, TensorProto.FLOAT)), axes)
    padded = new.add("Add", variance, new.constant(attribute(new.node, "epsilon", 1e-5), TensorProto.FLOAT))
    normal = new.add("Div", centred, new.add("Sqrt", padded))
    scaled = new.add("Mul", normal if kind == TensorProto.FLOAT else new.add("Cast", normal, to=kind), scale)
    if bias:
        new.add("Add", scaled, bias)


def _gelu(new: Replacement) -> None:
    x = new.node.input[0]
    if attribute(new.node, "approximate", b"none") == b"tanh":
        cubic = new.add("Add", x, new.add("Mul", new.add("Pow", x, new.constant(3)), new.constant(0.044715)))
        curve = new.add("Tanh", new.add("Mul", cubic, new.constant(math.sqrt(2 / math.pi))))
    else:
        curve = new.add("Erf", new.add("Div", x, new.constant(math.sqrt(2))))
    new.add("Mul", new.add("Mul", x, new.add("Add", curve, new.constant(1))), new.constant(0.5))


def _hard_swish(new: Replacement) -> None:
    new.add("Mul", new.node.input[0], new.add("HardSigmoid", new.node.input[0], alpha=1 / 6, beta=0.5))


def _mish(new: Replacement) -> None:
    new.add("Mul", new.node.input[0], new.add("Tanh", new.add("Softplus", new.node.input[0])))


def _boolean_where(new: Replacement) -> None:
    condition, one, other = new.node.input
    if new.context.type_of(one) == TensorProto.BOOL:
        new.add("Or", new.add("And", condition, one), new.add("And", new.add("Not", condition), other))


def _is_nan(new: Replacement) -> None:
    new.add("Not", new.add("Equal", new.node.input[0], new.node.input[0]))


def _cast(new: Replacement) -> None:
    """uint8 can be cast only to a float, which holds every byte exactly."""
    target = attribute(new.node, "to", 0)
    if new.type == TensorProto.UINT8 and target not in (TensorProto.FLOAT, TensorProto.FLOAT16):
        new.add("Cast", new.add("Cast", new.node.input[0], to=TensorProto.FLOAT), to=target)


def _cast_like(new: Replacement) -> None:
    if kind := new.context.type_of(new.node.input[1]):
        new.add("Cast", new.node.input[0], to=kind)


def _shape(new: Replacement) -> None:
    if new.node.attribute:
        ends = (attribute(new.node, "start", 0), attribute(new.node, "end", (1 << 31) - 1))
        new.add("Slice", new.add("Shape", new.node.input[0]), *(new.constant([end], TensorProto.INT64) for end in ends))


def _reshape(new: Replacement) -> None:
    """Write allowzero=0, which the parsers of 8.0 and 8.2 need. It differs from 1 only if the shape holds a 0."""
    if new.context.opset < ALLOWZERO_OPSET or (given := attribute(new.node, "allowzero", None)) == 0:
        return
    shape = new.context.constants.value(new.node.input[1])
    if given is None or (not new.context.has_empty_tensors if shape is None else shape.all()):
        new.add("Reshape", *new.node.input, allowzero=0)


REWRITES: dict[str, Callable[[Replacement], None]] = {
    "Cast": _cast,
    "CastLike": _cast_like,
    "Gelu": _gelu,
    "HardSwish": _hard_swish,
    "IsNaN": _is_nan,
    "LayerNormalization": _layer_normalization,
    "Mish": _mish,
    "Reshape": _reshape,
    "Shape": _shape,
    "Where": _boolean_where,
}
