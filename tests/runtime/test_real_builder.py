"""The product's builder on TensorRT for RTX: NVIDIA's real parser and builder, which need no GPU."""

import importlib.util

import numpy as np
import onnx
import pytest

from jetfleet_agent.rules.failures import Failed
from jetfleet_server.intake.forecast import forecasts_by_jetpack
from jetfleet_server.intake.half import to_fp16
from tests.support import alterations, models
from tests.support.cases import CASES
from tests.support.intake import Pushed
from tests.support.interpreters import Commands, Interpreter, ranges
from tests.support.needs import skip_for_want_of
from tests.support.parsers import disagreements


@pytest.fixture(scope="module")
def rtx_python(tmp_path_factory):
    if not importlib.util.find_spec("tensorrt_rtx_bindings"):
        skip_for_want_of("TensorRT for RTX, which scripts/test installs on x86-64")
    interpreter = Interpreter(tmp_path_factory.mktemp("rtx"))
    interpreter.put(
        "tensorrt", "import sys, tensorrt_rtx_libs, tensorrt_rtx_bindings as real\nsys.modules[__name__] = real"
    )
    return interpreter.python


@pytest.fixture
def commands(tmp_path, rtx_python):
    return Commands(tmp_path, rtx_python)


def plan(commands):
    content = (commands.plan / "plan").read_bytes()
    assert content[1:4] == b"trt"
    return content


@pytest.mark.parametrize("name", ["batch_1_of_16", "height_and_width", "two_profiles", "int64", "int8_by_qdq"])
def test_real_plans_are_made(name, commands, tmp_path):
    case = CASES[name]
    commands.build(case.make(tmp_path), profiles=case.profiles, **case.job)
    assert len(plan(commands)) > 1000
    assert {"parsing", "choosing kernels"} < {event.get("phase") for event in commands.events}


def test_fp16_needs_the_servers_graph_and_the_build_says_which_it_got(commands, tmp_path):
    model = models.convolutions(tmp_path)
    built = commands.build(model, precision="fp16")
    assert built == {
        "precision": "fp32",
        "notes": ["Built in fp32: this TensorRT needs an FP16 graph, which is not here."],
    }
    full_size = len(plan(commands))
    onnx.save(to_fp16(onnx.load(model), 0), tmp_path / "half.onnx")
    assert commands.build(tmp_path / "half.onnx", precision="fp16", graph_precision="fp16") == {
        "precision": "fp16",
        "notes": [],
    }
    assert len(plan(commands)) < 0.7 * full_size


def test_external_weights_are_found_beside_the_graph(commands, tmp_path):
    model = models.heavy(tmp_path, 1, save_as_external_data=True, location="weights.bin")
    commands.build(model, profiles=[ranges("x", (1, 4), (1, 4), (1, 4))])
    assert len(plan(commands)) > 1 << 20


def test_an_unknown_operator_is_named_with_its_node(commands, tmp_path):
    with pytest.raises(Failed, match=r"has no operator Frobnicate \(node 'odd_one'\)") as caught:
        commands.build(models.invented_operator(tmp_path))
    assert caught.value.kind == "unsupported_operator"


def test_a_file_that_is_not_onnx_fails_as_a_parse(commands, tmp_path):
    (tmp_path / "pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(Failed) as caught:
        commands.build(tmp_path / "pointer.onnx")
    assert caught.value.kind == "parse_failed"


def test_ranges_that_the_graph_cannot_take_fail_as_shapes(commands, tmp_path):
    nodes = [models.node("Reshape", ["x", "to"], ["y"])]
    model = models.save(tmp_path, nodes, {"x": ["batch", 4]}, {"y": [2, 2]}, {"to": np.int64([2, 2])})
    for profiles in ([], [ranges("x", (2, 4), (2, 4), (3, 4))]):
        with pytest.raises(Failed) as caught:
            commands.build(model, profiles=profiles)
        assert caught.value.kind == "shapes", caught.value


def test_the_operator_table_is_the_real_parsers(rtx_python):
    assert disagreements(rtx_python, (11, 4)) == []


@pytest.mark.parametrize("purpose", ["original", "rewritten", "fp16"])
def test_every_graph_of_a_vit_builds(purpose, commands, tmp_path):
    graph, path = Pushed(models.vision_transformer(tmp_path), precision="fp16").graph(purpose)
    profiles = [ranges("pixels", *[(batch, 3, 32, 32) for batch in (1, 1, 4)])]
    assert commands.build(path, profiles=profiles, graph_precision=graph.precision)["precision"] == graph.precision


@pytest.mark.filterwarnings("ignore")
def test_the_forecast_for_asymmetric_quantisation_comes_true(commands, tmp_path):
    model = alterations.quantised(models.convolutions(tmp_path), [{"x": models.normal(1, 3, 32, 32) + 1}], False)
    pushed = Pushed(model)
    assert forecasts_by_jetpack(pushed.manifest, pushed.survey)[-1].parses == "no"
    with pytest.raises(Failed, match="zero point"):
        commands.build(model, precision="int8", graph_precision="int8")
