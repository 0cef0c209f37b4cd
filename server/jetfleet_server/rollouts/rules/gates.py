"""Decide whether a rollout goes on, rolls back, or pauses because it cannot tell."""

from collections import Counter
from collections.abc import Sequence

from jetfleet_protocol.quality import AGREES, INCONCLUSIVE
from jetfleet_protocol.status import FAILED
from jetfleet_protocol.wording import counted, some
from jetfleet_server.schemas.rollout_policy import Policy
from jetfleet_server.schemas.rollout_state import SOAKING, SUCCEEDED, UNDECIDED, Member, Run


def breach(policy: Policy, run: Run, members: Sequence[Member], now: float, at_gate: bool) -> str | None:
    """Say why too many have failed.

    Within a wave a percentage counts all its devices, and at its gate only those tried.
    """
    failed = [member for member in members if member.state == FAILED]
    in_play = [m for m in members if m.state in UNDECIDED and (m.wave <= run.wave or m.phase)]
    total = _decided(members) + len([m for m in in_play if not at_gate or doubt(policy, m, now)])
    if len(failed) <= (allowed := policy.failures_allowed(total)):
        return None
    kinds = Counter(member.failure.kind.replace("_", " ") for member in failed if member.failure)
    return f"{counted(len(failed), 'device')} failed ({', '.join(kinds)}), and --max-failures allows {allowed}."


def doubt(policy: Policy, member: Member, now: float) -> str | None:
    """Say why a device may have failed without reporting it. One that went offline before it switched is only late."""
    if member.state not in UNDECIDED:
        return None
    if member.absent(policy, now):
        return "fell silent after switching" if member.state == SOAKING or member.switching else None
    return "passed the deadline" if member.overdue(policy, now) else None


def inconclusive(policy: Policy, run: Run, members: Sequence[Member], now: float) -> str | None:
    """Say why the gate cannot tell: doubtful devices could exceed --max-failures, or a platform has no success."""
    doubts = {m.device: why for m in members if m.wave <= run.wave and not m.excused and (why := doubt(policy, m, now))}
    failed = sum(member.state == FAILED for member in members)
    working = {member.platform for member in members if member.state == SUCCEEDED}
    to_come = {member.platform for member in members if member.wave > run.wave and member.state in UNDECIDED}
    unproven = [m for m in members if m.platform in to_come - working and not m.excused]
    if doubts and (
        not working
        or failed + len(doubts) > policy.failures_allowed(_decided(members) + len(doubts))
        or any(member.device in doubts for member in unproven)
    ):
        return " ".join(
            f"{some([device for device in doubts if doubts[device] == why])} {why}."
            for why in dict.fromkeys(doubts.values())
        )
    if only_failures := [member.device for member in unproven if member.state == FAILED]:
        return f"It failed on {some(only_failures)}, and has worked on no device of that platform."
    return None


def agreed(member: Member) -> bool:
    return member.shadow is not None and member.shadow.verdict == AGREES


def shadow_doubt(policy: Policy, first_wave: Sequence[Member], now: float) -> str | None:
    """Say why the shadows prove too little: none has agreed, or those without a result could exceed --max-failures."""
    passed, failed = sum(map(agreed, first_wave)), sum(member.state == FAILED for member in first_wave)
    doubts = {m.device: "It passed the deadline." for m in first_wave if m.overdue(policy, now)}
    for member in (member for member in first_wave if member.state in UNDECIDED and not agreed(member)):
        if member.shadow and (member.shadow.verdict == INCONCLUSIVE or not passed):
            doubts[member.device] = member.shadow.problem
    if not passed:
        doubts |= {m.device: "It serves this version already." for m in first_wave if m.state in (SOAKING, SUCCEEDED)}
    if doubts and (not passed or failed + len(doubts) > policy.failures_allowed(passed + failed + len(doubts))):
        reasons = list(dict.fromkeys(doubts.values()))[:3]
        return " ".join(f"On {some([device for device in doubts if doubts[device] == why])}: {why}" for why in reasons)
    return None


def _decided(members: Sequence[Member]) -> int:
    return sum(member.state in (SUCCEEDED, FAILED) for member in members)
