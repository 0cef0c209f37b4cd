"""Reasons not to start a rollout, found before any device is touched."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set

from sqlmodel import Session, col, select

from jetfleet_protocol.capabilities import TOGETHER, described, needs_of
from jetfleet_protocol.wording import some
from jetfleet_server.core.errors import Conflict
from jetfleet_server.intake.forecast import NO
from jetfleet_server.modelfiles.tolerances import weakness
from jetfleet_server.models.storage import list_versions
from jetfleet_server.models.views import check_view
from jetfleet_server.results.thresholds import lost_classes
from jetfleet_server.rollouts.accuracy import accuracy_drops
from jetfleet_server.rollouts.rules.interfaces import differences
from jetfleet_server.rollouts.sites import zone_refusals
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
    versions: Sequence[ModelVersion],
    devices: Sequence[Device],
    turn: Turn,
) -> list[Conflict]:
    taken = {member.device for member in turn.members if member.open}
    devices, found = [device for device in devices if device.id in taken], []
    if turn.members and not devices:
        found.append(Conflict("Every selected device is pinned.", "`jetfleet device unpin` releases one."))
    if request.policy.stage and not turn.members:
        found.append(Conflict("With no device, there is nothing to stage.", "Leave --stage out."))
    found += zone_refusals(request.policy, devices)
    for version in versions:
        found += version_refusals(session, files, request, version, devices)
    if request.policy.quality.shadow_s:
        first = {member.device for member in turn.members if member.wave == 0}
        replaces = any(replaced_versions(session, version, devices) for version in versions)
        found += unable_to_shadow(versions[0], [device for device in devices if device.id in first], replaces)
    return found


def version_refusals(
    session: Session, files: Files, request: RolloutRequest, version: ModelVersion, devices: Sequence[Device]
) -> list[Conflict]:
    taken, found = {device.id for device in devices}, []
    if not version.has_files:
        return [lacks_files(version)]
    if request.require_verified and not version.manifest().proof.real:
        found.append(
            Conflict(f"{version.name}:{version.version} can only be smoke_only.", "Push it with real --samples.")
        )
    if not request.allow_weak_check:
        found += weak_check(version)
    found += outdated_agents(version, devices, {TOGETHER} if request.together else set())
    if not request.supersede:
        found += [
            Conflict(
                f"Rollout {other.number} of {version.name} is {other.state.replace('_', ' ')} "
                "on some of these devices.",
                "Let it finish, cancel it or roll it back; or add --supersede to take them from it.",
            )
            for other in overlapping(session, version.name, taken)
        ]
    if not request.force:
        found += unparsable(version, devices)
    replaced, quality = replaced_versions(session, version, devices), request.policy.quality
    found += accuracy_drops(session, version, replaced, quality.max_accuracy_drop)
    if not request.allow_interface_change:
        found += lost_classes(session, files, version, devices)
        found += interface_changes(session, files, version, replaced)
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


def outdated_agents(
    version: ModelVersion, devices: Sequence[Device], more: Set[str] = frozenset()
) -> Iterator[Conflict]:
    """Refuse devices whose agent would ignore one of the version's settings, and so answer wrongly."""
    needs = needs_of(version.manifest()) | more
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


def unable_to_shadow(version: ModelVersion, first_wave: Sequence[Device], replaces_any: bool) -> Iterator[Conflict]:
    if not replaces_any:
        yield Conflict(f"No selected device serves a version of {version.name} to compare with.", "Leave --shadow out.")
    if old := [device.id for device in first_wave if device.lacks({"shadow"})]:
        yield Conflict(
            f"The agent on {some(old)} is too old for --shadow.",
            "Upgrade it, or leave those devices out with --select.",
        )


def replaced_versions(session: Session, version: ModelVersion, devices: Sequence[Device]) -> dict[int, list[str]]:
    """Group the devices by the version that each last reported, or by its assignment if it has reported nothing."""
    by_digest = {other.digest: other for other in list_versions(session, version.name)}
    assignments = session.exec(select(Assignment).where(Assignment.model == version.name))
    assigned = {assignment.device_id: assignment.version_id for assignment in assignments}
    holders: dict[int, list[str]] = defaultdict(list)
    for device in devices:
        status = report.models.get(version.name) if (report := device.report()) else None
        if status and status.engine and status.digest in by_digest:
            holders[by_digest[status.digest].id].append(device.id)
        elif not status and device.id in assigned:
            holders[assigned[device.id]].append(device.id)
    return holders


def interface_changes(
    session: Session, files: Files, version: ModelVersion, replaced: Mapping[int, Sequence[str]]
) -> Iterator[Conflict]:
    new, by_id = version.manifest(), {other.id: other for other in list_versions(session, version.name)}
    for version_id, names in replaced.items():
        old = by_id[version_id].manifest()
        labels = (
            (files.labels(old), files.labels(new)) if by_id[version_id].has_files and version.has_files else ([], [])
        )
        if found := differences(old, new, *labels):
            yield Conflict(
                f"{new.reference} differs from {old.reference}, which serves on {some(names)}: {'; '.join(found[:6])}.",
                "Applications there may break. If they are ready for it, add --allow-interface-change.",
            )
