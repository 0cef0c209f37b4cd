"""Interpreters that play a Jetson's system Python, and the runtime's commands run under them."""

import json
import shlex
import shutil
import site
import subprocess
import sys
from pathlib import Path

from jetfleet_agent.config import Config
from jetfleet_agent.runtime.bounded_log import BoundedLog
from jetfleet_agent.runtime.child import run_child
from jetfleet_agent.runtime.launcher import Launcher, Runtime
from jetfleet_client import wire
from tests.support.fleet import PATIENCE_S
from tests.support.needs import ROOT, skip_for_want_of

DEADLINE_S = max(200, 2 * PATIENCE_S)  # builds on a shared GPU need more
DOUBLES = ROOT / "tests/doubles"


class Interpreter:
    """A virtual environment, with a folder into which a test puts modules."""

    def __init__(self, folder, base=sys.executable, inherit=True):
        self.folder, self.python = folder, folder / "bin/python"
        subprocess.run([base, "-m", "venv", "--without-pip", folder], check=True)
        self.packages = next(folder.glob("lib/python*/site-packages"))
        if inherit:
            (self.packages / "inherited.pth").write_text("\n".join(site_packages(base)))

    def put(self, module, source):
        (self.packages / f"{module}.py").write_text(source)
        shutil.rmtree(self.packages / "__pycache__", ignore_errors=True)


def site_packages(python):
    if python == sys.executable:
        return site.getsitepackages()
    return subprocess.check_output([python, "-c", "import site; print(*site.getsitepackages())"], text=True).split()


class SimulatedJetson:
    """A made-up root folder, a CUDA driver on host memory, and a TensorRT that has only one release's names."""

    def __init__(self, folder, release, l4t="35.4.1", base=sys.executable, driver=()):
        """`driver` has flags with which to compile libcuda.c."""
        self.root = folder / "root"
        self.interpreter = Interpreter(folder / "system-python", base)
        self.python = self.root / "usr/bin/python3"
        (self.interpreter.packages / "doubles.pth").write_text(str(DOUBLES))
        if not shutil.which("gcc"):
            skip_for_want_of("gcc, to build the stand-in for the CUDA driver")
        self.driver = folder / "libcuda.so.1"
        compiler = ["gcc", "-shared", "-fPIC", "-O1", "-ffp-contract=off", *driver]
        subprocess.run([*compiler, "-o", self.driver, DOUBLES / "libcuda.c", "-lm"], check=True)
        launch = f'LD_LIBRARY_PATH={shlex.quote(str(folder))} exec {shlex.quote(str(self.interpreter.python))} "$@"'
        if "-fsanitize=address" in driver:
            sanitizer = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
            launch = f"LD_PRELOAD={sanitizer} ASAN_OPTIONS=detect_leaks=0 {launch}"
        self.write("usr/bin/python3", f"#!/bin/sh\n{launch}\n").chmod(0o755)
        self.write("sys/firmware/devicetree/base/model", "NVIDIA Orin NX Developer Kit\0")
        self.write("sys/firmware/devicetree/base/compatible", "nvidia,p3767-0000\0nvidia,tegra234\0")
        self.install(release, l4t)
        self.settings = {"backend": "auto", "host_root": self.root}

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)
        return self.root / path

    def install(self, release, l4t=None):
        self.interpreter.put(
            "tensorrt", f"import trt_double\ntrt_double.become(globals(), {release!r}, {str(self.root)!r})\n"
        )
        if l4t:
            major, revision = l4t.split(".", 1)
            self.write("etc/nv_tegra_release", f"# R{major} (release), REVISION: {revision}, GCID: 1, BOARD: generic\n")

    def misbehave(self, how):
        """One of the double's `misbehaviours`, or "" for none."""
        self.write("misbehave", how)


class Commands:
    """The runtime's build and run, started as the agent starts them."""

    def __init__(self, folder, python, backend="tensorrt", **config):
        self.folder, self.log, self.events = folder, BoundedLog(), []
        self.plan = folder / "plan"
        self.plan.mkdir(parents=True)
        self._launcher, self._runtime = Launcher(folder, Config(**config)), Runtime(python=str(python), backend=backend)

    def call(self, action, **job):
        command = self._launcher.command(self._runtime, action, json.dumps(job, default=str))
        try:
            return run_child(command, DEADLINE_S, self.log, self.events.append)
        finally:
            print(self.log)

    def build(self, model, **job):
        return self.call("build", onnx=model, folder=self.plan, **job)

    def frames(self, requests):
        path = Path(self.folder, "requests")
        with path.open("wb") as file:
            for request in requests:
                wire.write_frame(file, {}, {name: wire.from_array(array) for name, array in request.items()})
        return path

    def run(self, outputs, requests, **interface):
        """`outputs` maps names to the ONNX model's types."""
        interface |= {"inputs": [], "outputs": [{"name": name, "dtype": dtype} for name, dtype in outputs.items()]}
        answers = self.folder / "answers"
        job = {"samples": self.frames(requests), "count": len(requests), "answers": answers}
        self.call("run", folder=self.plan, interface=interface, **job)
        return [
            {name: wire.to_array(t) for name, t in tensors.items()} for _, tensors in wire.read_frames(str(answers))
        ]


def ranges(name, smallest, usual, largest):
    return {name: {"min": smallest, "opt": usual, "max": largest}}
