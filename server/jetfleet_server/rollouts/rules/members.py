"""Follow one device through a rollout: queued, pending, soaking, and then an outcome."""

from jetfleet_protocol.gates import unfit
from jetfleet_protocol.messages import BUILD, DOWNLOAD, SERVE, SHADOW, TRIAL
from jetfleet_protocol.quality import CRASHED, DISAGREES
from jetfleet_protocol.status import FAILED, SERVING, Failure, ModelStatus
from jetfleet_server.schemas.rollout_policy import Policy
from jetfleet_server.schemas.rollout_state import (
    BACK,
    PENDING,
    QUEUED,
    ROLLED_BACK,
    ROLLING_BACK,
    SKIPPED,
    SOAKING,
    SUCCEEDED,
    SUPERSEDED,
    Member,
    MemberState,
    Observation,
)

AFTER_BUILD = ("shadowing", "staged", "activating")
AFTER_DOWNLOAD = ("downloaded", "building", "checking", "scoring", *AFTER_BUILD)
WORSE = ("inaccurate", "disagrees", "shadow_crashed")  # the engine works, so only taking it back keeps it from serving


def follow(policy: Policy, digest: str, member: Member, seen: Observation, now: float) -> Member:
    if not member.open:
        return member
    if seen.able != (member.offline_since is None):
        member = _returned(member, now) if seen.able else member.but(offline_since=now)
    if member.phase == BACK:
        state = ROLLED_BACK if member.state == ROLLING_BACK else member.state
        return member.but(state=state, phase=None) if seen.restored or seen.outranked else member
    if seen.outranked if member.phase is None else not seen.owned:
        return member.but(state=SUPERSEDED, phase=None)
    if seen.pinned:
        switched = member.state == SOAKING or _serves(seen.status, digest)
        return member.but(state=SKIPPED, phase=SERVE) if switched else withdrawn(member, SKIPPED, now)
    if seen.platform not in ("", member.platform):
        member = member.but(platform=seen.platform)
    if member.state == QUEUED or seen.status is None:
        return member
    return _by_status(policy, digest, member, seen.status, now)


def withdrawn(member: Member, state: MemberState, now: float) -> Member:
    return member.but(state=state, phase=member.phase and BACK, since=now, excused=False)


def given_grace(member: Member, now: float) -> Member:
    """Restart a device's offline grace, as if it had dropped out only now."""
    return _returned(member, now).but(offline_since=now) if member.open and member.offline_since else member


def _returned(member: Member, now: float) -> Member:
    """Note that a device is back. Time spent offline counts neither towards its deadline nor towards its soak."""

    def shifted(moment: float) -> float:
        return moment + now - max(moment, member.offline_since or now)

    serving_since = member.serving_since and shifted(member.serving_since)
    return member.but(offline_since=None, since=shifted(member.since), serving_since=serving_since)


def _by_status(policy: Policy, digest: str, member: Member, status: ModelStatus, now: float) -> Member:
    if _serves(status, digest):
        return _soak(policy, member, status, now)
    if (
        status.digest == digest
        and not member.unchanged
        and (failure := unfit(policy.gates, status.health, final=False))
    ):
        return _failed(member, failure, now, in_service=True)
    update = status.update
    if status.shadow and status.shadow.verdict not in (None, DISAGREES, CRASHED):  # those come with a failure
        member = member.but(shadow=status.shadow)
    if update and update.state == FAILED and update.failure:
        member = member.but(shadow=status.shadow or member.shadow)
        return _failed(member, update.failure, now, in_service=status.reverted or update.failure.kind in WORSE)
    if update and member.state == PENDING:
        return member.but(
            downloaded=member.downloaded or update.state in AFTER_DOWNLOAD,
            built=member.built or update.state in AFTER_BUILD,
            switching=update.state == "activating",
        )
    return member


def _soak(policy: Policy, member: Member, status: ModelStatus, now: float) -> Member:
    """Judge a soak. It ends with a new document, so that the verdict rests on a report that was made after the soak."""
    if member.serving_since is None:
        member = member.but(state=SOAKING, serving_since=now, since=now, downloaded=True, built=True)
        member = member.but(scored=bool(status.accuracy))
    requests = status.health.requests if status.health else 0
    soaked = now - (member.serving_since or 0) >= policy.soak_in(member.wave)
    over = member.unchanged or (soaked and requests >= policy.min_requests)
    final = over and member.phase == SERVE
    if failure := None if member.unchanged else unfit(policy.gates, status.health, final):
        return _failed(member, failure, now, in_service=True)
    if final:
        return member.but(state=SUCCEEDED)
    return member if member.phase == (phase := SERVE if over else TRIAL) else member.but(phase=phase)


def _failed(member: Member, failure: Failure, now: float, in_service: bool) -> Member:
    """Mark a failure.

    A device that could not build keeps the assignment, which does no harm and may work after an upgrade.
    """
    phase = BACK if in_service else BUILD if member.phase in (DOWNLOAD, BUILD, SHADOW) else SERVE
    return member.but(state=FAILED, failure=failure, phase=phase, since=now, excused=False)


def _serves(status: ModelStatus | None, digest: str) -> bool:
    return status is not None and status.state == SERVING and status.digest == digest
