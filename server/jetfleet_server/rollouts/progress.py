"""Advance rollouts in the controller's loop. Their members stay in memory, and only changed devices are read again."""

import time
from dataclasses import dataclass

from sqlmodel import Session, col, select

from jetfleet_server.rollouts.rules import turns
from jetfleet_server.rollouts.rules.members import follow
from jetfleet_server.rollouts.runner import save_turn
from jetfleet_server.rollouts.storage import StoredRollout
from jetfleet_server.schemas.rollout_state import ROLLING_BACK, UNDER_WAY, Member, Observation, Turn
from jetfleet_server.store.changes import A_ROLLOUT, Ids, among, with_uncommitted
from jetfleet_server.store.tables.base import Fleet
from jetfleet_server.store.tables.devices import ONLINE, Device
from jetfleet_server.store.tables.rollouts import Rollout, Target

HEARTBEAT_S = 30
MOVING = (*UNDER_WAY, ROLLING_BACK)


@dataclass
class _Known:
    members: dict[str, Member]
    seen: dict[str, Observation]
    due: float = 0  # when the rules must run again, even if nothing changes


class RolloutProgress:
    def __init__(self) -> None:
        self._known: dict[int, _Known] = {}

    def advance(self, session: Session, changed: Ids) -> bool:
        """Give each active rollout a turn, and return whether any changed.

        A finished rollout is active while a device that it still waits for is online.
        """
        if (changed := with_uncommitted(session, changed)) is None or A_ROLLOUT in changed:
            changed, self._known = None, {}
        active = col(Rollout.state).in_(MOVING) | col(Rollout.id).in_({*self._known, *_waiting_for(session, changed)})
        numbers = sorted({rollout.number for rollout in session.exec(select(Rollout).where(active))})
        rollouts = [session.get_one(Rollout, number) for number in numbers]
        moved = [self._take_turn(session, rollout, with_uncommitted(session, changed)) for rollout in rollouts]
        fleet = session.get_one(Fleet, 1)
        if rollouts and (any(moved) or abs(time.time() - fleet.last_turn) > HEARTBEAT_S):
            fleet.last_turn = time.time()
        return any(moved)

    def _take_turn(self, session: Session, rollout: Rollout, changed: Ids) -> bool:
        known, now = self._known.get(rollout.id), time.time()
        if known and now < known.due and changed is not None and not changed:
            return False
        # An earlier rollout may have changed in this very turn, and with it what this one sees of any device.
        stored = StoredRollout(
            session, rollout, None if not (known and known.members) or A_ROLLOUT in (changed or ()) else changed
        )
        members, seen = {member.device: member for member in stored.turn.members}, stored.seen()
        known = self._known.setdefault(rollout.id, _Known({}, {}))
        only_figures = now < known.due and all(
            known.members.get(name) == member == follow(stored.policy, stored.digest, member, seen[name], now)
            and known.seen[name]._replace(status=None) == seen[name]._replace(status=None)
            for name, member in members.items()
        )
        known.members |= members
        known.seen |= seen
        return not only_figures and self._run_rules(session, stored, known, now)

    def _run_rules(self, session: Session, stored: StoredRollout, known: _Known, now: float) -> bool:
        rollout, before = stored.rollout, [known.members[name] for name in sorted(known.members)]
        turn = turns.advance(stored.policy, stored.digest, Turn(stored.turn.run, before), known.seen, now)
        moved = {
            new.device: new for old, new in zip(before, turn.members, strict=True) if new is not old and new != old
        }
        if moved or turn.run != stored.turn.run:
            if not moved.keys() <= stored.rows.keys():
                stored = StoredRollout(session, rollout, moved.keys())
            save_turn(session, stored, Turn(turn.run, [moved.get(m.device, m) for m in stored.turn.members]))
            known.due = 0
            return True
        known.due = turns.next_due(stored.policy, turn, now)
        if any(seen.engaged for seen in known.seen.values()):  # that ends with time too, so it is read again
            self._known[rollout.id] = _Known({}, {})
        elif rollout.state not in MOVING and not any(m.open and known.seen[m.device].online for m in before):
            del self._known[rollout.id]
        return False


def _waiting_for(session: Session, devices: Ids) -> set[int]:
    """Find the rollouts that still wait for one of these devices, if it is online."""
    if devices is None:
        return set(session.exec(select(Target.rollout_id).join(Device).where(ONLINE, Target.open).distinct()))
    # With `open` in the condition, SQLite would go through that index, and so through a whole rollout.
    query = select(Target.rollout_id, Target.open).join(Device).where(ONLINE, among(Target.device_id, devices))
    return {rollout for rollout, is_open in (session.exec(query) if devices else ()) if is_open}
