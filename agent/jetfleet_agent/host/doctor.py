"""Gathering the facts that the diagnosis rules need."""

import errno
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from jetfleet_agent.config import Config
from jetfleet_agent.host import system
from jetfleet_agent.rules.diagnosis import Facts
from jetfleet_agent.runtime.discovery import Discovery
from jetfleet_agent.state.credentials import Credentials
from jetfleet_agent.state.layout import Layout, damaged_copy

CONNECT_TIMEOUT_S = 10
UNITS = ("jetfleet-agent", "jetfleet-runtime")
STEADY_AFTER_S = 60


def gather_facts(host_root: Path, state_dir: Path, discovery: Discovery) -> Facts:
    existing = next(folder for folder in (state_dir, *state_dir.parents) if os.path.exists(folder))
    damaged_at = None
    with suppress(OSError):
        damaged_at = damaged_copy(Layout(state_dir).database).stat().st_mtime
    return Facts(
        damaged_at=damaged_at,
        backend=discovery.platform.backend,
        problems=discovery.problems,
        passed_over=discovery.passed_over,
        pycuda_problem=discovery.pycuda_problem,
        in_container=system.in_container(host_root),
        missing_groups=system.missing_groups(host_root),
        state_dir=str(state_dir),
        writable=os.access(existing, os.W_OK),
        free_bytes=shutil.disk_usage(existing).free,
        clock=time.time(),
    )


def takes_writes(state_dir: Path) -> bool:
    """Try a write. A file system that the kernel has stopped after errors can still be listed as writable."""
    try:
        with tempfile.TemporaryFile(dir=state_dir) as file:
            os.write(file.fileno(), b"\0")
            os.fsync(file.fileno())
    except OSError as error:
        return error.errno in (errno.ENOENT, errno.ENOSPC)  # these have findings of their own
    return True


def failing_units() -> dict[str, str]:
    """Ask systemd which of the installer's units have failed or keep restarting."""
    found = {}
    for unit in UNITS:
        with suppress(OSError, subprocess.SubprocessError):
            lines = subprocess.run(["systemctl", "show", unit], capture_output=True, text=True, timeout=10).stdout
            shown = dict(line.partition("=")[::2] for line in lines.splitlines())
            age_s = time.monotonic() - int(shown.get("InactiveExitTimestampMonotonic", 0)) / 1e6
            restarts = int(shown.get("NRestarts", 0))
            if shown.get("ActiveState") == "failed":
                found[unit] = "has failed"
            elif shown.get("SubState") == "auto-restart" or (restarts > 1 and age_s < STEADY_AFTER_S):
                found[unit] = "keeps restarting"
    return found


def broker_error(credentials: Credentials, config: Config) -> str | None:
    """Try to reach the broker. It stops after TLS, since an MQTT connection would displace the running agent's."""
    tls = credentials.tls()
    errors = []
    for endpoint in credentials.endpoints(config.broker):
        try:
            with (
                socket.create_connection((endpoint.host, endpoint.port), CONNECT_TIMEOUT_S) as plain,
                tls.wrap_socket(plain, server_hostname=endpoint.host) as connection,
            ):
                connection.settimeout(1)
                with suppress(TimeoutError):  # TLS 1.3 refuses a client's certificate only after the handshake
                    connection.recv(1)
                return None
        except OSError as error:
            errors.append(f"{endpoint}: {error}")
    return "; ".join(errors)
