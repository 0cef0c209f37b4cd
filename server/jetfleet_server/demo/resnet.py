"""Writing a ResNet's published weights as ONNX, so that the demo needs no PyTorch."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from jetfleet_protocol.tensors import Array

BATCH_NORM_PARTS = ("weight", "bias", "running_mean", "running_var")


class GraphWriter:
    """Nodes in order, taking their weights by name from a checkpoint."""

    def __init__(self, checkpoint: Mapping[str, Array]) -> None:
        self.checkpoint = checkpoint
        self._nodes: list[onnx.NodeProto] = []

    def add(self, operator: str, inputs: list[str], output: str | None = None, **attributes: Any) -> str:
        output = output or f"{operator.lower()}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, inputs, [output], name=output, **attributes))
        return output

    def model(self, inputs: Mapping[str, list[int | str]], outputs: Mapping[str, list[int | str]]) -> onnx.ModelProto:
        used = dict.fromkeys(name for node in self._nodes for name in node.input if name in self.checkpoint)
        graph = helper.make_graph(
            self._nodes,
            "model",
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in inputs.items()],
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in outputs.items()],
            [numpy_helper.from_array(np.asarray(self.checkpoint[name]), name) for name in used],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)


def resnet_features(writer: GraphWriter, source: str, prefix: str = "") -> str:
    """The convolutional body of any depth, by the names that torchvision and timm use."""

    def normalised_convolution(source: str, convolution: str, norm: str, stride: int) -> str:
        kernel = f"{prefix}{convolution}.weight"
        padding = writer.checkpoint[kernel].shape[-1] // 2
        convolved = writer.add("Conv", [source, kernel], strides=[stride] * 2, pads=[padding] * 4)
        return writer.add("BatchNormalization", [convolved, *(f"{prefix}{norm}.{part}" for part in BATCH_NORM_PARTS)])

    def has(layer: str) -> bool:
        return f"{prefix}{layer}.weight" in writer.checkpoint

    stem = writer.add("Relu", [normalised_convolution(source, "conv1", "bn1", 2)])
    trunk = writer.add("MaxPool", [stem], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, index in itertools.product(range(1, 5), range(36)):
        if not has(f"{(block := f'layer{stage}.{index}')}.conv1"):
            continue
        depth, stride = 2 + has(f"{block}.conv3"), 2 if stage > 1 and index == 0 else 1
        branch = trunk
        for step in range(1, depth + 1):
            branch = writer.add("Relu", [branch]) if step > 1 else branch
            branch = normalised_convolution(
                branch, f"{block}.conv{step}", f"{block}.bn{step}", stride if step == depth - 1 else 1
            )
        if has(f"{block}.downsample.0"):
            trunk = normalised_convolution(trunk, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        trunk = writer.add("Relu", [writer.add("Add", [trunk, branch])])
    return trunk


def pooled_classifier(writer: GraphWriter, features: str, side: int) -> onnx.ModelProto:
    pooled = writer.add("Flatten", [writer.add("GlobalAveragePool", [features])])
    writer.add("Gemm", [pooled, "fc.weight", "fc.bias"], "logits", transB=1)
    return writer.model({"images": ["batch", 3, side, side]}, {"logits": ["batch", len(writer.checkpoint["fc.bias"])]})


def resnet_classifier(checkpoint: Mapping[str, Array]) -> onnx.ModelProto:
    writer = GraphWriter(checkpoint)
    return pooled_classifier(writer, resnet_features(writer, "images"), 224)
