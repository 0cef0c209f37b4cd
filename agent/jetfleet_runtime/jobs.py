"""The commands that run in a disposable process. Each writes lines of JSON, and last its outcome."""

import ctypes
import json
import os
import signal
import statistics
import time
import traceback
from contextlib import suppress
from typing import Any, Dict, List, Optional

from jetfleet_client import wire
from jetfleet_runtime import faults
from jetfleet_runtime.backend import BuildJob, Progress, Runner, Settings, Tensors
from jetfleet_runtime.interface import Interface, check_inputs
from jetfleet_runtime.kernel_trial import try_all
from jetfleet_runtime.probe import Probed, probe
from jetfleet_runtime.trt.backend import new_stream

PR_SET_PDEATHSIG = 1
TIMED_RUNS = 30
TIMING_BUDGET_S = 1.0

Job = Dict[str, Any]


def perform(command: str, settings: Settings, job_text: str) -> int:
    _become_disposable()
    # Libraries print to standard output, so that goes to the log and the events get a descriptor of their own.
    events = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    def emit(**event: Any) -> None:
        events.write(json.dumps(event) + "\n")

    def progress(phase: str, done: Optional[float]) -> None:
        emit(phase=phase, done=done)

    work = {"probe": _probe, "build": _build, "run": _run, "answer": _answer, "kernels": _kernels}[command]
    probed = probe(settings)
    emit(fingerprint=probed.facts["fingerprint"])
    try:
        emit(result=work(probed, json.loads(job_text), progress))
    except Exception as error:
        if not isinstance(error, faults.Fault):
            traceback.print_exc()
        fault = faults.as_fault(error, faults.BUILD_FAILED if command == "build" else faults.RUN_FAILED)
        emit(fault=fault.kind, message=str(fault))
        return 1
    return 0


def _become_disposable() -> None:
    """Be the first choice of the out-of-memory killer, and die with the agent."""
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))


def _probe(probed: Probed, job: Job, progress: Progress) -> Job:
    return probed.facts


def _build(probed: Probed, job: Job, progress: Progress) -> Job:
    os.nice(10)
    # Not working_backend(): some builders need no GPU, and one that does says so itself.
    backend = probed.backend or probed.working_backend()
    return dict(backend.build(BuildJob(**job), progress)._asdict())


def _run(probed: Probed, job: Job, progress: Progress) -> Job:
    """Load a plan as the serving process will, and answer the samples."""
    progress("loading", None)
    with _load(probed, job) as runner, open(job["answers"], "wb") as answers:
        for number, (_, inputs) in enumerate(wire.read_frames(job["samples"])):
            progress("running samples", number / job["count"])
            wire.write_frame(answers, {}, runner.infer(inputs))
        times = _times_ms(runner, inputs)
        return {"latency_ms": statistics.median(times), "best_ms": min(times), "cuda_graph": runner.uses_graph}


def _answer(probed: Probed, job: Job, progress: Progress) -> Job:
    """Answer the agent's requests at low priority, over the socket that is standard input, until it closes that."""
    os.nice(10)
    with _load(probed, job) as runner, open(0, "rb") as requests, open(os.dup(0), "wb") as answers:
        wire.write_frame(answers, {})
        while requests.peek(1):
            inputs = wire.read_frame(requests)[1]
            try:
                check_inputs(Interface(**job["interface"]), inputs)
            except faults.Fault as fault:
                wire.write_frame(answers, {"refusal": str(fault)})
                continue
            started = time.perf_counter()
            outputs = runner.infer(inputs)
            wire.write_frame(answers, {"ms": 1e3 * (time.perf_counter() - started)}, outputs)
    return {}


def _load(probed: Probed, job: Job) -> Runner:
    try:
        return probed.working_backend().load(job["folder"], Interface(**job["interface"]))
    except Exception as error:
        raise faults.as_fault(error, faults.UNLOADABLE) from None


def _kernels(probed: Probed, job: Job, progress: Progress) -> Job:
    probed.working_backend()
    try_all(new_stream(), job["cases"], job["answers"])
    return {}


def _times_ms(runner: Runner, inputs: Tensors) -> List[float]:
    times: List[float] = []
    while len(times) < TIMED_RUNS and sum(times) < TIMING_BUDGET_S:
        start = time.perf_counter()
        runner.infer(inputs)
        times.append(time.perf_counter() - start)
    return [1e3 * seconds for seconds in times]
