"""Reasons not to start a rollout, found before any device is touched."""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set

from sqlmodel import Session, col, select

from jetfleet_protocol.capabilities import described, needs_of
from jetfleet_server.core.errors import Conflict
from jetfleet_server.core.wording import some
from jetfleet_server.intake.forecast import NO
from jetfleet_server.modelfiles.tolerances import weakness
from jetfleet_server.models.storage import list_versions
from jetfleet_server.models.views import check_view
from jetfleet_server.rollouts.rules.interfaces import differences
from jetfleet_server.schemas.rollout_state import UNDER_WAY, Turn
from jetfleet_server.schemas.rollouts import RolloutRequest
from jetfleet_server.store.files import Files
from jetfleet_server.store.tables.devices import Device
from jetfleet_server.store.tables.models import ModelVersion
from jetfleet_server.store.tables.rollouts import Assignment, Rollout, Target


def refusals(
    session: Session,
    files: Files,
    request: RolloutRequest,
    version: ModelVersion,
    devices: Sequence[Device],
    turn: Turn,
) -> list[Conflict]:
    taken = {member.device for member in turn.members if member.open}
    devices, found = [device for device in devices if device.id in taken], []
    if not devices:
        found.append(Conflict("Every selected device is pinned.", "`jetfleet device unpin` releases one."))
    if not version.has_files:
        return [*found, lacks_files(version)]
    if request.require_verified and not version.manifest().proof.real:
        found.append(
            Conflict(f"{version.name}:{version.version} can only be smoke_only.", "Push it with real --samples.")
        )
    if not request.allow_weak_check:
        found += weak_check(version)
    found += outdated_agents(version, devices)
    if not request.supersede:
        found += [
            Conflict(
                f"Rollout {other.id} of {version.name} is {other.state.replace('_', ' ')} on some of these devices.",
                "Let it finish, cancel it or roll it back; or add --supersede to take them from it.",
            )
            for other in overlapping(session, version.name, taken)
        ]
    if not request.force:
        found += unparsable(version, devices)
    if not request.allow_interface_change:
        found += interface_changes(session, files, version, devices)
    return found


def overlapping(session: Session, model: str, devices: Set[str]) -> list[Rollout]:
    query = (
        select(Rollout, Target.device_id)
        .join(ModelVersion, col(ModelVersion.id) == Rollout.version_id)
        .join(Target, col(Target.rollout_id) == Rollout.id)
        .where(
            ModelVersion.name == model,
            col(Rollout.state).in_(UNDER_WAY),
            col(Target.state).not_in(["superseded", "skipped"]),
        )
    )
    return list({rollout.id: rollout for rollout, device in session.exec(query) if device in devices}.values())


def lacks_files(version: ModelVersion) -> Conflict:
    return Conflict(f"The server lacks the files of {version.name}:{version.version}.", "Push it again as before.")


def weak_check(version: ModelVersion) -> Iterator[Conflict]:
    if found := weakness(version.manifest()):
        yield Conflict(found.cause, f"{found.remedy} To go on knowingly, add --allow-weak-check.")


def outdated_agents(version: ModelVersion, devices: Sequence[Device]) -> Iterator[Conflict]:
    """Refuse devices whose agent would ignore one of the version's settings, and so answer wrongly."""
    needs = needs_of(version.manifest())
    if old := {device.id: lacking for device in devices if (lacking := device.lacks(needs))}:
        yield Conflict(
            f"The agent on {some(list(old))} is too old for {version.name}:{version.version}, "
            f"which uses {described(set().union(*old.values()))}.",
            "Upgrade it first, or leave those devices out with --select.",
        )


def unparsable(version: ModelVersion, devices: Sequence[Device]) -> Iterator[Conflict]:
    check = check_view(version, {device.id: report for device in devices if (report := device.report())})
    lines = [
        f"{forecast.platform} ({some(forecast.devices)}): {obstacle.cause} {obstacle.remedy}"
        for forecast in check.fleet
        if forecast.parses == NO
        for obstacle in [obstacle for obstacle in forecast.obstacles if obstacle.certain][:3]
    ]
    if lines:
        yield Conflict(
            "\n  ".join([f"{check.model} will not parse on", *lines]) + "\n",
            "Leave those devices out with --select, or add --force to try them anyway.",
        )


def interface_changes(
    session: Session, files: Files, version: ModelVersion, devices: Sequence[Device]
) -> Iterator[Conflict]:
    """Compare the version with the one that each device last reported, or with its assignment if it has reported
    nothing.
    """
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
        labels = (
            (files.labels(old), files.labels(new)) if by_id[version_id].has_files and version.has_files else ([], [])
        )
        if found := differences(old, new, *labels):
            yield Conflict(
                f"{new.reference} differs from {old.reference}, which serves on {some(names)}: {'; '.join(found[:6])}.",
                "Applications there may break. If they are ready for it, add --allow-interface-change.",
            )
