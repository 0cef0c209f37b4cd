"""Take a model off devices."""

import time
from collections.abc import Sequence

from sqlmodel import Session, func, select

from jetfleet_protocol.errors import JetfleetError
from jetfleet_server.core.errors import Conflict
from jetfleet_server.devices.history import record
from jetfleet_server.devices.rules.history import ASSIGNED
from jetfleet_server.devices.rules.selectors import joined
from jetfleet_server.devices.storage import all_devices, select_devices
from jetfleet_server.models.storage import find_version
from jetfleet_server.rollouts import preflight
from jetfleet_server.rollouts.assignments import Assignments
from jetfleet_server.rollouts.late_joiners import standing_rollouts
from jetfleet_server.rollouts.rules import commands
from jetfleet_server.rollouts.storage import StoredRollout
from jetfleet_server.schemas.rollouts import UndeployView
from jetfleet_server.store.tables.rollouts import Removal, Rollout


def undeploy(session: Session, reference: str, selectors: Sequence[str], who: str, dry_run: bool) -> UndeployView:
    name = find_version(session, reference).name
    if ":" in reference:
        raise JetfleetError("A model is undeployed whatever its version.", f"Write just {name}.")
    assignments = Assignments(session, name)
    chosen = select_devices(session, selectors) if selectors else all_devices(session)
    free = {device.id: device for device in chosen if device.id not in assignments.pins}
    if busy := preflight.overlapping(session, name, free.keys()):
        raise Conflict(f"Rollout {busy[0].number} of {name} is under way there.", "Cancel it or roll it back first.")
    view = UndeployView(
        model=name,
        devices=[device for device in free if device in assignments.rows],
        pinned=[device.id for device in chosen if device.id not in free and device.id in assignments.rows],
    )
    if dry_run:
        return view
    standing = standing_rollouts(session)[name]
    for rollout in standing:
        stored = StoredRollout(session, rollout)
        stored.save(commands.give_up(stored.turn, free.keys(), time.time()))
        rollout.standing = bool(selectors)
        if count := len(free.keys() & stored.rows.keys()):
            stored.note(who, f"Undeployed {name} from {count} of its devices.")
    latest = session.exec(select(func.max(Rollout.id))).one()
    session.add(Removal(model=name, selector=joined(selectors), after=latest or 0))
    assignments = Assignments(session, name)
    assignments.remove(device for device in free.values() if device.id in assignments.rows)
    for device_id in view.devices:
        record(session, device_id, ASSIGNED, name, "", who)
    return view
