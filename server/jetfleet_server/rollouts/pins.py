"""Pin a device, so that rollouts leave it alone."""

import time

from sqlmodel import Session, select

from jetfleet_protocol.errors import JetfleetError
from jetfleet_server.models.storage import find_version
from jetfleet_server.rollouts import preflight
from jetfleet_server.rollouts.assignments import EVERY_MODEL, Assignments
from jetfleet_server.rollouts.rules import commands, waves
from jetfleet_server.rollouts.runner import begin
from jetfleet_server.rollouts.storage import StoredRollout, get_rollout
from jetfleet_server.schemas.rollout_policy import Policy, Quality
from jetfleet_server.schemas.rollouts import PinRequest, RolloutRequest
from jetfleet_server.store.files import Files
from jetfleet_server.store.tables.devices import Device
from jetfleet_server.store.tables.rollouts import Pin


def pin(session: Session, files: Files, device: Device, request: PinRequest, who: str) -> int | None:
    """Keep rollouts off a device, or off one of its models. With a version, returns the rollout that puts it there."""
    name, colon, _ = request.model.strip().partition(":")
    version, rollout = find_version(session, request.model) if name else None, None
    if version and colon:
        quality = Quality(**request.model_dump(include={"max_accuracy_drop"}, exclude_none=True))
        policy = Policy(max_error_rate=request.max_error_rate, max_slowdown=request.max_slowdown, quality=quality)
        allowed = request.model_dump(include={"allow_weak_check", "allow_interface_change"})
        as_rollout = RolloutRequest(model=request.model, policy=policy, supersede=True, **allowed)
        if refusals := preflight.version_refusals(session, files, as_rollout, version, [device]):
            raise refusals[0]
        seen = Assignments(session, name).seen(device)._replace(pinned=False)
        turn = waves.first_turn(policy, {device.id: seen}, set(), time.time())
        rollout = begin(session, [version], f"id={device.id}", policy, turn, who, is_pin=True).id
    row = session.get(Pin, (device.id, name)) or Pin(device_id=device.id, model=name)
    row.rollout_id = rollout or row.rollout_id
    session.add(row)
    return rollout


def unpin(session: Session, device: Device, model: str) -> None:
    pins = session.exec(select(Pin).where(Pin.device_id == device.id)).all()
    if not (chosen := [row for row in pins if model in (EVERY_MODEL, row.model)]):
        whole = any(row.model == EVERY_MODEL for row in pins)
        raise JetfleetError(
            f"{device.id} is pinned as a whole." if whole else f"{device.id} has no such pin.",
            "Unpin it without naming a model." if whole else "`jetfleet device show` lists its pins.",
        )
    for row in chosen:
        session.delete(row)
        if row.rollout_id:
            stored = StoredRollout(session, get_rollout(session, row.rollout_id))
            stored.save(commands.give_up(stored.turn, {device.id}, time.time()))
    device.unsettled = True
