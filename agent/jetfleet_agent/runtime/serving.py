"""The agent's handle on the serving process, which it starts only where systemd does not."""

import logging
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from jetfleet_agent.rules.steps import Serving
from jetfleet_agent.runtime.launcher import Launcher, Runtime, child_environment
from jetfleet_agent.state.layout import Layout
from jetfleet_client.connection import TIMED_OUT, Connection
from jetfleet_client.errors import InferenceError
from jetfleet_client.locations import control_socket, hang_note
from jetfleet_client.wire import Frame

log = logging.getLogger(__name__)

ANSWER_TIMEOUT_S = 30
LOAD_TIMEOUT_S = 240
STOP_TIMEOUT_S = 10
STEADY_AFTER_S = 30
ACTIVE_FOR_S = 5
MAX_LOG_BYTES = 256 << 10


class ServingProcess:
    def __init__(self, layout: Layout, launcher: Launcher, managed: bool, hung_after_s: float) -> None:
        self._hung_after_s = hung_after_s
        self._layout, self._launcher, self._managed = layout, launcher, managed
        self._child: subprocess.Popen[bytes] | None = None
        self._started = float("-inf")
        self._pause_s = 0.0
        self._silent_since: float | None = None
        self._last_seen: Serving | None = None
        self._requests, self._used_at = 0, float("-inf")

    def connect(self, timeout_s: float = LOAD_TIMEOUT_S) -> Connection:
        return Connection(control_socket(str(self._layout.root)), timeout_s)

    def observe(self, building: bool = False) -> Serving | None:
        """Ask for its state.

        This also makes it read active.json again, which completes a switch that a crash cut short.
        """
        reply = self._ask("sync", building=building)
        self._last_seen = seen = Serving.model_validate(reply) if reply else None
        if seen and seen.from_applications != self._requests:
            self._requests, self._used_at = seen.from_applications, time.monotonic()
        return seen

    def applications_active(self) -> bool:
        return time.monotonic() - self._used_at < ACTIVE_FOR_S

    def was_serving(self, name: str) -> bool:
        """Say whether the model was serving when the process was last observed."""
        return bool((seen := self._last_seen) and seen.holds(name))

    def drain_usage(self) -> list[dict[str, Any]]:
        return list(self._ask("usage").get("usage", []))

    def drain_output_samples(self, counted: list[str], shares: dict[str, float]) -> Frame:
        with suppress(InferenceError), self.connect(ANSWER_TIMEOUT_S) as connection:
            return connection.call({"op": "taps", "counted": counted, "shares": shares})
        return {}, {}

    @property
    def silent(self) -> bool:
        """Whether the process exists but does not answer, because it is busy or hung."""
        return self._silent_since is not None

    def end_if_hung(self) -> None:
        """Kill a process that has not answered for too long, as its unit's watchdog does under systemd."""
        if (
            self._managed
            and self._silent_since is not None
            and time.monotonic() - self._silent_since > self._hung_after_s
        ):
            log.error("The serving process has not answered for %g s, and is killed", self._hung_after_s)
            with suppress(OSError, ValueError):
                self.end(int(self._layout.serving_lock.read_text()), patience_s=0)

    @property
    def starting(self) -> bool:
        return time.monotonic() - self._started < STEADY_AFTER_S and bool(self._child and self._child.poll() is None)

    def start(self, runtime: Runtime) -> None:
        """Start the process, unless one is starting. The pause between starts grows while it keeps dying early."""
        age = time.monotonic() - self._started
        if not self._managed or (self._child and self._child.poll() is None) or age < self._pause_s:
            return
        self._pause_s = 0 if age > 2 * STEADY_AFTER_S else min(STEADY_AFTER_S, 2 * self._pause_s + 0.25)
        self._started = time.monotonic()
        try:
            with self._layout.serving_log.open("ab") as output:
                self._child = subprocess.Popen(
                    self._launcher.command(runtime, "serve", str(self._layout.root)),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=child_environment(),
                    start_new_session=True,  # it outlives the agent
                )
        except OSError as error:
            log.error("Cannot start the serving process: %s", error)

    def trim_log(self) -> None:
        """Shorten the serving log in place, since the process keeps it open."""
        with suppress(OSError), self._layout.serving_log.open("r+b") as file:
            if file.seek(0, os.SEEK_END) > MAX_LOG_BYTES:
                file.seek(-MAX_LOG_BYTES // 2, os.SEEK_END)
                tail = file.read()
                file.seek(0)
                file.truncate(file.write(tail))

    def end(self, pid: int, patience_s: float = STOP_TIMEOUT_S) -> None:
        """End the process. The agent or systemd, whichever started it, then starts the next."""
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            process, deadline = psutil.Process(pid), time.monotonic() + patience_s
            process.terminate()
            # Not process.wait(): an adopted process stays a zombie where nothing reaps orphans.
            while process.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > deadline:
                    os.kill(pid, signal.SIGKILL)
                    break
                time.sleep(0.01)
        if self._child and self._child.pid == pid:
            self._child.wait()
        self._pause_s = 0

    def stop(self) -> None:
        if not self._managed:
            return
        if self._child and self._child.poll() is None:
            self.end(self._child.pid)
        if serving := self.observe():  # one that an earlier agent started
            self.end(serving.pid)

    def _ask(self, operation: str, **details: Any) -> dict[str, Any]:
        asked, reply, timed_out = time.monotonic(), {}, False
        note = Path(hang_note(str(self._layout.root)))
        try:
            with self.connect(min(ANSWER_TIMEOUT_S, self._hung_after_s)) as connection:
                reply = connection.call({"op": operation, **details})[0]
        except InferenceError as error:
            timed_out = error.kind == TIMED_OUT
        self._silent_since = (self._silent_since or asked) if timed_out else None
        with suppress(OSError):
            if timed_out:
                note.touch()
            elif reply:
                note.unlink()
        return reply
