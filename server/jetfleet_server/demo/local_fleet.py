"""A real server and real agents as child processes, on free loopback ports."""

import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.https import ServerUnreachable
from jetfleet_protocol.storage import write_atomically
from jetfleet_protocol.textfiles import read_settings
from jetfleet_server.app.initialise import initialise
from jetfleet_server.cli.client import Api
from jetfleet_server.core.config import Config
from jetfleet_server.core.home import Home
from jetfleet_server.core.operator_config import OperatorConfig
from jetfleet_server.mqtt.broker import find_mosquitto
from jetfleet_server.schemas.devices import DeviceView, TokenRequest, TokenView

START_TIMEOUT_S = 180
STOP_TIMEOUT_S = 30
SITES = ("berlin", "osaka", "austin")


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class LocalFleet:
    """A demo fleet in a folder. Started again in the same folder, it is the same fleet."""

    def __init__(self, folder: Path) -> None:
        find_mosquitto()
        self._folder, self._home = folder, Home(folder / "server")
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self.operator_file = folder / "operator.toml"
        if not self._home.config.exists():
            https, mqtt, http = free_ports(3)
            config = Config(
                hosts=("127.0.0.1",),
                bind="127.0.0.1",
                https_port=https,
                mqtt_port=mqtt,
                http_port=http,
                dashboard_url=f"http://127.0.0.1:{http}",  # plain HTTP, because no browser trusts the demo's CA
                telemetry_interval_s=5,
            )
            initialise(self._home, config)
        self.api = Api(read_settings(self._home.operator, OperatorConfig))

    def __enter__(self) -> "LocalFleet":
        return self

    def __exit__(self, *_: object) -> None:
        self.api.__exit__()
        for child in reversed(self._children.values()):
            child.terminate()
        for child in self._children.values():
            try:
                child.wait(STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                child.kill()

    def start_server(self) -> None:
        write_atomically(self.operator_file, self._home.operator.read_bytes(), 0o600)
        self._start("server", "jetfleet_server", "server", "run", "--dir", self._home.root)
        self._await(self._answers, "The server")

    def start_devices(self, count: int) -> None:
        names = [f"device-{number}" for number in range(1, count + 1)]
        enrolled = {device.id for device in self.devices()}
        for index, name in enumerate(names):
            state = self._folder / name
            if name not in enrolled:
                request = TokenRequest(labels={"site": SITES[index % len(SITES)]})
                token = self.api.post(TokenView, "enrolment-tokens", body=request).token
                if self._start(name, "jetfleet_agent", "enroll", token, "--id", name, "--state-dir", state).wait():
                    self.require_alive()
            self._start(name, "jetfleet_agent", "run", "--state-dir", state)
        self._await(lambda: {device.id for device in self.devices() if device.online} >= set(names), "The devices")

    def devices(self) -> list[DeviceView]:
        return self.api.get(list[DeviceView], "devices")

    def require_alive(self) -> None:
        for name, child in self._children.items():
            if child.poll() is not None:
                last_lines = (self._folder / f"{name}.log").read_text(errors="replace").strip().splitlines()[-5:]
                raise JetfleetError(f"The demo's {name} ended with status {child.returncode}:", "\n".join(last_lines))

    def _answers(self) -> bool:
        try:
            return bool(self.api.get(dict[str, str], "whoami"))
        except ServerUnreachable:
            return False

    def _start(self, name: str, module: str, *arguments: str | Path) -> "subprocess.Popen[bytes]":
        with (self._folder / f"{name}.log").open("ab") as log:
            command = [sys.executable, "-m", module, *arguments]
            self._children[name] = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        return self._children[name]

    def _await(self, condition: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while not condition():
            self.require_alive()
            if time.monotonic() > deadline:
                raise JetfleetError(f"{what} did not start in {START_TIMEOUT_S} s.", f"See the logs in {self._folder}.")
            time.sleep(0.1)
