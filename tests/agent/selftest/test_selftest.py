import json

import numpy as np
import onnx
import pytest
import tomli_w

from jetfleet_agent.config import Config
from jetfleet_agent.runtime.discovery import discover
from jetfleet_agent.runtime.launcher import Launcher
from jetfleet_agent.selftest.cases import all_cases, precision_notes
from jetfleet_agent.selftest.report import row
from jetfleet_agent.selftest.runner import runner_in
from tests.support.fleet import run


def selftest(state, *flags, status=0, **settings):
    (state / "agent.toml").write_text(tomli_w.dumps(settings))
    return run("jetfleet_agent", "selftest", "--state-dir", state, *flags, status=status).stdout


@pytest.mark.slow
def test_it_passes_on_the_cpu_says_what_it_built_and_leaves_nothing(tmp_path):
    found = json.loads(selftest(tmp_path, "--json", backend="cpu"))["models"]
    assert [(each["failure"], each["precision"]) for each in found] == [(None, "fp32")] * 5
    assert max(each["error"] for each in found) < 1e-5
    assert [path.name for path in tmp_path.iterdir()] == ["agent.toml"]


def test_without_tensorrt_it_gives_the_remedy(tmp_path):
    assert "No model can be tried" in selftest(tmp_path, status=1, backend="tensorrt", python="/bin/false")


def test_its_graphs_are_sound_onnx_and_a_wrong_answer_is_reported(tmp_path):
    cases, config = all_cases(), Config(backend="cpu")
    for case in cases:
        onnx.checker.check_model(case.onnx, full_check=True)
    wrong = cases[0]._replace(expected=[{"y": np.flip(each["y"])} for each in cases[0].expected])
    with runner_in(tmp_path / "state", config, discover(Launcher(tmp_path, config), config, None)) as runner:
        assert "FAILED\n  check_failed: The fp32 engine answers wrongly" in row(runner.try_out(wrong))


def test_an_engine_that_is_too_exact_for_its_precision_is_pointed_out():
    assert "did not try fp16" in precision_notes("fp16", 2e-7)[0]
    assert "did not try int8" in precision_notes("int8", 5e-4)[0]
    assert precision_notes("fp16", 5e-4) == precision_notes("int8", 0.02) == precision_notes("fp32", 0) == ()
