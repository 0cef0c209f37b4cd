"""The device's own command that tells an application about a new engine."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from jetfleet_agent.rules.failures import Failed
from jetfleet_agent.runtime.launcher import child_environment
from jetfleet_agent.state.current_links import LABELS, PLAN
from jetfleet_protocol.manifest import Manifest

LAST_BYTES = 500


def run_hook(command: Sequence[str], manifest: Manifest, folder: Path, deadline_s: float) -> None:
    """Run the hook without a shell. What the server chose reaches it only as environment variables."""
    variables = {
        "JETFLEET_MODEL": manifest.name,
        "JETFLEET_VERSION": str(manifest.version),
        "JETFLEET_PLAN": str(folder / PLAN),
        "JETFLEET_LABELS": str(folder / LABELS) if manifest.task.labels else "",
    }
    # A file and not a pipe: a program that it starts and leaves running would hold a pipe open.
    with tempfile.TemporaryFile() as output:
        try:
            hook = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=child_environment() | variables,
                start_new_session=True,
            )
            outcome = f"ended with status {status}" if (status := hook.wait(deadline_s)) else None
        except OSError as error:
            outcome = f"cannot be run: {error.strerror}"
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(hook.pid, signal.SIGKILL)
            hook.wait()
            outcome = f"did not end in {deadline_s:g} s"
        if outcome:
            output.seek(max(0, output.tell() - LAST_BYTES))
            said = " ".join(output.read().decode(errors="replace").split())
            raise Failed("hook_failed", f"The hook {command[0]} {outcome}. {said}".strip())
