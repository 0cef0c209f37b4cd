"""The models that are tried, with answers worked out by NumPy."""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jetfleet_agent.selftest.graphs import Node, model
from jetfleet_protocol.compare import EXACT, RELATIVE
from jetfleet_protocol.manifest import Comparator, Precision, Recipe, ShapeRange, TensorSpec
from jetfleet_protocol.tensors import Array, Tensors

SIDE, SAMPLES = 64, 8
# TensorRT uses a lower precision only where it is faster, which takes wide layers.
WIDE, NARROW = (3, 128, 128, 8), (3, 32, 8)
# Rounding to these types leaves a larger error than this.
LEAST_ERROR = {"fp16": 1e-5, "int8": 3e-3}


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
    wide = _convolutions("fp32", WIDE)
    return [
        wide,
        _in_precision(wide, "fp16", 0.02),
        _in_precision(wide, "int8", 0.2),
        _convolutions("dynamic-batch", NARROW, largest_batch=4),
        _lookup(),
    ]


def precision_notes(precision: str, error: float) -> tuple[str, ...]:
    if error >= LEAST_ERROR.get(precision, 0):
        return ()
    return (f"Too exact for {precision}: TensorRT found other kernels faster, so this did not try {precision}.",)


def _in_precision(case: Case, precision: Precision, limit: float) -> Case:
    comparator = Comparator(kind=RELATIVE, output="y", limit=limit)
    return case._replace(name=precision, recipe=Recipe(precision=precision), comparators=(comparator,))


def _convolutions(name: str, widths: Sequence[int], largest_batch: int = 1) -> Case:
    dice, padded = np.random.default_rng(0), {"kernel_shape": [3, 3], "pads": [1] * 4}
    weights = {
        f"w{layer}": (dice.standard_normal((after, before, 3, 3)) / (3 * before**0.5)).astype(np.float32)
        for layer, (before, after) in enumerate(pairwise(widths))
    }
    nodes, source = [], "x"
    for layer, kernels in enumerate(weights, 1):
        nodes.append(Node("Conv", [source, kernels], f"c{layer}", padded))
        nodes.append(Node("Relu", [f"c{layer}"], source := "y" if layer == len(weights) else f"r{layer}"))
    batch, one = -1 if largest_batch > 1 else 1, (1, 3, SIDE, SIDE)
    inputs = (TensorSpec(name="x", dtype="float32", shape=(batch, *one[1:])),)
    outputs = (TensorSpec(name="y", dtype="float32", shape=(batch, widths[-1], SIDE, SIDE)),)
    profiles = ({"x": ShapeRange(min=one, opt=one, max=(largest_batch, *one[1:]))},) if batch < 0 else ()
    images = [dice.standard_normal((1 + n % largest_batch, *one[1:])).astype(np.float32) for n in range(SAMPLES)]
    return Case(
        name,
        model(nodes, weights, inputs, outputs),
        inputs,
        outputs,
        Recipe(precision="fp32", profiles=profiles),
        (Comparator(kind=RELATIVE, output="y", limit=0.01),),
        [{"x": image} for image in images],
        [{"y": reduce(_layer, weights.values(), image)} for image in images],
    )


def _lookup() -> Case:
    """Make a case with int64 tensors, which TensorRT 8 narrows on the way in and widens on the way out."""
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


def _layer(images: Array, kernels: Array) -> Array:
    windows = sliding_window_view(np.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))  # type: ignore[call-overload,unused-ignore]
    return np.asarray(np.einsum("bchwij,ocij->bohw", windows, kernels, optimize=True)).clip(min=0)
