"""What devices run between rollouts: latecomers get the current models, pins hold, and undeploying sticks."""

import time
from collections import defaultdict
from collections.abc import Sequence

from sqlmodel import Session, select

from jetfleet_protocol.errors import JetfleetError
from jetfleet_server.errors import Conflict
from jetfleet_server.fleet import preflight, rollouts
from jetfleet_server.fleet.assignments import EVERY_MODEL, Assignments, standing_of
from jetfleet_server.fleet.devices import all_devices, facts, select_devices
from jetfleet_server.fleet.ledger import Ledger
from jetfleet_server.fleet.registry import find_version
from jetfleet_server.rules.outcomes import QUEUED, SUCCEEDED, SUPERSEDED
from jetfleet_server.rules.rollout import commands, waves
from jetfleet_server.rules.rollout.policy import Policy
from jetfleet_server.rules.rollout.state import SKIPPED
from jetfleet_server.rules.selection import joined, matches, parse
from jetfleet_server.rules.standing import rollouts_for
from jetfleet_server.schemas import PinRequest, UndeployView
from jetfleet_server.store.files import Files
from jetfleet_server.store.tables import Device, Duty, ModelVersion, Pin, Removal, Rollout, Target


def standing_rollouts(session: Session) -> dict[str, list[Rollout]]:
    found = defaultdict(list)
    for rollout, name in session.exec(select(Rollout, ModelVersion.name).join(ModelVersion).where(Rollout.standing)):
        found[name].append(rollout)
    return found


def settle_devices(session: Session) -> None:
    """Put each device that is new or has changed into the rollouts that now select it."""
    devices = session.exec(select(Device).where(Device.unsettled)).all()
    for model, candidates in standing_rollouts(session).items() if devices else ():
        assignments, standing = Assignments(session, model), list(map(standing_of, candidates))
        removals = [(parse(r.selector), r.after) for r in session.exec(select(Removal).where(Removal.model == model))]
        for device in (device for device in devices if device.id not in assignments.pins):
            known = facts(device)
            floor = max([assignments.claim(device), *(after for terms, after in removals if matches(terms, known))])
            wanted = rollouts_for(known, standing, floor)
            for rollout, rule in zip(candidates, standing, strict=True):
                _settle(session, assignments, rollout, device, wanted, rule.keeps(known))
    has_duties = bool(devices) and session.exec(select(Duty)).first() is not None
    for device in devices:
        device.unsettled = False
        device.generation += has_duties  # its next document has those that select it now


def _settle(
    session: Session, assignments: Assignments, rollout: Rollout, device: Device, wanted: list[int], kept: bool
) -> None:
    target = session.get(Target, (rollout.id, device.id))
    seen = assignments.seen(device, rollout.id, in_full=rollout.id in wanted)
    # One that lost the device stays out for as long as a later one wants it.
    returns = (SUCCEEDED, SKIPPED, SUPERSEDED) if wanted[:1] == [rollout.id] else (SUCCEEDED, SKIPPED)
    if rollout.id in wanted and (target is None or (target.state in returns and not seen.owned)):
        member = waves.newcomer(device.id, rollout.run().last_wave, seen, time.time(), rollout.policy())
        session.add(target := target or Target.of(rollout.id, member))
        target.store(member)
    elif target and target.state == QUEUED and not kept:
        target.store(target.member().but(state=SKIPPED))


def pin(session: Session, files: Files, device: Device, request: PinRequest, who: str) -> int | None:
    """Keep rollouts off a device, or off one of its models. With a version, returns the rollout that puts it there."""
    name, colon, _ = request.model.partition(":")
    version, rollout = find_version(session, request.model) if name else None, None
    if version and colon:
        refusals = list(preflight.unparsable(version, [device]))
        if not request.allow_interface_change:
            refusals += preflight.interface_changes(session, files, version, [device])
        if refusals:
            raise refusals[0]
        seen = Assignments(session, name).seen(device)._replace(pinned=False)
        turn = waves.first_turn(Policy(), {device.id: seen}, set(), time.time())
        rollout = rollouts.begin(session, version, f"id={device.id}", Policy(), turn, who, is_pin=True).id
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
    if selectors:
        session.add(Removal(model=name, selector=joined(selectors), after=max((r.id for r in standing), default=0)))
    assignments = Assignments(session, name)
    assignments.remove(device for device in free.values() if device.id in assignments.rows)
    return view
