"""Reasons not to start a rollout, found before any device is touched."""

from collections import defaultdict
from collections.abc import Sequence

from sqlmodel import Session, select

from jetfleet_server.errors import Conflict
from jetfleet_server.fleet.registry import check_view, list_versions
from jetfleet_server.rules.interfaces import differences
from jetfleet_server.rules.parsing import NO
from jetfleet_server.rules.wording import some
from jetfleet_server.store.files import Files
from jetfleet_server.store.tables import Assignment, Device, ModelVersion


def require_parsing(version: ModelVersion, devices: Sequence[Device]) -> None:
    check = check_view(version, {device.id: report for device in devices if (report := device.report())})
    lines = [
        f"{forecast.platform} ({some(forecast.devices)}): {obstacle.cause} {obstacle.remedy}"
        for forecast in check.fleet
        if forecast.parses == NO
        for obstacle in [obstacle for obstacle in forecast.obstacles if obstacle.certain][:3]
    ]
    if lines:
        raise Conflict(
            "\n  ".join([f"{check.model} will not parse on", *lines]) + "\n",
            "Leave those devices out with --select, or add --force to try them anyway.",
        )


def require_same_interface(session: Session, files: Files, version: ModelVersion, devices: Sequence[Device]) -> None:
    """Against what each device was last seen with; or, if it has reported nothing, what it is assigned."""
    versions = list_versions(session, version.name)
    by_digest, by_id = {other.digest: other for other in versions}, {other.id: other for other in versions}
    assignments = session.exec(select(Assignment).where(Assignment.model == version.name))
    assigned = {assignment.device_id: assignment.version_id for assignment in assignments}
    holders: dict[int, list[str]] = defaultdict(list)
    for device in devices:
        status = report.models.get(version.name) if (report := device.report()) else None
        if status and status.engine and status.digest in by_digest:
            holders[by_digest[status.digest].id].append(device.id)
        elif not status and device.id in assigned:
            holders[assigned[device.id]].append(device.id)
    new = version.manifest()
    for version_id, names in holders.items():
        old = by_id[version_id].manifest()
        if found := differences(old, new, files.labels(old), files.labels(new)):
            raise Conflict(
                f"{new.reference} differs from {old.reference}, which serves on {some(names)}: {'; '.join(found[:6])}.",
                "Applications there may break. If they are ready for it, add --allow-interface-change.",
            )
