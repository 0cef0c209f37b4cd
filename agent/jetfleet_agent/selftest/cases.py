"""The models that are tried, with answers worked out by NumPy."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jetfleet_agent.selftest.graphs import Node, model
from jetfleet_protocol.compare import EXACT, RELATIVE
from jetfleet_protocol.manifest import Comparator, Precision, Recipe, ShapeRange, TensorSpec
from jetfleet_protocol.tensors import Array, Tensors

SIDE, CHANNELS, SAMPLES = 64, 32, 8


class Case(NamedTuple):
    name: str
    onnx: bytes
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    recipe: Recipe
    comparators: tuple[Comparator, ...]
    samples: list[Tensors]
    expected: list[Tensors]


def all_cases() -> list[Case]:
    return [
        _convolutions("fp32", "fp32", 0.01),
        _convolutions("fp16", "fp16", 0.02),
        _convolutions("int8", "int8", 0.2),
        _convolutions("dynamic-batch", "fp32", 0.01, largest_batch=4),
        _lookup(),
    ]


def _convolutions(name: str, precision: Precision, limit: float, largest_batch: int = 1) -> Case:
    dice, padded = np.random.default_rng(0), {"kernel_shape": [3, 3], "pads": [1] * 4}
    first, second = (
        (dice.standard_normal((CHANNELS, channels, 3, 3)) / (3 * channels**0.5)).astype(np.float32)
        for channels in (3, CHANNELS)
    )
    nodes = [Node("Conv", ["x", "w1"], "c", padded), Node("Relu", ["c"], "r"), Node("Conv", ["r", "w2"], "y", padded)]
    batch, one = -1 if largest_batch > 1 else 1, (1, 3, SIDE, SIDE)
    inputs = (TensorSpec(name="x", dtype="float32", shape=(batch, *one[1:])),)
    outputs = (TensorSpec(name="y", dtype="float32", shape=(batch, CHANNELS, SIDE, SIDE)),)
    profiles = ({"x": ShapeRange(min=one, opt=one, max=(largest_batch, *one[1:]))},) if batch < 0 else ()
    images = [dice.standard_normal((1 + n % largest_batch, *one[1:])).astype(np.float32) for n in range(SAMPLES)]
    return Case(
        name,
        model(nodes, {"w1": first, "w2": second}, inputs, outputs),
        inputs,
        outputs,
        Recipe(precision=precision, profiles=profiles),
        (Comparator(kind=RELATIVE, output="y", limit=limit),),
        [{"x": image} for image in images],
        [{"y": _convolve(np.maximum(_convolve(image, first), 0), second)} for image in images],
    )


def _lookup() -> Case:
    """TensorRT 8 has no int64, so it is narrowed on the way in and widened on the way out."""
    dice = np.random.default_rng(0)
    table = dice.standard_normal((100, 16)).astype(np.float32)
    nodes = [Node("Gather", ["table", "ids"], "rows"), Node("ArgMax", ["rows"], "best", {"axis": 2, "keepdims": 0})]
    inputs, outputs = ((TensorSpec(name=name, dtype="int64", shape=(1, 8)),) for name in ("ids", "best"))
    ids = dice.integers(0, 100, (SAMPLES, 1, 8), np.int64)
    return Case(
        "int64",
        model(nodes, {"table": table}, inputs, outputs),
        inputs,
        outputs,
        Recipe(),
        (Comparator(kind=EXACT, output="best", limit=0),),
        [{"ids": each} for each in ids],
        [{"best": table[each].argmax(2)} for each in ids],
    )


def _convolve(images: Array, kernels: Array) -> Array:
    windows = sliding_window_view(np.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))  # type: ignore[call-overload,unused-ignore]
    return np.asarray(np.einsum("bchwij,ocij->bohw", windows, kernels, optimize=True))
