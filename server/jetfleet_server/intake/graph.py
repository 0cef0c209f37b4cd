"""Reading an ONNX graph: its inputs and outputs, and the precision that it declares."""

import copy
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import Precision, TensorSpec
from jetfleet_server.modelfiles.shapes import Input

DTYPES: dict[int, str] = {
    onnx.TensorProto.BOOL: "bool",
    onnx.TensorProto.INT8: "int8",
    onnx.TensorProto.UINT8: "uint8",
    onnx.TensorProto.INT16: "int16",
    onnx.TensorProto.UINT16: "uint16",
    onnx.TensorProto.INT32: "int32",
    onnx.TensorProto.UINT32: "uint32",
    onnx.TensorProto.INT64: "int64",
    onnx.TensorProto.UINT64: "uint64",
    onnx.TensorProto.FLOAT16: "float16",
    onnx.TensorProto.FLOAT: "float32",
    onnx.TensorProto.DOUBLE: "float64",
}


def load_graph(path: Path) -> onnx.ModelProto:
    """Load a graph without its external weights."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.node and model.graph.output):
        raise JetfleetError(f"{path.name} is not a whole ONNX model.", "Export or copy it again.")
    return model


def invalidity(path: Path) -> str | None:
    """Return what onnx's checker says. It refuses much that TensorRT takes, so it is only used to explain a failure."""
    try:
        onnx.checker.check_model(load_graph(path))
    except (onnx.checker.ValidationError, ValueError) as error:
        return " ".join(str(error).split())[:400].rstrip(".")
    return None


def load_whole(path: Path) -> onnx.ModelProto:
    """Load a graph with its weights.

    They are read here because onnx refuses files that are hard links, as these are.
    """
    model = load_graph(path)
    for tensor in stored_tensors(model):
        read_external(tensor, path.parent)
    return model


def read_external(tensor: onnx.TensorProto, folder: Path) -> None:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        place = {entry.key: entry.value for entry in tensor.external_data}
        with (folder / place["location"]).open("rb") as file:
            file.seek(int(place.get("offset", 0)))
            tensor.raw_data = file.read(int(place.get("length", -1)))
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


def stored_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from (tensor for graph in graphs(model.graph) for tensor in graph.initializer)
    yield from (given.t for node in nodes(model) for given in node.attribute if given.HasField("t"))


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and those inside its If, Loop and Scan nodes."""
    yield graph
    for given in (given for node in graph.node for given in node.attribute):
        for inner in [given.g] if given.HasField("g") else given.graphs:
            yield from graphs(inner)


def nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return (node for graph in graphs(model.graph) for node in graph.node)


def reads(node: onnx.NodeProto) -> set[str]:
    """List the tensors that a node reads, including those that the graphs inside it take from outside."""
    inner = [graph for given in node.attribute if given.HasField("g") for graph in graphs(given.g)]
    return {*node.input, *(name for graph in inner for child in graph.node for name in child.input)}


def attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    return next((onnx.helper.get_attribute_value(given) for given in node.attribute if given.name == name), default)


def node_name(node: onnx.NodeProto) -> str:
    return node.name or next(iter(node.output), node.op_type)


def is_standard(node: onnx.NodeProto) -> bool:
    return node.domain in ("", "ai.onnx")


def opset_of(model: onnx.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=1)


def reused_names(model: onnx.ModelProto) -> set[str]:
    """Find names that stand for several tensors, as when both branches of an If have a tensor of one name."""
    names = Counter(
        name
        for graph in graphs(model.graph)
        for name in {
            *(value.name for value in graph.input),
            *(tensor.name for tensor in graph.initializer),
            *(output for node in graph.node for output in node.output),
        }
    )
    return {name for name, count in names.items() if count > 1}


def inferred_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto.Tensor]:
    """Infer the type of every tensor. The types are copied, so that the inferred model's weights can be freed."""
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    values = (value for graph in graphs(model.graph) for value in (*graph.input, *graph.value_info, *graph.output))
    reused = reused_names(model)
    typed = (value for value in values if value.type.tensor_type.elem_type and value.name not in reused)
    return {value.name: copy.deepcopy(value.type.tensor_type) for value in typed}


def inputs_of(model: onnx.ModelProto) -> list[Input]:
    weights = {tensor.name for tensor in model.graph.initializer}  # old exporters list these as inputs too
    inputs = []
    for value in (value for value in model.graph.input if value.name not in weights):
        spec = _spec(value)
        if spec.shape is None:
            raise JetfleetError(f"Input {value.name!r} declares no shape.", "Export the model with its input shapes.")
        inputs.append(
            Input(spec.name, spec.dtype, spec.shape, tuple(d.dim_param for d in value.type.tensor_type.shape.dim))
        )
    if not inputs:
        raise JetfleetError("The model has no inputs.", "Export it with an example input.")
    return inputs


def outputs_of(model: onnx.ModelProto) -> tuple[TensorSpec, ...]:
    return tuple(map(_spec, model.graph.output))


def declared_precision(model: onnx.ModelProto) -> Precision:
    if any(node.op_type == "DequantizeLinear" for node in nodes(model)):
        return "int8"
    weights: Counter[int] = Counter()
    for tensor in model.graph.initializer:
        weights[tensor.data_type] += math.prod(tensor.dims)
    for value in model.graph.input:
        weights[value.type.tensor_type.elem_type] += 1
    return "fp16" if weights[onnx.TensorProto.FLOAT16] > weights[onnx.TensorProto.FLOAT] else "fp32"


def _spec(value: onnx.ValueInfoProto) -> TensorSpec:
    tensor = value.type.tensor_type
    if tensor.elem_type not in DTYPES:
        kind = onnx.TensorProto.DataType.Name(tensor.elem_type).lower() if tensor.elem_type else "no plain tensor"
        raise JetfleetError(
            f"{value.name!r} is {kind}, and a model's inputs and outputs must be arrays of numbers.",
            "Export it with float32 or integers there (for scikit-learn: zipmap=False).",
        )
    sizes = tuple(dim.dim_value if dim.dim_value > 0 else -1 for dim in tensor.shape.dim)
    return TensorSpec(
        name=value.name, dtype=DTYPES[tensor.elem_type], shape=sizes if tensor.HasField("shape") else None
    )
