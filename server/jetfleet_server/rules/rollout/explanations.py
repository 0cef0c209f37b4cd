"""What a rollout is waiting for on one device, in words that many devices can share."""

from jetfleet_protocol.messages import DOWNLOAD
from jetfleet_protocol.status import ModelStatus
from jetfleet_server.rules.outcomes import QUEUED
from jetfleet_server.rules.rollout.gates import doubt
from jetfleet_server.rules.rollout.policy import Policy
from jetfleet_server.rules.rollout.state import BACK, PAUSED, SOAKING, Member, Run


def waiting_for(policy: Policy, run: Run, member: Member, status: ModelStatus | None, online: bool, now: float) -> str:
    if not member.open:
        return ""
    update = status.update if status else None
    doing = (update.detail if update.state in ("blocked", "staged") else update.state) if update else None
    if why := doubt(policy, member, now):
        return f"{why}: {doing}" if doing and online else why
    if not online:
        return "offline"
    if member.phase == BACK:
        return f"going back: {doing}" if doing else "going back"
    if member.state == SOAKING:
        soaked = now - (member.serving_since or now) >= policy.soak_in(member.wave)
        return "too few requests so far" if soaked and policy.min_requests else "soaking"
    if member.state == QUEUED or member.parked:
        if run.state == PAUSED:
            return "paused"
        if member.built and not run.activated:
            return "staged"
        if member.wave > run.wave and (member.built or not policy.builds_ahead):
            return f"wave {member.wave + 1}"
        return "its turn to build" if member.phase == DOWNLOAD else "its turn to download"
    return doing or "starting"
