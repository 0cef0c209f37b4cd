"""Building an engine, and checking it in a second process that loads it as the serving process will."""

import json
import logging
import secrets
import shutil
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import psutil

from jetfleet_agent.config import Config
from jetfleet_agent.host.system import available_memory_mb, is_jetson
from jetfleet_agent.rules.engines import Engine, PassedCheck, proof_key
from jetfleet_agent.rules.failures import Failed
from jetfleet_agent.rules.steps import Build, Check, Retime
from jetfleet_agent.runtime.bounded_log import BoundedLog
from jetfleet_agent.runtime.child import Event, run_child
from jetfleet_agent.runtime.discovery import Discovery
from jetfleet_agent.runtime.launcher import Launcher
from jetfleet_agent.state.cache import Cache, plan_digest
from jetfleet_agent.state.layout import Layout
from jetfleet_agent.state.slots import interface_of
from jetfleet_agent.work.timings import Start, Timings
from jetfleet_agent.work.worker import RunningStep
from jetfleet_client import wire
from jetfleet_protocol.compare import WrongOutput, compare
from jetfleet_protocol.manifest import Manifest
from jetfleet_protocol.samples import read_samples
from jetfleet_protocol.status import SMOKE_ONLY, VERIFIED
from jetfleet_protocol.storage import link_or_copy
from jetfleet_protocol.tensors import read_series

logger = logging.getLogger(__name__)

CHECK_DEADLINE_S = 900
TIMING_ROUNDS = 3  # other load comes and goes, so one slow round proves little
LOG_INTERVAL_S = 2
MAX_WORKSPACE_BYTES = 2 << 30
LEAST_TACTIC_MB = 256


class Builder:
    def __init__(self, layout: Layout, config: Config, launcher: Launcher, cache: Cache, timings: Timings) -> None:
        self._timings = timings
        self._layout, self._config, self._launcher, self._cache = layout, config, launcher, cache

    def build(self, step: Build, running: RunningStep, found: Discovery, retrying: bool) -> Engine:
        manifest, (graph, recipe, key) = step.manifest, step.route
        fingerprint, needed = found.platform.fingerprint, 2 * sum(file.size for file in graph.files)
        with self._scratch(needed + manifest.proof.samples.size) as scratch:
            for file in graph.files:
                link_or_copy(self._cache.verified_path(file), scratch / "onnx" / file.name)
            (scratch / "plan").mkdir()
            request = recipe.model_dump(mode="json", include={"precision", "profiles", "dla_core", "library_tactics"})
            request |= {
                "onnx": scratch / "onnx" / graph.files[0].name,
                "folder": scratch / "plan",
                "graph_precision": graph.precision,
                "keep_fp32": graph.keep_fp32,
                "has_external_weights": len(graph.files) > 1,
                "workspace_bytes": self._workspace_bytes(),
                "tactic_bytes": self._tactic_bytes(),
                "new_timing_cache": scratch / "timings",
                "samples": self._sample_frames(manifest, scratch) if recipe.precision == "int8" else None,
                "calibration_cache": recipe.calibration_cache and self._cache.verified_path(recipe.calibration_cache),
            }
            timed = found.platform.tensorrt and not step.fresh_timings
            start = self._timings.start(manifest.name, fingerprint, scratch) if timed else Start()
            if retrying:  # a damaged timing cache could be what broke the last attempt
                start = start._replace(path=None)
            built, start = self._build(request, start, running, found)
            plan, size = plan_digest(scratch / "plan")
            engine = Engine(
                build=secrets.token_hex(8),
                key=key,
                built_for=manifest.reference,
                rebuild=step.rebuild,
                fingerprint=fingerprint,
                plan=plan,
                size=size,
                built_at=datetime.now(timezone.utc),
                **built,
            )
            self._timings.keep(manifest.name, fingerprint, scratch / "timings", start)
            self._cache.add_engine(engine, scratch / "plan")
        return engine

    def check(self, step: Check, running: RunningStep, found: Discovery) -> None:
        manifest, engine, proof = step.manifest, step.engine, step.manifest.proof
        folder = self._layout.plans / engine.plan
        if not folder.exists() or plan_digest(folder)[0] != engine.plan:
            raise Failed("damaged", "The plan is missing or damaged.")
        with self._scratch() as scratch:
            times = self._run("run", self._run_request(manifest, engine, scratch), CHECK_DEADLINE_S, running, found)
            answers = (
                {name: wire.to_array(tensor) for name, tensor in tensors.items()}
                for _, tensors in wire.read_frames(str(scratch / "answers"))
            )
            expected = read_series(self._cache.verified_path(proof.expected))
            try:
                errors = compare(proof.comparators, manifest.task, expected, answers)
            except WrongOutput as wrong:
                raise Failed("check_failed", f"The {engine.precision} engine answers wrongly. {wrong}") from None
        passed = PassedCheck(
            verdict=VERIFIED if proof.real else SMOKE_ONLY,
            errors={title: float(f"{error:.3g}") for title, error in errors.items()},
            latency_ms=round(times["latency_ms"], 3),
            best_ms=round(times["best_ms"], 3),
        )
        self._cache.save_engine(engine.model_copy(update={"passed": engine.passed | {proof_key(manifest): passed}}))
        self._timings.share(manifest.name, engine.fingerprint)

    def retime(self, step: Retime, running: RunningStep, found: Discovery) -> None:
        """Time the active engine and then the new one, until a round is within the gate, and keep the last round."""
        pairs = ((step.active.manifest, step.active.engine), (step.manifest, step.engine))
        active, new = (engine.passed[proof_key(manifest)] for manifest, engine in pairs)
        active_ms, new_ms = active.best_ms, new.best_ms
        try:
            with self._scratch() as scratch:
                requests = [self._run_request(manifest, engine, scratch, only_last=True) for manifest, engine in pairs]
                for _ in range(TIMING_ROUNDS):
                    runs = [self._run("run", request, CHECK_DEADLINE_S, running, found) for request in requests]
                    active_ms, new_ms = (round(times["best_ms"], 3) for times in runs)
                    if not step.gates.is_too_slow(active_ms, new_ms):
                        break
        except Failed as failed:  # it may be the active engine's fault, which must not keep its successor out
            logger.warning("%s cannot be timed again, so the earlier times stand: %s", step.manifest.reference, failed)
        timed = new.model_copy(update={"best_ms": new_ms, "active_ms": {step.work: active_ms}})
        passed = step.engine.passed | {proof_key(step.manifest): timed}
        self._cache.save_engine(step.engine.model_copy(update={"passed": passed}))

    def _run_request(
        self, manifest: Manifest, engine: Engine, scratch: Path, only_last: bool = False
    ) -> dict[str, Any]:
        """Ask the runtime to answer the samples, and to time the last of them."""
        return {
            "folder": self._layout.plans / engine.plan,
            "interface": interface_of(manifest),
            "samples": self._sample_frames(manifest, scratch, only_last),
            "count": 1 if only_last else manifest.proof.count,
            "answers": scratch / "answers",
        }

    def _build(
        self, request: dict[str, Any], start: Start, running: RunningStep, found: Discovery
    ) -> tuple[Event, Start]:
        try:
            timed = request | {"timing_cache": start.path}
            return self._run("build", timed, self._config.build_deadline_s, running, found), start
        except Failed as failed:
            if not (start.path and failed.kind == "build_failed"):  # which would get no second attempt
                raise
        return self._build(request, start._replace(path=None), running, found)

    def _run(
        self, action: str, request: dict[str, Any], deadline_s: float, running: RunningStep, found: Discovery
    ) -> Event:
        manifest, log = running.step.manifest, BoundedLog()
        path = self._layout.build_log(manifest.name)
        earlier = path.read_text(errors="replace")[-100_000:] if action == "run" and path.exists() else ""
        started = saved_at = time.monotonic()
        saved, phases = "", set()

        def save_log() -> None:
            nonlocal saved, saved_at
            saved_at = time.monotonic()
            if saved != (text := str(log)):
                saved = text
                with suppress(OSError):
                    path.write_text(earlier + text)

        def on_event(event: Event) -> None:
            if event.get("fingerprint", found.platform.fingerprint) != found.platform.fingerprint:
                raise Failed("platform_changed", "The platform changed since it was last probed.")
            if "phase" in event:
                running.progress(event["phase"], event["done"])
                if event["phase"] not in phases:
                    phases.add(event["phase"])
                    log.add(f"{time.monotonic() - started:.1f} s: {event['phase']}")

        def guard() -> None:
            running.stop_if_cancelled()
            if (available := available_memory_mb(self._config.host_root)) < self._config.min_free_memory_mb:
                raise Failed("out_of_memory", f"Stopped to protect the application: only {available} MiB were left.")
            if time.monotonic() - saved_at > LOG_INTERVAL_S:
                save_log()

        log.add(f"{'Building' if action == 'build' else 'Checking'} {manifest.reference} on {found.platform}")
        self._cache.drop_from_page_cache()
        command = self._launcher.command(found.runtime, action, json.dumps(request, default=str))
        try:
            result = run_child(command, deadline_s, log, on_event, guard)
            log.add(f"{time.monotonic() - started:.1f} s: done")
            return result
        except Failed as failed:
            log.add(f"{time.monotonic() - started:.1f} s: {failed.kind}: {failed}")
            self._cache.require_space(0)  # whatever it looks like, a full disk is not the model's fault
            raise
        finally:
            save_log()

    def _sample_frames(self, manifest: Manifest, scratch: Path, only_last: bool = False) -> Path:
        path = scratch / f"samples-{manifest.digest}"
        samples = read_samples(self._cache.verified_path(manifest.proof.samples), manifest)
        with path.open("wb") as frames:
            for sample in deque(samples, maxlen=1) if only_last else samples:
                wire.write_frame(frames, {}, {name: wire.from_array(array) for name, array in sample.items()})
        return path

    def _workspace_bytes(self) -> int:
        if self._config.workspace_mb:
            return self._config.workspace_mb << 20
        return min(MAX_WORKSPACE_BYTES, psutil.virtual_memory().total // 8)

    def _tactic_bytes(self) -> int | None:
        """Return what the builder may try kernels in, where the GPU shares its memory with the models that serve."""
        spare_mb = available_memory_mb(self._config.host_root) - self._config.min_free_memory_mb
        return max(LEAST_TACTIC_MB, int(spare_mb)) << 20 if is_jetson(self._config.host_root) else None

    @contextmanager
    def _scratch(self, needed_bytes: int | None = None) -> Iterator[Path]:
        """Yield an empty work folder. It is always the same one, so that the next step clears what a power cut left."""
        scratch = self._layout.work / "current"
        shutil.rmtree(scratch, ignore_errors=True)
        if needed_bytes is not None:
            self._cache.require_space(needed_bytes)
        scratch.mkdir()
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
