"""Run a command of the device's owner, without a shell and within a deadline."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple


class Ended(NamedTuple):
    exit_status: int | None
    problem: str | None  # completes "It ..."
    output: str  # its end


def run_command(command: Sequence[str], environment: Mapping[str, str], deadline_s: float, last_bytes: int) -> Ended:
    status = None
    # A file and not a pipe: a program that it starts and leaves running would hold a pipe open.
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment, start_new_session=True
            )
            problem = f"ended with status {status}" if (status := process.wait(deadline_s)) else None
        except OSError as error:
            problem = f"cannot be run: {error.strerror}"
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            problem = f"did not end in {deadline_s:g} s"
        output.seek(max(0, output.tell() - last_bytes))
        return Ended(status, problem, output.read(last_bytes).decode(errors="replace"))
