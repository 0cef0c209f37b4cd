"""The serving process on its own, with the test in the agent's place."""

import json
import subprocess
from pathlib import Path

import onnx
import psutil

from jetfleet_agent.config import Config
from jetfleet_agent.rules.kernel_cases import usual_cases
from jetfleet_agent.runtime.engine_process import engine_process
from jetfleet_agent.runtime.kernel_check import Verdict, first_difference
from jetfleet_agent.runtime.launcher import Launcher, Runtime, child_environment, kernels_digest
from jetfleet_agent.state.cache import plan_digest
from jetfleet_client import Client, wire
from jetfleet_client.connection import Connection
from jetfleet_client.locations import control_socket, kernel_verdict
from jetfleet_client.vision.geometry import request_shapes
from jetfleet_protocol.encoding import digest_of
from jetfleet_protocol.storage import write_atomically
from jetfleet_server.intake import graph
from tests.support.interpreters import Commands


class Served:
    def __init__(self, folder, python, backend="tensorrt", **config):
        self.folder, self._python, self._backend, self._active = Path(folder), python, backend, {}
        (self.folder / "run").mkdir(parents=True)
        self._launcher = Launcher(self.folder, Config(**config))
        self._runtime = Runtime(python=str(python), backend=backend)
        self.facts = Commands(self.folder / "probe", python, backend).call("probe")
        self.client = Client(self.folder, reconnect_for=60)

    def __enter__(self):
        command = self._launcher.command(self._runtime, "serve", str(self.folder))
        self.process = subprocess.Popen(command, env=child_environment())
        self.client.models()
        return self

    def __exit__(self, *_):
        self.client.close()
        self.process.terminate()
        assert self.process.wait() == 0

    def build(self, model, version=1, profiles=(), **job):
        """Returns what `switch` takes."""
        commands, parsed = Commands(self.folder / model.stem, self._python, self._backend), onnx.load(model)
        commands.build(model, profiles=profiles, **job)
        interface = {
            "inputs": [given.spec.model_dump() for given in graph.inputs_of(parsed)],
            "outputs": [spec.model_dump() for spec in graph.outputs_of(parsed)],
            "profiles": profiles,
        }
        engine = {"engine": plan_digest(commands.plan)[0], "folder": str(commands.plan), "interface": interface}
        return engine | {"version": version, "build": model.stem, "fingerprint": self.facts["fingerprint"]}

    def for_pictures(self, entry, task, labels=()):
        """Give an entry a task, as the agent would."""
        (path := self.folder / f"labels-{digest_of(labels)}").write_text("".join(f"{label}\n" for label in labels))
        inputs = request_shapes(task.plain().preprocessing, entry["interface"]["inputs"], 1)
        return entry | {"task": task.for_client(), "labels": path.name, "picture_inputs": inputs, "infinite": []}

    def check_kernels(self, cases=None):
        """Returns the first difference from NumPy. With none, the serving process uses them from its next switch."""
        problem = first_difference(cases or list(usual_cases()), self._launcher, self._runtime, self.folder)
        verdict = Verdict(kernels=kernels_digest(), fingerprint=self.facts["fingerprint"], problem=problem)
        Path(kernel_verdict(self.folder)).write_text(verdict.model_dump_json())
        return problem

    def engine_process(self, entry):
        return engine_process(self._launcher, self._runtime, entry["folder"], entry["interface"], 30)

    def switch(self, name, entry, sample):
        with Connection(control_socket(str(self.folder)), 120) as control:
            tensors = {given: wire.from_array(array) for given, array in sample.items()}
            control.call({"op": "prepare", "model": name, "entry": entry}, tensors)
            self._active[name] = entry
            write_atomically(self.folder / "active.json", json.dumps({"serving": self._active}).encode())
            control.call({"op": "sync"})

    def holdings(self):
        """Descriptors and shared mappings, which a leak would add to."""
        maps = Path(f"/proc/{self.process.pid}/maps").read_text()
        return psutil.Process(self.process.pid).num_fds(), maps.count("memfd:jetfleet")
