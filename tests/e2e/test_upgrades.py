"""JetPack upgrades, on a simulated Jetson and with a second real ONNX Runtime."""

import fcntl

import pytest

from jetfleet_client import Client, Rebuilding
from tests.support import models
from tests.support.fleet import wait_for
from tests.support.interpreters import SimulatedJetson
from tests.support.models import X
from tests.support.needs import other_python


def serves_on(device, name, version):
    report = device.local()
    model = report["models"].get(name, {})
    current = model.get("state") == "serving" and model["fingerprint"] == report["platform"]["fingerprint"]
    return current and report["platform"]["version"] == version and model


def test_another_interpreter_with_another_onnx_runtime_heals_with_the_server_down(fleet, tmp_path):
    with fleet.site(tmp_path) as site:
        device = site.device(python=other_python("3.6"))
        site.deploy(models.scaler(tmp_path, 1))
        site.deploy(models.scaler(tmp_path, 2), "--samples", models.npz(tmp_path, **X))
        old = device.view()["platform"]
        assert old["python"].startswith("3.6")
        fleet.stop()
        device.stop()
        device.configure(python=other_python("3.8"))
        device.launch()
        wait_for(lambda: device.log.count("was built") == 4, "both the active and the last good version")
        assert device.infer(site.name, X)["y"].tolist() == [[2, 4, 6, 8]]
        after_upgrade = device.log.partition("The platform changed")[2]
        assert after_upgrade.index(":2 serves from a rebuilt engine") < after_upgrade.index(":1 was built")

        fleet.start()
        (rebuilt,) = wait_for(lambda: device.events("rebuilt"))
        assert min(rebuilt["latency_before_ms"], rebuilt["latency_after_ms"]) > 0
        assert f"version {old['version']} -> 1.19" in device.events("platform_changed")[0]["message"]
        assert wait_for(lambda: device.view()["online"] and device.model(site.name))["verdict"] == "verified"


def test_from_tensorrt_10_to_11_by_apt_and_a_reboot_with_no_network(fleet, tmp_path):
    jetson = SimulatedJetson(tmp_path, "10.16.1.11", "39.2.1")
    with fleet.site(tmp_path) as site:
        device, name = site.device(**jetson.settings), site.name
        site.deploy(models.scaler(tmp_path), "--precision", "fp16", "--samples", models.npz(tmp_path, **X))
        assert (device.view()["platform"]["jetpack"], device.model(name)["precision"]) == ("7.2.1", "fp16")
        serving = device.runtime_processes("serve")

        with jetson.write("var/lib/dpkg/lock-frontend", "").open("w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            fleet.cli("rebuild", name)
            wait_for(lambda: "dpkg" in (device.update(name).get("detail") or ""), "the build to wait for dpkg")
            jetson.install("11.4.0.106", "39.2.2")
        wait_for(lambda: device.view()["needs_reboot"], "the device to ask for a reboot")
        assert "Reboot." in device.cli("doctor").stdout
        assert (device.runtime_processes("serve"), device.infer(name, X).version) == (serving, 1)

        fleet.stop()
        device.stop()
        jetson.misbehave("hang")
        device.launch()
        with pytest.raises(Rebuilding) as caught:
            device.infer(name, X)
        assert caught.value.retryable
        jetson.misbehave("")
        offline = wait_for(lambda: serves_on(device, name, "11.4.0.106"), "the rebuild")
        assert offline["precision"] == "fp32"
        assert "needs an FP16 graph" in offline["notes"][0]

        fleet.start()
        wait_for(
            lambda: device.view()["online"] and device.model(name)["precision"] == "fp16", "the server's FP16 graph"
        )
        assert device.infer(name, X)["y"].tolist() == [[2, 4, 6, 8]]
        (platform,) = fleet.json("platforms")
        assert platform["platform"]["jetpack"] == "7.2.2"
        assert [(m["builds"], m["passes"], m["precision"]) for m in platform["models"]] == [(True, True, "fp16")]


def test_the_scheduled_probe_finds_a_new_tensorrt_and_the_old_process_serves_until_the_rebuild_ends(site, tmp_path):
    jetson = SimulatedJetson(tmp_path, "10.3.0", "36.4.3")
    device = site.device(**jetson.settings, probe_interval_s=1)
    site.deploy(models.scaler(tmp_path))
    old = device.model(site.name)["engine"]
    jetson.misbehave("hang")
    jetson.install("10.13.3.9")
    wait_for(lambda: device.update(site.name).get("state") == "building")
    assert device.infer(site.name, X).engine == old
    jetson.misbehave("")
    wait_for(lambda: serves_on(device, site.name, "10.13.3.9"))
    assert device.infer(site.name, X).engine != old


def test_a_hold_keeps_a_rebuilt_engines_check_from_unloading_the_model_until_it_is_down_anyway(site, tmp_path):
    jetson = SimulatedJetson(tmp_path, "10.3.0", "36.4.3")
    device = site.device(**jetson.settings, probe_interval_s=1, swap="unload-first")
    site.deploy(models.scaler(tmp_path))
    old = device.model(site.name)["engine"]
    with Client(device.state).hold():
        jetson.install("10.13.3.9")
        wait_for(lambda: "switch lock" in (device.update(site.name).get("detail") or ""), "the check to wait")
        assert device.infer(site.name, X).engine == old
        device.kill_serving()
        wait_for(lambda: serves_on(device, site.name, "10.13.3.9"))


def test_a_serving_process_that_is_newer_than_the_last_probe_sets_the_rebuild_off(site, tmp_path):
    jetson = SimulatedJetson(tmp_path, "10.3.0", "36.4.3")
    device = site.device(**jetson.settings)
    site.deploy(models.scaler(tmp_path))
    jetson.install("10.13.3.9")
    device.kill_serving()
    wait_for(lambda: serves_on(device, site.name, "10.13.3.9"))
    assert "Restarting the serving process" not in device.log


def test_a_jetson_with_a_broken_tensorrt_stays_online_says_why_and_does_not_use_the_cpu(site, tmp_path):
    jetson = SimulatedJetson(tmp_path, "10.3.0", "36.4.3")
    jetson.interpreter.put("tensorrt", "raise ImportError('libnvdla_compiler.so: cannot open shared object file')")
    device = site.device(**jetson.settings, probe_interval_s=1)
    site.assign(site.push(models.scaler(tmp_path)))
    wait_for(lambda: device.model(site.name).get("state") == "blocked")
    assert [finding["code"] for finding in device.view()["findings"]] == ["import_failed"]
    assert "nvidia-l4t-dla-compiler" in device.cli("doctor", status=1).stdout
    jetson.install("10.3.0")
    wait_for(lambda: serves_on(device, site.name, "10.3.0"), "it to recover by itself")
