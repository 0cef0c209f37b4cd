"""Rewrite a graph in opset 17, the last that TensorRT 8 knows. It would silently ignore later attributes."""

from typing import Any

import onnx
from onnx import defs, helper

from jetfleet_server.intake.constants import Constants
from jetfleet_server.intake.graph import attribute, inferred_types, is_standard, nodes, opset_of
from jetfleet_server.intake.operator_table import LAST_OPSET_OF_8

GRID_SAMPLE_MODES = {b"linear": b"bilinear", b"cubic": b"bicubic"}


class _NoOlderForm(Exception):
    pass


def lower_opset(model: onnx.ModelProto, constants: Constants) -> None:
    """Lower the opset of the whole graph, or leave it unchanged if one node cannot be lowered."""
    opset = opset_of(model)
    if opset <= LAST_OPSET_OF_8:
        return
    types = inferred_types(model)
    try:
        pairs = [(n, older) for n in nodes(model) if is_standard(n) and (older := _older(n, opset, constants, types))]
    except (_NoOlderForm, defs.SchemaError):
        return
    for node, older in pairs:
        node.CopyFrom(older)
    for entry in model.opset_import:
        if entry.domain in ("", "ai.onnx"):
            entry.version = LAST_OPSET_OF_8


def has_newer_form(node: onnx.NodeProto, opset: int, constants: Constants) -> bool:
    try:
        return opset > LAST_OPSET_OF_8 and _older(node, opset, constants, {}) is not None
    except defs.SchemaError:  # the whole operator is newer
        return False
    except _NoOlderForm:
        return True


def _older(
    node: onnx.NodeProto, opset: int, constants: Constants, types: dict[str, onnx.TypeProto.Tensor]
) -> onnx.NodeProto | None:
    """Rewrite a node for opset 17. Return None if it needs no change."""
    old, new = defs.get_schema(node.op_type, LAST_OPSET_OF_8), defs.get_schema(node.op_type, opset)
    if old.since_version == new.since_version or node.op_type in ("Constant", "If", "Loop", "Scan"):
        return None
    given: dict[str, Any] = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
    inputs, attributes = list(node.input), dict(given)
    if node.op_type.startswith("Reduce") and "axes" in old.attributes and any(inputs[1:]):
        if (axes := constants.value(inputs.pop())) is None:
            raise _NoOlderForm
        attributes |= {"axes": axes.tolist()} if axes.size else {}
    if "axes" in attributes and node.op_type.startswith("Reduce"):
        attributes.pop("noop_with_empty_axes", None)
    if node.op_type == "Split" and (parts := attributes.pop("num_outputs", None)):
        sizes = types[inputs[0]].shape.dim if inputs[0] in types else ()
        if sizes and sizes[attribute(node, "axis", 0)].dim_value % parts:
            raise _NoOlderForm
    if node.op_type == "GridSample" and attributes.get("mode") in GRID_SAMPLE_MODES:
        attributes["mode"] = GRID_SAMPLE_MODES[attributes["mode"]]
    for name in [name for name in attributes if name not in old.attributes]:
        if name not in new.attributes:
            raise _NoOlderForm
        value, default = attributes.pop(name), new.attributes[name].default_value
        if not (
            set(value) == {1} if name == "dilations" else default.name and value == helper.get_attribute_value(default)
        ):
            raise _NoOlderForm
    if any(inputs[old.max_input :]):
        raise _NoOlderForm
    if (inputs, attributes) == (list(node.input), given):
        return None
    return helper.make_node(node.op_type, inputs[: old.max_input], node.output, node.name, **attributes)
