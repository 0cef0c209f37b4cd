"""Run a module of the intake in a child process, within the limits of memory and time."""

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from jetfleet_protocol.errors import JetfleetError
from jetfleet_server.core.config import Config
from jetfleet_server.core.cpu_affinity import use_all_cores
from jetfleet_server.intake.workspace import Workspace

POLL_S = 0.05


def run_intake(module: str, workspace: Workspace, config: Config, keep_waiting: Callable[[], None]) -> bytes:
    """Return its outcome. The deadline starts again whenever it shows progress. `keep_waiting` raises to give up."""
    limit_mb = config.intake_memory_mb or (psutil.virtual_memory().total >> 20) * 3 // 4
    progress, progress_at = b"", time.monotonic()
    workspace.outcome.unlink(missing_ok=True)
    command = [sys.executable, "-m", f"jetfleet_server.intake.{module}", str(workspace.root)]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, cwd=workspace.root) as child:
        try:
            use_all_cores(child.pid)
            with suppress(OSError):  # if memory runs out, the kernel should end this process and not the server
                Path(f"/proc/{child.pid}/oom_score_adj").write_text("1000")
            while child.poll() is None:
                keep_waiting()
                with suppress(psutil.NoSuchProcess):
                    memory = psutil.Process(child.pid).memory_info()
                    if (memory.rss - memory.shared) >> 20 > limit_mb:
                        raise JetfleetError(
                            f"Reading and running the model takes over {limit_mb} MiB on the server.",
                            "Use smaller samples, or raise intake_memory_mb in server.toml.",
                        )
                if workspace.progress.exists() and progress != (progress := workspace.progress.read_bytes()):
                    progress_at = time.monotonic()
                if time.monotonic() - progress_at > config.intake_deadline_s:
                    raise JetfleetError(
                        f"Reading and running the model takes over {config.intake_deadline_s:g} s.",
                        "Use fewer samples, or raise intake_deadline_s in server.toml.",
                    )
                time.sleep(POLL_S)
        finally:
            child.kill()
    if not workspace.outcome.exists():
        raise JetfleetError(
            f"The process that reads the model ended with status {child.returncode}.",
            "Check the model with onnx.checker; the server's log may say more.",
        )
    return workspace.outcome.read_bytes()
