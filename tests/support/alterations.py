"""A model as a lower precision, or a fault, would change it."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization


def _saved(model, path, suffix):
    onnx.save(model, path := path.with_suffix(f".{suffix}.onnx"))
    return path


def rounded_to_fp16(path, keep_fp32=()):
    """Every weight and every node's output passes through FP16. The CPU would otherwise compute FP16 in FP32."""
    model = onnx.load(path)
    floats = onnx.shape_inference.infer_shapes(model).graph
    rounded = {
        v.name for v in (*floats.value_info, *floats.output) if v.type.tensor_type.elem_type == TensorProto.FLOAT
    }
    for tensor in (tensor for tensor in model.graph.initializer if tensor.data_type == TensorProto.FLOAT):
        tensor.CopyFrom(numpy_helper.from_array(np.float32(np.float16(numpy_helper.to_array(tensor))), tensor.name))
    nodes = []
    for node in model.graph.node:
        nodes.append(node)
        if (name := node.output[0]) in rounded and name not in keep_fp32:
            node.output[0] = f"{name}.exact"
            nodes.append(helper.make_node("Cast", [node.output[0]], [f"{name}.half"], to=TensorProto.FLOAT16))
            nodes.append(helper.make_node("Cast", [f"{name}.half"], [name], to=TensorProto.FLOAT))
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return _saved(model, path, "fp16")


def quantised(path, samples, symmetric=True):
    """By ONNX Runtime's static quantiser, whose default is asymmetric."""

    class Reader(quantization.CalibrationDataReader):
        remaining = iter(samples)

        def get_next(self):
            return next(self.remaining, None)

    options = {"ActivationSymmetric": symmetric}
    target = path.with_suffix(f".int8-{symmetric}.onnx")
    quantization.quantize_static(
        path, target, Reader(), per_channel=True, op_types_to_quantize=["Conv"], extra_options=options
    )
    return target


def with_zeroed(path, weight):
    model = onnx.load(path)
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == weight)
    tensor.CopyFrom(numpy_helper.from_array(np.zeros_like(numpy_helper.to_array(tensor)), weight))
    return _saved(model, path, "zeroed")
