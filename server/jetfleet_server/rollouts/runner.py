"""Start rollouts, apply commands to them, and advance them by one turn."""

import time
from collections.abc import Sequence

from pydantic_core import to_json
from sqlmodel import Session, col, select

from jetfleet_protocol.errors import JetfleetError
from jetfleet_server.core.errors import Conflict
from jetfleet_server.devices.rules.selectors import joined
from jetfleet_server.devices.storage import select_devices
from jetfleet_server.models.storage import find_version
from jetfleet_server.rollouts import preflight
from jetfleet_server.rollouts.assignments import Assignments
from jetfleet_server.rollouts.rules import commands, turns, waves
from jetfleet_server.rollouts.storage import StoredRollout, get_rollout
from jetfleet_server.schemas.rollout_policy import Policy
from jetfleet_server.schemas.rollout_state import ROLLING_BACK, UNDER_WAY, Command, Turn
from jetfleet_server.schemas.rollouts import RolloutRequest
from jetfleet_server.store.files import Files
from jetfleet_server.store.tables.base import Fleet
from jetfleet_server.store.tables.devices import ONLINE, Device
from jetfleet_server.store.tables.models import ModelVersion
from jetfleet_server.store.tables.rollouts import Rollout, Target

DONE = {"pause": "Paused", "resume": "Resumed", "approve": "Approved", "activate": "Activated", "cancel": "Cancelled"}
HEARTBEAT_S = 30


def start_rollout(session: Session, files: Files, request: RolloutRequest, who: str) -> Rollout:
    version, devices = find_version(session, request.model), select_devices(session, request.select)
    policy = request.policy.for_fleet(len(devices))
    turn = first_turn(session, version, devices, policy)
    if refusals := preflight.refusals(session, files, request, version, devices, turn):
        raise refusals[0]
    return begin(session, version, joined(request.select), policy, turn, who)


def first_turn(session: Session, version: ModelVersion, devices: Sequence[Device], policy: Policy) -> Turn:
    assignments = Assignments(session, version.name)
    volunteers = {device.id for device in devices if device.labels.get("canary", "").lower() in ("true", "yes")}
    return waves.first_turn(
        policy, {device.id: assignments.seen(device) for device in devices}, volunteers, time.time()
    )


def begin(
    session: Session, version: ModelVersion, selector: str, policy: Policy, turn: Turn, who: str, is_pin: bool = False
) -> Rollout:
    rollout = Rollout(
        version_id=version.id,
        selector=selector,
        policy_json=to_json(dict(policy)).decode(),
        run_json=turn.run.model_dump_json(),
        state=turn.run.state,
        standing=not is_pin,
        is_pin=is_pin,
    )
    taken = {member.device for member in turn.members if member.open}
    overlapped = preflight.overlapping(session, version.name, taken)
    session.add(rollout)
    session.flush()
    for older in (StoredRollout(session, other) for other in overlapped):
        older.save(commands.give_up(older.turn, taken, time.time()), who)
        older.note(who, f"Rollout {rollout.id} took {len(taken & set(older.rows))} of its devices.")
    session.add_all(Target.of(rollout.id, member) for member in turn.members)
    stored = StoredRollout(session, rollout)
    session.get_one(Fleet, 1).last_turn = time.time()
    stored.note(who, "Started, to pin the device." if is_pin else "Started.")
    if not is_pin:
        _take_turn(stored)
    return rollout


def command_rollout(session: Session, rollout_id: int, name: Command, who: str) -> Rollout:
    stored = StoredRollout(session, get_rollout(session, rollout_id))
    seen = stored.seen()
    if name == "rollback":
        _require_unpruned(
            session,
            [stored.assignments.last_good(target) for target, device in stored.rows.values() if seen[device.id].owned],
        )
    try:
        turn = commands.command(name, stored.turn, seen, time.time())
    except JetfleetError as error:
        raise Conflict(error.cause, error.remedy) from None
    session.get_one(Fleet, 1).last_turn = time.time()
    stored.save(turn, who, f"{DONE.get(name, 'Asked for a rollback')}.")
    _take_turn(stored)
    return stored.rollout


def advance_rollouts(session: Session) -> bool:
    """Give each active rollout a turn, and return whether any changed.

    A finished one counts while a late device is online.
    """
    stragglers = select(Target.rollout_id).join(Device).where(Target.open, ONLINE)
    due = col(Rollout.state).in_([*UNDER_WAY, ROLLING_BACK]) | col(Rollout.id).in_(stragglers)
    rollouts, fleet = (
        session.exec(select(Rollout).where(due).order_by(col(Rollout.id))).all(),
        session.get_one(Fleet, 1),
    )
    changed = [_take_turn(StoredRollout(session, rollout)) for rollout in rollouts]
    if rollouts and (any(changed) or abs(time.time() - fleet.last_turn) > HEARTBEAT_S):
        fleet.last_turn = time.time()
    return any(changed)


def resume_after_restart(session: Session) -> None:
    fleet = session.get_one(Fleet, 1)
    for rollout in session.exec(select(Rollout).where(col(Rollout.state).in_([*UNDER_WAY, ROLLING_BACK]))).all():
        stored = StoredRollout(session, rollout)
        down_since = fleet.last_turn or stored.turn.run.since
        stored.save(commands.after_restart(stored.policy, stored.turn, down_since, time.time()))
    fleet.last_turn = time.time()


def _take_turn(stored: StoredRollout) -> bool:
    return stored.save(turns.advance(stored.policy, stored.version.digest, stored.turn, stored.seen(), time.time()))


def _require_unpruned(session: Session, targets: Sequence[Target]) -> None:
    for number in {target.previous_version_id for target in targets} - {None}:
        if (version := session.get_one(ModelVersion, number)).pruned:
            raise Conflict(
                f"{version.name}:{version.version}, which this rollout replaced, has been pruned.",
                "Push it again, and roll that out.",
            )
