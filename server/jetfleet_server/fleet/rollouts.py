"""Assigning a version to devices, and following what comes of it."""

from collections import Counter

from sqlmodel import Session, col, select

from jetfleet_protocol.status import FAILED
from jetfleet_server.errors import NotFound
from jetfleet_server.fleet.devices import select_devices, status_since, target_view
from jetfleet_server.fleet.preflight import require_parsing, require_same_interface
from jetfleet_server.fleet.registry import find_version
from jetfleet_server.rules.outcomes import PENDING, RUNNING, SUPERSEDED, outcome, overall
from jetfleet_server.schemas import RolloutRequest, RolloutView
from jetfleet_server.store.files import Files
from jetfleet_server.store.tables import Assignment, Device, ModelVersion, Rollout, Target, now


def start_rollout(session: Session, files: Files, request: RolloutRequest) -> Rollout:
    version = find_version(session, request.model)
    devices = select_devices(session, request.select)
    if not request.force:
        require_parsing(version, devices)
    if not request.allow_interface_change:
        require_same_interface(session, files, version, devices)
    rollout = Rollout(version_id=version.id, selector=",".join(request.select), state=RUNNING)
    session.add(rollout)
    session.flush()
    for device in devices:
        _assign(session, device, version, rollout)
        session.add(Target(rollout_id=rollout.id, device_id=device.id, state=PENDING, generation=device.generation))
    return rollout


def _assign(session: Session, device: Device, version: ModelVersion, rollout: Rollout) -> None:
    assignment = session.get(Assignment, (device.id, version.name))
    if assignment is None:
        session.add(Assignment(device_id=device.id, model=version.name, version_id=version.id, rollout_id=rollout.id))
    else:
        earlier = session.get_one(Target, (assignment.rollout_id, device.id))
        if earlier.state == PENDING:
            earlier.state = SUPERSEDED
        assignment.rollout_id = rollout.id
        if assignment.version_id != version.id:
            assignment.replaced_version_id, assignment.version_id = assignment.version_id, version.id
            assignment.rebuild = 0
    device.generation += 1


def advance_rollouts(session: Session) -> None:
    for rollout in session.exec(select(Rollout).where(Rollout.state == RUNNING)).all():
        version, members = session.get_one(ModelVersion, rollout.version_id), _members(session, rollout)
        for target, device in members:
            if target.state == PENDING:
                status = status_since(session, device, version.name, target.generation)
                target.state = outcome(status, version.digest)
                if target.state == FAILED and status and status.update and status.update.failure:
                    target.failure = status.update.failure.model_dump()
        rollout.state = overall(target.state for target, _ in members)
        if rollout.state != RUNNING:
            rollout.finished_at = now()


def get_rollout(session: Session, rollout_id: int) -> Rollout:
    if rollout := session.get(Rollout, rollout_id):
        return rollout
    raise NotFound(f"There is no rollout {rollout_id}.", "`jetfleet rollout list` shows them.")


def rollout_view(session: Session, rollout: Rollout, with_devices: bool = True) -> RolloutView:
    version, members = session.get_one(ModelVersion, rollout.version_id), _members(session, rollout)
    return RolloutView(
        id=rollout.id,
        model=version.name,
        version=version.version,
        select=rollout.selector,
        state=rollout.state,
        created_at=rollout.created_at,
        finished_at=rollout.finished_at,
        counts=Counter(target.state for target, _ in members),
        devices=[target_view(target, device, version.name) for target, device in members if with_devices],
    )


def _members(session: Session, rollout: Rollout) -> list[tuple[Target, Device]]:
    query = select(Target, Device).join(Device).where(Target.rollout_id == rollout.id).order_by(col(Device.id))
    return list(session.exec(query))
