"""Group the fleet by platform, so that the first upgraded device shows how the rest will do."""

import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import Literal

from typing_extensions import assert_never

from jetfleet_protocol.failures import FailureKind, known_kind
from jetfleet_protocol.messages import Report
from jetfleet_protocol.status import SERVING, Failure, ModelStatus, Platform, Update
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
        case "reverted" | "crashed" | "errors" | "slow":
            return "check"
        case "hook_failed":
            return "switch"
        case _:
            assert_never(kind)


def by_platform(reports: Mapping[str, Report], undone: Undone) -> list[PlatformView]:
    groups: dict[str, tuple[Platform, dict[str, Report]]] = {}
    for device, report in sorted(reports.items()):
        if report.platform:
            groups.setdefault(report.platform.fingerprint, (report.platform, {}))[1][device] = report
    views = [
        PlatformView(platform=p, devices=list(members), models=_models(members, undone))
        for p, members in groups.values()
    ]
    return sorted(views, key=lambda view: str(view.platform))


def _models(reports: Mapping[str, Report], undone: Undone) -> list[PlatformModel]:
    serving: dict[tuple[str, int], list[ModelStatus]] = defaultdict(list)
    updates: dict[tuple[str, int], list[Update]] = defaultdict(list)
    for device, report in reports.items():
        for name, failed in undone.get(device, {}).items():
            now = report.models.get(name)
            if not now or (now.version < failed.version and not (now.update and now.update.version == failed.version)):
                updates[name, failed.version].append(failed)
        for name, status in report.models.items():
            # After an upgrade, an engine from the old platform can still be serving.
            current = status.state == SERVING and report.platform and status.fingerprint == report.platform.fingerprint
            if current:
                serving[name, status.version].append(status)
            if status.update and not (current and status.update.version == status.version):
                updates[name, status.update.version].append(status.update)
    return [_model(*key, serving[key], updates[key]) for key in sorted({*serving, *updates})]


def _model(name: str, version: int, serving: list[ModelStatus], updates: list[Update]) -> PlatformModel:
    failures = [u.failure for u in updates if u.failure and _stage(u.failure) != "device"]
    stages = set(map(_stage, failures))
    passed = bool(serving) or "switch" in stages
    latencies = [status.latency_ms for status in serving if status.latency_ms is not None]
    return PlatformModel(
        name=name,
        version=version,
        devices=len(serving) + len(updates),
        builds=True if passed or "check" in stages else False if "build" in stages else None,
        passes=False if "check" in stages else True if passed else None,
        precision=", ".join(sorted({status.precision for status in serving if status.precision})) or None,
        latency_ms=round(statistics.median(latencies), 3) if latencies else None,
        failure=failures[0] if failures else None,
    )


def _stage(failure: Failure) -> Stage | None:
    """A newer agent's kind of failure is shown, but nothing is concluded from it."""
    return stage_of(kind) if (kind := known_kind(failure.kind)) else None
