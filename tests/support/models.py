"""Small ONNX models, each with one trait that matters."""

import itertools

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

node = helper.make_node
_numbers = itertools.count(1)


def save(folder, nodes, inputs, outputs, weights=None, opset=13, domains=(), **options):
    """`inputs` and `outputs` map names to a shape, or to (dtype, shape)."""

    def values(tensors):
        typed = {name: spec if isinstance(spec, tuple) else ("float32", spec) for name, spec in tensors.items()}
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
            for name, (dtype, shape) in typed.items()
        ]

    initializers = [numpy_helper.from_array(np.asarray(array), name) for name, array in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", values(inputs), values(outputs), initializers)
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
    path = folder / f"model-{next(_numbers)}.onnx"
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8 if opset < 19 else 10), path, **options)
    return path


def normal(*shape, scale=1.0, seed=0):
    return (np.random.default_rng([seed, *shape]).normal(size=shape) * scale).astype(np.float32)


def npz(folder, **arrays):
    path = folder / f"arrays-{next(_numbers)}.npz"
    np.savez(path, **arrays)
    return path


def reference(path, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True))


def relative_error(actual, expected):
    return float(np.linalg.norm(actual.astype(np.float64) - expected) / max(np.linalg.norm(expected), 1e-12))


X = {"x": np.array([[1, 2, 3, 4]], np.float32)}


def scaler(folder, factor=2.0):
    """y = factor * x, for x of batch by 4."""
    weights = {"w": np.eye(4, dtype=np.float32) * factor}
    return save(folder, [node("MatMul", ["x", "w"], ["y"])], {"x": ["batch", 4]}, {"y": ["batch", 4]}, weights)


def heavy(folder, megabytes, seed=0, **options):
    """Like `scaler` from outside, with incompressible weights."""
    width = (megabytes << 20) // 32
    nodes = [node("MatMul", ["x", "up"], ["wide"]), node("MatMul", ["wide", "down"], ["y"])]
    weights = {"up": normal(4, width, seed=seed), "down": normal(width, 4, scale=0.01, seed=seed)}
    return save(folder, nodes, {"x": ["batch", 4]}, {"y": ["batch", 4]}, weights, **options)


def convolutions(folder, shape=(1, 3, 32, 32), scales=(0.2, 0.03, 0.03)):
    channels, nodes, weights, source = (3, 128, 128, 8), [], {}, "x"
    for index, scale in enumerate(scales):
        weights[f"w{index}"] = normal(channels[index + 1], channels[index], 3, 3, scale=scale)
        nodes.append(node("Conv", [source, f"w{index}"], ["y" if index == 2 else f"c{index}"], pads=[1] * 4))
        if index < 2:
            nodes.append(node("Relu", [f"c{index}"], [source := f"r{index}"]))
    return save(folder, nodes, {"x": list(shape)}, {"y": [shape[0], 8, *shape[2:]]}, weights)


def overflowing(folder):
    """Builds without complaint in FP16, where its second layer passes 65504."""
    return convolutions(folder, scales=(100, 100, 0.001))


def quantised(folder):
    """Symmetric Q/DQ around one convolution."""
    nodes = [node("Conv", ["x_real", "w_real"], ["c"], pads=[1] * 4, kernel_shape=[3, 3]), node("Relu", ["c"], ["y"])]
    for name in ("x", "w"):
        nodes[:0] = [
            node("QuantizeLinear", [name, f"{name}_scale", "zero"], [f"{name}_int"]),
            node("DequantizeLinear", [f"{name}_int", f"{name}_scale", "zero"], [f"{name}_real"]),
        ]
    weights = {"w": normal(32, 32, 3, 3, scale=0.1), "x_scale": np.float32(0.03), "w_scale": np.float32(0.003)}
    return save(folder, nodes, {"x": [1, 32, 16, 16]}, {"y": [1, 32, 16, 16]}, weights | {"zero": np.int8(0)})


def embedding(folder):
    """int64 in and out, two inputs and two outputs, with a dynamic length."""
    nodes = [
        node("Gather", ["table", "ids"], ["vectors"]),
        node("Add", ["vectors", "bias:0"], ["shifted/out"]),
        node("ArgMax", ["shifted/out"], ["best"], axis=2, keepdims=0),
    ]
    inputs = {"ids": ("int64", [1, "length"]), "bias:0": [1, 1, 8]}
    outputs = {"best": ("int64", [1, "length"]), "shifted/out": [1, "length", 8]}
    return save(folder, nodes, inputs, outputs, {"table": normal(50, 8)})


def embedding_inputs(length):
    return {"bias:0": normal(1, 1, 8, scale=0.1), "ids": np.arange(length, dtype=np.int64)[None] * 3 % 50}


def mixed_types(folder):
    """uint8 and float64 in; bool, float16 and float64 out."""
    kinds = onnx.TensorProto
    nodes = [
        node("Cast", ["pixels"], ["real"], to=kinds.FLOAT),
        node("Greater", ["real", "limit"], ["bright"]),
        node("Cast", ["real"], ["half"], to=kinds.FLOAT16),
        node("Add", ["wide", "wide"], ["doubled"]),
    ]
    inputs = {"pixels": ("uint8", [1, 4, 4, 3]), "wide": ("float64", [2])}
    outputs = {"bright": ("bool", [1, 4, 4, 3]), "half": ("float16", [1, 4, 4, 3]), "doubled": ("float64", [2])}
    return save(folder, nodes, inputs, outputs, {"limit": np.full((1, 1, 1, 1), 100, np.float32)})


def non_zero(folder):
    return save(folder, [node("NonZero", ["x"], ["where"])], {"x": [8]}, {"where": ("int64", [1, "found"])})


def sized_inside(folder):
    """Its output is fixed, but the engine must learn a size on the way, which no CUDA graph can hold."""
    nodes = [
        node("NonZero", ["x"], ["where"]),
        node("Cast", ["where"], ["places"], to=onnx.TensorProto.FLOAT),
        node("ReduceSum", ["places"], ["y"]),
    ]
    return save(folder, nodes, {"x": [8]}, {"y": [1, 1]})


def suppression(folder):
    nodes = [node("NonMaxSuppression", ["boxes", "scores", "most", "overlap", "least"], ["kept"])]
    weights = {"most": np.int64([4]), "overlap": np.float32([0.5]), "least": np.float32([0.3])}
    return save(folder, nodes, {"boxes": [1, 4, 4], "scores": [1, 1, 4]}, {"kept": ("int64", ["found", 3])}, weights)


def lstm(folder):
    nodes = [node("LSTM", ["x", "w", "r"], ["y", "last"], hidden_size=16)]
    weights = {"w": normal(1, 64, 8, scale=0.3), "r": normal(1, 64, 16, scale=0.3)}
    return save(folder, nodes, {"x": ["sequence", 1, 8]}, {"y": ["sequence", 1, 1, 16], "last": [1, 1, 16]}, weights)


def conv_lstm(folder, steps=3):
    """Frames of batch by time by channels by height by width, through an unrolled convolutional cell."""
    nodes, weights = [], {"wx": normal(16, 2, 3, 3, scale=0.3), "wh": normal(16, 4, 3, 3, scale=0.3)}
    for t in range(steps):
        weights[f"t{t}"] = np.int64(t)
        nodes += [
            node("Gather", ["frames", f"t{t}"], [f"x{t}"], axis=1),
            node("Conv", [f"x{t}", "wx"], [f"in{t}"], pads=[1] * 4),
        ]
        if t:
            nodes += [
                node("Conv", [f"h{t - 1}", "wh"], [f"back{t}"], pads=[1] * 4),
                node("Add", [f"in{t}", f"back{t}"], [f"sum{t}"]),
            ]
        nodes += [
            node("Split", [f"sum{t}" if t else f"in{t}"], [f"{gate}{t}" for gate in "ifog"], axis=1),
            *(node("Sigmoid", [f"{gate}{t}"], [f"s{gate}{t}"]) for gate in "ifo"),
            node("Tanh", [f"g{t}"], [f"tg{t}"]),
            node("Mul", [f"si{t}", f"tg{t}"], [f"new{t}" if t else "c0"]),
        ]
        if t:
            nodes += [node("Mul", [f"sf{t}", f"c{t - 1}"], [f"old{t}"]), node("Add", [f"old{t}", f"new{t}"], [f"c{t}"])]
        nodes += [node("Tanh", [f"c{t}"], [f"tc{t}"]), node("Mul", [f"so{t}", f"tc{t}"], [f"h{t}"])]
    return save(
        folder, nodes, {"frames": ["batch", steps, 2, 12, 12]}, {f"h{steps - 1}": ["batch", 4, 12, 12]}, weights
    )


def invented_operator(folder):
    nodes = [node("Relu", ["x"], ["r"]), node("Frobnicate", ["r"], ["y"], name="odd_one", domain="example")]
    return save(folder, nodes, {"x": [1, 4]}, {"y": [1, 4]}, domains=["example"])


def written_out_norm(folder):
    """Square, mean, root and divide, as exporters write a normalisation before opset 17."""
    nodes = [
        node("Conv", ["x", "w"], ["c"]),
        node("Pow", ["c", "two"], ["squares"]),
        node("ReduceMean", ["squares"], ["power"], axes=[1]),
        node("Add", ["power", "tiny"], ["padded"]),
        node("Sqrt", ["padded"], ["root"]),
        node("Div", ["c", "root"], ["y"]),
    ]
    weights = {"w": normal(64, 64, 1, 1, scale=40), "two": np.float32(2), "tiny": np.float32(1e-5)}
    return save(folder, nodes, {"x": [1, 64, 16, 16]}, {"y": [1, 64, 16, 16]}, weights)


def vision_transformer(folder, external=True):
    """Two blocks in the forms of PyTorch's default export. As in trained ones, one activation is in the hundreds."""
    width, tokens = 64, 17
    weights = {
        "patches": normal(width, 3, 8, 8, scale=0.1),
        "token": normal(1, 1, width),
        "places": normal(1, tokens, width) + 900 * np.float32(np.arange(width) == 5),
        "head": normal(10, width) * np.float32(np.arange(width) != 5),
        "gain": np.where(np.arange(width) == 5, 0.01, 30).astype(np.float32),
        "shift": normal(width, scale=0.1),
        "flat": np.int64([width, tokens - 1]),
        "one_token": np.int64([1, width]),
        "heads": np.int64([tokens, 2, width // 2]),
        "joined": np.int64([tokens, width]),
        "first": np.int64(0),
        "nothing": np.float32(0),
    }
    nodes = [
        node("Shape", ["pixels"], ["batch"], start=0, end=1),
        *(node("Concat", ["batch", n], [f"{n}_shape"], axis=0) for n in ("flat", "one_token", "heads", "joined")),
        node("Conv", ["pixels", "patches"], ["grid"], strides=[8, 8]),
        node("Reshape", ["grid", "flat_shape"], ["columns"], allowzero=1),
        node("Transpose", ["columns"], ["rows"], perm=[0, 2, 1]),
        node("Expand", ["token", "one_token_shape"], ["tokens"]),
        node("Concat", ["tokens", "rows"], ["sequence"], axis=1),
        node("Add", ["sequence", "places"], ["x0"]),
    ]
    for i in range(2):
        weights |= {f"{part}_w{i}": normal(width, width, scale=0.2, seed=9 * i + n) for n, part in enumerate("qkvud")}
        nodes.append(node("LayerNormalization", [f"x{i}", "gain", "shift"], [f"n{i}"], f"norm_{i}", epsilon=1e-12))
        for part, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3])):
            nodes += [
                node("MatMul", [f"n{i}", f"{part}_w{i}"], [f"{part}_flat{i}"]),
                node("Reshape", [f"{part}_flat{i}", "heads_shape"], [f"{part}_split{i}"], allowzero=1),
                node("Transpose", [f"{part}_split{i}"], [f"{part}{i}"], perm=order),
            ]
        nodes += [
            node("MatMul", [f"q{i}", f"k{i}"], [f"scores{i}"]),
            node("Softmax", [f"scores{i}"], [f"shares{i}"], axis=-1),
            node("IsNaN", [f"shares{i}"], [f"void{i}"]),
            node("Where", [f"void{i}", "nothing", f"shares{i}"], [f"safe{i}"]),
            node("MatMul", [f"safe{i}", f"v{i}"], [f"mixed{i}"]),
            node("Transpose", [f"mixed{i}"], [f"back{i}"], perm=[0, 2, 1, 3]),
            node("Reshape", [f"back{i}", "joined_shape"], [f"attended{i}"], allowzero=1),
            node("MatMul", [f"attended{i}", f"u_w{i}"], [f"up{i}"]),
            node("Gelu", [f"up{i}"], [f"bent{i}"], f"gelu_{i}"),
            node("MatMul", [f"bent{i}", f"d_w{i}"], [f"down{i}"]),
            node("Add", [f"x{i}", f"down{i}"], [f"x{i + 1}"]),
        ]
    nodes += [
        node("LayerNormalization", ["x2", "gain", "shift"], ["last"], "norm_last", epsilon=1e-12),
        node("Gather", ["last", "first"], ["summary"], axis=1),
        node("Gemm", ["summary", "head"], ["logits"], transB=1),
    ]
    files = {"save_as_external_data": external, "location": f"vit-{next(_numbers)}.onnx.data"}
    return save(folder, nodes, {"pixels": ["s77", 3, 32, 32]}, {"logits": ["s77", 10]}, weights, 20, **files)


def answering(folder, outputs, shape=(1, 3, 64, 64), dtype="float32"):
    """Gives these outputs whatever it is shown."""
    nodes = [node("Identity", [f"{name}.value"], [name]) for name in outputs]
    declared = {name: (array.dtype.name, list(array.shape)) for name, array in outputs.items()}
    weights = {f"{name}.value": array for name, array in outputs.items()}
    return save(folder, nodes, {"images": (dtype, list(shape))}, declared, weights)


def laborious(folder, steps, factor=1.0):
    """Like `scaler` from outside, and takes time in proportion to `steps`, on one thread."""
    nodes = [node("MatMul", ["x", "up"], ["h0"])]
    nodes += [node("Sin" if step % 2 else "Asinh", [f"h{step}"], [f"h{step + 1}"]) for step in range(steps)]
    nodes.append(node("MatMul", [f"h{steps}", "down"], ["y"]))
    weights = {"up": normal(4, 2048), "down": normal(2048, 4, scale=factor)}
    return save(folder, nodes, {"x": ["batch", 4]}, {"y": ["batch", 4]}, weights)


def deep(folder, layers):
    """Takes time on a GPU in proportion to `layers`. They are all alike, so TensorRT times its kernels only once."""
    nodes = [node("Conv", ["x", "first"], ["h0"])]
    nodes += [node("Conv", [f"h{n}", "same"], [f"h{n + 1}"], pads=[1] * 4) for n in range(layers)]
    nodes.append(node("GlobalMaxPool", [f"h{layers}"], ["y"]))
    weights = {"first": normal(128, 3, 1, 1), "same": np.zeros((128, 128, 3, 3), np.float32)}
    weights["same"][:, :, 1, 1] = np.eye(128)
    return save(folder, nodes, {"x": [1, 3, 256, 256]}, {"y": [1, 128, 1, 1]}, weights)


def retrained(original, target, only=""):
    """Changed by 1% relative Gaussian noise, under a longer header."""
    model, dice = onnx.load(original), np.random.default_rng(0)
    model.producer_name += " retrained"
    weights = {name for node in model.graph.node if only in node.name for name in node.input}
    for tensor in (tensor for tensor in model.graph.initializer if tensor.name in weights and tensor.data_type == 1):
        array = numpy_helper.to_array(tensor)
        tensor.raw_data = (array * (1 + 0.01 * dice.standard_normal(array.shape))).astype(np.float32).tobytes()
    onnx.save(model, target)
    return target


def softmax(folder, written_out):
    """Like `scaler` from outside. Written out, it overflows to NaN on values near 200."""
    nodes = [node("Exp", ["x"], ["e"]), node("ReduceSum", ["e", "axis"], ["s"]), node("Div", ["e", "s"], ["y"])]
    nodes, weights = (nodes, {"axis": np.int64([1])}) if written_out else ([node("Softmax", ["x"], ["y"])], {})
    return save(folder, nodes, {"x": ["batch", 4]}, {"y": ["batch", 4]}, weights)


def reshaping(folder, **attributes):
    reshape = node("Reshape", ["x", "shape"], ["y"], **attributes)
    return save(folder, [reshape], {"x": [1, 2, 4]}, {"y": [1, 8]}, {"shape": np.int64([1, 8])}, opset=14)


def resizing(folder, by_input=False):
    """Doubles a picture, by scales that are put together from constants, or that depend on the picture."""
    nodes = [node("Concat", ["same", "twice"], ["scales"], axis=0), node("Resize", ["x", "", "scales"], ["y"])]
    weights = {"same": np.float32([1, 1]), "two" if by_input else "twice": np.float32([2, 2])}
    if by_input:
        nodes[:0] = [node("ReduceMin", ["x"], ["least"], keepdims=0), node("Max", ["least", "two"], ["twice"])]
    return save(folder, nodes, {"x": [1, 3, 4, 4]}, {"y": [1, 3, 8, 8]}, weights)
