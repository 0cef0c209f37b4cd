"""The builder and runner, held to the names that each TensorRT release has."""

import json

import numpy as np
import pytest

from jetfleet_agent.rules.failures import Failed
from tests.support import models
from tests.support.cases import CASES, check_case
from tests.support.interpreters import Commands, SimulatedJetson
from tests.support.needs import other_python

# Each under the Python of its JetPack, where that is an old one.
RELEASES = {
    "8.0.1": "3.6",
    "8.2.1": "3.6",
    "8.4.1": "3.8",
    "8.5.2.2": "3.8",
    "8.6.1": None,
    "10.3.0": None,
    "10.13.3.9": "3.12",
    "10.16.1.11": "3.12",
    "11.4.0.106": "3.12",
}


def commands_for(release, folder):
    base = {"base": other_python(RELEASES[release])} if RELEASES.get(release) else {}
    return Commands(folder / "work", SimulatedJetson(folder, release, **base).python)


def header(commands):
    return json.loads((commands.plan / "plan").read_bytes().partition(b"\n")[0])


@pytest.mark.parametrize("release", RELEASES)
def test_every_release_builds_and_runs(release, tmp_path):
    commands, major = commands_for(release, tmp_path), int(release.split(".")[0])
    for case in ("two_profiles", "int64"):
        check_case(commands, case)
    assert header(commands)["workspace"] == 1 << 30
    assert not {"CUBLAS", "CUBLAS_LT", "CUDNN"} & set(header(commands)["tactics"])
    shares = [event["done"] for event in commands.events if event.get("phase") == "building"]
    assert shares == [tenth / 10 for tenth in range(1, 11)] * 2 * (major >= 10)

    built, _ = check_case(commands, "int8_by_calibration")
    if major < 11:
        assert (built["precision"], header(commands)["flags"], header(commands)["batches"]) == (
            "int8",
            ["FP16", "INT8"],
            8,
        )
    else:
        assert built == {
            "precision": "fp32",
            "notes": ["Built in fp32: this TensorRT takes INT8 only from Q/DQ nodes."],
        }

    if release in ("8.0.1", "8.2.1", "8.4.1"):
        with pytest.raises(Failed, match=r"needs TensorRT 8\.5"):
            check_case(commands, "non_zero")
    else:
        check_case(commands, "non_zero")

    with pytest.raises(Failed, match="has no operator Frobnicate") as caught:
        commands.build(models.invented_operator(tmp_path))
    assert caught.value.kind == "unsupported_operator"

    commands.build(models.convolutions(tmp_path), precision="fp16", dla_core=0, library_tactics=True)
    assert (header(commands)["dla_core"], header(commands)["flags"][-1]) == (0, "GPU_FALLBACK")
    assert ("CUDNN" in header(commands)["tactics"]) == (major < 11)
    assert commands.run({"y": "float32"}, [{"x": models.normal(1, 3, 32, 32)}], dla_core=0)[0]["y"].shape == (
        1,
        8,
        32,
        32,
    )


def test_tensorrt_7_is_refused(tmp_path):
    assert commands_for("7.1.3", tmp_path).call("probe")["problems"] == {"too_old": "TensorRT 7.1.3 is older than 8.0."}


def test_a_value_that_does_not_survive_narrowing_is_refused(tmp_path):
    commands, case = commands_for("8.6.1", tmp_path), CASES["int64"]
    commands.build(case.make(tmp_path), profiles=case.profiles)
    with pytest.raises(Failed, match="'ids' holds a value beyond int32"):
        commands.run({"best": "int64"}, [case.requests[0] | {"ids": np.array([[1 << 31]])}], profiles=case.profiles)


def test_a_calibration_cache_gets_the_calibrator_that_wrote_it(tmp_path):
    commands, cache = commands_for("10.3.0", tmp_path), tmp_path / "cache"
    cache.write_bytes(b"TRT-100300-MinMaxCalibration\r\nx: 3c010a14\r\n")
    samples = commands.frames([{"x": models.normal(1, 3, 32, 32)}])
    commands.build(models.convolutions(tmp_path), precision="int8", samples=samples, calibration_cache=cache)
    assert (header(commands)["calibrator"], header(commands)["batches"]) == ("IInt8MinMaxCalibrator", 0)


def test_a_dla_core_that_is_not_there_is_named(tmp_path):
    with pytest.raises(Failed, match="DLA core 1 was asked for, and TensorRT sees 1 here") as caught:
        commands_for("10.3.0", tmp_path).build(models.convolutions(tmp_path), precision="fp16", dla_core=1)
    assert caught.value.kind == "no_dla"


def test_thousands_of_errors_neither_fail_a_build_nor_fill_its_log(tmp_path):
    jetson = SimulatedJetson(tmp_path, "8.6.1")
    jetson.misbehave("noisy")
    commands = Commands(tmp_path / "work", jetson.python)
    built = commands.build(models.convolutions(tmp_path), new_timing_cache=tmp_path / "timings")
    assert "too little memory" in built["notes"][0]
    assert not (tmp_path / "timings").exists()
    assert "lines left out" in str(commands.log)
    assert len(str(commands.log)) < 20_000


@pytest.mark.parametrize(
    ("how", "kind"), [("starved", "out_of_memory"), ("nvmap", "out_of_memory"), ("no_kernel", "build_failed")]
)
def test_tegras_reports_of_exhaustion_are_out_of_memory(how, kind, tmp_path):
    (jetson := SimulatedJetson(tmp_path, "8.2.1")).misbehave(how)
    with pytest.raises(Failed, match="Could not find any implementation") as caught:
        Commands(tmp_path / "work", jetson.python).build(models.convolutions(tmp_path))
    assert caught.value.kind == kind


@pytest.mark.parametrize(("release", "limit"), [("8.5.2.2", None), ("10.3.0", 2 << 30)])
def test_the_memory_for_trying_kernels_is_limited_where_it_can_be(release, limit, tmp_path):
    commands = commands_for(release, tmp_path)
    commands.build(models.convolutions(tmp_path), tactic_bytes=3 << 30)
    assert header(commands)["tactic_dram"] == limit


def test_only_listed_plugin_libraries_load_and_they_change_the_fingerprint(tmp_path):
    jetson = SimulatedJetson(tmp_path, "10.3.0")
    plain = Commands(tmp_path / "plain", jetson.python).call("probe")
    listed = Commands(tmp_path / "listed", jetson.python, plugins=[jetson.driver]).call("probe")
    broken = Commands(tmp_path / "broken", jetson.python, plugins=[tmp_path / "libgone.so"]).call("probe")
    assert plain["plugins"] == []
    assert listed["plugins"][0].startswith("libcuda.so.1@")
    assert listed["fingerprint"] != plain["fingerprint"]
    assert "libgone.so" in broken["problems"]["plugin_failed"]


@pytest.mark.parametrize("release", ["8.0.1", "8.2.1", "10.3.0", "11.4.0.106"])
def test_overflow_prone_layers_are_kept_in_fp32_where_a_flag_decides_precision(release, tmp_path):
    commands, weakly_typed = commands_for(release, tmp_path), not release.startswith("11")
    commands.build(models.convolutions(tmp_path), precision="fp16", keep_fp32=["y", "elsewhere"])
    assert header(commands)["pinned"] == ["y"] * weakly_typed
    assert (
        ("STRICT_TYPES" if release == "8.0.1" else "OBEY_PRECISION_CONSTRAINTS") in header(commands)["flags"]
    ) == weakly_typed
