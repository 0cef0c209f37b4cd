"""Who goes first."""

import math
import zlib
from collections.abc import Mapping, Sequence, Set

from jetfleet_protocol.status import FAILED
from jetfleet_server.rules.outcomes import SUCCEEDED
from jetfleet_server.rules.rollout.gates import doubt
from jetfleet_server.rules.rollout.policy import Policy, share_of
from jetfleet_server.rules.rollout.state import SKIPPED, UNDECIDED, Member, Run, Seen, Turn


def first_turn(policy: Policy, seen: Mapping[str, Seen], volunteers: Set[str], now: float) -> Turn:
    """Online devices go before offline ones, and by a hash, so that a wave is not one site's."""
    order = sorted(
        (device for device in seen if not seen[device].pinned),
        key=lambda device: (not seen[device].able, device not in volunteers, zlib.crc32(device.encode()), device),
    )
    canaries = {seen[device].platform: device for device in reversed(order) if seen[device].able}
    order.sort(key=lambda device: device not in canaries.values())
    totals = [max(1, len(canaries))]
    for wave in policy.waves:
        totals.append(max(totals[-1], math.ceil(share_of(wave, len(order)))))
    ends = sorted({total for total in totals[1:] if total < len(order)})
    members = [
        newcomer(device, sum(place >= end for end in ends), seen[device], now, policy)
        for place, device in enumerate(order)
    ]
    members += [Member(device=device, wave=len(ends), state=SKIPPED) for device in seen if seen[device].pinned]
    return Turn(Run(since=now, last_wave=len(ends), activated=not policy.stage), members)


def newcomer(device: str, wave: int, seen: Seen, now: float, policy: Policy) -> Member:
    """One that is offline already gets no grace."""
    offline_since = None if seen.able else now - policy.offline_grace_s - 1
    return Member(device=device, wave=wave, platform=seen.platform, since=now, offline_since=offline_since)


def with_canaries(policy: Policy, members: Sequence[Member], seen: Mapping[str, Seen], now: float) -> list[Member]:
    """While the first wave is open, each platform that is online has a member in it that can still tell something."""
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
