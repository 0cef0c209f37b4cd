"""Builds that die, hang, overheat or leave bad plans. The application keeps its model throughout."""

import pytest

from jetfleet_agent.rules.failures import Failed
from jetfleet_client import Client, Unavailable
from tests.support import models
from tests.support.fleet import wait_for
from tests.support.interpreters import Commands, SimulatedJetson
from tests.support.models import X
from tests.support.needs import other_python


@pytest.fixture
def jetson(tmp_path):
    return SimulatedJetson(tmp_path, "8.6.1", "36.3.0")


def failure(device, name):
    return wait_for(lambda: device.update(name).get("state") == "failed" and device.update(name))["failure"]


def test_a_build_that_keeps_dying_is_given_up_until_a_rebuild_is_asked_for(site, jetson, tmp_path):
    device, name = site.device(**jetson.settings), site.name
    site.deploy(models.scaler(tmp_path, 1))
    jetson.misbehave("kill")
    assert "Free memory" in site.roll_out(site.push(models.scaler(tmp_path, 2)), "--max-failures", "1", status=1).stderr
    assert [failure(device, name)[key] for key in ("kind", "attempts")] == ["out_of_memory", 5]
    assert device.infer(name, X).version == 1

    device.stop()
    jetson.misbehave("segfault")
    device.start()
    assert failure(device, name)["kind"] == "out_of_memory", "a restart does not reset the count"
    assert "Segmentation fault" in site.fleet.cli("rebuild", name, "--wait", status=1).stderr
    assert "build_serialized_network" in site.fleet.cli("device", "logs", device.id, "--model", name).stdout
    jetson.misbehave("")
    site.fleet.cli("rebuild", name, "--wait")
    assert device.infer(name, X).version == 2


def test_a_build_shows_progress_can_be_cancelled_and_has_a_deadline(site, jetson, tmp_path):
    device, name = site.device(**jetson.settings), site.name
    site.deploy(models.scaler(tmp_path, 1))
    jetson.misbehave("hang")
    site.assign(site.push(models.scaler(tmp_path, 2)))
    wait_for(lambda: (update := device.update(name)).get("detail") == "choosing kernels" and update["elapsed_s"])
    (build,) = device.runtime_processes("build")
    with open(f"/proc/{build.pid}/oom_score_adj") as score:
        assert score.read().strip() == "1000"
    site.assign(f"{name}:1", supersede=True)
    wait_for(lambda: not device.runtime_processes("build"), "the build to be cancelled")
    assert device.events("failed") == []

    site.assign(f"{name}:2", supersede=True, max_failures="1")
    wait_for(lambda: device.runtime_processes("build"))
    device.kill()
    wait_for(lambda: not device.runtime_processes("build"), "the build to die with the agent")
    device.configure(build_deadline_s=1)
    device.start()
    assert failure(device, name)["kind"] == "timeout"
    assert device.infer(name, X).version == 1


def test_a_build_waits_for_a_hot_board_and_yields_when_memory_runs_low(site, jetson, tmp_path):
    jetson.write("sys/class/thermal/thermal_zone0/type", "gpu-thermal\n")
    jetson.write("sys/class/thermal/thermal_zone0/temp", "97000\n")
    device = site.device(**jetson.settings)
    site.assign(site.push(models.scaler(tmp_path)))
    wait_for(lambda: "cool" in (device.update(site.name).get("detail") or ""), "a visible blocked state")
    assert (device.model(site.name)["state"], device.events("failed")) == ("blocked", [])
    jetson.misbehave("hang")
    jetson.write("sys/class/thermal/thermal_zone0/temp", "60000\n")
    wait_for(lambda: device.runtime_processes("build"))
    jetson.write("proc/meminfo", "MemAvailable: 90000 kB\n")
    assert "to protect the application" in wait_for(lambda: device.events("failed"))[0]["message"]
    wait_for(lambda: "memory to come free" in (device.update(site.name).get("detail") or ""))
    assert device.runtime_processes("build") == []


def test_a_damaged_or_missing_plan_is_rebuilt(site, tmp_path):
    device, name = site.device(), site.name
    site.deploy(models.scaler(tmp_path))
    damages = [
        lambda plan: plan.write_bytes(plan.read_bytes()[:-1] + b"\xff"),
        lambda plan: plan.write_bytes(b""),
        lambda plan: plan.unlink(),
    ]
    for builds, damage in enumerate(damages, 2):
        damage(next(device.state.glob("plans/*/plan")))
        device.kill_serving()
        wait_for(lambda builds=builds: device.log.count("serves from a rebuilt engine") == builds - 1, "the rebuild")
        assert (device.infer(name, X)["y"].tolist(), device.log.count("was built")) == ([[2, 4, 6, 8]], builds)


def test_a_plan_that_never_loads_is_rebuilt_once(site, jetson, tmp_path):
    device = site.device(**jetson.settings)
    site.deploy(models.scaler(tmp_path))
    jetson.misbehave("unloadable")
    device.kill_serving()
    assert failure(device, site.name)["kind"] == "unloadable"
    assert device.log.count("was built") == 2


def test_a_plan_that_kills_the_serving_process_does_not_keep_it_down(site, jetson, tmp_path):
    device = site.device(**jetson.settings)
    site.deploy(models.scaler(tmp_path))
    jetson.misbehave("load_segfault")
    device.kill_serving()
    failure(device, site.name)
    with Client(device.state, reconnect_for=60) as client:
        assert client.models()[site.name]["state"] == "rebuilding"


def test_unload_first_makes_room_and_brings_the_old_engine_back_when_the_new_one_fails(site, tmp_path):
    device, name, states = site.device(swap="unload-first"), site.name, set()
    site.deploy(models.scaler(tmp_path, 1))
    wrong = ("--samples", models.npz(tmp_path, **X), "--expected", models.npz(tmp_path, y=-X["x"]))
    rollout = site.assign(site.push(models.scaler(tmp_path, 2), *wrong))

    def ask():
        try:
            states.add(device.infer(name, X).version)
        except Unavailable as error:
            states.add(error.kind)
        return site.fleet.get(f"rollouts/{rollout}")["state"] != "running"

    wait_for(ask)
    assert (states, device.infer(name, X).version) == ({1, "swapping"}, 1)
    site.deploy(models.scaler(tmp_path, 3))
    assert device.infer(name, X).version == 3


def test_the_cache_keeps_only_the_active_and_last_good_when_it_is_over_its_limit(site, tmp_path):
    device = site.device(cache_limit_mb=0)
    for factor in (1, 2, 3):
        site.deploy(models.scaler(tmp_path, factor))
    manifests = [site.fleet.get(f"models/{site.name}:{version}")["manifest"] for version in (1, 2, 3)]
    graphs = [device.state / "files" / manifest["original"]["files"][0]["sha256"] for manifest in manifests]
    wait_for(lambda: len(list(device.state.glob("plans/*"))) == 2, "the first engine to be evicted")
    assert [graph.exists() for graph in graphs] == [False, True, True]


def test_a_forced_rebuild_goes_a_few_at_a_time_and_reaches_offline_devices_later(site, jetson, tmp_path):
    devices, name = [site.device(**jetson.settings) for _ in range(3)], site.name
    site.deploy(models.scaler(tmp_path))
    devices[0].stop()
    wait_for(lambda: not devices[0].view()["online"])
    jetson.misbehave("hang")
    rebuild = site.fleet.json("rebuild", name, *site.select, "--at-once", "1")["id"]

    def states():
        return [target["state"] for target in site.fleet.get(f"rebuilds/{rebuild}")["devices"]]

    wait_for(lambda: devices[1].update(name).get("elapsed_s"))
    assert (states(), devices[1].infer(name, X).version) == (["queued", "pending", "queued"], 1)
    jetson.misbehave("")
    wait_for(lambda: states() == ["queued", "succeeded", "succeeded"])
    devices[0].start()
    wait_for(lambda: states() == ["succeeded"] * 3)
    assert [device.log.count("was built") for device in devices] == [2, 2, 2]


def test_jetpack_4_builds_what_its_parser_takes_and_any_release_tries_the_other_graph(site, tmp_path):
    jetson = SimulatedJetson(tmp_path, "8.0.1", "32.6.1", other_python("3.6"))
    device = site.device(**jetson.settings)
    for name, model in (("reshape", models.reshaping(tmp_path)), ("resize", models.resizing(tmp_path))):
        with pytest.raises(Failed, match="cannot parse"):
            Commands(tmp_path / name, jetson.python).build(model)
        site.deploy(model, name=f"{site.name}-{name}")
    jetson.misbehave("refuse_rewritten")
    site.deploy(models.reshaping(tmp_path, allowzero=1, name="not_yet_built"))
    assert device.infer(site.name, {"x": models.normal(1, 2, 4)})["y"].shape == (1, 8)
    assert "Assertion failed" in device.log
