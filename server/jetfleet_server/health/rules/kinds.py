"""Every kind of alert with its defaults, and the operator's rules over them."""

import difflib
from collections.abc import Sequence
from typing import Literal, NamedTuple, cast, get_args

from typing_extensions import assert_never

from jetfleet_protocol.errors import JetfleetError
from jetfleet_server.devices.rules.selectors import Facts, Term, matches

ERROR, WARNING = "error", "warning"


# The worst comes first.
AlertKind = Literal[
    "not_serving",
    "runtime_broken",
    "device_fault",
    "cloned",
    "flooding",
    "ahead",
    "update_failed",
    "source_missing",
    "reboot_loop",
    "error_rate",
    "offline",
    "camera_black",
    "camera_frozen",
    "hot",
    "throttled",
    "disk_low",
    "memory_low",
    "wrong_version",
    "drift",
    "latency_drift",
    "job_failing",
    "results_dropped",
]
# What an alert is judged by: the server's own records, the device's report, or a field of its latest telemetry.
Evidence = Literal["server", "report", "models", "hottest_c", "throttled", "disk_free_mb", "memory_available_mb"]


class Kind(NamedTuple):
    title: str
    severity: str
    evidence: Evidence
    after_s: float  # how long the condition must last
    remedy: str
    threshold: float | None = None
    unit: str = ""
    least: float = 0  # a threshold must be above it


def _definition(kind: AlertKind) -> Kind:
    show, cool = "`jetfleet device show` gives the remedy.", "Check the fan and the enclosure, or lower the power mode."
    match kind:
        case "not_serving":
            return Kind("Model down", ERROR, "report", 300, "`jetfleet device logs` says why it crashes or rebuilds.")
        case "runtime_broken":
            return Kind("TensorRT broken", ERROR, "report", 120, show)
        case "device_fault":
            return Kind("Device fault", ERROR, "report", 0, show)
        case "cloned":
            return Kind("Cloned card", ERROR, "server", 0, "Prepare images with the installer's --first-boot.")
        case "flooding":
            return Kind("Flooding the server", ERROR, "server", 0, "`jetfleet device revoke` ends it for good.")
        case "ahead":
            remedy = "Was the server restored? Run `jetfleet recovery show`."
            return Kind("Ahead of the server", ERROR, "server", 0, remedy)
        case "update_failed":
            return Kind("Update failed", ERROR, "report", 0, show)
        case "source_missing":
            remedy = "Add it under [sources] in the device's agent.toml, and restart the agent."
            return Kind("Source missing", ERROR, "report", 0, remedy)
        case "reboot_loop":
            return Kind("Reboot loop", ERROR, "server", 0, "Check the power supply.", 3, "boots an hour", 1)
        case "error_rate":
            return Kind("Requests failing", ERROR, "models", 0, "`jetfleet device logs` has the errors.", 5, "%")
        case "offline":
            remedy = "Check the power and the link. Models go on serving without the link."
            return Kind("Offline", ERROR, "server", 300, remedy)
        case "camera_black":
            return Kind("Camera black", ERROR, "models", 900, "Check the camera's lens, cable and lighting.")
        case "camera_frozen":
            return Kind("Camera frozen", ERROR, "models", 900, "Restart the camera, or the program that reads it.")
        case "drift":
            remedy = "See what changed: `jetfleet model capture` collects frames."
            return Kind("Unlike its usual answers", WARNING, "models", 0, remedy)
        case "hot":
            return Kind("Hot", WARNING, "hottest_c", 0, cool, 85, "°C")
        case "throttled":
            return Kind("Throttled", WARNING, "throttled", 600, cool)
        case "disk_low":
            remedy = "Free some space, or lower cache_limit_mb."
            return Kind("Disk low", WARNING, "disk_free_mb", 0, remedy, 1024, "MiB free")
        case "memory_low":
            remedy = "Find what grows, or serve fewer models."
            return Kind("Memory low", WARNING, "memory_available_mb", 600, remedy, 200, "MiB free")
        case "wrong_version":
            return Kind("Not serving what is assigned", WARNING, "report", 3600, "Its rollout says what it waits for.")
        case "latency_drift":
            remedy = "Look for heat or other GPU load."
            return Kind("Slower than usual", WARNING, "models", 900, remedy, 1.5, "times", 1)
        case "job_failing":
            return Kind("Job failing", WARNING, "report", 600, "Check the job's source on the device.")
        case "results_dropped":
            return Kind("Results dropped", WARNING, "server", 0, "Check the device's disk, or send fewer results.")
        case _:
            assert_never(kind)


ALERT_KINDS: tuple[AlertKind, ...] = get_args(AlertKind)
KINDS: dict[str, Kind] = {kind: _definition(kind) for kind in ALERT_KINDS}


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


def checked_kind(text: str) -> AlertKind:
    name = text.strip().lower().replace("-", "_")
    if name in KINDS:
        return cast(AlertKind, name)
    close = difflib.get_close_matches(name[:64], KINDS, n=1)
    remedy = f"Did you mean {close[0]}?" if close else f"There are: {', '.join(KINDS)}."
    raise JetfleetError(f"There is no kind of alert called {text[:80]!r}.", remedy)


def limits_for(facts: Facts, rules: Sequence[Rule]) -> dict[str, Limit]:
    """Apply rules, given oldest first.

    A rule with a selector beats one without, and a later one beats an earlier one.
    """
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
