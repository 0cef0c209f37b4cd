"""What an operator can do to a rollout."""

from collections.abc import Mapping, Set

from typing_extensions import assert_never

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.status import FAILED
from jetfleet_server.rollouts.rules.members import withdrawn
from jetfleet_server.rollouts.rules.turns import roll_back, stop
from jetfleet_server.schemas.rollout_policy import Policy
from jetfleet_server.schemas.rollout_state import (
    CANCELLED,
    PAUSED,
    RUNNING,
    SKIPPED,
    SUPERSEDED,
    UNDECIDED,
    UNDER_WAY,
    Command,
    Observation,
    Run,
    Turn,
)


def available(run: Run) -> list[Command]:
    """List the commands that apply to a rollout in this state."""
    if run.reversible:
        return _by_state(run)
    # After a success, cancelling keeps it from the devices that were offline.
    return ["cancel"] if run.state == "succeeded" else [name for name in _by_state(run) if name != "rollback"]


def _by_state(run: Run) -> list[Command]:
    match run.state:
        case "running" | "staged":
            return ["pause", "cancel", "rollback"] if run.activated else ["pause", "activate", "cancel", "rollback"]
        case "awaiting_approval":
            return ["pause", "approve", "cancel", "rollback"]
        case "paused":  # pausing one that would go on by itself keeps it paused
            return ["pause", "resume", "cancel", "rollback"] if run.wakes else ["resume", "cancel", "rollback"]
        case "succeeded" | "failed" | "cancelled" | "superseded":
            return ["rollback"]
        case "rolling_back" | "rolled_back":
            return []
        case _:
            assert_never(run.state)


def command(name: Command, turn: Turn, seen: Mapping[str, Observation], now: float) -> Turn:
    run, members = turn
    if name not in (possible := available(run)):
        raise JetfleetError(
            f"The rollout is {run.state.replace('_', ' ')}, and `{name}` does not apply.",
            f"What does: {', '.join(possible)}." if possible else "Start a new one.",
        )
    match name:
        case "rollback":
            return roll_back(run, members, seen, now, "An operator asked for it.")
        case "cancel":
            return stop(run, members, now, CANCELLED, "An operator asked for it.")
        case "pause":
            return Turn(run.become(PAUSED, now, "An operator asked for it."), members)
        case "activate":
            return Turn(run.become(RUNNING, now, activated=True), members)
        case "approve":
            return Turn(run.become(RUNNING, now, wave=run.wave + 1), members)
        case "resume":
            if run.doubted is not None:  # resuming accepts the doubts so far. Those devices still count as no success.
                members = [m.but(excused=True) if m.state == FAILED or m.device in run.doubted else m for m in members]
                if not run.shadowed:
                    run, members = run.model_copy(update={"shadowed": True}), [m.but(shadows=False) for m in members]
            return Turn(run.become(RUNNING, now), members)
        case _:
            assert_never(name)


def give_up(turn: Turn, devices: Set[str], now: float) -> Turn:
    """Withdraw these devices, for a later rollout, an undeploy or an unpin.

    Those still on trial go back to their last good version.
    """
    members = [
        withdrawn(m, SUPERSEDED, now) if m.device in devices and m.state in UNDECIDED else m for m in turn.members
    ]
    if turn.run.state in UNDER_WAY and all(m.device in devices or m.state in (SKIPPED, SUPERSEDED) for m in members):
        return Turn(turn.run.become(SUPERSEDED, now, "It has no devices left."), members)
    return Turn(turn.run, members)


def after_restart(policy: Policy, turn: Turn, down_since: float, now: float) -> Turn:
    """Shift the deadlines by the time that the server was down, and give every device time to reconnect."""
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
