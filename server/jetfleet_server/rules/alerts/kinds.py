"""Every kind of alert with its defaults, and the operator's rules over them."""

import difflib
from collections.abc import Sequence
from typing import NamedTuple

from jetfleet_protocol.errors import JetfleetError
from jetfleet_server.rules.selection import Facts, Term, matches

ERROR, WARNING = "error", "warning"


class Kind(NamedTuple):
    title: str
    severity: str
    after_s: float  # how long the condition must last
    remedy: str
    threshold: float | None = None
    unit: str = ""
    least: float = 0  # a threshold must be above it


KINDS = {
    "not_serving": Kind("Model down", ERROR, 300, "`jetfleet device logs` says why it crashes or rebuilds."),
    "runtime_broken": Kind("TensorRT broken", ERROR, 120, "`jetfleet device show` gives the remedy."),
    "device_fault": Kind("Device fault", ERROR, 0, "`jetfleet device show` gives the remedy."),
    "cloned": Kind("Cloned card", ERROR, 0, "Prepare images with the installer's --first-boot."),
    "flooding": Kind("Flooding the server", ERROR, 0, "`jetfleet device revoke` ends it for good."),
    "ahead": Kind("Ahead of the server", ERROR, 0, "Was the server restored? Run `jetfleet recovery show`."),
    "update_failed": Kind("Update failed", ERROR, 0, "`jetfleet device show` gives the remedy."),
    "reboot_loop": Kind("Reboot loop", ERROR, 0, "Check the power supply.", 3, "boots an hour", 1),
    "error_rate": Kind("Requests failing", ERROR, 0, "`jetfleet device logs` has the errors.", 5, "%"),
    "offline": Kind("Offline", ERROR, 300, "Check the power and the link. Models go on serving without the link."),
    "hot": Kind("Hot", WARNING, 0, "Check the fan and the enclosure, or lower the power mode.", 85, "°C"),
    "throttled": Kind("Throttled", WARNING, 600, "Check the fan and the enclosure, or lower the power mode."),
    "disk_low": Kind("Disk low", WARNING, 0, "Free some space, or lower cache_limit_mb.", 1024, "MiB free"),
    "memory_low": Kind("Memory low", WARNING, 600, "Find what grows, or serve fewer models.", 200, "MiB free"),
    "wrong_version": Kind("Not serving what is assigned", WARNING, 3600, "Its rollout says what it waits for."),
    "latency_drift": Kind("Slower than usual", WARNING, 900, "Look for heat or other GPU load.", 1.5, "times", 1),
    "job_failing": Kind("Job failing", WARNING, 600, "Check the job's source on the device."),
    "results_dropped": Kind("Results dropped", WARNING, 0, "Check the device's disk, or send fewer results."),
}


class Limit(NamedTuple):
    threshold: float
    after_s: float
    off: bool = False


class Rule(NamedTuple):
    kind: str
    terms: Sequence[Term]
    threshold: float | None
    after_s: float | None
    off: bool


DEFAULTS = {name: Limit(kind.threshold or 0, kind.after_s) for name, kind in KINDS.items()}


def checked_kind(text: str) -> str:
    if (name := text.strip().lower().replace("-", "_")) in KINDS:
        return name
    close = difflib.get_close_matches(name[:64], KINDS, n=1)
    remedy = f"Did you mean {close[0]}?" if close else f"There are: {', '.join(KINDS)}."
    raise JetfleetError(f"There is no kind of alert called {text[:80]!r}.", remedy)


def limits_for(facts: Facts, rules: Sequence[Rule]) -> dict[str, Limit]:
    """`rules` are oldest first. One with a selector beats one without, and a later one an earlier."""
    limits = dict(DEFAULTS)
    for rule in sorted(rules, key=lambda rule: bool(rule.terms)):
        if rule.kind in limits and matches(rule.terms, facts):
            threshold, after_s, _ = limits[rule.kind]
            limits[rule.kind] = Limit(
                threshold if rule.threshold is None else rule.threshold,
                after_s if rule.after_s is None else rule.after_s,
                rule.off,
            )
    return limits
