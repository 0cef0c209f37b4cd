"""Put devices into waves, and decide how far each may go now."""

import math
import zlib
from collections.abc import Mapping, Sequence, Set

from jetfleet_protocol.messages import BUILD, DOWNLOAD, SERVE, SHADOW, TRIAL
from jetfleet_protocol.status import FAILED
from jetfleet_server.rollouts.rules.gates import doubt
from jetfleet_server.schemas.rollout_policy import Policy, share_of
from jetfleet_server.schemas.rollout_state import (
    AWAITING_APPROVAL,
    PENDING,
    QUEUED,
    RUNNING,
    SKIPPED,
    SOAKING,
    STAGED,
    SUCCEEDED,
    UNDECIDED,
    Member,
    Observation,
    Run,
    Turn,
)


def first_turn(
    policy: Policy, seen: Mapping[str, Observation], volunteers: Set[str], now: float, groups: Mapping[str, str] = {}
) -> Turn:
    """Divide the devices into waves.

    Online ones go first, and of those the ones with a version for the gates to compare with. The rest of the order is
    that of a hash, so that a wave is not all of one site. `groups` has each device's value of the label that makes the
    waves, if there is one.
    """
    rank = {name: place for place, name in enumerate(dict.fromkeys([*policy.wave_order, *sorted(groups.values())]))}
    order = sorted(
        (device for device in seen if not seen[device].pinned),
        key=lambda device: (
            not seen[device].able,
            device not in volunteers,
            not seen[device].has_model,
            rank[groups[device]] if device in groups else len(rank),
            zlib.crc32(device.encode()),
            device,
        ),
    )
    canaries = {seen[device].platform: device for device in reversed(order) if seen[device].able}
    order.sort(key=lambda device: device not in canaries.values())
    if policy.waves_by:
        first = {*canaries.values(), *(d for d in order if d in volunteers and seen[d].able)} or set(order[:1])
        values = sorted({groups.get(d, "") for d in order if d not in first}, key=lambda v: rank.get(v, len(rank)))
        names, places = ("", *values), {value: place for place, value in enumerate(values, 1)}
        wave_of = {device: 0 if device in first else places[groups.get(device, "")] for device in order}
    else:
        totals, names = [max(1, len(canaries))], ()
        for wave in policy.waves:
            totals.append(max(totals[-1], math.ceil(share_of(wave, len(order)))))
        ends = sorted({total for total in totals[1:] if total < len(order)})
        wave_of = {device: sum(place >= end for end in ends) for place, device in enumerate(order)}
    last = max(wave_of.values(), default=0)
    members = [newcomer(device, wave, seen[device], now, policy) for device, wave in wave_of.items()]
    members += [Member(device=device, wave=last, state=SKIPPED) for device in seen if seen[device].pinned]
    run = Run(
        since=now, last_wave=last, wave_names=names, activated=not policy.stage, shadowed=not policy.quality.shadow_s
    )
    return Turn(run if seen else run.become(SUCCEEDED, now, "It is prepared for devices that match later."), members)


def late_wave(run: Run, group: str | None) -> int:
    """A device that joins later goes with its site, or else last."""
    return run.wave_names.index(group) if group and group in run.wave_names else run.last_wave


def newcomer(device: str, wave: int, seen: Observation, now: float, policy: Policy) -> Member:
    """Make a member. A device that is offline already gets no grace period."""
    offline_since = None if seen.able else now - policy.offline_grace_s - 1
    return Member(device=device, wave=wave, platform=seen.platform, since=now, offline_since=offline_since)


def with_canaries(
    policy: Policy, members: Sequence[Member], seen: Mapping[str, Observation], now: float
) -> list[Member]:
    """While the first wave is open, move a device into it for each online platform that has no working canary there."""
    nothing_known = not any(member.state == SUCCEEDED for member in members)
    covered = {
        member.platform
        for member in members
        if member.wave == 0
        and (
            member.state == SUCCEEDED
            or (member.state == FAILED and not (member.excused and nothing_known))
            or (
                member.state in UNDECIDED
                and not member.excused
                and (not member.absent(policy, now) or doubt(policy, member, now))
            )
        )
    }
    result = []
    for member in members:
        if member.wave and member.state in UNDECIDED and seen[member.device].able and member.platform not in covered:
            covered.add(member.platform)
            member = member.but(wave=0)
        result.append(member)
    return result


MAY_PROCEED = (RUNNING, AWAITING_APPROVAL, STAGED, SUCCEEDED)


def permit(
    policy: Policy, run: Run, members: Sequence[Member], seen: Mapping[str, Observation], now: float
) -> list[Member]:
    """Let devices download, build or switch, within the open waves and the limits.

    An absent or overdue one does not count.
    """
    busy = [m for m in members if m.state == PENDING and not (m.absent(policy, now) or m.overdue(policy, now))]
    downloads = policy.downloads_allowed(len(members)) - sum(not member.downloaded for member in busy)
    builds = (policy.max_builds or len(members)) - sum(m.phase != DOWNLOAD and not m.built for m in busy)
    changed, scored = {}, {(m.platform, m.replaces) for m in members if m.scored and m.state in (SOAKING, SUCCEEDED)}
    for member in sorted((m for m in members if m.state in (QUEUED, PENDING)), key=lambda member: member.wave):
        in_wave = run.state in MAY_PROCEED and member.wave <= run.wave
        may_start = seen[member.device].online and (in_wave or (run.state in MAY_PROCEED and policy.builds_ahead))
        farthest = (TRIAL if policy.has_trial(member.wave) else SERVE) if in_wave and run.activated else BUILD
        if in_wave and (not run.shadowed or (member.shadows and not member.shadow)):
            farthest = SHADOW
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
            replaces = seen[member.device].has_model if member.state == QUEUED else member.replaces
            # A device with no earlier engine has passed no gate, and stands in only for others like it.
            scores = in_wave and not scored & {(member.platform, True), (member.platform, replaces)}
            told = {"replaces": replaces, "scores": scores, "shadows": member.shadows or phase == SHADOW}
            changed[member.device] = member.but(state=PENDING, phase=phase, since=since, **told)
    return [changed.get(member.device, member) for member in members]
