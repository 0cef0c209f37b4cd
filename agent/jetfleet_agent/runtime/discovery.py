"""Finding the interpreter that has TensorRT. It is found afresh, because a JetPack upgrade replaces it."""

import os
import re
import shutil
import sys
from pathlib import Path

from pydantic import Field, ValidationError

from jetfleet_agent.config import Config
from jetfleet_agent.host.system import is_jetson
from jetfleet_agent.rules.failures import Failed
from jetfleet_agent.rules.upgrades import JETPACKS
from jetfleet_agent.runtime.bounded_log import BoundedLog
from jetfleet_agent.runtime.child import run_child
from jetfleet_agent.runtime.launcher import Launcher, Runtime
from jetfleet_protocol.encoding import Value
from jetfleet_protocol.status import Platform

PROBE_DEADLINE_S = 120


class Discovery(Value):
    runtime: Runtime
    platform: Platform
    problems: dict[str, str] = Field(default_factory=dict)
    passed_over: dict[str, str] = Field(default_factory=dict)
    pycuda_problem: str | None = None


def remembered(path: Path) -> Discovery | None:
    try:
        return Discovery.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None


def remembered_runtime(path: Path, config: Config) -> Runtime | None:
    """Return the runtime that served last time, to start without a probe. If it proves stale, the agent restarts it."""
    last = remembered(path)
    if last is None or not last.platform.usable:
        return None
    runtime = last.runtime.model_copy(update={"python": str(config.python or last.runtime.python)})
    wanted = {"auto": runtime.backend, "tensorrt": "tensorrt", "cpu": "onnxruntime"}[config.backend]
    return runtime if runtime.backend == wanted and os.access(runtime.python, os.X_OK) else None


def discover(launcher: Launcher, config: Config, last: Discovery | None) -> Discovery:
    """Probe for the runtime.

    The CPU is chosen only on request, or on a machine that is no Jetson and never ran TensorRT.
    """
    cpu = Runtime(python=str(config.python or sys.executable), backend="onnxruntime")
    if config.backend == "cpu":
        return _probe(launcher, cpu)
    tried = []
    for python in _interpreters(config):
        tried.append(_probe(launcher, Runtime(python=python, backend="tensorrt")))
        if tried[-1].platform.usable:
            return tried[-1]
    # A broken TensorRT says more than a missing one.
    best = min(tried, key=lambda found: ("probe_failed" in found.problems) + 2 * ("missing" in found.problems))
    ran_tensorrt = last is not None and last.runtime.backend == "tensorrt"
    if config.backend == "tensorrt" or ran_tensorrt or is_jetson(config.host_root):
        return best
    passed_over = {code: text for code, text in best.problems.items() if code != "probe_failed"}
    return _probe(launcher, cpu).model_copy(update={"passed_over": passed_over})


def _interpreters(config: Config) -> list[str]:
    if config.python:
        return [str(config.python)]
    system = config.host_root / "usr/bin"
    versioned = [path for path in system.glob("python3.*") if re.fullmatch(r"python3\.\d+", path.name)]
    versioned.sort(key=lambda path: -int(path.suffix[1:]))
    candidates = [
        str(path) for path in (system / "python3", *versioned, sys.executable, shutil.which("python3")) if path
    ]
    distinct: dict[tuple[str, str], str] = {}
    for python in filter(os.path.exists, candidates):
        # A virtual environment's python is a link too, yet has packages of its own.
        distinct.setdefault((os.path.realpath(os.path.dirname(python)), os.path.realpath(python)), python)
    return list(distinct.values())


def _probe(launcher: Launcher, runtime: Runtime) -> Discovery:
    log = BoundedLog()
    try:
        facts = run_child(launcher.command(runtime, "probe", "{}"), PROBE_DEADLINE_S, log)
    except Failed as failed:
        problem = f"{runtime.python} cannot report what it has. {failed} {str(log)[-300:]}".strip()
        facts = {"backend": runtime.backend, "fingerprint": "unknown", "problems": {"probe_failed": problem}}
    derived = {"usable": not facts["problems"], "jetpack": JETPACKS.get(facts.get("l4t") or "")}
    return Discovery(
        runtime=runtime,
        platform=Platform.model_validate(facts | derived),
        problems=facts["problems"],
        pycuda_problem=facts.get("pycuda_problem"),
    )
