"""The units' command lines, with this test in systemd's place."""

import socket

from jetfleet_client import Client
from tests.support import models
from tests.support.fleet import Daemon, wait_for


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
