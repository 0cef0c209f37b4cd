"""Forced rebuilds, a few devices at a time. A device rebuilds when the rebuild number in its assignment rises."""

from collections.abc import Iterable

from sqlalchemy import ColumnElement
from sqlmodel import Session, col, func, select

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.messages import SERVE, TRIAL
from jetfleet_protocol.status import FAILED, SERVING, ModelStatus
from jetfleet_server.devices.storage import select_devices, status_since
from jetfleet_server.models.storage import find_version
from jetfleet_server.schemas.rollout_state import PENDING, QUEUED, RUNNING, SUCCEEDED, SUPERSEDED
from jetfleet_server.schemas.rollouts import RebuildRequest
from jetfleet_server.store.tables.devices import REACHABLE, Device
from jetfleet_server.store.tables.models import ModelVersion
from jetfleet_server.store.tables.rollouts import Assignment, Rebuild, RebuildTarget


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
        members = rebuild_members(session, rebuild, (state == PENDING) | ((state == QUEUED) & REACHABLE))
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
    """Update a target. Return True while it counts against --at-once, which it does not while it only waits."""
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


def rebuild_members(
    session: Session, rebuild: Rebuild, *only: ColumnElement[bool]
) -> list[tuple[RebuildTarget, Device]]:
    query = select(RebuildTarget, Device).join(Device).where(RebuildTarget.rebuild_id == rebuild.id, *only)
    return list(session.exec(query.order_by(col(Device.id))))


def outcome(status: ModelStatus | None, digest: str, rebuild: int = 0) -> str:
    """Decide how a rebuild stands. `status` must come from a report made under the document that asked for it."""
    if status is None:
        return PENDING
    if status.state == SERVING and status.digest == digest and status.rebuild >= rebuild:
        return SUCCEEDED
    return FAILED if status.update and status.update.state == FAILED else PENDING


def overall(states: Iterable[str]) -> str:
    present = set(states)
    if present & {QUEUED, PENDING}:
        return RUNNING
    return next((state for state in (FAILED, SUPERSEDED) if state in present), SUCCEEDED)
