"""How far each device may go now: within the open waves, and within the limits on downloads and builds."""

from collections.abc import Mapping, Sequence

from jetfleet_protocol.messages import BUILD, DOWNLOAD, SERVE, TRIAL
from jetfleet_server.rules.outcomes import PENDING, QUEUED, RUNNING, SUCCEEDED
from jetfleet_server.rules.rollout.policy import Policy
from jetfleet_server.rules.rollout.state import AWAITING_APPROVAL, STAGED, Member, Run, Seen

MOVING = (RUNNING, AWAITING_APPROVAL, STAGED, SUCCEEDED)


def permit(policy: Policy, run: Run, members: Sequence[Member], seen: Mapping[str, Seen], now: float) -> list[Member]:
    """A device that is absent or overdue gives its place up."""
    busy = [m for m in members if m.state == PENDING and not (m.absent(policy, now) or m.overdue(policy, now))]
    downloads = policy.downloads_allowed(len(members)) - sum(not member.downloaded for member in busy)
    builds = (policy.max_builds or len(members)) - sum(m.phase != DOWNLOAD and not m.built for m in busy)
    changed = {}
    for member in sorted((m for m in members if m.state in (QUEUED, PENDING)), key=lambda member: member.wave):
        in_wave = run.state in MOVING and member.wave <= run.wave
        may_start = seen[member.device].online and (in_wave or (run.state in MOVING and policy.builds_ahead))
        farthest = (TRIAL if policy.has_trial(member.wave) else SERVE) if in_wave and run.activated else BUILD
        if member.state == QUEUED:
            if not (may_start and downloads > 0) or seen[member.device].engaged:
                continue
            downloads -= 1
            phase = DOWNLOAD if policy.max_builds else farthest
        elif member.phase == DOWNLOAD:
            if not (may_start and member.downloaded and builds > 0):
                continue
            builds -= 1
            phase = farthest
        else:
            phase = farthest
        if phase != member.phase:
            since = now if member.state == QUEUED or member.parked else member.since
            changed[member.device] = member.but(state=PENDING, phase=phase, since=since)
    return [changed.get(member.device, member) for member in members]
