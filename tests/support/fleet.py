"""Real servers, brokers and agents as child processes, driven through their command lines."""

import io
import itertools
import json
import os
import shutil
import sqlite3
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

import httpx
import psutil
import pytest
import tomli
import tomli_w

from jetfleet_agent.remote.enrol import enrol
from jetfleet_agent.state.layout import Layout
from jetfleet_client import Client
from jetfleet_protocol.enrolment import EnrolmentToken
from jetfleet_server.app.daemon import run_server
from jetfleet_server.cli.main import main
from jetfleet_server.core.home import Home
from tests.support.ports import reserved_ports
from tests.support.processes import Forked

PATIENCE_S = float(os.environ.get("JETFLEET_TEST_PATIENCE_S", 90))
_numbers = itertools.count(1)


def wait_for(condition, what="a condition", timeout=PATIENCE_S):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def run(module, *arguments, status=0, env=None, stdin=None):
    """Run a command as a process. With variables or input of its own, it gets a fresh interpreter."""
    words = list(map(str, arguments))
    if Daemon.may_fork and env is None and stdin is None:
        with tempfile.NamedTemporaryFile("r") as output, tempfile.NamedTemporaryFile("r") as errors:
            code = Forked(module, words, os.environ, output.name, errors.name).wait()
            done = subprocess.CompletedProcess(words, code, output.read(), errors.read())
    else:
        command = [sys.executable, "-m", module, *words]
        done = subprocess.run(command, capture_output=True, text=True, input=stdin, env=os.environ | (env or {}))
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stdout + done.stderr
    return done


class Daemon:
    may_fork = False  # the tests turn it on, and the benchmarks measure programs that start as they do for users

    def __init__(self, log, module, *arguments):
        self.log_path, self.process, self.variables = log, None, {}
        self._module, self._arguments = module, list(map(str, arguments))

    def launch(self, *more):
        """With variables of its own, such as LD_PRELOAD or PYTHONPATH, it gets a fresh interpreter."""
        words = [*self._arguments, *more]
        if self.may_fork and not self.variables:
            self.process = Forked(self._module, words, os.environ, self.log_path, self.log_path)
            return
        with self.log_path.open("ab") as log:
            command = [sys.executable, "-m", self._module, *words]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | self.variables)

    def alive(self):
        assert self.process.poll() is None, self.log
        return True

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process = None

    def stop(self):
        if process := self.process:
            self.process = None
            process.terminate()
            try:
                assert process.wait(40) == 0, self.log
            finally:
                process.kill()
                process.wait()  # or Popen's warning fails a later test

    @property
    def log(self):
        return self.log_path.read_text() if self.log_path.exists() else ""


class Device(Daemon):
    def __init__(self, fleet, folder, name, disk=None):
        self.fleet, self.id, self.state = fleet, name, (disk or folder) / name
        self.state.mkdir()
        self.settings = {"backend": "cpu", "retry_delay_s": 0.1, "http_port": 0}
        super().__init__(folder / f"{name}.log", "jetfleet_agent", "run", "--state-dir", self.state)

    def configure(self, **settings):
        self.settings |= settings
        (self.state / "agent.toml").write_text(tomli_w.dumps(json.loads(json.dumps(self.settings, default=str))))

    def cli(self, *arguments, **options):
        return run("jetfleet_agent", *arguments, "--state-dir", self.state, **options)

    def start(self, *more):
        """Wait until the server sees this very run of the agent, and the agent has its first document."""
        wait_for(lambda: not self.view()["online"], f"{self.id} to be offline first")
        self.launch(*more)
        wait_for(lambda: self.alive() and self.view()["online"], f"{self.id} to come online")
        # Until then it samples every five minutes, so a test that stops the server would wait that long for a record.
        wait_for((self.state / "desired.signed").exists, f"{self.id} to get a document")
        return self

    def view(self):
        return self.fleet.get(f"devices/{self.id}")

    def local(self):
        """What `jetfleet-agent status` reads, for when the server is down."""
        path = self.state / "run/status.json"
        return json.loads(path.read_text())["report"] if path.exists() else {"models": {}}

    def rows(self, query):
        """From a copy, since the agent locks its database; None if that was caught in mid-change."""
        with tempfile.TemporaryDirectory() as scratch, suppress(sqlite3.DatabaseError, FileNotFoundError):
            for part in sorted(self.state.glob("agent.db*"), reverse=True):
                shutil.copy(part, scratch)
            with closing(sqlite3.connect(Path(scratch, "agent.db"))) as database:
                return database.execute(query).fetchall()

    def outbox(self):
        return self.rows("SELECT stream, sequence FROM outboxrow")

    def unsent(self):
        return len(wait_for(lambda: (rows := self.outbox()) is not None and [rows])[0])

    def model(self, name):
        return self.view()["models"].get(name) or {}

    def update(self, name):
        return self.model(name).get("update") or {}

    def events(self, kind):
        return [event for event in self.view()["events"] if event["event"] == kind]

    def infer(self, name, inputs):
        with Client(self.state, reconnect_for=30) as client:
            return client.infer(name, inputs)

    def runtime_processes(self, action):
        """Found by this device's own state folder in their command line."""
        found = []
        for process in psutil.process_iter(["cmdline"]):
            words = process.info["cmdline"] or []
            if action in words and any(word.startswith(f"{self.state}/run/runtime-") for word in words):
                found.append(process)
        return found

    def kill_serving(self):
        for process in self.runtime_processes("serve"):
            with suppress(psutil.NoSuchProcess):
                process.kill()
            wait_for(lambda process=process: process not in self.runtime_processes("serve"), "serving to end")

    def close(self):
        try:
            self.stop()
        finally:
            self.kill_serving()
            print(f"--- {self.id}\n{self.log}")


class Site:
    """Devices and a model name that no other test uses."""

    def __init__(self, fleet, folder):
        self.fleet, self.folder, self.devices = fleet, folder, []
        self.name = f"t{next(_numbers)}"
        self.select = ("--select", f"test={self.name}")

    def token(self, **request):
        labels = {"test": self.name} | request.pop("labels", {})
        return self.fleet.post("enrolment-tokens", labels=labels, **request)["token"]

    def new_device(self, **settings):
        device = Device(self.fleet, self.folder, f"{self.name}.{len(self.devices) + 1}")
        self.devices.append(device)
        device.configure(**settings)
        return device

    def enrolled_device(self, labels=None, **settings):
        return self.enrol(self.new_device(**settings), labels)

    def enrol(self, device, labels=None):
        self.devices += [device] * (device not in self.devices)
        (layout := Layout(device.state)).create()
        token = EnrolmentToken.from_text(self.token(labels=labels or {}))
        enrol(layout, Path(device.settings.get("host_root", "/")), token, device.id)
        return device

    def device(self, **settings):
        return self.enrolled_device(**settings).start()

    def push(self, model, *flags, name=None):
        """Returns NAME:VERSION."""
        pushed = self.fleet.json("model", "push", model, "--name", name or self.name, *flags)
        return f"{pushed['name']}:{pushed['version']}"

    def roll_out(self, reference, *flags, status=0):
        return self.fleet.cli("rollout", "start", reference, *self.select, "--wait", *flags, status=status)

    def deploy(self, model, *flags, name=None, status=0):
        return self.roll_out(self.push(model, *flags, name=name), status=status)

    def assign(self, reference, supersede=False, **policy):
        """Start a rollout without waiting for it."""
        request = {"model": reference, "select": [self.select[1]], "supersede": supersede, "policy": policy}
        return self.fleet.post("rollouts", **request)["id"]

    def reach(self, rollout, *states):
        return wait_for(lambda: (view := self.fleet.get(f"rollouts/{rollout}"))["state"] in states and view, states)

    def serving(self):
        """The version that each device says it serves."""
        return [m["version"] if (m := device.model(self.name)).get("engine") else None for device in self.devices]

    def crowd(self, *settings):
        """Several devices, started side by side."""
        devices = [self.enrolled_device(**each) for each in settings]
        with ThreadPoolExecutor() as pool:
            list(pool.map(Device.start, devices))
        return devices


class Fleet(Daemon):
    def __init__(self, folder, home=None):
        """A new server, unless the folder holds one."""
        self.home = home or folder / "server"
        super().__init__(folder / "server.log", "jetfleet_server", "server", "run", "--dir", self.home)
        self.https_port, self.mqtt_port = reserved_ports(2)
        if not (self.home / "server.toml").exists():
            run("jetfleet_server", "server", "init", "--dir", self.home, "--bind", "127.0.0.1")
        self.configure(telemetry_interval_s=1, https_port=self.https_port, mqtt_port=self.mqtt_port)
        self.env, self.http = {"JETFLEET_CONFIG": str(self.home / "operator.toml")}, None
        self.log_in()

    def log_in(self, url=None):
        path = self.home / "operator.toml"
        where = {"url": url or f"https://127.0.0.1:{self.https_port}", "ca": str(self.home / "ca.crt")}
        self.operator = tomli.loads(path.read_text()) | where
        path.write_text(tomli_w.dumps(self.operator))
        self.tls = ssl.create_default_context(cafile=self.operator["ca"])
        if self.http:
            self.http.close()
        self.http = httpx.Client(
            base_url=f"{self.operator['url']}/api/v1",
            verify=self.tls,
            headers={"Authorization": f"Bearer {self.operator['token']}", "Connection": "close"},
            timeout=60,
        )

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.http.close()
        self.stop()
        assert "Traceback" not in self.log, self.log

    def configure(self, **settings):
        path = self.home / "server.toml"
        path.write_text(tomli_w.dumps(tomli.loads(path.read_text()) | settings))

    def start(self):
        ready = self.log.count("Ready at")
        self.launch()
        wait_for(lambda: self.alive() and self.log.count("Ready at") > ready, "the server to start")

    @contextmanager
    def site(self, folder):
        site = Site(self, folder)
        try:
            yield site
        finally:
            for device in site.devices:
                if device.process:
                    device.process.terminate()
            for device in site.devices:
                device.close()
        for device in site.devices:
            assert "Traceback" not in device.log

    def cli(self, *arguments, status=0):
        """In this process, which saves most of a second each time. `run` starts the real program.

        With a status of None, any exit status is accepted.
        """
        output, errors = io.StringIO(), io.StringIO()
        with (
            patch.dict(os.environ, self.env),
            patch("sys.argv", ["jetfleet", *map(str, arguments)]),
            redirect_stdout(output),
            redirect_stderr(errors),
            pytest.raises(SystemExit) as ended,
        ):
            main()
        code = ended.value.code
        done = subprocess.CompletedProcess(arguments, code, output.getvalue(), errors.getvalue())
        if isinstance(code, str):
            done.returncode, done.stderr = 1, f"{done.stderr}{code}\n"
        assert status in (None, done.returncode), done.stdout + done.stderr
        return done

    def json(self, *arguments):
        return json.loads(self.cli(*arguments, "--json").stdout)

    def get(self, path, **query):
        return self.http.get(path, params=query or None).raise_for_status().json()

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.is_success, response.text
        return response.json()

    def broker(self):
        return next((c for c in psutil.Process(self.process.pid).children() if c.name() == "mosquitto"), None)


class InProcessFleet(Fleet):
    """The server runs on a thread of the test's own process, with its real broker."""

    def start(self):
        self._stop = threading.Event()
        self._thread = threading.Thread(target=run_server, args=(Home(self.home), self._stop))
        self._thread.start()

        def answers():
            assert self._thread.is_alive()
            with suppress(httpx.TransportError):
                return self.get("whoami")

        wait_for(answers, "the server to start")

    def stop(self):
        self._stop.set()
        self._thread.join()
