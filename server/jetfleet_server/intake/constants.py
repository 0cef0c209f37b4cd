"""The small tensors of a graph whose values are known before it runs."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from jetfleet_protocol.tensors import Array
from jetfleet_server.intake.graph import graphs, is_standard, read_external, reused_names

MAX_ELEMENTS = 1 << 16
LITERALS = {"value_int": np.int64, "value_ints": np.int64, "value_float": np.float32, "value_floats": np.float32}


class Constants:
    def __init__(self, model: onnx.ModelProto, folder: Path) -> None:
        self._folder = folder
        self._tensors: dict[str, onnx.TensorProto] = {}
        self._reused = reused_names(model)
        self.learn(model.graph)

    def learn(self, outer: onnx.GraphProto) -> None:
        self._tensors |= {tensor.name: tensor for graph in graphs(outer) for tensor in graph.initializer}
        for node in (
            node for graph in graphs(outer) for node in graph.node if is_standard(node) and node.op_type == "Constant"
        ):
            for given in node.attribute:
                if given.name == "value":
                    self._tensors[node.output[0]] = given.t
                elif given.name in LITERALS:
                    self.add(node.output[0], np.array(onnx.helper.get_attribute_value(given), LITERALS[given.name]))

    def add(self, name: str, array: Array) -> onnx.TensorProto:
        self._tensors[name] = numpy_helper.from_array(array, name)
        return self._tensors[name]

    def type_of(self, name: str) -> int | None:
        """Return a constant's type, or None for a tensor that is not a constant."""
        return self._tensors[name].data_type if name in self._tensors else None

    def shape_of(self, name: str) -> list[int] | None:
        return list(self._tensors[name].dims) if name in self._tensors else None

    def value(self, name: str) -> Array | None:
        tensor = self._tensors.get(name)
        if tensor is None or name in self._reused or math.prod(tensor.dims) > MAX_ELEMENTS:
            return None
        copy = onnx.TensorProto()
        copy.CopyFrom(tensor)
        read_external(copy, self._folder)
        return numpy_helper.to_array(copy)
