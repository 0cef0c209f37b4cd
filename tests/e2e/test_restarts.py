"""Each process is killed in turn."""

import re

import psutil

from tests.support import models
from tests.support.fleet import wait_for
from tests.support.models import X
from tests.support.proxy import Proxy


def test_a_download_resumes_after_a_reset_and_after_the_agent_is_killed(site, tmp_path):
    device, model = site.enrolled_device(), models.heavy(tmp_path, 12)

    def held():
        return sum(part.stat().st_size for part in device.state.glob("files/*.part"))

    with Proxy(site.fleet.mqtt_port, rate_limit=3 << 20) as proxy:
        proxy.route(device)
        device.start()
        site.assign(site.push(model))
        wait_for(lambda: held() > 2 << 20, "the first part")
        proxy.cut()
        proxy.rate_limit = 9 << 20
        wait_for(lambda: held() > 8 << 20, "the download to go on after the reset")
        device.kill()
        proxy.cut()
        stopped_at, proxy.passed, proxy.rate_limit = held(), 0, float("inf")
        device.start()
        wait_for(lambda: device.model(site.name).get("state") == "serving")
        assert re.findall(rf"{model.name}, as a patch of \S+ from byte (\d+)", device.log) == ["0", str(stopped_at)]
        assert proxy.passed < model.stat().st_size - stopped_at + (1 << 20)


def test_a_damaged_part_is_thrown_away_and_fetched_again(site, tmp_path):
    device = site.enrolled_device()
    reference = site.push(models.scaler(tmp_path))
    graph = site.fleet.get(f"models/{reference}")["manifest"]["original"]["files"][0]
    (device.state / f"files/{graph['sha256']}.part").write_bytes(bytes(50))
    site.assign(reference)
    device.start()
    wait_for(lambda: device.model(site.name).get("state") == "serving")
    assert "does not match its signed digest" in device.log


def test_serving_outlives_the_agent_and_the_agent_revives_serving(site, tmp_path):
    device = site.device(request_deadline_s=3)
    site.deploy(models.scaler(tmp_path))
    (serving,) = device.runtime_processes("serve")
    assert "Another agent" in device.cli("run", status=1).stderr
    device.kill()
    assert device.infer(site.name, X).version == 1
    assert "not running" in device.cli("status").stdout
    device.start()
    assert device.runtime_processes("serve") == [serving]
    serving.suspend()
    wait_for(lambda: serving not in device.runtime_processes("serve"), "the hung process to be killed")
    assert device.infer(site.name, X).version == 1
    device.stop()
    assert device.runtime_processes("serve") == []


def test_with_no_server_a_device_serves_from_its_cache_and_keeps_its_records(fleet, tmp_path):
    with fleet.site(tmp_path) as site:
        device = site.device()
        site.deploy(models.scaler(tmp_path))
        broker = fleet.broker()
        fleet.kill()
        wait_for(lambda: not broker.is_running() or broker.status() == psutil.STATUS_ZOMBIE, "the broker to follow")
        device.kill()
        device.kill_serving()
        (device.state / "agent.db").write_bytes(b"torn" * 2000)
        for journal in device.state.glob("agent.db-*"):
            journal.unlink()
        device.launch()
        assert [device.infer(site.name, X).version for _ in range(7)] == [1] * 7
        wait_for(lambda: "No connection to the broker" in device.log.partition("is damaged")[2])
        assert "The broker cannot be reached" in device.cli("doctor", status=1).stdout
        device.stop()

        fleet.start()
        device.start()
        wait_for(lambda: sum(result["requests"] for result in fleet.get("results")) == 7, "what was served offline")
        wait_for(lambda: device.model(site.name).get("state") == "serving")
        assert device.log.count("was built") == 1


def test_the_server_restarts_a_dead_broker_and_the_fleet_goes_on(fleet, tmp_path):
    with fleet.site(tmp_path) as site:
        device, first = site.device(), fleet.broker()
        first.kill()
        site.deploy(models.scaler(tmp_path))
        assert fleet.broker() != first
        assert device.infer(site.name, X).version == 1
        assert device.view()["records_dropped"] == 0
