"""Rollouts, their plans and rebuilds as operators see them."""

import time
from collections import Counter
from collections.abc import Sequence

from sqlmodel import Session, col, func, select

from jetfleet_protocol.capabilities import needs_of
from jetfleet_protocol.manifest import Manifest
from jetfleet_protocol.status import SMOKE_ONLY, VERIFIED, Failure
from jetfleet_server.core.errors import NotFound
from jetfleet_server.devices.storage import (
    select_devices,
)
from jetfleet_server.models.storage import find_version, list_versions
from jetfleet_server.rollouts import preflight
from jetfleet_server.rollouts.descriptions import waiting_for
from jetfleet_server.rollouts.rebuilds import overall, rebuild_members
from jetfleet_server.rollouts.rules.commands import available
from jetfleet_server.rollouts.runner import first_turn
from jetfleet_server.schemas.rollout_state import BACK, PENDING, QUEUED, SKIPPED
from jetfleet_server.schemas.rollouts import (
    NoteView,
    PlannedDevice,
    PlanView,
    ProgressView,
    Refusal,
    RolloutRequest,
    RolloutView,
    TargetView,
)
from jetfleet_server.store.files import Files
from jetfleet_server.store.tables.devices import Device
from jetfleet_server.store.tables.models import ModelVersion
from jetfleet_server.store.tables.rollouts import Note, Rebuild, RebuildTarget, Rollout, Target

UPGRADE_FIRST = "its agent must be upgraded first"


def latest_rollouts(session: Session, limit: int | None = None) -> list[RolloutView]:
    """List rollouts without their devices and timelines, the newest first."""
    rows = session.exec(select(Rollout).order_by(col(Rollout.id).desc()).limit(limit)).all()
    return [rollout_view(session, rollout, in_full=False) for rollout in rows]


def rollout_view(session: Session, rollout: Rollout, in_full: bool = True) -> RolloutView:
    version, run, policy = session.get_one(ModelVersion, rollout.version_id), rollout.run(), rollout.policy()
    of_it = col(Target.rollout_id) == rollout.id
    counts = session.exec(select(Target.state, func.count()).where(of_it).group_by(col(Target.state))).all()
    rows = (
        session.exec(select(Target, Device).join(Device).where(of_it).order_by(col(Device.id))).all() if in_full else []
    )
    notes = (
        session.exec(select(Note).where(Note.rollout_id == rollout.id).order_by(col(Note.id))).all() if in_full else []
    )
    devices, manifest = [], version.manifest()
    needs = needs_of(manifest)
    for target, device in rows:
        view = target_view(device, version.name, target.state, (member := target.member()).failure)
        detail = waiting_for(policy, run, member, view.status, view.online, time.time())
        if member.open and member.phase != BACK and device.lacks(needs):
            detail = UPGRADE_FIRST
        devices.append(view.model_copy(update={"wave": member.wave + 1, "waiting_for": detail}))
    return RolloutView(
        id=rollout.id,
        model=version.name,
        version=version.version,
        verdict=_verdict(manifest),
        select=rollout.selector,
        policy=policy,
        canary_soak_s=policy.canary_soak_s,
        state=rollout.state,
        reason=run.reason,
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


def plan_view(session: Session, files: Files, request: RolloutRequest) -> PlanView:
    version, devices = find_version(session, request.model), select_devices(session, request.select)
    policy = request.policy.for_fleet(len(devices))
    turn, manifest = first_turn(session, version, devices, policy), version.manifest()
    members, sizes = {member.device: member for member in turn.members}, _bytes_to_send(session, manifest, devices)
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
    refusals = preflight.refusals(session, files, request, version, devices, turn)
    return PlanView(
        model=manifest.reference,
        verdict=_verdict(manifest),
        policy=policy,
        canary_soak_s=policy.canary_soak_s,
        devices=planned,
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


def _verdict(manifest: Manifest) -> str:
    return VERIFIED if manifest.proof.real else SMOKE_ONLY


def target_view(device: Device, model: str, state: str, failure: Failure | None) -> TargetView:
    report = device.report()
    return TargetView(
        device=device.id,
        model=model,
        state=state,
        online=device.online,
        platform=str(report.platform) if report and report.platform else None,
        status=report.models.get(model) if report else None,
        failure=failure,
    )


def rebuild_view(session: Session, rebuild_id: int) -> ProgressView:
    rebuild = session.get(Rebuild, rebuild_id)
    if rebuild is None:
        raise NotFound(f"There is no rebuild {rebuild_id}.", "Start one with `jetfleet rebuild`.")
    members = rebuild_members(session, rebuild)
    counts = Counter(target.state for target, _ in members)
    devices = [_target_view(target, device) for target, device in members]
    return ProgressView(
        id=rebuild.id, state=overall(counts), created_at=rebuild.created_at, counts=counts, devices=devices
    )


def _target_view(target: RebuildTarget, device: Device) -> TargetView:
    view = target_view(device, target.model, target.state, Failure(**target.failure) if target.failure else None)
    if target.state not in (QUEUED, PENDING):
        return view
    update = view.status.update if view.status else None
    doing = (update.detail if update.state in ("blocked", "staged") else update.state) if update else None
    return view.model_copy(update={"waiting_for": (doing or target.state) if device.online else "offline"})
