"""The fleet by platform: once one device has been upgraded, what the rest will do."""

import statistics
from collections import defaultdict
from collections.abc import Mapping

from jetfleet_protocol.messages import Report
from jetfleet_protocol.status import SERVING, ModelStatus, Platform, Update
from jetfleet_server.schemas import PlatformModel, PlatformView

Undone = Mapping[str, Mapping[str, Update]]  # failures that a rollback has taken out of the reports

FAILURES_AFTER_A_BUILD = (
    "check_failed",
    "run_failed",
    "bad_input",
    "unloadable",
    "damaged",
    "reverted",
    "crashed",
    "errors",
    "slow",
)
SAYS_NOTHING_OF_THE_MODEL = (
    "download",
    "damaged_file",
    "storage",
    "platform_changed",
    "broken_platform",
    "interrupted",
)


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
    failures = [u.failure for u in updates if u.failure and u.failure.kind not in SAYS_NOTHING_OF_THE_MODEL]
    built_and_failed = any(failure.kind in FAILURES_AFTER_A_BUILD for failure in failures)
    latencies = [status.latency_ms for status in serving if status.latency_ms is not None]
    return PlatformModel(
        name=name,
        version=version,
        devices=len(serving) + len(updates),
        builds=True if serving or built_and_failed else False if failures else None,
        passes=False if built_and_failed else True if serving else None,
        precision=", ".join(sorted({status.precision for status in serving if status.precision})) or None,
        latency_ms=round(statistics.median(latencies), 3) if latencies else None,
        failure=failures[0] if failures else None,
    )
