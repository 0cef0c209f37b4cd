"""Start rollouts, and apply commands to them."""

import time
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic_core import to_json
from sqlmodel import Session, col, select

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.status import FAILED
from jetfleet_protocol.wording import some
from jetfleet_server.core.errors import Conflict
from jetfleet_server.devices.history import ROLLBACK_NOTE
from jetfleet_server.devices.rules.selectors import joined, parse
from jetfleet_server.devices.storage import select_devices
from jetfleet_server.models.storage import find_version
from jetfleet_server.rollouts import preflight
from jetfleet_server.rollouts.assignments import Assignments, parts_of
from jetfleet_server.rollouts.late_joiners import settle_devices
from jetfleet_server.rollouts.rules import commands, turns, waves
from jetfleet_server.rollouts.rules.together import Seen, as_one
from jetfleet_server.rollouts.sites import groups_of
from jetfleet_server.rollouts.storage import StoredRollout, get_rollout
from jetfleet_server.schemas.rollout_policy import MOST_WITHOUT_CANARY, Policy
from jetfleet_server.schemas.rollout_state import (
    BACK,
    QUEUED,
    ROLLING_BACK,
    SKIPPED,
    SUCCEEDED,
    UNDECIDED,
    UNDER_WAY,
    Command,
    Turn,
)
from jetfleet_server.schemas.rollouts import RolloutRequest
from jetfleet_server.store.files import Files
from jetfleet_server.store.tables.base import Fleet, now
from jetfleet_server.store.tables.devices import ONLINE, Device
from jetfleet_server.store.tables.models import ModelVersion
from jetfleet_server.store.tables.rollouts import LEADS, Rollout, Target

# `devices/history.py` reads stored notes by their wording: the last two of these, and that of `take_over`.
DONE = {
    "pause": "Paused.",
    "resume": "Resumed.",
    "approve": "Approved.",
    "activate": "Activated.",
    "cancel": "Cancelled.",
    "rollback": ROLLBACK_NOTE,
}


def start_rollout(session: Session, files: Files, request: RolloutRequest, who: str) -> tuple[Rollout, bool]:
    """Start a rollout, or join the one that the same request has started. Also return whether it is new."""
    versions, devices = (
        requested_versions(session, request),
        select_devices(session, request.select, request.allow_empty),
    )
    if same := repeated(session, request, versions, devices):
        return same, False
    policy = request.policy.for_fleet(len(devices))
    turn = first_turn(session, versions, devices, policy)
    if refusals := preflight.refusals(session, files, request, versions, devices, turn):
        raise refusals[0]
    return begin(session, versions, joined(request.select), policy, turn, who, note=request.note), True


def requested_versions(session: Session, request: RolloutRequest) -> list[ModelVersion]:
    versions = [find_version(session, reference) for reference in (request.model, *request.together)]
    if len({version.name for version in versions}) < len(versions):
        raise JetfleetError("A model is named twice.", "A device serves one version of each model: name each once.")
    return versions


def repeated(
    session: Session, request: RolloutRequest, versions: Sequence[ModelVersion], devices: Sequence[Device]
) -> Rollout | None:
    """Find the rollout that this request repeats, unless anything has since changed what it gave the devices."""
    found = [same for version in versions if (same := _repeated(session, request, version, devices))]
    if len(found) < len(versions) or {part.id for part in parts_of(session, found[0])} != {same.id for same in found}:
        return None
    return session.get_one(Rollout, found[0].number)


def _repeated(
    session: Session, request: RolloutRequest, version: ModelVersion, devices: Sequence[Device]
) -> Rollout | None:
    query = select(Rollout).where(Rollout.version_id == version.id, Rollout.standing).order_by(col(Rollout.id).desc())
    terms = set(parse(joined(request.select)))
    policies = [request.policy.for_fleet(size) for size in (1, MOST_WITHOUT_CANARY + 1)]  # the fleet may have grown
    same = next((r for r in session.exec(query) if set(parse(r.selector)) == terms and r.policy() in policies), None)
    if same is None:
        return None
    assignments = Assignments(session, version.name)
    states = dict(session.exec(select(Target.device_id, Target.state).where(Target.rollout_id == same.id)).all())
    if request.supersede and same.state == SUCCEEDED and FAILED in states.values():
        return None  # that is how the failed devices are tried again
    for device in (device.id for device in devices if device.id not in assignments.pins):
        owner = assignments.rows[device].rollout_id if device in assignments.rows else 0
        left_out = states.get(device) == SKIPPED and same.leader_id  # for a pin on one of the other models
        if owner > same.id or (owner < same.id and not left_out and states.get(device, QUEUED) not in (QUEUED, FAILED)):
            return None
    later = preflight.overlapping(session, version.name, {device.id for device in devices})
    return None if any(other.id > same.id for other in later) else same


def first_turn(session: Session, versions: Sequence[ModelVersion], devices: Sequence[Device], policy: Policy) -> Turn:
    models, gates = [(version.digest, Assignments(session, version.name)) for version in versions], policy.gates
    seen = {d.id: as_one(gates, models[0][0], [Seen(digest, own.seen(d)) for digest, own in models]) for d in devices}
    return waves.first_turn(policy, seen, volunteers(devices), time.time(), groups_of(policy, devices))


def volunteers(devices: Sequence[Device]) -> set[str]:
    return {device.id for device in devices if device.labels.get("canary", "").lower() in ("true", "yes")}


def begin(
    session: Session,
    versions: Sequence[ModelVersion],
    selector: str,
    policy: Policy,
    turn: Turn,
    who: str,
    is_pin: bool = False,
    note: str = "",
) -> Rollout:
    shared: dict[str, Any] = columns(selector, policy, turn) | {
        "note": note,
        "finished_at": None if turn.members else now(),
    }
    parts = [Rollout(version_id=version.id, standing=not is_pin, is_pin=is_pin, **shared) for version in versions]
    taken, rollout = {member.device for member in turn.members if member.open}, parts[0]
    overlapped = {other.number: other for v in versions for other in preflight.overlapping(session, v.name, taken)}
    for part in parts:
        session.add(part)
        session.flush()
        part.leader_id = rollout.id if len(parts) > 1 else None
    take_over(session, overlapped.values(), rollout, turn, who)
    set_going(session, parts, turn, who)
    return rollout


def take_over(session: Session, earlier: Iterable[Rollout], rollout: Rollout, turn: Turn, who: str) -> None:
    """Withdraw a new rollout's devices from earlier rollouts."""
    taken = {member.device for member in turn.members if member.open}
    for older in (StoredRollout(session, other) for other in earlier):
        if count := len(taken & set(older.rows)):
            older.save(commands.give_up(older.turn, taken, time.time()), who)
            older.note(who, f"Rollout {rollout.id} took {count} of its devices.")


def columns(selector: str, policy: Policy, turn: Turn) -> dict[str, Any]:
    """Give the columns that a new rollout of any kind has."""
    stored = {"policy_json": to_json(dict(policy)).decode(), "run_json": turn.run.model_dump_json()}
    return {"selector": selector, "state": turn.run.state, **stored}


def set_going(session: Session, parts: Sequence[Rollout], turn: Turn, who: str) -> None:
    session.add_all(Target.of(part.id, member) for part in parts for member in turn.members)
    stored = StoredRollout(session, parts[0])
    session.get_one(Fleet, 1).last_turn = time.time()
    stored.note(who, "Started, to pin the device." if parts[0].is_pin else "Started.")
    if not parts[0].is_pin:
        _take_turn(session, stored)


def command_rollout(session: Session, rollout_id: int, name: Command, who: str, wave: int | None = None) -> Rollout:
    """`wave` is the one that an approval is meant to open."""
    stored = StoredRollout(session, get_rollout(session, rollout_id))
    if wave is not None and wave != (next_wave := stored.turn.run.wave + 2):
        raise Conflict(
            f"Wave {wave} is {'already open' if wave < next_wave else 'not the next'}.", "Nothing was changed."
        )
    seen = stored.seen()
    if name == "rollback":
        devices = [device for device in stored.rows if seen[device].owned]
        owned = [(part, device) for device in devices for part in stored.models if part in stored.parts_on(device)]
        _require_unpruned(session, [part.assignments.last_good(part.rows[device][0]) for part, device in owned])
    try:
        turn = commands.command(name, stored.turn, seen, time.time())
    except JetfleetError as error:
        raise Conflict(error.cause, error.remedy) from None
    session.get_one(Fleet, 1).last_turn = time.time()
    untouched = stored.turn.run.state not in UNDER_WAY and turn.members == stored.turn.members
    stored.save(turn, who, DONE[name])
    if name == "rollback":
        settle_devices(session)
        stored = StoredRollout(session, stored.rollout)
        if untouched:
            _require_effect(session, stored)
    _take_turn(session, stored)
    return stored.rollout


def save_turn(session: Session, stored: StoredRollout, turn: Turn) -> None:
    """Store a turn. Once a rollout succeeds, offline devices wait for it alone, and no longer for older ones."""
    succeeds = turn.run.state == SUCCEEDED != stored.turn.run.state
    stored.save(turn)
    if not succeeds:
        return
    waiting = select(Target.device_id).where(Target.rollout_id == stored.rollout.id, col(Target.state).in_(UNDECIDED))
    query = select(Rollout, Target.device_id).join(ModelVersion).join(Target, col(Target.rollout_id) == Rollout.id)
    of_models = col(ModelVersion.name).in_([part.version.name for part in stored.models])
    query = query.join(Device).where(of_models, Rollout.id < stored.rollout.id, ~ONLINE)
    rows = session.exec(query.where(col(Target.state).in_(UNDECIDED), col(Device.id).in_(waiting))).all()
    for older in {rollout.id: rollout for rollout, _ in rows}.values():
        earlier = StoredRollout(session, older)
        earlier.save(commands.give_up(earlier.turn, {name for r, name in rows if r is older}, time.time()))


def resume_after_restart(session: Session) -> None:
    fleet = session.get_one(Fleet, 1)
    for rollout in session.exec(select(Rollout).where(col(Rollout.state).in_([*UNDER_WAY, ROLLING_BACK]), LEADS)).all():
        stored = StoredRollout(session, rollout)
        down_since = fleet.last_turn or stored.turn.run.since
        stored.save(commands.after_restart(stored.policy, stored.turn, down_since, time.time()))
    fleet.last_turn = time.time()


def _take_turn(session: Session, stored: StoredRollout) -> None:
    save_turn(session, stored, turns.advance(stored.policy, stored.digest, stored.turn, stored.seen(), time.time()))


def _require_effect(session: Session, stored: StoredRollout) -> None:
    """Refuse a rollback that changes nothing, because later rollouts have all of the devices."""
    rows, number = stored.models[0].assignments.rows, stored.rollout.id
    owners = {rows[name].rollout_id for name in stored.rows if name in rows}
    later = sorted(str(session.get_one(Rollout, owner).number) for owner in owners if owner > number)
    # A pinned device would return to this rollout when it is unpinned.
    pinned = any(session.get_one(Rollout, owner).is_pin for owner in owners if owner > number)
    if (
        later
        and not pinned
        and number not in owners
        and not any(member.phase == BACK for member in stored.turn.members)
    ):
        raise Conflict(
            f"Rollout {number} has no devices left, so rolling it back would change nothing: "
            f"rollout {some(later)} has taken them.",
            "Roll that back first, or start a rollout of the version that you want.",
        )


def _require_unpruned(session: Session, targets: Sequence[Target]) -> None:
    for number in {target.previous_version_id for target in targets} - {None}:
        if (version := session.get_one(ModelVersion, number)).pruned:
            raise Conflict(
                f"{version.name}:{version.version}, which this rollout replaced, has been pruned.",
                "Push it again, and roll that out.",
            )
