"""An FP16 graph for TensorRT 11, which has no FP16 flag and takes precision from the graph alone."""

import warnings
from graphlib import TopologicalSorter

import onnx
from onnxruntime.transformers.float16 import convert_float_to_float16

from jetfleet_server.intake.graph import graphs

MAX_PROTOBUF_BYTES = (2 << 30) - (64 << 20)


def to_fp16(model: onnx.ModelProto, weight_bytes: int) -> onnx.ModelProto:
    """Inputs and outputs keep their types."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        half: onnx.ModelProto = convert_float_to_float16(
            model, keep_io_types=True, disable_shape_infer=weight_bytes > MAX_PROTOBUF_BYTES
        )
    for graph in list(graphs(half.graph))[::-1]:
        _sort_nodes(graph)
    return half


def _sort_nodes(graph: onnx.GraphProto) -> None:
    """The converter appends its casts at the end."""
    makers = {output: index for index, node in enumerate(graph.node) for output in node.output if output}
    needs = {
        index: sorted({makers[name] for name in _reads(node) if name in makers})
        for index, node in enumerate(graph.node)
    }
    ordered = [graph.node[index] for index in TopologicalSorter(needs).static_order()]
    graph.ClearField("node")
    graph.node.extend(ordered)


def _reads(node: onnx.NodeProto) -> set[str]:
    """Including what the graphs inside it take from outside."""
    inner = [graph for attribute in node.attribute if attribute.HasField("g") for graph in graphs(attribute.g)]
    return {*node.input, *(name for graph in inner for child in graph.node for name in child.input)}
