"""The engines that the serving process holds, kept equal to the file that names the active ones."""

import hashlib
import json
import os
import sys
import time
from functools import partial
from typing import Any, Callable, Dict, Optional, Tuple

from jetfleet_runtime import faults
from jetfleet_runtime.backend import Runner, Tensors
from jetfleet_runtime.crash_marker import CrashMarker
from jetfleet_runtime.faults import Fault
from jetfleet_runtime.finite import FiniteCheck
from jetfleet_runtime.interface import Interface
from jetfleet_runtime.loader import Loader
from jetfleet_runtime.probe import Probed
from jetfleet_runtime.usage import Record

SERVING, REBUILDING, SWAPPING, CRASHING = "serving", "rebuilding", "swapping", "crashing"
# An engine that kills each new process at once would keep the agent from ever replacing it.
CRASHES_BEFORE_REST = 3
REST_S = 10
WARM_UP_RUNS = 3  # enough for a CUDA graph to be captured and run

Entry = Dict[str, Any]  # version, build, engine, folder, fingerprint, interface, build_only and infinite


class Model:
    def __init__(self, name: str, entry: Entry, mark: bytes, runner: Optional[Runner], state: str, reason: str) -> None:
        self.entry, self.mark, self.runner, self.state, self.reason = entry, mark, runner, state, reason
        self.identity: Tuple[str, int, str] = (name, entry["version"], entry["engine"])
        self.interface = Interface(**entry["interface"])
        self.record, self.finite = Record(), FiniteCheck()

    def has_engine_of(self, entry: Entry) -> bool:
        return all(self.entry.get(key) == entry.get(key) for key in ("build", "build_only"))

    def give_up_runner(self) -> Optional[Runner]:
        runner, self.runner = self.runner, None
        return runner


class Models:
    """The loaded models. Only the thread that runs requests uses them, so a swap falls between two requests."""

    def __init__(self, state_dir: str, probed: Probed, loader: Loader) -> None:
        self._state_dir, self._probed, self._loader = state_dir, probed, loader
        self._active: Dict[str, Model] = {}
        self._prepared: Dict[str, Model] = {}
        self._read: Tuple[bytes, Dict[str, Entry]] = (b"", {})
        self.crash_marker = CrashMarker(state_dir)
        self._rest_until = time.monotonic() + REST_S

    def running(self, name: str) -> Tuple[Model, Runner]:
        model = self._active.get(name)
        if model and model.state == CRASHING and time.monotonic() > self._rest_until:
            model = self._active[name] = self._load_or_explain(name, model.entry)
        if model is None:
            known = ", ".join(sorted(self._active)) or "none"
            raise Fault("unknown_model", "No model {!r} is active on this device. Active: {}.".format(name, known))
        if model.entry.get("build_only"):
            raise Fault("build_only", "{} is build-only in agent.toml: load its plan from current/.".format(name))
        if model.runner is None:
            raise Fault(model.state, "{} is {}: {} Try again later.".format(name, model.state, model.reason))
        return model, model.runner

    def describe(self, interfaces: bool = True) -> Dict[str, Any]:
        return {
            name: dict(
                model.interface._asdict() if interfaces else {},
                state=model.state,
                reason=model.reason,
                cuda_graph=bool(model.runner and model.runner.uses_graph),
                build_only=bool(model.entry.get("build_only")),
                crashes=self.crash_marker.crashes.get(model.entry["build"], 0),
                hung=model.entry["build"] in self.crash_marker.hung,
                **model.record.describe(),
                **{key: model.entry[key] for key in ("version", "engine", "build")},
            )
            for name, model in self._active.items()
        }

    def sync(self) -> None:
        """Serve what the file names. An unreadable file changes nothing."""
        try:
            with open(os.path.join(self._state_dir, "active.json"), "rb") as file:
                content = file.read()
            if content != self._read[0]:  # parsing it takes as long as a request
                self._read = (content, json.loads(content.decode())["serving"])
        except (OSError, ValueError, KeyError):
            return
        entries = self._read[1]
        for name in set(self._active) - set(entries):
            self._free(self._active.pop(name))
        for name, entry in entries.items():
            old, prepared = self._active.get(name), self._prepared.get(name)
            if prepared and prepared.has_engine_of(entry):
                self._active[name] = self._model(name, entry, self._prepared.pop(name).runner)
            elif not (old and old.has_engine_of(entry)):
                self._active[name] = self._load_or_explain(name, entry)
            elif old.entry["version"] != entry["version"]:  # two versions can share an engine
                self.crash_marker.forgive(entry["build"], crashes_too=True)
                self._active[name] = self._model(name, entry, old.give_up_runner(), old.state, old.reason)
            else:
                old.entry = entry
                continue
            self._free(old)

    def prepare(self, name: str, entry: Entry, sample: Tensors, done: Callable[[Optional[Fault]], None]) -> None:
        """Load and warm an engine beside the one that serves. It takes over once the file names it."""
        current = self._active.get(name)
        is_current = bool(current and current.has_engine_of(entry))
        if current and is_current and current.state == SERVING:
            done(None)
            return

        def loaded(runner: Optional[Runner], fault: Optional[Fault]) -> None:
            self._rest_until = min(self._rest_until, time.monotonic() + REST_S)
            if not fault:
                self._free(self._prepared.get(name))
                self._prepared[name] = self._model(name, entry, runner)
                self.crash_marker.forgive(entry["build"], crashes_too=not is_current)
            done(fault)

        if current and current.state == CRASHING:  # it must not come back while its successor loads
            self._rest_until = float("inf")
        self._free(self._prepared.pop(name, None))
        self._loader.submit(partial(self._load, entry, sample), loaded)

    def suspend(self, name: str) -> None:
        model = self._active.get(name)
        runner = model.give_up_runner() if model else None
        if model and runner:
            runner.close()
            model.state, model.reason = SWAPPING, "It was unloaded to make room for its successor."

    def release(self, name: str) -> None:
        """Undo a preparation or suspension that did not end in a swap."""
        self.sync()
        prepared = self._prepared.pop(name, None)
        if prepared and prepared.runner:
            prepared.runner.close()  # here, since the old one may need its room
        if name in self._active and self._active[name].state == SWAPPING:
            self._active[name] = self._load_or_explain(name, self._active[name].entry)

    def _model(
        self, name: str, entry: Entry, runner: Optional[Runner], state: str = SERVING, reason: str = ""
    ) -> Model:
        return Model(name, entry, self.crash_marker.mark(entry["build"]), runner, state, reason)

    def _free(self, model: Optional[Model]) -> None:
        runner = model.give_up_runner() if model else None
        if runner:
            self._loader.submit(runner.close)

    def _load_or_explain(self, name: str, entry: Entry) -> Model:
        marker, build = self.crash_marker, entry["build"]
        resting = marker.culprit == build and time.monotonic() < self._rest_until
        if resting and marker.culprit_hung:
            return self._model(name, entry, None, CRASHING, "It hung in an inference.")
        if resting and marker.crashes.get(build, 0) >= CRASHES_BEFORE_REST:
            return self._model(name, entry, None, CRASHING, "It keeps killing the serving process.")
        try:
            if build in marker.fatal:
                raise Fault(faults.UNLOADABLE, "The serving process died while loading its engine.")
            return self._model(name, entry, self._load(entry, None))
        except Fault as fault:
            print("Not serving {}: {}".format(entry["folder"], fault), file=sys.stderr)
            return self._model(name, entry, None, REBUILDING, str(fault))

    def _load(self, entry: Entry, sample: Optional[Tensors]) -> Optional[Runner]:
        backend = self._probed.working_backend()
        if entry["fingerprint"] != self._probed.facts["fingerprint"]:
            raise Fault("platform_changed", "Its engine was built for another TensorRT, GPU or JetPack.")
        folder = os.path.join(self._state_dir, entry["folder"])
        if _digest(folder) != entry["engine"]:
            raise Fault(faults.DAMAGED, "Its plan is missing or damaged.")
        if entry.get("build_only"):
            return None
        runner = None
        with self.crash_marker.loading(entry["build"]):
            try:
                runner = backend.load(folder, Interface(**entry["interface"]))
                for _ in range(WARM_UP_RUNS) if sample else ():
                    runner.infer(sample or {})
                return runner
            except Exception as error:
                if runner:
                    runner.close()
                raise faults.as_fault(error, faults.UNLOADABLE) from None


def _digest(folder: str) -> Optional[str]:
    digest = hashlib.sha256()
    try:
        for name in sorted(os.listdir(folder)):
            with open(os.path.join(folder, name), "rb") as file:
                for block in iter(lambda: file.read(1 << 20), b""):
                    digest.update(block)
    except OSError:
        return None
    return digest.hexdigest()
