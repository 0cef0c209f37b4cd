"""The engines that the serving process holds, kept equal to the file that names the active ones."""

import hashlib
import json
import os
import sys
import time
from contextlib import suppress
from functools import partial
from typing import Any, Callable, Dict, Optional, Tuple

from jetfleet_client.locations import kernel_verdict, serving_versions
from jetfleet_client.wire import Frame, Tensor
from jetfleet_runtime import faults
from jetfleet_runtime.backend import Runner, Settings, Tensors
from jetfleet_runtime.crash_marker import CrashMarker
from jetfleet_runtime.faults import Fault
from jetfleet_runtime.finite import FiniteCheck
from jetfleet_runtime.interface import Interface
from jetfleet_runtime.pool import Pool, Spares
from jetfleet_runtime.probe import Probed
from jetfleet_runtime.usage import Record
from jetfleet_runtime.workers import Workers

SERVING, REBUILDING, SWAPPING, CRASHING = "serving", "rebuilding", "swapping", "crashing"
# An engine that kills each new process at once would keep the agent from ever replacing it.
CRASHES_BEFORE_REST = 3
REST_S = 10
WARM_UP_RUNS = 3  # enough for a CUDA graph to be captured and run

# version, build, engine, folder, fingerprint, interface, build_only and infinite; and for pictures, task, labels and
# picture_inputs
Entry = Dict[str, Any]
FOR_CLIENTS = ("version", "task", "picture_inputs", "infinite")


class Model:
    def __init__(self, name: str, entry: Entry, mark: bytes, pool: Optional[Pool], state: str, reason: str) -> None:
        self.entry, self.mark, self.pool, self.state, self.reason = entry, mark, pool, state, reason
        self.identity: Tuple[str, int, str] = (name, entry["version"], entry["engine"])
        self.build: str = entry["build"]
        self.interface = Interface(**entry["interface"])
        self.record, self.finite = Record(), FiniteCheck()
        self.token, self.takes_frames = "", False

    def has_engine_of(self, entry: Entry) -> bool:
        return all(self.entry.get(key) == entry.get(key) for key in ("build", "build_only"))

    def give_up_pool(self) -> Optional[Pool]:
        pool, self.pool = self.pool, None
        return pool

    def update(self, entry: Entry, kernels_passed: bool) -> None:
        """Take the entry's settings. `token` changes with anything that a client must know to use them."""
        inputs = entry.get("picture_inputs")
        takes_frames = bool(kernels_passed and inputs and self.pool and self.pool.runners[0].takes_frames(inputs[0][0]))
        if not (self.token and entry is self.entry and takes_frames == self.takes_frames):
            self.entry, self.takes_frames = entry, takes_frames
            self.token = hashlib.sha256(json.dumps([entry, takes_frames], sort_keys=True).encode()).hexdigest()[:16]


class Models:
    """The loaded models. Only the main thread uses them. A request that has started ends on the engine that it has."""

    def __init__(self, state_dir: str, settings: Settings, probed: Probed, loader: Workers) -> None:
        self._state_dir, self._probed, self._loader = state_dir, probed, loader
        self.spares, self._kernels_passed = Spares(settings.overlap_bytes), False
        self._passing_verdict = {
            "kernels": settings.kernels,
            "fingerprint": probed.facts["fingerprint"],
            "problem": None,
        }
        self._active: Dict[str, Model] = {}
        self._prepared: Dict[str, Model] = {}
        self._read: Tuple[bytes, Dict[str, Entry]] = (b"", {})
        self.crash_marker = CrashMarker(state_dir)
        self._rest_until = time.monotonic() + REST_S

    def running(self, name: str) -> Model:
        model = self._active.get(name)
        if model and model.state == CRASHING and time.monotonic() > self._rest_until:
            model = self._active[name] = self._load_or_explain(name, model.entry)
        if model is None:
            known = ", ".join(sorted(self._active)) or "none"
            raise Fault("unknown_model", "No model {!r} is active on this device. Active: {}.".format(name, known))
        if model.entry.get("build_only"):
            raise Fault("build_only", "{} is build-only in agent.toml: load its plan from current/.".format(name))
        if model.pool is None:
            raise Fault(model.state, "{} is {}: {} Try again later.".format(name, model.state, model.reason))
        return model

    def settings(self, name: str) -> Frame:
        """Return what a client needs to prepare a picture for a model, and to decode its answer."""
        model, labels = self.running(name), b""
        if model.entry.get("labels"):
            try:
                with open(os.path.join(self._state_dir, model.entry["labels"]), "rb") as file:
                    labels = file.read()
            except OSError as error:
                raise Fault(faults.DAMAGED, "The labels of {} cannot be read: {}.".format(name, error)) from None
        header = dict({key: model.entry.get(key) for key in FOR_CLIENTS}, token=model.token, kernels=model.takes_frames)
        return header, {"labels": Tensor("uint8", (len(labels),), labels)}

    def shrink(self) -> None:
        for model in self._active.values():
            if model.pool:
                model.pool.shrink()

    def describe(self, interfaces: bool = True) -> Dict[str, Any]:
        return {
            name: dict(
                model.interface._asdict() if interfaces else {},
                state=model.state,
                reason=model.reason,
                cuda_graph=bool(model.pool and any(runner.uses_graph for runner in model.pool.runners)),
                streams=len(model.pool.runners) if model.pool else 0,
                kernels=model.takes_frames,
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
                self._publish_versions()
        except (OSError, ValueError, KeyError):
            return
        entries, self._kernels_passed = self._read[1], False
        with suppress(OSError, ValueError), open(kernel_verdict(self._state_dir)) as verdict:
            self._kernels_passed = json.load(verdict) == self._passing_verdict
        for name in set(self._active) - set(entries):
            self._free(self._active.pop(name))
        for name, entry in entries.items():
            old, prepared = self._active.get(name), self._prepared.get(name)
            if prepared and prepared.has_engine_of(entry):
                self._active[name] = self._model(name, entry, self._prepared.pop(name).pool)
            elif not (old and old.has_engine_of(entry)):
                self._active[name] = self._load_or_explain(name, entry)
            elif old.entry["version"] != entry["version"]:  # two versions can share an engine
                self.crash_marker.forgive(entry["build"], crashes_too=True)
                self._active[name] = self._model(name, entry, old.give_up_pool(), old.state, old.reason)
            else:
                old.update(entry, self._kernels_passed)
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
            self.spares.preparing -= 1
            self._rest_until = min(self._rest_until, time.monotonic() + REST_S)
            if not fault:
                self._free(self._prepared.get(name))
                self._prepared[name] = self._model(name, entry, self._pool(entry, runner))
                self.crash_marker.forgive(entry["build"], crashes_too=not is_current)
            done(fault)

        if current and current.state == CRASHING:  # it must not come back while its successor loads
            self._rest_until = float("inf")
        self._free(self._prepared.pop(name, None))
        self.spares.preparing += 1
        self.shrink()
        self._loader.submit(partial(self._load, entry, sample), loaded)

    def suspend(self, name: str, done: Callable[[], None]) -> None:
        """Unload a model, once the requests that it has started have ended."""
        model = self._active.get(name)
        pool = model.give_up_pool() if model else None
        if model and pool:
            model.state, model.reason = SWAPPING, "It was unloaded to make room for its successor."
            pool.close(done)
        else:
            done()

    def release(self, name: str) -> None:
        """Undo a preparation or suspension that did not end in a swap."""
        self.sync()
        prepared = self._prepared.pop(name, None)
        if prepared and prepared.pool:
            prepared.pool.close_now()  # here, since the old one may need its room
        if name in self._active and self._active[name].state == SWAPPING:
            self._active[name] = self._load_or_explain(name, self._active[name].entry)

    def _publish_versions(self) -> None:
        """Tell clients that enter `together` which versions to expect. No request is read until those serve."""
        path = serving_versions(self._state_dir)
        with suppress(OSError):
            with open(os.open(path + ".new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o640), "w") as file:
                json.dump({name: entry["version"] for name, entry in self._read[1].items()}, file)
            os.replace(path + ".new", path)

    def _model(self, name: str, entry: Entry, pool: Optional[Pool], state: str = SERVING, reason: str = "") -> Model:
        model = Model(name, entry, self.crash_marker.mark(entry["build"]), pool, state, reason)
        model.update(entry, self._kernels_passed)
        return model

    def _pool(self, entry: Entry, runner: Optional[Runner]) -> Optional[Pool]:
        def load_another() -> Runner:
            return self._probed.working_backend().load(self._verified_folder(entry), Interface(**entry["interface"]))

        return Pool(runner, load_another, self._loader, self.spares) if runner else None

    def _free(self, model: Optional[Model]) -> None:
        pool = model.give_up_pool() if model else None
        if pool:
            pool.close()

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
            return self._model(name, entry, self._pool(entry, self._load(entry, None)))
        except Fault as fault:
            print("Not serving {}: {}".format(entry["folder"], fault), file=sys.stderr)
            return self._model(name, entry, None, REBUILDING, str(fault))

    def _verified_folder(self, entry: Entry) -> str:
        if entry["fingerprint"] != self._probed.facts["fingerprint"]:
            raise Fault("platform_changed", "Its engine was built for another TensorRT, GPU or JetPack.")
        folder: str = os.path.join(self._state_dir, entry["folder"])
        if _digest(folder) != entry["engine"]:
            raise Fault(faults.DAMAGED, "Its plan is missing or damaged.")
        return folder

    def _load(self, entry: Entry, sample: Optional[Tensors]) -> Optional[Runner]:
        backend, folder = self._probed.working_backend(), self._verified_folder(entry)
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
