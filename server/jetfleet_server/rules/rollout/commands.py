"""What an operator can do to a rollout."""

from collections.abc import Mapping, Set

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.status import FAILED
from jetfleet_server.rules.outcomes import RUNNING, SUCCEEDED, SUPERSEDED
from jetfleet_server.rules.rollout.members import withdrawn
from jetfleet_server.rules.rollout.policy import Policy
from jetfleet_server.rules.rollout.state import (
    AWAITING_APPROVAL,
    CANCELLED,
    PAUSED,
    SKIPPED,
    STAGED,
    UNDECIDED,
    UNDER_WAY,
    Seen,
    Turn,
)
from jetfleet_server.rules.rollout.turns import roll_back, stop

ALLOWED = {
    "pause": (RUNNING, AWAITING_APPROVAL, STAGED),
    "resume": (PAUSED,),
    "approve": (AWAITING_APPROVAL,),
    "activate": (RUNNING, STAGED),
    "cancel": UNDER_WAY,
    "rollback": (*UNDER_WAY, SUCCEEDED, FAILED, CANCELLED, SUPERSEDED),
}


def available(turn: Turn) -> list[str]:
    run = turn.run
    names = [name for name, states in ALLOWED.items() if run.state in states or (name == "pause" and run.wakes)]
    return [name for name in names if not (name == "activate" and run.activated)]


def command(name: str, turn: Turn, seen: Mapping[str, Seen], now: float) -> Turn:
    run, members = turn
    if name not in (possible := available(turn)):
        raise JetfleetError(
            f"The rollout is {run.state.replace('_', ' ')}, and `{name}` does not apply.",
            f"What does: {', '.join(possible)}." if possible else "Start a new one.",
        )
    if name == "rollback":
        return roll_back(run, members, seen, now, "An operator asked for it.")
    if name == "cancel":
        return stop(run, members, now, CANCELLED, "An operator asked for it.")
    if name == "pause":
        return Turn(run.become(PAUSED, now, "An operator asked for it."), members)
    if name == "activate":
        return Turn(run.become(RUNNING, now, activated=True), members)
    if name == "approve":
        return Turn(run.become(RUNNING, now, wave=run.wave + 1), members)
    if run.doubted is not None:  # resuming accepts the doubts so far. Those devices still count as no success.
        members = [m.but(excused=True) if m.state == FAILED or m.device in run.doubted else m for m in members]
    return Turn(run.become(RUNNING, now), members)


def give_up(turn: Turn, devices: Set[str], now: float) -> Turn:
    """For a later rollout's sake. What is unproven is undone, so that there is a good version to go back to."""
    members = [
        withdrawn(m, SUPERSEDED, now) if m.device in devices and m.state in UNDECIDED else m for m in turn.members
    ]
    if turn.run.state in UNDER_WAY and all(m.device in devices or m.state in (SKIPPED, SUPERSEDED) for m in members):
        return Turn(turn.run.become(SUPERSEDED, now, "A later rollout took its devices."), members)
    return Turn(turn.run, members)


def after_restart(policy: Policy, turn: Turn, down_since: float, now: float) -> Turn:
    """The server's own absence is held against no device, and they all need time to reconnect."""
    members = [
        member.but(
            since=member.since + now - down_since,
            serving_since=member.serving_since and member.serving_since + now - down_since,
            offline_since=None,
        )
        if member.open and not member.absent(policy, down_since)
        else member
        for member in turn.members
    ]
    return Turn(turn.run.model_copy(update={"since": turn.run.since + now - down_since}), members)
