"""An FP16 graph for TensorRT 11, which has no FP16 flag and takes precision from the graph alone."""

import warnings
from collections.abc import Collection
from graphlib import TopologicalSorter

import numpy as np
import onnx
from onnx.inliner import inline_local_functions
from onnxruntime.transformers.float16 import convert_float_to_float16

from jetfleet_server.intake.folding import drop_unused
from jetfleet_server.intake.graph import attribute, graphs, nodes, reads

MAX_PROTOBUF_BYTES = (2 << 30) - (64 << 20)


def to_fp16(model: onnx.ModelProto, weight_bytes: int, keep_fp32: Collection[str] = ()) -> onnx.ModelProto:
    """Convert a graph to FP16. Its inputs and outputs keep their types."""
    if model.functions:
        model = inline_local_functions(model, convert_version=True)
    for given in (given for node in nodes(model) if node.op_type == "Constant" for given in node.attribute):
        if given.name in ("value_float", "value_floats"):  # the converter sees only tensors
            value = np.array(onnx.helper.get_attribute_value(given), np.float32)
            given.CopyFrom(onnx.helper.make_attribute("value", onnx.numpy_helper.from_array(value)))
    for number, node in enumerate(nodes(model)):  # the converter goes by names, and makes its own from them
        node.name = f"{node.name or node.op_type}#{number}"
    kept = [node.name for node in nodes(model) if node.output and node.output[0] in keep_fp32]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        half: onnx.ModelProto = convert_float_to_float16(
            model, keep_io_types=True, disable_shape_infer=weight_bytes > MAX_PROTOBUF_BYTES, node_block_list=kept
        )
    for graph in list(graphs(half.graph))[::-1]:
        _skip_round_trips(graph, set(kept))
        _sort_nodes(graph)
    drop_unused(half)
    return half


def _skip_round_trips(graph: onnx.GraphProto, kept: set[str]) -> None:
    """Remove the converter's casts to FP16 and back between two FP32 nodes, which would cause the very overflow."""
    makers = {output: node for node in graph.node for output in node.output}

    def before_cast(name: str, kind: int) -> str:
        cast = makers.get(name)
        return cast.input[0] if cast and cast.op_type == "Cast" and attribute(cast, "to", 0) == kind else ""

    for node in (node for node in graph.node if node.name in kept):
        for index, name in enumerate(node.input):
            source = before_cast(before_cast(name, onnx.TensorProto.FLOAT), onnx.TensorProto.FLOAT16)
            if source in makers and makers[source].name in kept:
                node.input[index] = source


def _sort_nodes(graph: onnx.GraphProto) -> None:
    """Put the nodes in order, since the converter appends its casts at the end."""
    makers = {output: index for index, node in enumerate(graph.node) for output in node.output if output}
    needs = {
        index: sorted({makers[name] for name in reads(node) if name in makers}) for index, node in enumerate(graph.node)
    }
    ordered = [graph.node[index] for index in TopologicalSorter(needs).static_order()]
    graph.ClearField("node")
    graph.node.extend(ordered)
