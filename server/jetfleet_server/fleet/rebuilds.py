"""Forced rebuilds, a few devices at a time. A rebuild is a number in a device's document."""

from collections import Counter

from sqlalchemy import ColumnElement
from sqlmodel import Session, col, func, select

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.messages import SERVE, TRIAL
from jetfleet_protocol.status import FAILED, Failure
from jetfleet_server.errors import NotFound
from jetfleet_server.fleet.devices import select_devices, status_since, target_view
from jetfleet_server.fleet.registry import find_version
from jetfleet_server.rules.outcomes import PENDING, QUEUED, SUPERSEDED, outcome, overall
from jetfleet_server.schemas import Campaign, RebuildRequest, TargetView
from jetfleet_server.store.tables import REACHABLE, Assignment, Device, ModelVersion, Rebuild, RebuildTarget


def start_rebuild(session: Session, request: RebuildRequest) -> Rebuild:
    query = select(Assignment).where(col(Assignment.phase).in_([TRIAL, SERVE]))
    if request.model:
        query = query.where(Assignment.model == find_version(session, request.model).name)
    devices = {device.id for device in select_devices(session, request.select)}
    assignments = [assignment for assignment in session.exec(query) if assignment.device_id in devices]
    if not assignments:
        raise JetfleetError(
            f"None of the selected devices is assigned {request.model or 'a model'}.", "Start a rollout instead."
        )
    latest = session.exec(select(func.max(Rebuild.id))).one() or 0  # no sequence knows of one adopted from devices
    rebuild = Rebuild(id=latest + 1, at_once=request.at_once)
    session.add(rebuild)
    session.flush()
    for assignment in assignments:
        session.add(
            RebuildTarget(rebuild_id=rebuild.id, device_id=assignment.device_id, model=assignment.model, state=QUEUED)
        )
    return rebuild


def advance_rebuilds(session: Session) -> None:
    state = col(RebuildTarget.state)
    unfinished = select(RebuildTarget.rebuild_id).where(state.in_([QUEUED, PENDING]))
    for rebuild in session.exec(select(Rebuild).where(col(Rebuild.id).in_(unfinished))).all():
        members = _members(session, rebuild, (state == PENDING) | ((state == QUEUED) & REACHABLE))
        busy = {device.id for target, device in members if target.state == PENDING and _follow(session, target, device)}
        for target, device in members:
            if target.state == QUEUED and (device.id in busy or len(busy) < rebuild.at_once):
                busy.add(device.id)
                _begin(session, target, device)


def _begin(session: Session, target: RebuildTarget, device: Device) -> None:
    if assignment := session.get(Assignment, (device.id, target.model)):
        assignment.rebuild = max(assignment.rebuild, target.rebuild_id)
        device.generation += 1
    target.state, target.generation = PENDING, device.generation


def _follow(session: Session, target: RebuildTarget, device: Device) -> bool:
    """Bring a target up to date. True while it holds one of the places; one that only waits gives its place up."""
    assignment = session.get(Assignment, (device.id, target.model))
    if assignment is None or assignment.rebuild < target.rebuild_id:
        target.state = SUPERSEDED
        return False
    status = status_since(device, target.model, target.generation)
    target.state = outcome(status, session.get_one(ModelVersion, assignment.version_id).digest, target.rebuild_id)
    update = status.update if status else None
    if target.state == FAILED and update and update.failure:
        target.failure = update.failure.model_dump()
    waits = update is not None and update.state in ("blocked", "staged", "retrying")
    return target.state == PENDING and device.reachable and not waits


def rebuild_view(session: Session, rebuild_id: int) -> Campaign:
    rebuild = session.get(Rebuild, rebuild_id)
    if rebuild is None:
        raise NotFound(f"There is no rebuild {rebuild_id}.", "Start one with `jetfleet rebuild`.")
    members = _members(session, rebuild)
    counts = Counter(target.state for target, _ in members)
    devices = [_target_view(target, device) for target, device in members]
    return Campaign(id=rebuild.id, state=overall(counts), created_at=rebuild.created_at, counts=counts, devices=devices)


def _target_view(target: RebuildTarget, device: Device) -> TargetView:
    view = target_view(device, target.model, target.state, Failure(**target.failure) if target.failure else None)
    if target.state not in (QUEUED, PENDING):
        return view
    update = view.status.update if view.status else None
    doing = (update.detail if update.state in ("blocked", "staged") else update.state) if update else None
    return view.model_copy(update={"waiting_for": (doing or target.state) if device.online else "offline"})


def _members(session: Session, rebuild: Rebuild, *only: ColumnElement[bool]) -> list[tuple[RebuildTarget, Device]]:
    query = select(RebuildTarget, Device).join(Device).where(RebuildTarget.rebuild_id == rebuild.id, *only)
    return list(session.exec(query.order_by(col(Device.id))))
