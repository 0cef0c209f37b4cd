"""The engines that the serving process holds, kept equal to the file that names the active ones."""

import hashlib
import json
import os
import sys
import time
from collections import defaultdict
from contextlib import suppress
from typing import Any, DefaultDict, Dict, List, Optional, Tuple

from jetfleet_client.wire import Frame
from jetfleet_runtime import faults
from jetfleet_runtime.backend import Runner, Tensors
from jetfleet_runtime.black_box import BlackBox
from jetfleet_runtime.faults import Fault
from jetfleet_runtime.interface import Interface, check_inputs
from jetfleet_runtime.probe import Probed
from jetfleet_runtime.usage import Record, Usage

SERVING, REBUILDING, SWAPPING, CRASHING = "serving", "rebuilding", "swapping", "crashing"
# An engine that kills each new process at once would keep the agent from ever replacing it.
CRASHES_BEFORE_REST = 3
REST_S = 10

Entry = Dict[str, Any]  # version, build, engine, folder, fingerprint and interface


class Model:
    def __init__(self, entry: Entry, runner: Optional[Runner], state: str = SERVING, reason: str = "") -> None:
        self.entry, self.runner, self.state, self.reason = entry, runner, state, reason
        self.interface = Interface(**entry["interface"])
        self.record = Record()

    def unload(self) -> None:
        if self.runner:
            self.runner.close()
        self.runner = None


class Models:
    """Used from one thread, so a swap falls between two requests."""

    def __init__(self, state_dir: str, probed: Probed) -> None:
        self._state_dir, self._probed = state_dir, probed
        self.building = False  # latencies are then no measure of a model
        self._active: Dict[str, Model] = {}
        self._prepared: Dict[str, Model] = {}
        self._usage: DefaultDict[Tuple[str, int, str], Usage] = defaultdict(Usage)
        self._black_box = BlackBox(os.path.join(state_dir, "run"))
        self._rest_until = time.monotonic() + REST_S
        # If loading an engine kills this process, the next one must not try it and die too.
        self._marker = os.path.join(state_dir, "run", "loading")
        self._fatal_builds = set()
        with suppress(OSError), open(self._marker) as marker:
            self._fatal_builds.update(marker.read().split())

    def infer(self, name: str, inputs: Tensors) -> Frame:
        model = self._active.get(name)
        if model and model.state == CRASHING and time.monotonic() > self._rest_until:
            model = self._active[name] = self._load_or_explain(model.entry)
        if model is None:
            known = ", ".join(sorted(self._active)) or "none"
            raise Fault("unknown_model", "No model {!r} is active on this device. Active: {}.".format(name, known))
        if model.runner is None:
            raise Fault(model.state, "{} is {}: {} Try again later.".format(name, model.state, model.reason))
        usage, record = self._usage[name, model.entry["version"], model.entry["engine"]], model.record
        self._black_box.enter(model.entry["build"])
        start = time.perf_counter()
        try:
            check_inputs(model.interface, inputs)
            outputs = model.runner.infer(inputs)
        except Exception as error:
            fault = faults.as_fault(error, faults.RUN_FAILED)
            usage.add_error()
            record.errors += 1
            record.errors_in_a_row += fault.kind != faults.BAD_INPUT  # an application's slip reverts no model
            if fault.kind == faults.GPU_FAULT:
                self._black_box.seal()
            raise fault from None
        finally:
            self._black_box.leave()
        record.answers, record.errors_in_a_row = record.answers + 1, 0
        latency_ms = 1e3 * (time.perf_counter() - start)
        usage.add_answer(latency_ms)
        if not self.building:
            record.recent_ms.append(latency_ms)
        return {"version": model.entry["version"], "engine": model.entry["engine"], "latency_ms": latency_ms}, outputs

    def describe(self) -> Dict[str, Any]:
        return {
            name: dict(
                model.interface._asdict(),
                state=model.state,
                reason=model.reason,
                crashes=self._black_box.crashes.get(model.entry["build"], 0),
                **model.record.describe(),
                **{key: model.entry[key] for key in ("version", "engine", "build")},
            )
            for name, model in self._active.items()
        }

    def drain_usage(self) -> List[Dict[str, Any]]:
        usage, self._usage = self._usage, defaultdict(Usage)
        return [dict(counts.summary(), model=key[0], version=key[1], engine=key[2]) for key, counts in usage.items()]

    def sync(self) -> None:
        """Serve what the file names. An unreadable file changes nothing."""
        try:
            with open(os.path.join(self._state_dir, "active.json"), encoding="utf-8") as file:
                entries = json.load(file)["serving"]
        except (OSError, ValueError, KeyError):
            return
        for name in set(self._active) - set(entries):
            self._active.pop(name).unload()
        for name, entry in entries.items():
            old, prepared = self._active.get(name), self._prepared.get(name)
            if prepared and prepared.entry["build"] == entry["build"]:
                self._active[name] = Model(entry, self._prepared.pop(name).runner)
            elif old and old.entry["build"] == entry["build"]:
                if old.entry["version"] != entry["version"]:  # two versions can share an engine
                    old.record = Record()
                old.entry = entry
                continue
            else:
                self._active[name] = self._load_or_explain(entry)
            if old:
                old.unload()

    def prepare(self, name: str, entry: Entry, sample: Tensors) -> None:
        """Load and warm an engine beside the one that serves. It takes over once the file names it."""
        current = self._active.get(name)
        if current and current.runner and current.entry["build"] == entry["build"]:
            return
        self._drop_prepared(name)
        self._prepared[name] = Model(entry, self._load(entry, sample))
        self._fatal_builds.discard(entry["build"])
        if not (current and current.entry["build"] == entry["build"]):
            self._black_box.forgive(entry["build"])
        self._write_marker()

    def suspend(self, name: str) -> None:
        model = self._active.get(name)
        if model and model.runner:
            model.unload()
            model.state, model.reason = SWAPPING, "It was unloaded to make room for its successor."

    def release(self, name: str) -> None:
        """Undo a preparation or suspension that did not end in a swap."""
        self.sync()
        self._drop_prepared(name)
        if name in self._active and self._active[name].state == SWAPPING:
            self._active[name] = self._load_or_explain(self._active[name].entry)

    def _drop_prepared(self, name: str) -> None:
        if name in self._prepared:
            self._prepared.pop(name).unload()

    def _load_or_explain(self, entry: Entry) -> Model:
        box, build = self._black_box, entry["build"]
        if (
            box.culprit == build
            and box.crashes.get(build, 0) >= CRASHES_BEFORE_REST
            and time.monotonic() < self._rest_until
        ):
            return Model(entry, None, CRASHING, "It keeps killing the serving process.")
        try:
            if entry["build"] in self._fatal_builds:
                raise Fault(faults.UNLOADABLE, "The serving process died while loading its engine.")
            return Model(entry, self._load(entry, None))
        except Fault as fault:
            print("Not serving {}: {}".format(entry["folder"], fault), file=sys.stderr)
            return Model(entry, None, REBUILDING, str(fault))

    def _load(self, entry: Entry, sample: Optional[Tensors]) -> Runner:
        backend = self._probed.working_backend()
        if entry["fingerprint"] != self._probed.facts["fingerprint"]:
            raise Fault("platform_changed", "Its engine was built for another TensorRT, GPU or JetPack.")
        folder = os.path.join(self._state_dir, entry["folder"])
        if _digest(folder) != entry["engine"]:
            raise Fault(faults.DAMAGED, "Its plan is missing or damaged.")
        self._write_marker(entry["build"])
        runner = None
        try:
            runner = backend.load(folder, Interface(**entry["interface"]))
            if sample:
                runner.infer(sample)
            return runner
        except Exception as error:
            if runner:
                runner.close()
            raise faults.as_fault(error, faults.UNLOADABLE) from None
        finally:
            self._write_marker()

    def _write_marker(self, *loading: str) -> None:
        with suppress(OSError), open(self._marker, "w") as marker:
            marker.write(" ".join(self._fatal_builds.union(loading)))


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
