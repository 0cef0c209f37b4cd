"""What each platform is told about a graph, and the graphs that are made for some of them."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from jetfleet_server.intake import proof, rewrites
from jetfleet_server.intake.forecast import forecasts, forecasts_by_jetpack
from jetfleet_server.models.descriptions import forecast_lines
from jetfleet_server.schemas.models import CheckView
from tests.support import alterations, models, values
from tests.support.intake import Pushed
from tests.support.models import node, normal


def on(pushed, version, **platform):
    return forecasts(pushed.manifest, pushed.survey, {"d": values.platform(version, **platform)})[0]


def operators(path):
    return {node.op_type for node in onnx.load(path, load_external_data=False).graph.node}


def test_a_default_export_of_a_vit_parses_everywhere_and_shares_its_weights(tmp_path):
    pushed = Pushed(models.vision_transformer(tmp_path), precision="fp16")
    found = forecasts_by_jetpack(pushed.manifest, pushed.survey)
    assert {forecast.parses for forecast in found} == {"yes"}
    assert [forecast.graph for forecast in found] == ["rewritten"] * 5 + ["original"] * 3 + ["fp16"]
    graph, path = pushed.graph("rewritten")
    assert graph.files[1:] == pushed.manifest.original.files[1:] != ()
    assert not operators(path) & {"LayerNormalization", "Gelu"}


def test_the_rewritten_norm_is_wrong_in_fp16_unless_its_squares_are_kept_in_fp32(tmp_path):
    model, inputs = models.vision_transformer(tmp_path, external=False), {"pixels": normal(1, 3, 32, 32)}
    graph, path = Pushed(model, precision="fp16").graph("rewritten")
    right = models.reference(model, inputs)["logits"]

    def error(keep_fp32):
        return models.relative_error(
            models.reference(alterations.rounded_to_fp16(path, keep_fp32), inputs)["logits"], right
        )

    assert error(graph.keep_fp32) < 0.02
    assert error(()) > 0.5


def test_a_norm_that_was_exported_written_out_stays_in_fp32_in_the_fp16_graph(tmp_path):
    model, inputs = models.written_out_norm(tmp_path), {"x": normal(1, 64, 16, 16)}
    pushed = Pushed(model, precision="fp16")
    assert pushed.manifest.original.keep_fp32 == ("squares", "power", "padded", "root", "y")
    half = onnx.load(pushed.graph("fp16")[1])
    answer = ReferenceEvaluator(half).run(None, inputs)[0]  # which, unlike ONNX Runtime, really rounds
    assert 1e-5 < models.relative_error(answer, models.reference(model, inputs)["y"]) < 0.01


ONE = {"one": np.int64([1])}
REWRITABLE = {
    "norm_over_two_axes": ([node("LayerNormalization", ["x", "g"], ["y"], axis=1)], {"g": normal(6, 4)}),
    "tanh_gelu": ([node("Gelu", ["x"], ["y"], approximate="tanh")], {}),
    "hard_swish": ([node("HardSwish", ["x"], ["y"])], {}),
    "mish": ([node("Mish", ["x"], ["y"])], {}),
    "cast_like": ([node("CastLike", ["one", "x"], ["c"]), node("Add", ["x", "c"], ["y"])], ONE),
    "axes_as_input": ([node("ReduceMax", ["x", "one"], ["m"]), node("Sub", ["x", "m"], ["y"])], ONE),
    "split_by_count": (
        [node("Split", ["x"], ["a", "b"], axis=2, num_outputs=2), node("Concat", ["b", "a"], ["y"], axis=2)],
        {},
    ),
    "folded_away": ([node("Det", ["m"], ["d"]), node("Mul", ["x", "d"], ["y"])], {"m": normal(3, 3)}),
    "k_from_a_fixed_shape": (
        [node("Shape", ["x"], ["k"], start=-1), node("TopK", ["x", "k"], ["y", "order"])],
        {},
    ),
}


@pytest.mark.parametrize("name", REWRITABLE)
def test_rewrites_are_exact_and_parse_on_the_oldest_tensorrt(name, tmp_path):
    nodes, weights = REWRITABLE[name]
    model, inputs = (
        models.save(tmp_path, nodes, {"x": ["n", 6, 4]}, {"y": ["n", 6, 4]}, weights, 20),
        {"x": normal(2, 6, 4, scale=3)},
    )
    pushed = Pushed(model)
    assert (on(pushed, "8.0.1").parses, on(pushed, "8.0.1").graph) == ("yes", "rewritten"), pushed.warnings
    path = pushed.graph("rewritten")[1]
    onnx.checker.check_model(path, full_check=True)
    assert onnx.load(path).opset_import[0].version == 17
    np.testing.assert_allclose(models.reference(path, inputs)["y"], models.reference(model, inputs)["y"], atol=1e-5)


def test_a_rewrite_that_changes_the_answers_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setitem(rewrites.REWRITES, "Gelu", lambda new: new.add("Relu", new.node.input[0]))
    pushed = Pushed(models.save(tmp_path, [node("Gelu", ["x"], ["y"], "bend")], {"x": [1, 8]}, {"y": [1, 8]}, opset=20))
    assert "No graph for older TensorRT could be made: Output 'y' differs" in pushed.warnings
    assert on(pushed, "8.5.2").obstacles[0].cause == "Gelu ('bend') needs TensorRT 10.0."


def test_a_plain_model_gets_no_variant(tmp_path):
    assert Pushed(models.convolutions(tmp_path)).manifest.variants == ()


def test_what_cannot_be_rewritten_is_named_with_its_node_for_the_releases_that_lack_it(tmp_path):
    nodes = [node("Cast", ["x"], ["i"], to=onnx.TensorProto.INT32), node("Mod", ["i", "m"], ["y"], "/head/Mod")]
    pushed = Pushed(models.save(tmp_path, nodes, {"x": ("uint8", [4])}, {"y": ("int32", [4])}, {"m": np.int32(3)}))
    assert on(pushed, "8.5.2").parses == on(pushed, "1.20", backend="onnxruntime").parses == "yes"
    assert on(pushed, "8.2.1").parses == "no"
    assert [obstacle.cause for obstacle in on(pushed, "8.2.1").obstacles] == [
        "Input ('x') with uint8 needs TensorRT 8.5.",
        "Mod ('/head/Mod') needs TensorRT 8.5.",
    ]


def test_a_plugin_may_parse_only_where_one_is_loaded(tmp_path):
    given = {"samples": models.npz(tmp_path, **models.X), "expected": models.npz(tmp_path, y=models.X["x"])}
    pushed = Pushed(models.invented_operator(tmp_path), **given)
    assert on(pushed, "10.3.0").parses == on(pushed, "1.20", backend="onnxruntime").parses == "no"
    assert on(pushed, "10.3.0", plugins=("libodd.so@1",)).parses == "maybe"


@pytest.mark.filterwarnings("ignore")
def test_asymmetric_quantisation_parses_nowhere_and_symmetric_everywhere(tmp_path):
    model, samples = models.convolutions(tmp_path), [{"x": normal(1, 3, 32, 32) + 1}]
    default, symmetric = (Pushed(alterations.quantised(model, samples, choice)) for choice in (False, True))
    assert {forecast.parses for forecast in forecasts_by_jetpack(default.manifest, default.survey)} == {"no"}
    assert "ActivationSymmetric" in on(default, "11.4.1").obstacles[0].remedy
    assert {forecast.parses for forecast in forecasts_by_jetpack(symmetric.manifest, symmetric.survey)} == {"yes"}


def test_branches_that_reuse_a_name_are_not_rewritten_with_each_others_constants(tmp_path):
    def branch(axis):
        nodes = [node("Constant", [], ["axes"], value_ints=[axis]), node("ReduceMax", ["x", "axes"], ["m"], keepdims=0)]
        return onnx.helper.make_graph(nodes, "b", [], [onnx.helper.make_tensor_value_info("m", 1, [3])])

    nodes = [node("If", ["which"], ["y"], then_branch=branch(0), else_branch=branch(1))]
    pushed = Pushed(models.save(tmp_path, nodes, {"x": [3, 3], "which": ("bool", [])}, {"y": [3]}, opset=18))
    assert (on(pushed, "8.5.2").parses, on(pushed, "8.5.2").graph) == ("maybe", "original")
    assert "from past opset 17" in on(pushed, "8.5.2").obstacles[0].cause


@pytest.mark.parametrize(("factor", "kept"), [(2.0, True), (1e6, False)])
def test_the_fp16_graph_is_kept_only_if_it_answers_rightly(factor, kept, tmp_path):
    nodes = [node("Constant", [], ["c"], value_float=factor), node("Div", ["x", "c"], ["y"])]
    pushed = Pushed(models.save(tmp_path, nodes, {"x": [1, 4]}, {"y": [1, 4]}), precision="fp16")
    assert (bool(pushed.manifest.variants), "TensorRT 11 will build FP32" not in pushed.warnings) == (kept, kept)


@pytest.mark.parametrize("form", [{}, {"allowzero": 1}, {"allowzero": 0}])
def test_jetpack_4_gets_allowzero_written_out(form, tmp_path):
    pushed = Pushed(models.reshaping(tmp_path, **form))
    found = on(pushed, "8.2")
    (reshape,) = onnx.load(pushed.graph(found.graph)[1]).graph.node
    assert (found.parses, [(a.name, a.i) for a in reshape.attribute]) == ("yes", [("allowzero", 0)])
    assert on(pushed, "8.5").graph == "original"


def test_jetpack_4_gets_resize_scales_as_a_constant_or_is_told_no(tmp_path):
    pushed = Pushed(models.resizing(tmp_path))
    assert [(f.parses, f.graph) for f in (on(pushed, "8.0"), on(pushed, "8.4"))] == [
        ("yes", "rewritten"),
        ("yes", "original"),
    ]
    assert operators(pushed.graph("rewritten")[1]) == {"Resize"}
    pushed = Pushed(models.resizing(tmp_path, by_input=True))
    assert (on(pushed, "8.2").parses, on(pushed, "8.4").parses) == ("no", "yes")


def parses(pushed):
    return {version: on(pushed, version).parses for version in ("8.0.1", "8.5.2", "10.3.0")}


def test_a_k_past_tensorrts_limit_is_named_and_its_remedy_is_given_once(tmp_path):
    def top(k):
        nodes = [models.node("TopK", ["x", "k"], ["best", "places"], "rank")]
        return Pushed(models.save(tmp_path, nodes, {"x": [1, 4000]}, {"best": [1, k]}, {"k": np.int64([k])}))

    assert (set(parses(top(3840)).values()), set(parses(top(3841)).values())) == ({"yes"}, {"no"})
    assert "TopK ('rank') with a K over 3840" in on(top(3841), "8.5.2").obstacles[0].cause

    pushed = top(3841)
    check = CheckView(model="m:1", fleet=[], jetpacks=forecasts_by_jetpack(pushed.manifest, pushed.survey))
    certain, doubtful = forecast_lines(check)
    assert certain.endswith("10.3 or older: TopK ('rank') with a K over 3840 has no known support in TensorRT.")
    assert doubtful.endswith("perhaps in this one too. Export the model with a K of 3840 or less.")


@pytest.mark.parametrize(("middle", "verdict"), [(1, "yes"), ("steps", "no")])
def test_an_if_whose_branches_differ_is_settled_by_fixed_shapes_or_named(middle, verdict, tmp_path):
    def branch(node, shape):
        return onnx.helper.make_graph([node], "branch", [], [onnx.helper.make_tensor_value_info("same", 1, shape)])

    branches = {
        "then_branch": branch(models.node("Squeeze", ["x", "one"], ["same"]), [2, 5]),
        "else_branch": branch(models.node("Identity", ["x"], ["same"]), [2, middle, 5]),
    }
    nodes = [
        models.node("Shape", ["x"], ["shape"]),
        models.node("Gather", ["shape", "one"], ["size"]),
        models.node("Equal", ["size", "one"], ["single"]),
        *(models.node("If", ["single"], [name], f"squeeze_{name}", **branches) for name in "ab"),
        models.node("Add", ["a", "b"], ["y"]),
    ]
    model = models.save(tmp_path, nodes, {"x": [2, middle, 5]}, {"y": [2, 5]}, {"one": np.int64([1])})
    pushed = Pushed(model, shape=["x:2x1x5:2x1x5:2x1x5"])
    assert set(parses(pushed).values()) == {verdict}
    if verdict == "yes":
        assert "If" not in {node.op_type for node in onnx.load(pushed.graph("rewritten")[1]).graph.node}
    else:
        assert "If ('squeeze_a' and 1 more)" in on(pushed, "10.3.0").obstacles[0].cause


@pytest.mark.parametrize(("between", "verdict"), [("Transpose", "yes"), ("Abs", "no")])
def test_bytes_are_cast_before_they_are_moved_or_the_node_that_reads_them_is_named(between, verdict, tmp_path):
    nodes = [models.node(between, ["x"], ["z"], "first"), models.node("Cast", ["z"], ["y"], to=1)]
    pushed = Pushed(models.save(tmp_path, nodes, {"x": ("uint8", [4, 4])}, {"y": [4, 4]}))
    assert parses(pushed) == {"8.0.1": "no", "8.5.2": verdict, "10.3.0": verdict}
    assert verdict == "yes" or "Abs ('first') with uint8" in on(pushed, "8.5.2").obstacles[0].cause


def test_a_rewritten_graph_may_order_rows_otherwise_that_were_chosen_by_score(tmp_path, monkeypatch):
    nodes = [models.node("HardSwish", ["x"], ["z"]), models.node("TopK", ["z", "k"], ["y", "places"], axis=1)]
    model = models.save(tmp_path, nodes, {"x": [1, 40, 3]}, {"y": [1, 9, 3]}, {"k": np.int64([9])}, opset=14)
    run = proof.run_reference

    def reordered(path, samples):
        return [{"y": answer["y"][:, ::-1]} if "rewritten" in path.name else answer for answer in run(path, samples)]

    monkeypatch.setattr(proof, "run_reference", reordered)
    assert [graph.purpose for graph in Pushed(model).manifest.variants] == ["rewritten"]
