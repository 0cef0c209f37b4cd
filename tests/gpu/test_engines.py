"""Real engines against ONNX Runtime."""

import pytest

from jetfleet_agent.rules.failures import Failed
from tests.support import models
from tests.support.cases import CASES, check_case
from tests.support.intake import Pushed
from tests.support.interpreters import Commands, ranges
from tests.support.parsers import disagreements


@pytest.mark.parametrize("case", CASES)
def test_tensor_api_with_pycuda(case, tmp_path, tensorrt_python):
    built, error = check_case(Commands(tmp_path, tensorrt_python), case)
    print(f"FIGURE {case}: {built['precision']}, relative error {error:.1e}")
    assert built["precision"] == CASES[case].job.get("precision", "fp16" if case == "mixed_types" else "fp32")


@pytest.mark.parametrize("case", ["batch_1_of_16", "two_profiles", "int64", "lstm", "int8_by_qdq"])
def test_binding_api(case, tmp_path, binding_api_python):
    _, error = check_case(Commands(tmp_path, binding_api_python), case)
    print(f"FIGURE binding API, {case}: relative error {error:.1e}")


@pytest.mark.parametrize("case", ["height_and_width", "int64", "mixed_types", "non_zero", "int8_by_calibration"])
def test_without_pycuda_and_numpy(case, tmp_path, bare_python):
    commands = Commands(tmp_path, bare_python)
    assert commands.call("probe")["cuda_through"] == "driver"
    _, error = check_case(commands, case)
    print(f"FIGURE without pycuda and NumPy, {case}: relative error {error:.1e}")


def test_int8_from_a_calibration_cache_uses_its_ranges(tmp_path, tensorrt_python):
    model, request = models.convolutions(tmp_path), {"x": models.normal(1, 3, 32, 32)}
    errors = []
    for name, scale in (("fitting", "3d800000"), ("clipping", "38000000")):
        commands, cache = Commands(tmp_path / name, tensorrt_python), tmp_path / f"{name}.cache"
        lines = [f"{tensor}: {scale}" for tensor in ("x", "c0", "r0", "c1", "r1", "y")]
        cache.write_text("\n".join(["TRT-8502-EntropyCalibration2", *lines, ""]))
        commands.build(model, precision="int8", samples=commands.frames([request]), calibration_cache=cache)
        answer = commands.run({"y": "float32"}, [request])[0]
        errors.append(models.relative_error(answer["y"], models.reference(model, request)["y"]))
    print("FIGURE errors with a fitting and a clipping calibration cache:", errors)
    assert errors[0] < 0.15 < errors[1]


def test_a_built_in_plugin_loads_in_a_fresh_process(tmp_path, tensorrt_python):
    settings = {"score_threshold": 0.3, "iou_threshold": 0.5, "max_output_boxes": 4, "background_class": -1}
    outputs = {"count": ("int32", [1, 1]), "kept": [1, 4, 4], "best": [1, 4], "classes": ("int32", [1, 4])}
    nms = models.node(
        "EfficientNMS_TRT", ["boxes", "scores"], list(outputs), score_activation=0, box_coding=0, **settings
    )
    commands, request = Commands(tmp_path, tensorrt_python), CASES["suppression"].requests[0]
    commands.build(models.save(tmp_path, [nms], {"boxes": [1, 4, 4], "scores": [1, 4, 1]}, outputs))
    answer = commands.run({"count": "int32"}, [request | {"scores": request["scores"].reshape(1, 4, 1)}])[0]
    assert answer["count"].tolist() == [[2]]


def test_failures_are_classed(tmp_path, tensorrt_python):
    commands = Commands(tmp_path, tensorrt_python)

    def failure(call, *arguments, **options):
        with pytest.raises(Failed) as caught:
            call(*arguments, **options)
        print("FIGURE", caught.value.kind, caught.value)
        return caught.value

    unknown = failure(commands.build, models.invented_operator(tmp_path))
    assert unknown.kind == "unsupported_operator"
    assert "Frobnicate" in str(unknown)
    assert failure(commands.build, models.convolutions(tmp_path), precision="fp16", dla_core=7).kind == "no_dla"
    reshape = [models.node("Reshape", ["x", "to"], ["y"])]
    fixed_inside = models.save(tmp_path, reshape, {"x": ["batch", 4]}, {"y": [2, 2]}, {"to": [2, 2]})
    assert failure(commands.build, fixed_inside, profiles=[ranges("x", (1, 4), (2, 4), (3, 4))]).kind == "shapes"
    (commands.plan / "plan").write_bytes(b"ptrt" + bytes(4096))
    assert failure(commands.run, {"y": "float32"}, [models.X]).kind == "unloadable"


def test_a_damaged_timing_cache_is_ignored(tmp_path, tensorrt_python):
    commands = Commands(tmp_path, tensorrt_python)
    (tmp_path / "timings").write_bytes(b"not a timing cache" * 100)
    profiles = CASES["two_profiles"].profiles
    commands.build(models.scaler(tmp_path), profiles=profiles, timing_cache=tmp_path / "timings")
    assert commands.run({"y": "float32"}, [models.X], profiles=profiles)[0]["y"].tolist() == [[2, 4, 6, 8]]


def test_the_operator_table_is_this_parsers(tmp_path, tensorrt_python):
    version = Commands(tmp_path, tensorrt_python).call("probe")["version"]
    assert disagreements(tensorrt_python, tuple(map(int, version.split(".")[:2]))) == []


def test_a_written_out_norm_is_right_in_fp16_when_kept_in_fp32(tmp_path, tensorrt_python):
    model, request = models.written_out_norm(tmp_path), {"x": models.normal(1, 64, 16, 16)}
    errors = {}
    for name, tensors in (("kept", Pushed(model).manifest.original.keep_fp32), ("free", ())):
        commands = Commands(tmp_path / name, tensorrt_python)
        commands.build(model, precision="fp16", keep_fp32=tensors)
        answer = commands.run({"y": "float32"}, [request])[0]["y"]
        errors[name] = models.relative_error(answer, models.reference(model, request)["y"])
    print("FIGURE a written-out norm in FP16:", errors)
    assert errors["kept"] < 0.01
