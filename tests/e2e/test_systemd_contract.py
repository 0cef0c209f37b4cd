"""The units' command lines, with this test in systemd's place."""

import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from jetfleet_agent.runtime.serving import ANSWER_TIMEOUT_S, LOAD_TIMEOUT_S
from jetfleet_client import Client
from jetfleet_server.mqtt.broker import find_mosquitto
from tests.support import models
from tests.support.fleet import Daemon, Fleet, run, wait_for
from tests.support.needs import ROOT


def test_agent_and_runtime_say_ready_and_alive_and_the_agent_leaves_serving_alone(site, tmp_path, monkeypatch):
    device = site.enrolled_device()
    runtime = Daemon(tmp_path / "runtime.log", "jetfleet_agent", "serve", "--state-dir", device.state)
    runtime.variables["JOURNAL_STREAM"] = "8:1"
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as one,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as two,
    ):
        try:
            for listener, start in ((one, runtime.launch), (two, lambda: device.start("--external-serving"))):
                listener.bind("")  # a free abstract address
                listener.settimeout(60)
                monkeypatch.setenv("NOTIFY_SOCKET", "@" + listener.getsockname()[1:].decode())
                start()
            monkeypatch.delenv("NOTIFY_SOCKET")
            site.deploy(models.scaler(tmp_path))
            assert [listener.recv(64) for listener in (one, one, two, two)] == [b"READY=1", b"WATCHDOG=1"] * 2
            with open(f"/proc/{runtime.process.pid}/fd/2", "a") as errors:
                errors.write(f"{'.' * (1 << 20)}its last words")
            wait_for(lambda: (device.state / "run/serving.log").stat().st_size < 1 << 18, "the log to be trimmed")
            assert "its last words" in site.fleet.cli("device", "logs", device.id).stdout
            device.stop()
            with Client(device.state) as client:
                assert client.infer(site.name, models.X).version == 1
            assert [process.pid for process in device.runtime_processes("serve")] == [runtime.process.pid]
        finally:
            runtime.stop()


def test_the_agent_works_in_its_units_python_mode_and_a_hook_does_not_inherit_it(site, tmp_path):
    mode = re.search(r"PYTHONOPTIMIZE=(\d)", (ROOT / "systemd/jetfleet-agent.service").read_text())[1]
    device = site.enrolled_device(models={site.name: {"hook": [sys.executable, "-c", "exit(not __debug__)"]}})
    device.variables["PYTHONOPTIMIZE"] = mode
    device.start()
    site.deploy(models.scaler(tmp_path))
    assert device.infer(site.name, models.X).version == 1


def test_the_watchdog_is_reset_between_the_waits_of_one_activation(site, tmp_path, monkeypatch):
    """A refused switch runs the hook twice. With the load before them, their deadlines add up past the watchdog's."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener, ThreadPoolExecutor() as pool:
        listener.bind("")
        listener.settimeout(60)
        address = listener.getsockname()
        tell = "import os, socket; v = os.environ['JETFLEET_VERSION']"
        tell += f"; socket.socket(1, 2).sendto(v.encode(), {address!r})"
        monkeypatch.setenv("NOTIFY_SOCKET", "@" + address[1:].decode())
        device = site.enrolled_device(models={site.name: {"hook": [sys.executable, "-c", f"{tell}; exit(v == '2')"]}})
        device.launch("--external-serving")
        monkeypatch.delenv("NOTIFY_SOCKET")
        runtime = Daemon(tmp_path / "runtime.log", "jetfleet_agent", "serve", "--state-dir", device.state)
        runtime.launch()
        heard = pool.submit(lambda: [list(iter(lambda: listener.recv(64), mark)) for mark in (b"1", b"2", b"1")])
        try:
            site.deploy(models.scaler(tmp_path))
            site.deploy(models.scaler(tmp_path, 3), status=1)
        finally:
            runtime.stop()
        assert heard.result()[-1] == [b"WATCHDOG=1"]
    limit_s = int(re.search(r"WatchdogSec=(\d+)", (ROOT / "systemd/jetfleet-agent.service").read_text())[1])
    assert limit_s > LOAD_TIMEOUT_S + 2 * ANSWER_TIMEOUT_S


def test_mosquitto_cannot_speak_to_systemd_in_the_servers_name(tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind("")
        listener.settimeout(60)
        fleet = Fleet(tmp_path)
        fleet.variables["NOTIFY_SOCKET"] = "@" + listener.getsockname()[1:].decode()
        with fleet:
            assert listener.recv(64) == b"READY=1"
            assert "NOTIFY_SOCKET" not in fleet.broker().environ()


@pytest.mark.long  # it waits out the server's patience with its broker
def test_a_broker_that_may_not_read_its_folder_is_explained(tmp_path):
    confined = tmp_path / "mosquitto"  # AppArmor makes the open fail, as a missing file does
    confined.write_text(f"#!/bin/sh\nexec {find_mosquitto()} -c {tmp_path}/unreadable\n")
    confined.chmod(0o755)
    (fleet := Fleet(tmp_path)).configure(mosquitto=str(confined))
    fleet.http.close()
    assert f"`{fleet.home}/** r,`" in run("jetfleet_server", "server", "run", "--dir", fleet.home, status=1).stderr
