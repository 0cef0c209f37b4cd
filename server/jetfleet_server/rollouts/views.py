"""Rollouts and their plans as operators see them."""

import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sqlmodel import Session, col, func, select

from jetfleet_protocol.manifest import Manifest
from jetfleet_protocol.messages import SHADOW
from jetfleet_protocol.status import SMOKE_ONLY, VERIFIED, ModelStatus
from jetfleet_server.devices.storage import (
    all_devices,
    select_devices,
)
from jetfleet_server.models.descriptions import accuracy_text
from jetfleet_server.models.scores import accuracy_view
from jetfleet_server.models.storage import find_version, list_versions
from jetfleet_server.rollouts import preflight
from jetfleet_server.rollouts.assignments import Assignments, Needs, parts_of
from jetfleet_server.rollouts.descriptions import gate_figures, gate_readings, quality_figures, waiting_for
from jetfleet_server.rollouts.operation_views import operation_targets, subject_of, target_view
from jetfleet_server.rollouts.rules.commands import available
from jetfleet_server.rollouts.rules.shortfalls import Situation, left_out, shortfall, still_there
from jetfleet_server.rollouts.runner import first_turn, repeated, requested_versions
from jetfleet_server.rollouts.sites import planned_windows
from jetfleet_server.rollouts.storage import get_rollout
from jetfleet_server.schemas.rollout_state import BACK, QUEUED, SKIPPED
from jetfleet_server.schemas.rollouts import (
    Holder,
    NoteView,
    PlannedDevice,
    PlanView,
    Refusal,
    RolloutRequest,
    RolloutView,
    TargetView,
)
from jetfleet_server.store.changes import Ids, among
from jetfleet_server.store.database import Database
from jetfleet_server.store.files import Files
from jetfleet_server.store.summaries import Entry
from jetfleet_server.store.tables.devices import Device
from jetfleet_server.store.tables.models import ModelVersion
from jetfleet_server.store.tables.rollouts import LEADS, Assignment, Note, Rollout, Target

UPGRADE_FIRST = "its agent must be upgraded first"


def latest_rollouts(session: Session, limit: int | None = None) -> list[RolloutView]:
    """List rollouts without their devices and timelines, the newest first."""
    rows = session.exec(select(Rollout).where(LEADS).order_by(col(Rollout.id).desc()).limit(limit)).all()
    return [rollout_view(session, rollout, in_full=False) for rollout in rows]


class RolloutPage(NamedTuple):
    rollout: RolloutView  # with only the devices that are shown
    waves: list[tuple[int, Counter[str]]]
    readings: dict[str, str]
    more: int


def rollout_page(database: Database, rollout_id: int, state: str, limit: int) -> RolloutPage:
    """Return a rollout's totals and its first devices in one state, or in any. Failures come first."""
    with database.read() as session:
        rollout = get_rollout(session, rollout_id)
        rollout_id, version = rollout.id, rollout.version_id and session.get_one(ModelVersion, rollout.version_id)

    def load(session: Session, ids: Ids) -> Iterator[Entry]:
        query = select(Target, Device).join(Device).where(Target.rollout_id == rollout_id, among(Target.device_id, ids))
        for target, device in session.exec(query.execution_options(yield_per=200)):
            member, report = target.member(), device.report() if device.online else None
            rank = (not member.failure, not member.open or member.state == QUEUED, not device.online, member.wave)
            figures = {}
            if version:
                status = report.models.get(version.name) if report else None
                shadow = member.shadow or (status.shadow if status and member.phase == SHADOW else None)
                figures = gate_figures(status, version.digest) | quality_figures(status, version.digest, shadow)
            yield Entry(device.id, rank, figures | {("wave", member.wave + 1, member.state): 1}, member.state)

    with database.summary(("rollout", rollout_id), load) as summary:
        wanted = (place[-1] for place in summary.order if state in ("", summary.entries[place[-1]].value))
        totals, waves = summary.totals.copy(), defaultdict[int, Counter[str]](Counter)
        for key in (key for key in totals if key[0] == "wave"):
            waves[key[1]][key[2]] = totals[key]
        counts = sum(waves.values(), Counter[str]())
        found = counts[state] if state else counts.total()
        shown = list(itertools.islice(wanted, min(limit, found)))
    with database.read() as session:
        view = rollout_view(session, get_rollout(session, rollout_id), only=set(shown), counts=counts)
    view.devices.sort(key=lambda target: shown.index(target.device))
    return RolloutPage(view, sorted(waves.items()), gate_readings(counts, totals), found - len(shown))


def holders(session: Session, model: str, selectors: Sequence[str]) -> list[Holder]:
    """List the selected devices that are not seen without a model, as after an undeploy."""
    assignments, found = Assignments(session, find_version(session, model).name), []
    for device in select_devices(session, selectors) if selectors else all_devices(session):
        if why := still_there(situation := _situation(assignments, device, assignments.status(device))):
            found.append(Holder(device=device.id, why=why, expected_to_go=situation.online and not situation.owner))
    return found


def _situation(assignments: Assignments, device: Device, status: ModelStatus | None, rollout: int = 0) -> Situation:
    row, pin = assignments.rows.get(device.id), assignments.pins.get(device.id)
    pinned = pin is not None and pin.rollout_id != rollout
    return Situation(device.reachable, device.holds(device.generation), status, pinned, row.rollout_id if row else None)


def rollout_view(
    session: Session, rollout: Rollout, in_full: bool = True, only: Ids = None, counts: Mapping[str, int] | None = None
) -> RolloutView:
    run, policy = rollout.run(), rollout.policy()
    of_it = col(Target.rollout_id) == rollout.id
    by_state = select(Target.state, func.count()).where(of_it).group_by(col(Target.state))
    counts = dict(session.exec(by_state).all()) if counts is None else counts
    members = select(Target, Device).join(Device).where(of_it, among(Target.device_id, only))
    rows = session.exec(members.order_by(col(Device.id))).all() if in_full else []

    notes = (
        session.exec(select(Note).where(Note.rollout_id == rollout.id).order_by(col(Note.id))).all() if in_full else []
    )
    subject: dict[str, Any]
    if operation := rollout.operation():
        devices = operation_targets(rollout, operation, rows)
        subject = {"kind": operation.kind, "subject": subject_of(rollout, operation)}
        subject |= {"model": "", "version": 0, "verdict": ""}
    else:
        versions = [session.get_one(ModelVersion, part.version_id) for part in parts_of(session, rollout)]
        devices = _model_targets(session, rollout, versions, rows, only) if rows else []
        subject = {"model": versions[0].name, "version": versions[0].version, "verdict": _verdict(versions)}
        subject["together"] = [f"{each.name}:{each.version}" for each in versions[1:]]
        subject["accuracy"] = _accuracy(session, versions) if in_full else ""
    return RolloutView(
        id=rollout.id,
        **subject,
        select=rollout.selector,
        policy=policy,
        canary_soak_s=policy.canary_soak_s,
        quality=policy.quality,
        state=rollout.state,
        reason=run.reason,
        note=rollout.note,
        waves_by=policy.waves_by,
        wave_names=run.wave_names,
        wave=run.wave + 1,
        waves=run.last_wave + 1,
        standing=rollout.standing,
        commands=list(available(run)),
        created_at=rollout.created_at,
        finished_at=rollout.finished_at,
        counts=dict(counts),
        devices=devices,
        timeline=[NoteView(time=note.at, who=note.who, text=note.text) for note in notes],
    )


def _model_targets(
    session: Session,
    rollout: Rollout,
    versions: Sequence[ModelVersion],
    rows: Sequence[tuple[Target, Device]],
    only: Ids,
) -> list[TargetView]:
    version, run, policy, views = versions[0], rollout.run(), rollout.policy(), []
    assignments = Assignments(session, version.name, among(Assignment.device_id, only))
    needs = Needs(rollout, *versions)
    for target, device in rows:
        view = target_view(device, version.name, target.state, (member := target.member()).failure)
        detail = waiting_for(policy, run, member, view.status, view.online, time.time())
        if member.open and member.phase != BACK and needs.unmet_by(device):
            detail = UPGRADE_FIRST
        live = view.status.shadow if view.status and member.phase == SHADOW else None
        more = {"wave": member.wave + 1, "waiting_for": detail, "shadow": member.shadow or live}
        if not device.revoked_at:
            situation = _situation(assignments, device, view.status, rollout.id)
            more["shortfall"] = shortfall(rollout.id, version.digest, run.state, member, situation)
            more["left_out"] = left_out(rollout.id, situation)
        views.append(view.model_copy(update=more))
    return views


def plan_view(session: Session, files: Files, request: RolloutRequest) -> PlanView:
    versions, devices = (
        requested_versions(session, request),
        select_devices(session, request.select, request.allow_empty),
    )
    policy, manifests = request.policy.for_fleet(len(devices)), [version.manifest() for version in versions]
    turn = first_turn(session, versions, devices, policy)
    members = {member.device: member for member in turn.members}
    sizes = sum((_bytes_to_send(session, manifest, devices) for manifest in manifests), Counter[str]())
    planned = [
        PlannedDevice(
            device=device.id,
            wave=None if members[device.id].state == SKIPPED else members[device.id].wave + 1,
            online=device.online,
            platform=str(report.platform) if (report := device.report()) and report.platform else None,
            bytes=0 if members[device.id].state == SKIPPED else sizes[device.id],
        )
        for device in devices
    ]
    same = repeated(session, request, versions, devices)
    refusals = [] if same else preflight.refusals(session, files, request, versions, devices, turn)
    return PlanView(
        model=manifests[0].reference,
        together=[manifest.reference for manifest in manifests[1:]],
        verdict=_verdict(versions),
        policy=policy,
        canary_soak_s=policy.canary_soak_s,
        quality=policy.quality,
        accuracy=_accuracy(session, versions),
        joins=same.id if same else None,
        devices=planned,
        wave_names=turn.run.wave_names,
        windows=planned_windows(policy, [device for device in devices if members[device.id].state != SKIPPED]),
        refusals=[Refusal(cause=refusal.cause, remedy=refusal.remedy) for refusal in refusals],
    )


def _bytes_to_send(session: Session, manifest: Manifest, devices: Sequence[Device]) -> Counter[str]:
    """Estimate each device's download, less the files of the version that serves. It may have more in its cache."""
    manifests = {version.digest: version.manifest() for version in list_versions(session, manifest.name)}
    sizes: Counter[str] = Counter()
    for device in devices:
        report = device.report()
        release = report.platform.tensorrt if report and report.platform else None
        status = report.models.get(manifest.name) if report else None
        held = manifests.get(status.digest) if status and status.engine else None
        needed, had = (
            {file.sha256: file.size for file in (*m.graphs_for(release)[0].files, *m.companions)} if m else {}
            for m in (manifest, held)
        )
        sizes[device.id] = sum(size for sha256, size in needed.items() if sha256 not in had)
    return sizes


def _verdict(versions: Sequence[ModelVersion]) -> str:
    return VERIFIED if all(version.manifest().proof.real for version in versions) else SMOKE_ONLY


def _accuracy(session: Session, versions: Sequence[ModelVersion]) -> str:
    texts = {version.name: text for version in versions if (text := accuracy_text(accuracy_view(session, version)))}
    return " ".join(f"{name}: {text}" if len(versions) > 1 else text for name, text in texts.items())
