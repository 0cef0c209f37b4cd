"""Run one of the runtime's commands in a child process, so that a crash or hang costs only that attempt."""

import json
import os
import re
import selectors
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from jetfleet_agent.rules.failures import Failed
from jetfleet_agent.runtime.bounded_log import BoundedLog
from jetfleet_agent.runtime.launcher import child_environment
from jetfleet_protocol.failures import step_failure

POLL_S = 0.1
MAX_LINE_BYTES = 64 << 10

# Tegra's allocator prints this itself, past TensorRT's logger. Error 12 is ENOMEM. A build can survive it.
NVMAP_EXHAUSTED = re.compile(r"NvMapMem\w*Alloc\w*.*error 12\b")
MAY_HIDE_EXHAUSTION = ("build_failed", "run_failed", "unloadable", "gpu_fault", "crash")

Event = dict[str, Any]


def run_child(
    command: Sequence[str],
    deadline_s: float,
    log: BoundedLog,
    on_event: Callable[[Event], None] = lambda event: None,
    guard: Callable[[], None] = lambda: None,
    stdin: int = subprocess.DEVNULL,
) -> Event:
    """Return the command's result. `guard` runs ten times a second, and kills the child by raising."""
    outcome: Event = {}
    deadline, exhausted = time.monotonic() + deadline_s, False
    try:
        process = subprocess.Popen(
            command,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=child_environment(),
            start_new_session=True,
        )
    except OSError as error:
        raise Failed("broken_platform", f"Cannot start {command[0]}: {error.strerror}.") from None
    with process:
        try:
            for pipe, line in _lines(process):
                if pipe is None:
                    guard()
                    if time.monotonic() > deadline:
                        raise Failed("timeout", f"It did not finish within {deadline_s:g} s.")
                elif pipe is process.stdout and line.startswith('{"'):
                    outcome = json.loads(line)
                    on_event(outcome)
                else:
                    log.add(line)
                    exhausted = exhausted or bool(NVMAP_EXHAUSTED.search(line))
        finally:
            process.kill()
    if "result" in outcome:
        return dict(outcome["result"])
    failed = _failure(outcome, process.returncode)
    if exhausted and failed.kind in MAY_HIDE_EXHAUSTION:
        raise Failed("out_of_memory", f"The GPU could not get the memory that it asked for. {failed}")
    raise failed


def _failure(outcome: Event, status: int) -> Failed:
    if "fault" in outcome:
        return Failed(step_failure(outcome["fault"]), outcome["message"])
    if status == -signal.SIGKILL:
        return Failed("out_of_memory", "The process was killed, as the kernel does when memory runs out.")
    ending = signal.strsignal(-status) if status < 0 else f"status {status}"
    return Failed("crash", f"The process ended without a result ({ending}).")


def _lines(process: "subprocess.Popen[bytes]") -> Iterator[tuple[IO[bytes] | None, str]]:
    """Each line with its pipe, and (None, "") at intervals, until the process has ended."""
    pipes = {pipe.fileno(): pipe for pipe in (process.stdout, process.stderr) if pipe}
    unfinished = dict.fromkeys(pipes, b"")
    with selectors.DefaultSelector() as selector:
        for descriptor in pipes:
            selector.register(descriptor, selectors.EVENT_READ)
        while selector.get_map() or process.poll() is None:
            yield None, ""
            ready = selector.select(POLL_S if selector.get_map() else 0.005)
            if not ready and process.poll() is not None:
                return  # a grandchild holds the pipes
            for key, _ in ready:
                data = os.read(key.fd, MAX_LINE_BYTES)
                *lines, rest = (unfinished[key.fd] + (data or b"\n")).split(b"\n")
                unfinished[key.fd] = rest[:MAX_LINE_BYTES]
                yield from ((pipes[key.fd], line.decode(errors="replace")) for line in lines if line)
                if not data:
                    selector.unregister(key.fd)
