"""The forms of operators that some TensorRT parser refuses, by attribute, type, rank or computed input.

They are read from the parser's source for 8.0 to 10.1, and held by benchmarks.forecast to the real 8.5.2 and to
TensorRT for RTX, which stands for 11. Where those disagree, the releases between are in doubt.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from jetfleet_protocol.manifest import Release

OLDEST: Release = (8, 0)
UNREAD: Release = (10, 2)  # the first release whose source was not read
ELEVEN: Release = (11, 0)
ALLOWZERO_OPSET = 14
MAX_TOP_K = 3840
INTEGERS = ("int32", "int64")
NO_TENSORRT_TYPES = ("int16", "uint16", "uint32", "uint64", "string", "complex64", "complex128")

SYMMETRIC_QDQ = (
    "Quantise it to symmetric Q/DQ in int8 (ONNX Runtime: QuantFormat.QDQ, QuantType.QInt8, ActivationSymmetric), "
    "or push the float model with --precision int8."
)
FIXED = "Export the model with fixed shapes, and with that value as a constant."
AS_FLOAT = "Export the model with float32 there."
CAST_FIRST = "Export the model with a Cast to float32 first."
WITHOUT = "Export the model without that form of it."
OPSET_13 = "Export the model for opset 13."
WITHOUT_NMS = (
    "Export the model with a fixed K. For a torchvision detector, leave out its postprocessing: return each anchor's "
    "centre, size and class scores as N x (4 + classes) x anchors, and push it with --task yolov8 --resize stretch."
)


class Node(Protocol):
    """What is known of one node before the graph runs. Inputs are named by their place."""

    opset: int
    outputs: int
    has_newer_form: bool
    branches_differ: bool

    def attribute(self, name: str, default: Any = None) -> Any: ...
    def has(self, place: int) -> bool: ...
    def types(self, *places: int) -> set[str]: ...  # with no places, of all its inputs and outputs
    def rank(self, place: int) -> int: ...  # -1 where it is unknown
    def shape(self, place: int) -> Sequence[int]: ...
    def values(self, place: int) -> list[Any]: ...  # none unless it is a small constant
    def computed(self, *places: int) -> bool: ...  # one of them is given, and is no constant
    def from_data(self, *places: int) -> bool: ...  # one depends on the values of the model's inputs
    def is_input(self, *places: int) -> bool: ...  # one is an input of the model itself


class Limit(NamedTuple):
    operators: str  # or * for any, but for those that follow it
    applies: Callable[[Node], Any]
    text: str
    since: Release | None  # the first release that is known to take it
    remedy: str = WITHOUT
    doubt_from: Release | None = None  # from here until `since`, it may or may not
    doubt_until: Release | None = None  # from here on it is refused for certain

    def is_certain(self, release: Release) -> bool:
        if self.doubt_until and release >= self.doubt_until:
            return True
        return self.doubt_from is None or release < self.doubt_from

    def covers(self, operator: str) -> bool:
        first, *others = self.operators.split()
        return operator not in others if first == "*" else operator in (first, *others)


def _typed(*types: str, at: Sequence[int] = (0,)) -> Callable[[Node], bool]:
    return lambda node: bool(node.types(*at) & set(types))


def _has_zero_point(node: Node) -> bool:
    return any(node.values(2)) or "uint8" in node.types(2) or (not node.has(2) and "uint8" in node.types())


def _scales(node: Node) -> int:
    return 2 if node.opset > 10 else 1  # opset 11 put `roi` before them


def _both_ways_differ(node: Node) -> bool:
    names = node.attribute("activations", [])
    return bool(node.attribute("direction") == "bidirectional" and names[: len(names) // 2] != names[len(names) // 2 :])


def _dilated(node: Node) -> bool:
    return set(node.attribute("dilations", [1])) != {1}


OTHER_REDUCTIONS = (
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSumSquare"
)
QUANTISING = "QuantizeLinear DequantizeLinear"
RESIZES = "Resize Upsample"
COORDINATES = ("half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn", "asymmetric", "align_corners")
ACTIVATIONS = "Relu LeakyRelu PRelu Elu Selu Sigmoid HardSigmoid Tanh Softplus Softsign ThresholdedRelu"

LIMITS = {
    # Types
    "uint8": Limit("Input Output", _typed("uint8"), "uint8", (8, 5), AS_FLOAT),
    "no_such_type": Limit(
        "Input Output", _typed(*NO_TENSORRT_TYPES), "a type of 16 bits, or an unsigned one", None, AS_FLOAT
    ),
    "inner_type": Limit(
        "Cast",
        lambda n: n.types() & set(NO_TENSORRT_TYPES),
        "a type of 16 bits, or an unsigned one",
        None,
        AS_FLOAT,
        OLDEST,
    ),
    "inner_uint8": Limit(
        f"* Input Output Cast CastLike Identity Constant Shape Transpose Reshape Squeeze Unsqueeze Equal {QUANTISING}",
        lambda n: "uint8" in n.types(),
        "uint8, which only a Cast may read,",
        None,
        CAST_FIRST,
    ),
    "moved_uint8": Limit(
        "Transpose Reshape Squeeze Unsqueeze",
        _typed("uint8"),
        "uint8, which only a Cast may read,",
        None,
        CAST_FIRST,
        UNREAD,
    ),
    "equal_uint8": Limit("Equal", _typed("uint8"), "uint8", None, CAST_FIRST, (8, 5)),
    "integer_uint8": Limit(
        "Cast",
        lambda n: "uint8" in n.types() and n.types() & {*INTEGERS, "bool", "int8"},
        "uint8 to or from another integer",
        None,
        AS_FLOAT,
        (8, 6),
    ),
    "integer_power": Limit("Pow", _typed(*INTEGERS, at=(0, 1)), "integers", (10, 0), AS_FLOAT),
    "integer_ranking": Limit("ArgMax ArgMin TopK", _typed(*INTEGERS), "integers", (8, 5), AS_FLOAT),
    "integer_activation": Limit(f"{ACTIVATIONS} {RESIZES}", _typed(*INTEGERS), "integers", (8, 5), AS_FLOAT),
    "int8_clip": Limit("Clip", _typed("int8"), "int8", None, AS_FLOAT),
    "bool_gather": Limit(
        "Gather GatherElements GatherND DepthToSpace SpaceToDepth", _typed("bool"), "booleans", (8, 5), AS_FLOAT
    ),
    "bool_tile": Limit("Tile", _typed("bool"), "booleans", (8, 2), AS_FLOAT),
    "bool_where": Limit("Where", _typed("bool", at=(1,)), "booleans to choose from", (8, 5), AS_FLOAT),
    "bool_reduction": Limit(f"ReduceSum {OTHER_REDUCTIONS}", _typed("bool"), "booleans", None, AS_FLOAT, OLDEST),
    "float_remainder": Limit(
        "Mod", lambda n: not n.attribute("fmod") and n.types(0) - {*INTEGERS}, "fmod=0 on anything but integers", None
    ),
    "half_celu": Limit("Celu", _typed("float16"), "float16", None, AS_FLOAT, OLDEST),
    "half_range": Limit("Range", _typed("float16"), "float16", None, AS_FLOAT),
    "zero_point": Limit(QUANTISING, _has_zero_point, "a zero point that is not an int8 0", None, SYMMETRIC_QDQ),
    "int32_bias": Limit(
        "DequantizeLinear", _typed("int32"), "an int32 input", ELEVEN, "Quantise it with the biases left as floats."
    ),
    # Inputs that must be known beforehand
    "computed_k": Limit("TopK", lambda n: n.computed(1), "a K that is not a constant", (8, 6), WITHOUT_NMS),
    "data_k": Limit(
        "TopK",
        lambda n: n.from_data(1) and not n.is_input(1),
        "a K that depends on the data",
        None,
        WITHOUT_NMS,
        (8, 6),
    ),
    "computed_axes": Limit(
        "ReduceSum CumSum", lambda n: n.computed(1), "axes that are not a constant", ELEVEN, FIXED, UNREAD
    ),
    "data_axes": Limit(
        "ReduceSum Squeeze Unsqueeze", lambda n: n.from_data(1), "axes that depend on the data", None, FIXED
    ),
    # Older parsers take these three, and ignore the axes or the dilations. The output check then fails the engine.
    "ignored_axes": Limit(
        OTHER_REDUCTIONS, lambda n: n.computed(1), "axes that are not a constant", ELEVEN, FIXED, OLDEST
    ),
    "ignored_data_axes": Limit(
        OTHER_REDUCTIONS, lambda n: n.from_data(1), "axes that depend on the data", None, FIXED, OLDEST, (10, 0)
    ),
    "ignored_dilations": Limit("LpPool", _dilated, "dilations", None, doubt_from=OLDEST),
    "computed_squeeze": Limit(
        "Squeeze", lambda n: n.computed(1), "axes that are not a constant", ELEVEN, FIXED, UNREAD
    ),
    "computed_unsqueeze": Limit(
        "Unsqueeze", lambda n: n.computed(1), "axes that are not a constant", ELEVEN, FIXED, (8, 4)
    ),
    "data_slice_axes": Limit(
        "Slice Pad", lambda n: n.from_data(3), "axes that depend on the data", ELEVEN, FIXED, UNREAD
    ),
    "computed_pads": Limit("Pad", lambda n: n.computed(1, 2), "pads that are not a constant", (8, 2), FIXED),
    "computed_split": Limit("Split", lambda n: n.computed(1), "sizes that are not a constant", (8, 2), FIXED),
    "computed_scales": Limit(
        RESIZES, lambda n: n.computed(_scales(n)) and not n.has(3), "scales that are not a constant", (8, 4), FIXED
    ),
    "input_scales": Limit(
        RESIZES,
        lambda n: n.is_input(_scales(n)) and not n.has(3),
        "scales that are an input of the model",
        None,
        FIXED,
        OLDEST,
    ),
    "computed_range": Limit(
        "Range",
        lambda n: n.computed(0, 1, 2) and n.types(0) - {*INTEGERS},
        "floats that are not constants",
        (8, 4),
        FIXED,
    ),
    "input_range": Limit(
        "Range OneHot",
        lambda n: n.is_input(1) and n.types(1) - {*INTEGERS},
        "a size that is a float input",
        None,
        FIXED,
        OLDEST,
    ),
    "data_depth": Limit("OneHot", lambda n: n.from_data(1), "a depth that depends on the data", (8, 6), FIXED),
    "computed_bias": Limit(
        "Conv", lambda n: n.computed(2) and not n.computed(1), "a bias that is not a constant", (10, 0), FIXED, OLDEST
    ),
    "computed_norm": Limit(
        "InstanceNormalization",
        lambda n: n.computed(1, 2),
        "a scale or bias that is not a constant",
        (10, 0),
        FIXED,
        (8, 6),
    ),
    "computed_training": Limit(
        "Dropout", lambda n: n.computed(2) or any(n.values(2)), "training_mode", None, "Export the model for inference."
    ),
    "computed_step": Limit("STFT", lambda n: n.computed(1), "a step that is not a constant", None, FIXED),
    # Attributes
    "past_17": Limit(
        "*",
        lambda n: n.has_newer_form,
        "inputs or attributes from past opset 17",
        (10, 0),
        "Export the model for opset 17.",
        OLDEST,
    ),
    "function": Limit(
        "Function", lambda n: True, "a local function as its body", (10, 0), "Export the model without functions."
    ),
    "shape_slice": Limit(
        "Shape", lambda n: n.attribute("start") or n.attribute("end") is not None, "start or end", (8, 5), OPSET_13
    ),
    "allowzero": Limit("Reshape", lambda n: n.attribute("allowzero"), "allowzero", (8, 5), OPSET_13),
    "no_allowzero": Limit(
        "Reshape",
        lambda n: n.opset >= ALLOWZERO_OPSET and n.attribute("allowzero") is None,
        "no allowzero in opset 14 or later",
        (8, 4),
        OPSET_13,
    ),
    "large_k": Limit(
        "TopK",
        lambda n: max([*n.values(1), n.attribute("k", 0)]) > MAX_TOP_K,
        f"a K over {MAX_TOP_K}",
        None,
        f"Export the model with a K of {MAX_TOP_K} or less.",
        (10, 10),
    ),
    "training": Limit(
        "BatchNormalization",
        lambda n: n.attribute("training_mode"),
        "training_mode",
        None,
        "Export the model for inference.",
    ),
    "dilated_pool": Limit("AveragePool MaxPool", _dilated, "dilations", None),
    "high_norm": Limit("LpPool GlobalLpPool LpNormalization", lambda n: n.attribute("p", 2) > 2, "a p over 2", None),
    "cubic": Limit("Resize", lambda n: n.attribute("mode") == "cubic", "cubic interpolation", (8, 5)),
    "coordinates": Limit(
        "Resize",
        lambda n: n.attribute("coordinate_transformation_mode", "half_pixel") not in COORDINATES,
        "that coordinate_transformation_mode",
        None,
    ),
    "antialias": Limit(
        "Resize",
        lambda n: n.attribute("antialias") or n.attribute("keep_aspect_ratio_policy", "stretch") != "stretch",
        "antialias or keep_aspect_ratio_policy",
        None,
        doubt_from=OLDEST,
    ),
    "pad_mode": Limit(
        "Pad", lambda n: n.attribute("mode", "constant") != "constant", "a mode other than constant", (8, 2)
    ),
    "wrapped_pad": Limit("Pad", lambda n: n.attribute("mode") == "wrap", "the mode wrap", (10, 0)),
    "scatter_reduction": Limit(
        "ScatterND ScatterElements",
        lambda n: n.attribute("reduction", "none") != "none",
        "a reduction",
        ELEVEN,
        doubt_from=OLDEST,
    ),
    "coupled_gates": Limit("LSTM", lambda n: n.attribute("input_forget"), "input_forget", None),
    "both_ways": Limit("LSTM GRU RNN", _both_ways_differ, "other activations in each direction", None),
    "odd_einsum": Limit(
        "Einsum",
        lambda n: (
            "..." in n.attribute("equation", "")
            or any(
                len(set(t)) < len(t) for t in n.attribute("equation", "").replace(" ", "").replace("->", ",").split(",")
            )
        ),
        "an ellipsis or a diagonal",
        (10, 0),
        doubt_from=(8, 6),
    ),
    "attention": Limit(
        "Attention",
        lambda n: n.outputs > 1 or n.attribute("softcap") or n.attribute("softmax_precision"),
        "a cache, softcap or softmax_precision",
        None,
    ),
    "attention_shapes": Limit(
        "Attention",
        lambda n: n.shape(1)[-1:] != n.shape(2)[-1:] or (n.has(3) and n.attribute("is_causal")),
        "keys and values of different sizes, or a mask beside is_causal,",
        None,
        doubt_from=OLDEST,
    ),
    "odd_cache": Limit(
        "TensorScatter",
        lambda n: n.attribute("mode", "linear") != "linear" or n.rank(0) != 4,
        "a circular cache, or one that is not of rank 4,",
        None,
    ),
    "stock_plugin": Limit("DeformConv", lambda n: True, "its need of NVIDIA's plugin", None, doubt_from=(10, 1)),
    # Outputs and ranks
    "more_outputs": Limit(
        "MaxPool LayerNormalization", lambda n: n.outputs > 1, "more than one output", None, doubt_from=(8, 6)
    ),
    "branches": Limit(
        "If",
        lambda n: n.branches_differ,
        "branches that give different shapes",
        None,
        "Export the model with fixed shapes, and without squeeze(dim) on a size that varies.",
    ),
    "high_trilu": Limit("Trilu", lambda n: n.rank(0) > 3, "a rank over 3", (8, 6)),
    "volume_sample": Limit("GridSample", lambda n: n.rank(0) > 4, "a rank over 4", ELEVEN, doubt_from=(8, 6)),
    "high_rank": Limit("*", lambda n: n.rank(0) > 8, "a rank over 8", None),
}
