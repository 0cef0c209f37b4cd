"""Group the fleet by platform, so that the first upgraded device shows how the rest will do."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Literal, NamedTuple

from typing_extensions import assert_never

from jetfleet_protocol.failures import FailureKind, known_kind
from jetfleet_protocol.messages import Report
from jetfleet_protocol.status import SERVING, Failure, Platform, Update
from jetfleet_server.schemas.devices import PlatformModel, PlatformView

Undone = Mapping[str, Mapping[str, Update]]  # failures that a rollback has taken out of the reports

# How far the version had come when it failed. A fault of the device says nothing about the model.
Stage = Literal["device", "build", "check", "switch"]


def stage_of(kind: FailureKind) -> Stage:
    match kind:
        case "download" | "damaged_file" | "storage" | "platform_changed" | "broken_platform" | "interrupted":
            return "device"
        case "agent_too_old":
            return "device"
        case "unsupported_operator" | "unsupported_type" | "parse_failed" | "shapes" | "no_dla" | "build_failed":
            return "build"
        case "out_of_memory" | "timeout" | "crash" | "gpu_fault":
            return "build"
        case "check_failed" | "run_failed" | "bad_input" | "unloadable" | "damaged":
            return "check"
        case "reverted" | "crashed" | "errors" | "slow" | "inaccurate" | "disagrees" | "shadow_crashed":
            return "check"
        case "hook_failed":
            return "switch"
        case _:
            assert_never(kind)


class Outcome(NamedTuple):
    """How one version fares on one device. Devices that fare alike are counted together."""

    name: str
    version: int
    serving: bool = False
    precision: str | None = None
    latency_ms: float | None = None
    failure: Failure | None = None


def by_platform(reports: Mapping[str, Report], undone: Undone) -> list[PlatformView]:
    groups: dict[str, tuple[Platform, list[str], Counter[Outcome]]] = {}
    for device, report in sorted(reports.items()):
        if report.platform:
            _, devices, counts = groups.setdefault(report.platform.fingerprint, (report.platform, [], Counter()))
            devices.append(device)
            counts.update(outcomes_of(report, undone.get(device, {})))
    views = [
        PlatformView(platform=p, devices=ids, models=platform_models(counts)) for p, ids, counts in groups.values()
    ]
    return sorted(views, key=lambda view: str(view.platform))


def outcomes_of(report: Report, undone: Mapping[str, Update]) -> list[Outcome]:
    found = []
    for name, failed in undone.items():
        now = report.models.get(name)
        if not now or (now.version < failed.version and not (now.update and now.update.version == failed.version)):
            found.append(Outcome(name, failed.version, failure=failed.failure))
    for name, status in report.models.items():
        # After an upgrade, an engine from the old platform can still be serving.
        current = status.state == SERVING and report.platform and status.fingerprint == report.platform.fingerprint
        if current:
            found.append(Outcome(name, status.version, True, status.precision, status.latency_ms))
        if status.update and not (current and status.update.version == status.version):
            found.append(Outcome(name, status.update.version, failure=status.update.failure))
    return found


def platform_models(outcomes: Mapping[Outcome, int]) -> list[PlatformModel]:
    """Sum up each version from the counted outcomes of one platform's devices."""
    by_version: dict[tuple[str, int], Counter[Outcome]] = defaultdict(Counter)
    for outcome, count in outcomes.items():
        by_version[outcome.name, outcome.version][outcome] = count
    return [_model(*key, by_version[key]) for key in sorted(by_version)]


def _model(name: str, version: int, outcomes: Counter[Outcome]) -> PlatformModel:
    failures = [each.failure for each in outcomes if each.failure and _stage(each.failure) != "device"]
    stages = set(map(_stage, failures))
    passed = any(each.serving for each in outcomes) or "switch" in stages
    latencies = [each.latency_ms for each in outcomes.elements() if each.latency_ms is not None]
    return PlatformModel(
        name=name,
        version=version,
        devices=outcomes.total(),
        builds=True if passed or "check" in stages else False if "build" in stages else None,
        passes=False if "check" in stages else True if passed else None,
        precision=", ".join(sorted({each.precision for each in outcomes if each.precision})) or None,
        latency_ms=round(statistics.median(latencies), 3) if latencies else None,
        failure=failures[0] if failures else None,
    )


def _stage(failure: Failure) -> Stage | None:
    """A newer agent's kind of failure is shown, but nothing is concluded from it."""
    return stage_of(kind) if (kind := known_kind(failure.kind)) else None
