"""A rollout, or the plan for one, as an operator sees it."""

import time
from collections import Counter
from collections.abc import Sequence

from sqlmodel import Session, col, func, select

from jetfleet_protocol.manifest import Manifest
from jetfleet_protocol.status import SMOKE_ONLY, VERIFIED
from jetfleet_server.fleet import preflight
from jetfleet_server.fleet.devices import select_devices, target_view
from jetfleet_server.fleet.registry import find_version, list_versions
from jetfleet_server.fleet.rollouts import first_turn
from jetfleet_server.rules.rollout.commands import available
from jetfleet_server.rules.rollout.explanations import waiting_for
from jetfleet_server.rules.rollout.state import SKIPPED, Turn
from jetfleet_server.schemas import NoteView, PlannedDevice, PlanView, Refusal, RolloutRequest, RolloutView
from jetfleet_server.store.files import Files
from jetfleet_server.store.tables import Device, ModelVersion, Note, Rollout, Target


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
    devices = []
    for target, device in rows:
        view = target_view(device, version.name, target.state, (member := target.member()).failure)
        detail = waiting_for(policy, run, member, view.status, view.online, time.time())
        devices.append(view.model_copy(update={"wave": member.wave + 1, "waiting_for": detail}))
    return RolloutView(
        id=rollout.id,
        model=version.name,
        version=version.version,
        verdict=_verdict(version.manifest()),
        select=rollout.selector,
        policy=policy,
        state=rollout.state,
        reason=run.reason,
        wave=run.wave + 1,
        waves=run.last_wave + 1,
        standing=rollout.standing,
        commands=available(Turn(run, [])),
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
        devices=planned,
        refusals=[Refusal(cause=refusal.cause, remedy=refusal.remedy) for refusal in refusals],
    )


def _bytes_to_send(session: Session, manifest: Manifest, devices: Sequence[Device]) -> Counter[str]:
    """Less the files of the version that serves. A device may have more in its cache."""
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
