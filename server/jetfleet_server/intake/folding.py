"""Computing ahead of time what a graph derives from constants and fixed shapes."""

import copy
import warnings
from contextlib import suppress

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from jetfleet_protocol.tensors import Array
from jetfleet_server.intake.constants import MAX_ELEMENTS, Constants
from jetfleet_server.intake.graph import attribute, graphs, inferred_types, is_standard, opset_of, reads

MAX_PASSES = 8  # each can settle shapes for the next
# Q/DQ around a weight tells TensorRT its INT8 range, and must stay.
NEVER_FOLDED = ("Constant", "QuantizeLinear", "Random", "Bernoulli", "Multinomial", "Dropout", "If", "Loop", "Scan")


def fold_constants(model: onnx.ModelProto, constants: Constants) -> None:
    results = {output.name for output in model.graph.output}
    for _ in range(MAX_PASSES):
        types, folded = inferred_types(model), []
        for index, node in enumerate(model.graph.node):
            values = None if results & set(node.output) else _evaluate(node, opset_of(model), constants, types)
            if values is not None:
                folded.append(index)
                model.graph.initializer.extend(map(constants.add, node.output, values))
        for index in reversed(folded):
            del model.graph.node[index]
        if not (_settle_branches(model.graph, constants) or folded):
            break


def _settle_branches(graph: onnx.GraphProto, constants: Constants) -> bool:
    """Put in the place of each If whose condition is a constant the branch that it takes."""
    settled = False
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type != "If" or not is_standard(node) or (condition := constants.value(node.input[0])) is None:
            continue
        branch = attribute(node, "then_branch" if condition.all() else "else_branch", None)
        own = {
            *(name for inner in branch.node for name in inner.output),
            *(tensor.name for tensor in branch.initializer),
        }
        names = {name: f"{node.output[0]}/{name}" for name in own if name}  # another If may use the same ones
        for inner in graphs(branch):
            for child in inner.node:
                child.input[:] = [names.get(name, name) for name in child.input]
                child.output[:] = [names.get(name, name) for name in child.output]
            values: list[onnx.ValueInfoProto | onnx.TensorProto] = [*inner.output, *inner.initializer]
            for value in values:
                value.name = names.get(value.name, value.name)
        ends = [
            onnx.helper.make_node("Identity", [own.name], [name])
            for own, name in zip(branch.output, node.output, strict=True)
        ]
        graph.initializer.extend(branch.initializer)
        constants.learn(branch)
        inlined = [copy.deepcopy(child) for child in (*branch.node, *ends)]
        del graph.node[index]
        for child in reversed(inlined):
            graph.node.insert(index, child)
        settled = True
    return settled


def drop_unused(model: onnx.ModelProto) -> None:
    graph = model.graph
    needed = {output.name for inner in graphs(graph) for output in inner.output}
    for index in reversed(range(len(graph.node))):
        if needed & set(graph.node[index].output):
            needed |= reads(graph.node[index])
        else:
            del graph.node[index]
    needed |= {value.name for value in graph.input}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]


def _evaluate(
    node: onnx.NodeProto, opset: int, constants: Constants, types: dict[str, onnx.TypeProto.Tensor]
) -> list[Array] | None:
    if not is_standard(node) or node.op_type.startswith(NEVER_FOLDED) != (node.op_type == "ConstantOfShape"):
        return None
    if node.op_type == "Shape" and (known := types.get(node.input[0])) and known.HasField("shape"):
        sizes = [dim.dim_value for dim in known.shape.dim][attribute(node, "start", 0) : attribute(node, "end", None)]
        return [np.array(sizes, np.int64)] if all(size > 0 for size in sizes) else None
    names = [name for name in node.input if name]
    if any(constants.type_of(name) is None for name in names):
        return None
    if node.op_type == "DequantizeLinear" and constants.type_of(names[0]) != onnx.TensorProto.INT32:
        return None
    inputs = {name: constants.value(name) for name in names}
    if any(value is None for value in inputs.values()):
        return None
    # The reference evaluator lacks some operators, and whatever it cannot do simply stays in the graph.
    with suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        values = ReferenceEvaluator(node, opsets={"": opset}).run(None, inputs)
        if all(isinstance(value, np.ndarray | np.generic) and value.size <= MAX_ELEMENTS for value in values):
            return list(map(np.asarray, values))
    return None
