"""Counting the operators of a graph, and the forms of them that some TensorRT lacks."""

from collections.abc import Iterator

import onnx

from jetfleet_server.intake.constants import Constants
from jetfleet_server.intake.graph import attribute, is_standard, node_name, nodes, opset_of
from jetfleet_server.intake.operator_table import ALLOWZERO_OPSET, OperatorUsage, Use
from jetfleet_server.intake.opset import has_newer_form

UINT8, INT32 = onnx.TensorProto.UINT8, onnx.TensorProto.INT32


def take_operator_usage(model: onnx.ModelProto, constants: Constants) -> OperatorUsage:
    introduced: dict[str, int] = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        if not schema.domain:
            introduced[schema.name] = min(schema.since_version, introduced.get(schema.name, schema.since_version))
    functions = {(function.domain, function.name) for function in model.functions}
    uses: dict[tuple[str, str | None], Use] = {}

    def count(use: Use) -> None:
        first = uses.get((use.operator, use.form))
        uses[use.operator, use.form] = first.model_copy(update={"count": first.count + 1}) if first else use

    for role, values in (("Input", model.graph.input), ("Output", model.graph.output)):
        for value in (value for value in values if value.type.tensor_type.elem_type == UINT8):
            count(Use(operator=role, node=value.name, form="uint8"))
    for node in [*nodes(model), *(node for function in model.functions for node in function.node)]:
        use = Use(operator=node.op_type, node=node_name(node), domain=node.domain)
        if (node.domain, node.op_type) in functions:
            count(use.model_copy(update={"form": "function"}))
            continue
        # TensorRT goes by an operator's name, whatever its domain.
        count(use.model_copy(update={"introduced": introduced.get(node.op_type)}))
        for form in _forms(node, opset_of(model), constants) if is_standard(node) else ():
            count(use.model_copy(update={"form": form}))
    return OperatorUsage(opset=opset_of(model), uses=tuple(uses.values()))


def _forms(node: onnx.NodeProto, opset: int, constants: Constants) -> Iterator[str]:
    if has_newer_form(node, opset, constants):
        yield "past_17"
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        zero = constants.value(node.input[2]) if len(node.input) > 2 else None
        uint8_by_default = node.op_type == "QuantizeLinear" and not (
            any(node.input[2:]) or attribute(node, "output_dtype", 0)
        )
        if uint8_by_default or (zero is not None and (zero.dtype.name == "uint8" or zero.any())):
            yield "zero_point"
        if node.op_type == "DequantizeLinear" and constants.type_of(node.input[0]) == INT32:
            yield "int32_bias"
    elif node.op_type == "TopK" and len(node.input) > 1 and constants.type_of(node.input[1]) is None:
        yield "computed_k"
    elif node.op_type == "Shape" and (attribute(node, "start", 0) or attribute(node, "end", None) is not None):
        yield "shape_slice"
    elif node.op_type == "Reshape" and attribute(node, "allowzero", 0):
        yield "allowzero"
    elif node.op_type == "Reshape" and opset >= ALLOWZERO_OPSET and attribute(node, "allowzero", None) is None:
        yield "no_allowzero"
    elif node.op_type in ("Resize", "Upsample") and not any(node.input[3:]):
        scales = [name for name in node.input[1:3] if name][-1:]  # opset 11 put `roi` before them
        if any(constants.type_of(name) is None for name in scales):
            yield "computed_scales"
