"""Compare the GPU's kernels with NumPy, once for each platform and release. The serving process reads the verdict."""

import json
import logging
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from jetfleet_agent.config import Config
from jetfleet_agent.host.system import available_memory_mb
from jetfleet_agent.rules.failures import Failed
from jetfleet_agent.rules.kernel_cases import Case, difference, usual_cases
from jetfleet_agent.runtime.bounded_log import BoundedLog
from jetfleet_agent.runtime.child import run_child
from jetfleet_agent.runtime.launcher import Launcher, Runtime, kernels_digest
from jetfleet_agent.runtime.watch import PlatformWatch
from jetfleet_agent.state.layout import Layout
from jetfleet_client import wire
from jetfleet_client.locations import kernel_verdict
from jetfleet_protocol.encoding import Value
from jetfleet_protocol.storage import write_atomically

log = logging.getLogger(__name__)

DEADLINE_S = 180
PASSING_TROUBLES = ("out_of_memory", "timeout", "broken_platform")  # they say nothing about the kernels


class Verdict(Value):
    kernels: str
    fingerprint: str
    problem: str | None = None


class KernelCheck:
    def __init__(self, layout: Layout, config: Config, launcher: Launcher, watch: PlatformWatch) -> None:
        self._layout, self._config, self._launcher, self._watch = layout, config, launcher, watch
        self._path, self._verdict = Path(kernel_verdict(str(layout.root))), None
        with suppress(OSError, ValueError):
            self._verdict = Verdict.model_validate_json(self._path.read_bytes())

    @property
    def problem(self) -> str | None:
        return self._verdict.problem if self._verdict and self._is_current(self._verdict) else None

    def run_if_due(self, takes_pictures: bool) -> None:
        """Check the kernels, once some model could use them. After a passing trouble, the next start tries again."""
        found = self._watch.adopted
        usable = found.platform.usable and found.platform.tensorrt and self._watch.settled
        if (
            not (takes_pictures and usable)
            or self._watch.needs_reboot
            or (self._verdict and self._is_current(self._verdict))
        ):
            return
        verdict, lasting = Verdict(kernels=kernels_digest(), fingerprint=found.platform.fingerprint), True
        try:
            with tempfile.TemporaryDirectory(dir=self._layout.run) as scratch:
                problem = first_difference(
                    list(usual_cases()), self._launcher, found.runtime, Path(scratch), self._guard
                )
        except (Failed, OSError) as error:
            problem = f"They could not be run. {error}"
            lasting = isinstance(error, Failed) and error.kind not in PASSING_TROUBLES
        if problem:
            log.warning("Frames are prepared with NumPy, and not by the GPU's kernels. %s", problem)
        self._verdict = verdict.model_copy(update={"problem": problem})
        if lasting:
            with suppress(OSError):  # a full disk is reported elsewhere
                write_atomically(self._path, self._verdict.model_dump_json().encode())

    def _is_current(self, verdict: Verdict) -> bool:
        return (verdict.kernels, verdict.fingerprint) == (kernels_digest(), self._watch.adopted.platform.fingerprint)

    def _guard(self) -> None:
        if available_memory_mb(self._config.host_root) < self._config.min_free_memory_mb:
            raise Failed("out_of_memory", "There is too little memory to check them.")


def first_difference(
    cases: Sequence[Case], launcher: Launcher, runtime: Runtime, scratch: Path, guard: Callable[[], None] = lambda: None
) -> str | None:
    """Run the kernels in a process of their own, where a fault harms no model."""
    with (scratch / "cases").open("wb") as file:
        for case in cases:
            tensors = {"frame": wire.from_array(case.frame), "output": wire.from_array(case.output)}
            wire.write_frame(file, case.header(), tensors)
    job = json.dumps({"cases": str(scratch / "cases"), "answers": str(scratch / "answers")})
    run_child(launcher.command(runtime, "kernels", job), DEADLINE_S, BoundedLog(), guard=guard)
    answers = (
        {n: wire.to_array(t) for n, t in tensors.items()} for _, tensors in wire.read_frames(str(scratch / "answers"))
    )
    return next(filter(None, (difference(*pair) for pair in zip(cases, answers, strict=True))), None)
