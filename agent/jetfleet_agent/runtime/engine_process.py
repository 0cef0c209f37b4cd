"""An engine in a process of its own, which answers only the agent. However it fails, the serving process goes on."""

import json
import math
import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from jetfleet_agent.rules.failures import Cancelled, Failed
from jetfleet_agent.runtime.bounded_log import BoundedLog
from jetfleet_agent.runtime.child import Event, run_child
from jetfleet_agent.runtime.launcher import Launcher, Runtime
from jetfleet_agent.runtime.serving import LOAD_TIMEOUT_S
from jetfleet_client import wire
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.tensors import Tensors

FIRST_ANSWER_FACTOR = 6  # in it, TensorRT loads its kernels


class Refused(JetfleetError):
    """The engine does not take inputs of these names, types or shapes."""


class EngineProcess:
    def __init__(self, channel: socket.socket, ended: Future[Event], deadline_s: float) -> None:
        self.latency_ms = 0.0  # of the last answer
        self._channel, self._ended, self._deadline_s = channel, ended, deadline_s
        self._cold = True
        self.stream = channel.makefile("rwb")

    def infer(self, inputs: Tensors) -> Tensors:
        with self._within(self._deadline_s * (FIRST_ANSWER_FACTOR if self._cold else 1), "answer"):
            wire.write_frame(self.stream, {}, {name: wire.from_array(array) for name, array in inputs.items()})
            header, outputs = wire.read_frame(self.stream)
        if "refusal" in header:
            raise Refused(header["refusal"])
        self.latency_ms, self._cold = header["ms"], False
        return {name: wire.to_array(tensor) for name, tensor in outputs.items()}

    def await_loading(self) -> None:
        with self._within(LOAD_TIMEOUT_S, "load"):
            wire.read_frame(self.stream)

    def require_running(self) -> None:
        if self._ended.done():
            self._ended.result()

    @contextmanager
    def _within(self, seconds: float, action: str) -> Iterator[None]:
        self._channel.settimeout(seconds)
        try:
            yield
        except TimeoutError:
            raise Failed("timeout", f"The engine did not {action} within {seconds:g} s.") from None
        except (OSError, EOFError):
            self._ended.result()  # which raises the cause
            raise Failed("crash", "The engine's process ended.") from None


@contextmanager
def engine_process(
    launcher: Launcher,
    runtime: Runtime,
    folder: Path,
    interface: dict[str, Any],
    deadline_s: float,
    guard: Callable[[], None] = lambda: None,
) -> Iterator[EngineProcess]:
    """`deadline_s` is for each answer. `guard` runs ten times a second, and ends the process by raising."""
    ours, theirs = socket.socketpair()
    command: Sequence[str] = launcher.command(
        runtime, "answer", json.dumps({"folder": str(folder), "interface": interface})
    )

    def until_closed() -> None:
        if ours.fileno() < 0:
            raise Cancelled
        guard()

    def run() -> Event:
        with theirs:
            return run_child(command, math.inf, BoundedLog(), guard=until_closed, stdin=theirs.fileno())

    with ThreadPoolExecutor(1) as thread, ours:
        process = EngineProcess(ours, thread.submit(run), deadline_s)
        try:
            process.await_loading()
            yield process
        finally:
            ours.settimeout(0)  # closing writes what is left, which a hung process would never read
            with suppress(OSError):
                process.stream.close()
