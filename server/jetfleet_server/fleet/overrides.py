"""Overriding what rollouts would give a device: pinning, and undeploying."""

import time
from collections.abc import Sequence

from sqlmodel import Session, func, select

from jetfleet_protocol.errors import JetfleetError
from jetfleet_server.errors import Conflict
from jetfleet_server.fleet import preflight, rollouts
from jetfleet_server.fleet.assignments import EVERY_MODEL, Assignments
from jetfleet_server.fleet.devices import all_devices, select_devices
from jetfleet_server.fleet.ledger import Ledger
from jetfleet_server.fleet.registry import find_version
from jetfleet_server.fleet.settling import standing_rollouts
from jetfleet_server.rules.rollout import commands, waves
from jetfleet_server.rules.rollout.policy import Policy
from jetfleet_server.rules.selection import joined
from jetfleet_server.schemas import PinRequest, UndeployView
from jetfleet_server.store.files import Files
from jetfleet_server.store.tables import Device, Pin, Removal, Rollout


def pin(session: Session, files: Files, device: Device, request: PinRequest, who: str) -> int | None:
    """Keep rollouts off a device, or off one of its models. With a version, returns the rollout that puts it there."""
    name, colon, _ = request.model.partition(":")
    version, rollout = find_version(session, request.model) if name else None, None
    if version and colon:
        if not version.has_files:
            raise preflight.lacks_files(version)
        refusals = [*preflight.unparsable(version, [device]), *preflight.outdated_agents(version, [device])]
        if not request.allow_weak_check:
            refusals += preflight.weak_check(version)
        if not request.allow_interface_change:
            refusals += preflight.interface_changes(session, files, version, [device])
        if refusals:
            raise refusals[0]
        seen = Assignments(session, name).seen(device)._replace(pinned=False)
        policy = Policy(max_error_rate=request.max_error_rate, max_slowdown=request.max_slowdown)
        turn = waves.first_turn(policy, {device.id: seen}, set(), time.time())
        rollout = rollouts.begin(session, version, f"id={device.id}", policy, turn, who, is_pin=True).id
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
            ledger = Ledger(session, rollouts.get_rollout(session, row.rollout_id))
            ledger.save(commands.give_up(ledger.turn, {device.id}, time.time()))
    device.unsettled = True


def undeploy(session: Session, reference: str, selectors: Sequence[str], who: str, dry_run: bool) -> UndeployView:
    name = find_version(session, reference).name
    if ":" in reference:
        raise JetfleetError("A model is undeployed whatever its version.", f"Write just {name}.")
    assignments = Assignments(session, name)
    chosen = select_devices(session, selectors) if selectors else all_devices(session)
    free = {device.id: device for device in chosen if device.id not in assignments.pins}
    if busy := preflight.overlapping(session, name, free.keys()):
        raise Conflict(f"Rollout {busy[0].id} of {name} is under way there.", "Cancel it or roll it back first.")
    view = UndeployView(
        model=name,
        devices=[device for device in free if device in assignments.rows],
        pinned=[device.id for device in chosen if device.id not in free and device.id in assignments.rows],
    )
    if dry_run:
        return view
    standing = standing_rollouts(session)[name]
    for ledger in (Ledger(session, rollout) for rollout in standing):
        ledger.save(commands.give_up(ledger.turn, free.keys(), time.time()))
        ledger.rollout.standing = bool(selectors)
        if count := len(free.keys() & ledger.rows.keys()):
            ledger.note(who, f"Undeployed {name} from {count} of its devices.")
    latest = session.exec(select(func.max(Rollout.id))).one()
    session.add(Removal(model=name, selector=joined(selectors), after=latest or 0))
    assignments = Assignments(session, name)
    assignments.remove(device for device in free.values() if device.id in assignments.rows)
    return view
