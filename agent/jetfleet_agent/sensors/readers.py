"""Asking jetson-stats and NVML, each in a disposable process."""

import logging
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jetfleet_agent.host.system import read
from jetfleet_agent.rules.failures import Failed
from jetfleet_agent.runtime.bounded_log import BoundedLog
from jetfleet_agent.runtime.child import run_child
from jetfleet_agent.runtime.launcher import package_folder

log = logging.getLogger(__name__)

DEADLINE_S = 15
REST_S = 1800
NVML_PROGRAM = Path(__file__).with_name("read_nvml.py")
JETSON_STATS_PROGRAM = package_folder("jetfleet_runtime") / "read_jetson_stats.py"


class Reader:
    """Runs one reader. After a failure it pauses, so that a hang delays one sample and not every one."""

    def __init__(self, name: str, program: Path, interpreters: Callable[[], Sequence[str]]) -> None:
        self.name = name
        self.problem: str | None = None
        self._program, self._interpreters = program, interpreters
        self._working: str | None = None
        self._rests_until = 0.0

    def reading(self) -> dict[str, Any]:
        if time.monotonic() < self._rests_until:
            return {}
        problems = []
        for python in sorted(self._interpreters(), key=lambda python: python != self._working):
            try:
                values = run_child([python, "-I", str(self._program)], DEADLINE_S, BoundedLog())
            except Failed as failed:
                problems.append(" ".join(str(failed).split()))
                if failed.kind == "timeout":  # the service hangs, whoever asks
                    break
            else:
                self._working, self.problem = python, None
                return values
        if not problems:
            self.problem = None
        else:
            cause = min(problems, key=lambda problem: problem.startswith("No module"))
            if (problem := f"{self.name}: {cause}") != self.problem:
                log.warning("Telemetry goes on without %s", problem)
            self.problem, self._rests_until = problem, time.monotonic() + REST_S
        return {}


def jetson_stats(root: Path) -> Reader:
    def interpreters() -> list[str]:
        """List the Pythons to try. The service's own comes first, since the releases of jetson-stats must match."""
        if not os.path.exists(root / "run/jtop.sock"):
            return []
        started = re.search(r"^ExecStart=/(\S+)", read(root / "etc/systemd/system/jtop.service"), re.M)
        shebang = re.match(r"#!\s*/(\S*python\S*)", read(root / (started[1] if started else "usr/local/bin/jtop")))
        candidates = [shebang and root / shebang[1], root / "usr/bin/python3", sys.executable]
        return list(dict.fromkeys(str(python) for python in candidates if python and os.path.exists(python)))

    return Reader("jetson-stats", JETSON_STATS_PROGRAM, interpreters)


def nvml(root: Path) -> Reader:
    return Reader("nvml", NVML_PROGRAM, lambda: [sys.executable] * os.path.exists(root / "dev/nvidiactl"))
