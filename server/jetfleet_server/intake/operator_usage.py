"""Count the operators of a graph, and the forms of them that some TensorRT lacks."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import onnx

from jetfleet_server.intake.constants import Constants
from jetfleet_server.intake.dataflow import data_dependent
from jetfleet_server.intake.graph import attribute, inferred_types, inputs_of, is_standard, node_name, nodes, opset_of
from jetfleet_server.intake.limits import LIMITS
from jetfleet_server.intake.operator_table import OperatorUsage, Use
from jetfleet_server.intake.opset import has_newer_form

TYPE_NAMES = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}


class Graph:
    def __init__(self, model: onnx.ModelProto, constants: Constants) -> None:
        self.opset, self.constants, self.types = opset_of(model), constants, inferred_types(model)
        self.inputs, self.data = {given.name for given in inputs_of(model)}, data_dependent(model)

    def shape(self, name: str) -> Sequence[int] | None:
        return _sizes(self.types[name]) if name in self.types else self.constants.shape_of(name)


class Node:
    """What the limits ask about a node."""

    def __init__(self, node: onnx.NodeProto, graph: Graph) -> None:
        self._node, self._graph = node, graph
        self.opset, self.outputs = graph.opset, sum(map(bool, node.output))
        self.has_newer_form = bool(node.output) and has_newer_form(node, graph.opset, graph.constants)
        self.branches_differ = node.op_type == "If" and self._branches_differ()

    def attribute(self, name: str, default: Any = None) -> Any:
        value = attribute(self._node, name, default)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def has(self, place: int) -> bool:
        return any(0 not in (self._graph.constants.shape_of(name) or ()) for name in self._names(place))

    def types(self, *places: int) -> set[str]:
        names, graph = self._names(*places) if places else (*self._node.input, *self._node.output), self._graph
        numbers = (
            graph.types[name].elem_type if name in graph.types else graph.constants.type_of(name) for name in names
        )
        return {TYPE_NAMES.get(number, "unknown") for number in numbers if number}

    def rank(self, place: int) -> int:
        return next((len(shape) for name in self._names(place) if (shape := self._graph.shape(name)) is not None), -1)

    def shape(self, place: int) -> Sequence[int]:
        return next((self._graph.shape(name) or () for name in self._names(place)), ())

    def values(self, place: int) -> list[Any]:
        arrays = map(self._graph.constants.value, self._names(place))
        return [value for array in arrays if array is not None for value in array.ravel().tolist()]

    def computed(self, *places: int) -> bool:
        return any(self._graph.constants.type_of(name) is None for name in self._names(*places))

    def from_data(self, *places: int) -> bool:
        return not self._graph.data.isdisjoint(self._names(*places))

    def is_input(self, *places: int) -> bool:
        return not self._graph.inputs.isdisjoint(self._names(*places))

    def _names(self, *places: int) -> list[str]:
        return [name for place in places for name in self._node.input[place : place + 1] if name]

    def _branches_differ(self) -> bool:
        branches = [given.g.output for given in self._node.attribute if given.HasField("g")]
        for outputs in zip(*branches, strict=False):
            found = (self._graph.shape(output.name) or _sizes(output.type.tensor_type) for output in outputs)
            shapes = [shape for shape in found if shape is not None]
            if len({len(shape) for shape in shapes}) > 1 or any(
                len({*sizes} - {-1, 1}) > 1 for sizes in zip(*shapes, strict=True)
            ):
                return True
        return False


def take_operator_usage(model: onnx.ModelProto, constants: Constants) -> OperatorUsage:
    graph, functions = Graph(model, constants), {(function.domain, function.name) for function in model.functions}
    uses: dict[tuple[str, str | None], Use] = {}

    def count(use: Use) -> None:
        first = uses.get((use.operator, use.form))
        uses[use.operator, use.form] = first.model_copy(update={"count": first.count + 1}) if first else use

    def count_forms(node: onnx.NodeProto) -> None:
        facts = Node(node, graph)
        for form in (form for form in _forms_of(node.op_type) if LIMITS[form].applies(facts)):
            count(Use(operator=node.op_type, node=node_name(node), domain=node.domain, form=form))

    for role, values in (("Input", model.graph.input), ("Output", model.graph.output)):
        for value in values:
            count_forms(onnx.helper.make_node(role, [value.name], [], value.name))
    for node in [*nodes(model), *(node for function in model.functions for node in function.node)]:
        use = Use(operator=node.op_type, node=node_name(node), domain=node.domain)
        if (node.domain, node.op_type) in functions:
            count(use.model_copy(update={"form": "function"}))
            continue
        # TensorRT goes by an operator's name, whatever its domain.
        count(use.model_copy(update={"introduced": _introduced().get(node.op_type)}))
        if is_standard(node):
            count_forms(node)
    return OperatorUsage(opset=graph.opset, uses=tuple(uses.values()))


def _sizes(tensor: onnx.TypeProto.Tensor) -> list[int] | None:
    return [dim.dim_value or -1 for dim in tensor.shape.dim] if tensor.HasField("shape") else None


@cache
def _forms_of(operator: str) -> list[str]:
    return [form for form, limit in LIMITS.items() if limit.covers(operator)]


@cache
def _introduced() -> dict[str, int]:
    schemas = sorted(onnx.defs.get_all_schemas_with_history(), key=lambda schema: -schema.since_version)
    return {schema.name: schema.since_version for schema in schemas if not schema.domain}
