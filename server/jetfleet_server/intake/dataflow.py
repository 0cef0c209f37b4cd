"""What follows from the way values flow through a graph."""

from collections import defaultdict

import onnx

from jetfleet_server.intake.constants import Constants
from jetfleet_server.intake.graph import inputs_of, nodes, reads

RANKING = {"TopK", "NonMaxSuppression"}
SIZED_BY_DATA = {"NonZero", "NonMaxSuppression", "Compress", "Unique"}
DECIDING = {"ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Round"}
VALUES_UNCHANGED = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "QuantizeLinear", "DequantizeLinear"}
BETWEEN_SUM_AND_ROOT = {"Add", "Mul", "Div", "Max", "Clip"}
LONGEST_WAY_TO_ROOT = 3


def outputs_after(model: onnx.ModelProto, operators: set[str]) -> list[str]:
    reached: set[str] = set()
    for node in model.graph.node:
        if node.op_type in operators or (node.op_type != "Shape" and reached & reads(node)):
            reached.update(node.output)
    return [output.name for output in model.graph.output if output.name in reached]


def data_dependent(model: onnx.ModelProto) -> set[str]:
    """Find the tensors that depend on the values of the model's inputs, and not only on their shapes."""
    values, sizes = {given.name for given in inputs_of(model)}, set[str]()
    for node in nodes(model):
        read = reads(node)
        if read & sizes or (node.op_type in SIZED_BY_DATA and read & values):
            sizes.update(node.output)
        if read & (sizes if node.op_type in ("Shape", "Size") else values):
            values.update(node.output)
    return values


def activated_outputs(model: onnx.ModelProto) -> set[str]:
    """Find the outputs that have been through a softmax or a sigmoid."""
    activated: set[str] = set()
    for node in model.graph.node:
        passed_on = node.op_type in (*VALUES_UNCHANGED, "Transpose", "Resize") and activated & set(node.input[:1])
        if passed_on or node.op_type in ("Softmax", "Sigmoid", "HardSigmoid"):
            activated.update(node.output)
    return activated & {output.name for output in model.graph.output}


def overflow_prone(model: onnx.ModelProto, constants: Constants) -> tuple[str, ...]:
    """Find the tensors of each written-out normalisation. Its squares pass FP16's 65504 once a value passes 256."""
    makers = {output: node for node in nodes(model) for output in node.output}
    users: dict[str, list[onnx.NodeProto]] = defaultdict(list)
    for node in nodes(model):
        for name in node.input:
            users[name].append(node)
    prone: list[onnx.NodeProto] = []
    for square in (node for node in nodes(model) if _squares(node, constants)):
        for total in (node for node in users[square.output[0]] if node.op_type in ("ReduceMean", "ReduceSum")):
            if way := _way_to_root(total, users, LONGEST_WAY_TO_ROOT):
                division = [node for node in users[way[-1].output[0]] if node.op_type in ("Div", "Reciprocal")]
                prone += [*_centring(square, makers), square, *way, *division]
    return tuple(dict.fromkeys(node.output[0] for node in prone))


def _squares(node: onnx.NodeProto, constants: Constants) -> bool:
    if node.op_type == "Pow":
        power = constants.value(node.input[1])
        return power is not None and bool((power == 2).all())
    return node.op_type == "Mul" and node.input[0] == node.input[1]


def _centring(square: onnx.NodeProto, makers: dict[str, onnx.NodeProto]) -> list[onnx.NodeProto]:
    difference = makers.get(square.input[0])
    mean = makers.get(difference.input[1]) if difference and difference.op_type == "Sub" else None
    return [mean, difference] if difference and mean and mean.op_type == "ReduceMean" else []


def _way_to_root(node: onnx.NodeProto, users: dict[str, list[onnx.NodeProto]], steps: int) -> list[onnx.NodeProto]:
    for user in users[node.output[0]] if steps else ():
        if user.op_type in ("Sqrt", "Pow"):
            return [node, user]
        if user.op_type in BETWEEN_SUM_AND_ROOT and (rest := _way_to_root(user, users, steps - 1)):
            return [node, *rest]
    return []
