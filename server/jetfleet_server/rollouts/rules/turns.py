"""Advance a rollout by one turn."""

import math
from collections.abc import Mapping, Sequence

from typing_extensions import assert_never

from jetfleet_protocol.status import FAILED
from jetfleet_protocol.wording import counted
from jetfleet_server.rollouts.rules import gates
from jetfleet_server.rollouts.rules.members import follow, given_grace, withdrawn
from jetfleet_server.rollouts.rules.waves import permit, with_canaries
from jetfleet_server.schemas.rollout_policy import Policy
from jetfleet_server.schemas.rollout_state import (
    AWAITING_APPROVAL,
    BACK,
    CANCELLED,
    PAUSED,
    PENDING,
    QUEUED,
    ROLLED_BACK,
    ROLLING_BACK,
    RUNNING,
    STAGED,
    SUCCEEDED,
    SUPERSEDED,
    UNDECIDED,
    Member,
    Observation,
    Run,
    RunState,
    Turn,
)

OPERATOR_PATIENCE_S = 7 * 86400
BACK_ONLINE = "A device came online."


def advance(policy: Policy, digest: str, turn: Turn, seen: Mapping[str, Observation], now: float) -> Turn:
    run, members = turn.run, [follow(policy, digest, member, seen[member.device], now) for member in turn.members]
    match run.state:
        case "running" | "paused" | "awaiting_approval" | "staged":
            if run.wave == 0:
                members = with_canaries(policy, members, seen, now)
            run, members = _steer(policy, run, members, seen, now)
        case "rolling_back":
            if not any(member.awaited(policy, now) for member in members):
                run = run.become(ROLLED_BACK, now, run.reason)
        case "succeeded":
            # A device that joins late and fails keeps its last good version. It does not roll back a healthy fleet.
            if not run.over_budget and (why := gates.breach(policy, run, members, now, True)):
                run = run.model_copy(update={"over_budget": True, "reason": f"Since it finished, {why}"})
                if not run.reversible:  # the next device to return could not go back either
                    run, members = stop(run, members, now, FAILED, run.reason)
        case "failed" | "cancelled" | "superseded" | "rolled_back":
            pass
        case _:
            assert_never(run.state)
    return Turn(run, permit(policy, run, members, seen, now))


def next_due(policy: Policy, turn: Turn, now: float) -> float:
    """Return when time alone can next change a rollout: a grace period, a soak or a deadline ends."""
    moments = [turn.run.since + policy.deadline_s, turn.run.since + OPERATOR_PATIENCE_S]
    for member in (member for member in turn.members if member.open):
        moments.append(member.deadline(policy))
        if member.offline_since is not None:
            moments.append(member.offline_since + policy.offline_grace_s)
        if member.serving_since is not None:
            moments.append(member.serving_since + policy.soak_in(member.wave))
    return min((moment for moment in moments if moment >= now), default=math.inf)


def roll_back(run: Run, members: Sequence[Member], seen: Mapping[str, Observation], now: float, reason: str) -> Turn:
    def undone(member: Member) -> Member:
        if member.phase in (None, BACK) or not seen[member.device].owned or seen[member.device].pinned:
            return member.but(state=CANCELLED) if member.state in UNDECIDED and member.phase is None else member
        return withdrawn(member, FAILED if member.state == FAILED else ROLLING_BACK, now)

    return Turn(run.become(ROLLING_BACK, now, reason), list(map(undone, members)))


def stop(run: Run, members: Sequence[Member], now: float, state: RunState, reason: str) -> Turn:
    """End a rollout. Devices on which it has succeeded keep the version."""

    def stopped(member: Member) -> Member:
        if member.state == FAILED and state == CANCELLED:  # or an upgrade could yet put it in service
            return withdrawn(member, FAILED, now)
        return withdrawn(member, CANCELLED, now) if member.state in UNDECIDED else member

    return Turn(run.become(state, now, reason), list(map(stopped, members)))


def _halt(run: Run, members: Sequence[Member], seen: Mapping[str, Observation], now: float, reason: str) -> Turn:
    return roll_back(run, members, seen, now, reason) if run.reversible else stop(run, members, now, FAILED, reason)


def _steer(policy: Policy, run: Run, members: list[Member], seen: Mapping[str, Observation], now: float) -> Turn:
    undecided = [member for member in members if member.state in UNDECIDED]
    awaited = [member for member in undecided if member.awaited(policy, now)]
    if why := gates.breach(policy, run, members, now, at_gate=False):
        return _halt(run, members, seen, now, why)
    if not undecided and not any(member.state in (SUCCEEDED, FAILED) for member in members):
        taken = any(member.state == SUPERSEDED for member in members)
        return Turn(run.become(SUPERSEDED if taken else CANCELLED, now, "It has no devices left."), members)
    if run.state == PAUSED and run.wakes:
        if any(member.state == SUCCEEDED for member in members) and _anyone_online(members, seen):
            return Turn(run.become(RUNNING, now, BACK_ONLINE), [given_grace(member, now) for member in members])
        if any(member.wave <= run.wave for member in awaited):
            return Turn(run.become(RUNNING, now, BACK_ONLINE), members)
    if run.state in (STAGED, AWAITING_APPROVAL) and now - run.since > OPERATOR_PATIENCE_S:
        return Turn(
            run.become(PAUSED, now, f"Nobody approved or activated it in {OPERATOR_PATIENCE_S // 86400} days."), members
        )
    if run.state != RUNNING:
        return Turn(run, members)
    if not run.shadowed:
        return _in_shadow(policy, run, members, now)
    if not run.activated:
        ready = all(member.built or member.state not in (QUEUED, PENDING) for member in awaited)
        built = sum(member.built for member in undecided)
        if ready and not built and not any(member.state == SUCCEEDED for member in members):
            return _with_no_success(policy, run, members, now)
        return Turn(
            run.become(STAGED, now, f"It is built and checked on {built} of {len(undecided)} devices.")
            if ready
            else run,
            members,
        )
    if any(member.wave <= run.wave for member in awaited):
        return Turn(run, members)
    return _at_gate(policy, run, members, seen, now)


def _in_shadow(policy: Policy, run: Run, members: list[Member], now: float) -> Turn:
    """Wait for every shadow of the first wave, so that no device has switched by the time that one disagrees."""
    first = [member for member in members if member.wave == 0]
    if any(m.state in (QUEUED, PENDING) and m.awaited(policy, now) and not m.shadow for m in first):
        return Turn(run, members)
    passed = sum(map(gates.agreed, first))
    if not passed and any(member.state == FAILED for member in first):
        return _with_no_success(policy, run, members, now)
    if not any(member.state in (QUEUED, PENDING) for member in members):  # all serve it already
        return Turn(run.become(RUNNING, now, shadowed=True), members)
    if why := gates.shadow_doubt(policy, first, now):
        reason = f"Inconclusive: {why} `resume` switches without a shadow's verdict."
        return Turn(run.become(PAUSED, now, reason, doubted=()), members)
    if passed:
        return Turn(
            run.become(RUNNING, now, f"It agreed in shadow on {counted(passed, 'device')}.", shadowed=True), members
        )
    return _with_no_success(policy, run, members, now)


def _at_gate(policy: Policy, run: Run, members: list[Member], seen: Mapping[str, Observation], now: float) -> Turn:
    if why := gates.breach(policy, run, members, now, at_gate=True):
        return _halt(run, members, seen, now, why)
    if why := gates.inconclusive(policy, run, members, now):
        doubted = tuple(member.device for member in members if gates.doubt(policy, member, now))
        return Turn(run.become(PAUSED, now, f"Inconclusive: {why}", doubted=doubted), members)
    if not any(member.state == SUCCEEDED for member in members):
        return _with_no_success(policy, run, members, now)
    if any(member.state in UNDECIDED for member in members) and not _anyone_online(members, seen):
        # The fault may be at this end, and would pass gate after gate with nothing tried.
        return Turn(run.become(PAUSED, now, "No device is online. It goes on when one is.", wakes=True), members)
    if not any(member.wave > run.wave and member.state in UNDECIDED for member in members):
        return Turn(run.become(SUCCEEDED, now, wave=run.last_wave), members)
    passed = f"Wave {run.wave + 1} passed its gate."
    if policy.approve:
        return Turn(run.become(AWAITING_APPROVAL, now, passed), members)
    return Turn(run.become(RUNNING, now, passed, wave=run.wave + 1), members)


def _with_no_success(policy: Policy, run: Run, members: list[Member], now: float) -> Turn:
    # A rebuild tolerates every failure, and still waits for its offline devices.
    is_tolerant = not run.reversible and not run.last_wave and policy.failures_allowed(len(members)) >= len(members)
    waits = is_tolerant and any(member.state in UNDECIDED for member in members)
    if any(member.state == FAILED for member in members) and not waits:
        return stop(run, members, now, FAILED, "It worked on no device.")
    if now - run.since > policy.deadline_s:
        run = run.become(PAUSED, now, "No device made progress in time. It resumes when one comes online.", wakes=True)
    return Turn(run, members)


def _anyone_online(members: Sequence[Member], seen: Mapping[str, Observation]) -> bool:
    return any(seen[member.device].online for member in members)
