"""The whole product on a real GPU: push, MQTT, build, check, serve, report."""

import json
import time

import numpy as np
import pytest

from jetfleet_client import Client, Rebuilding
from jetfleet_server.demo import examples
from tests.support import models
from tests.support.fleet import run, wait_for
from tests.support.interpreters import DEADLINE_S
from tests.support.needs import downloaded


def test_resnet_is_built_in_fp16_names_a_photo_and_comes_back_from_the_cache(fleet, tmp_path, tensorrt_python):
    example = downloaded(examples.pretrained, tmp_path)
    with fleet.site(tmp_path) as site:
        device = site.device(backend="auto", python=tensorrt_python)
        task = ("--task", "classification", "--labels", example.labels, "--samples", example.samples)
        site.deploy(example.model, "--precision", "fp16", *task)
        print(fleet.cli("infer", device.id, site.name, example.picture).stdout)
        print(fleet.cli("device", "show", device.id).stdout)
        platform, model = device.view()["platform"], device.model(site.name)
        print("FIGURE", platform)
        assert (platform["backend"], platform["cuda_through"]) == ("tensorrt", "pycuda")
        assert (model["state"], model["precision"], model["verdict"]) == ("serving", "fp16", "verified")
        assert 1e-5 < model["error"] < 0.02, "FP32 would be closer than this"
        results = wait_for(lambda: [r for r in fleet.get("results") if r["type"] == "inference"], "the result")
        assert results[0]["predictions"][0]["label"] == "espresso"

        fleet.stop()
        device.stop()
        assert not device.runtime_processes("serve")
        started = time.monotonic()
        device.launch()
        answer = device.infer(site.name, {"images": models.normal(1, 3, 224, 224)})
        print(f"FIGURE first answer {time.monotonic() - started:.2f} s after the agent was started, with no server")
        assert answer.engine == model["engine"]
        fleet.start()
        wait_for(lambda: device.view()["online"] and device.model(site.name)["state"] == "serving")
        assert device.log.count("was built") == 1


@pytest.mark.alone  # TensorRT takes FP16 kernels only if it times them as faster
def test_overflow_in_fp16_is_rejected_and_the_previous_version_keeps_answering(site, gpu_device, tmp_path):
    device, inputs = gpu_device(), {"x": models.normal(1, 3, 32, 32)}
    flags = ("--precision", "fp16", "--samples", models.npz(tmp_path, x=models.normal(8, 3, 32, 32)))
    site.deploy(models.convolutions(tmp_path), *flags)
    overflowing = models.overflowing(tmp_path)
    rollout = site.assign(site.push(overflowing, *flags))
    answers = 0
    with Client(device.state) as client:
        while site.fleet.get(f"rollouts/{rollout}")["state"] == "running":
            assert client.infer(site.name, inputs).version == 1
            answers += 1
        after = client.infer(site.name, inputs)
    print(f"FIGURE {answers} answers from version 1 meanwhile\n" + site.fleet.cli("rollout", "show", rollout).stdout)
    failure = site.fleet.get(f"rollouts/{rollout}")["devices"][0]["failure"]
    assert failure["kind"] == "check_failed"
    assert "NaN" in failure["cause"]
    assert after.version == 1
    assert np.isfinite(after["y"]).all()

    site.deploy(overflowing, *flags, "--fp32-retry")
    model = device.model(site.name)
    print("FIGURE on retry", model)
    assert (model["version"], model["precision"], model["retried_in_fp32"]) == (3, "fp32", True)


@pytest.mark.alone
@pytest.mark.parametrize("python", ["tensorrt_python", "bare_python"])
def test_overflow_that_only_real_requests_cause_sends_the_device_back(site, gpu_device, tmp_path, python, request):
    device, model = gpu_device(request.getfixturevalue(python)), models.overflowing(tmp_path)
    small, large = 0.001 * models.normal(8, 3, 32, 32), {"x": models.normal(1, 3, 32, 32)}
    site.deploy(model)
    site.deploy(model, "--precision", "fp16", "--samples", models.npz(tmp_path, x=small))
    with Client(device.state) as client:
        answer = client.infer(site.name, large)
        assert (answer.version, np.isfinite(answer["y"]).all()) == (2, False)
        wait_for(lambda: client.infer(site.name, large).version == 1, "the device to go back")
        assert np.isfinite(client.infer(site.name, large)["y"]).all()


@pytest.mark.alone
def test_a_slower_version_is_timed_again_beside_the_active_one_and_rolled_back(site, gpu_device, tmp_path):
    device = gpu_device()
    site.deploy(models.deep(tmp_path, 1))
    refusal = site.roll_out(site.push(models.deep(tmp_path, 50)), status=1).stderr
    print("FIGURE", refusal)
    assert "--max-slowdown" in refusal
    assert site.serving() == [1]
    assert "cannot be timed again" not in device.log
    engines = [json.loads(record) for [record] in wait_for(lambda: device.rows("SELECT record FROM enginerow"))]
    assert any(check["active_ms"] for engine in engines for check in engine["passed"].values())


def test_a_changed_fingerprint_rebuilds_offline_without_pycuda_or_numpy(fleet, tmp_path, tensorrt_python, bare_python):
    release = tmp_path / "root/etc/nv_tegra_release"
    release.parent.mkdir(parents=True)
    release.write_text("# R35 (release), REVISION: 3.1, GCID: 1\n")
    model, inputs = models.convolutions(tmp_path), {"x": models.normal(1, 3, 32, 32)}
    with fleet.site(tmp_path) as site:
        device = site.device(backend="auto", python=tensorrt_python, host_root=release.parents[1])
        site.deploy(model, "--precision", "fp16", "--samples", models.npz(tmp_path, x=models.normal(8, 3, 32, 32)))
        fleet.stop()
        device.stop()
        release.write_text("# R35 (release), REVISION: 4.1, GCID: 2\n")
        device.configure(python=bare_python)
        device.launch()
        with pytest.raises(Rebuilding):
            device.infer(site.name, inputs)
        wait_for(lambda: "rebuilt engine" in device.log, "the rebuild", DEADLINE_S)
        assert models.relative_error(device.infer(site.name, inputs)["y"], models.reference(model, inputs)["y"]) < 0.01
        fleet.start()
        assert "l4t 35.3.1 -> 35.4.1" in wait_for(lambda: device.events("platform_changed"))[0]["message"]
        wait_for(lambda: device.events("rebuilt") and device.view()["platform"]["cuda_through"] == "driver")
        print(fleet.cli("device", "show", device.id).stdout)


def test_int8_by_calibration_keeps_resnets_labels(site, gpu_device, tmp_path):
    example, device = downloaded(examples.pretrained, tmp_path), gpu_device()
    task = ("--task", "classification", "--labels", example.labels, "--samples", example.samples)
    site.deploy(example.model, "--precision", "int8", *task)
    model = device.model(site.name)
    print("FIGURE ResNet-18 INT8", model)
    assert (model["precision"], model["verdict"]) == ("int8", "verified")
    assert model["error"] > 0.005, "FP16 would be closer than this"
    assert site.fleet.json("infer", device.id, site.name, example.picture)["predictions"][0]["label"] == "espresso"


def test_a_new_version_reuses_the_timing_cache_and_a_forced_rebuild_does_not(site, gpu_device, tmp_path):
    device = gpu_device()
    for model in (models.convolutions(tmp_path), models.convolutions(tmp_path, scales=(0.1, 0.02, 0.02))):
        site.roll_out(site.push(model, "--precision", "fp16"), "--allow-weak-check")
    before = device.model(site.name)
    site.fleet.cli("rebuild", site.name, *site.select, "--wait")
    print("FIGURE cold, cached and forced builds, in s:", [event["seconds"] for event in device.events("built")])
    assert next(device.state.glob("timings/*.cache")).stat().st_size > 1000
    assert device.model(site.name)["built_at"] > before["built_at"]


def test_a_second_device_builds_with_the_firsts_timing_cache(site, gpu_device, tmp_path):
    first = gpu_device()
    site.roll_out(
        site.push(downloaded(examples.pretrained, tmp_path).model, "--precision", "fp16"), "--allow-weak-check"
    )
    wait_for(lambda: "Shared the timing cache" in first.log)
    second = gpu_device()
    wait_for(lambda: second.model(site.name).get("state") == "serving", timeout=DEADLINE_S)
    cold, warm = (wait_for(lambda each=each: each.events("built"))[0]["seconds"] for each in (first, second))
    print(f"FIGURE a second device builds in {warm} s, the first in {cold} s: {warm / cold:.2f}")
    assert "timing cache of its platform" in second.log
    assert "does not fit" not in (second.state / f"logs/{site.name}.log").read_text()


@pytest.mark.alone  # TensorRT takes INT8 kernels only if it times them as faster
def test_the_selftest_passes(tensorrt_python, tmp_path):
    (tmp_path / "agent.toml").write_text(f'backend = "tensorrt"\npython = "{tensorrt_python}"\n')
    report = run("jetfleet_agent", "selftest", "--state-dir", tmp_path).stdout
    print(report)
    assert report.count(" passed ") == 5
    assert "Too exact" not in report
