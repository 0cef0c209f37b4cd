"""All that a rollout remembers, and all that it is told. Times are seconds on the server's clock."""

from typing import Any, NamedTuple

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.messages import BUILD, DOWNLOAD
from jetfleet_protocol.status import Failure, ModelStatus
from jetfleet_server.rules.outcomes import PENDING, QUEUED, RUNNING
from jetfleet_server.rules.rollout.policy import Policy

PAUSED, AWAITING_APPROVAL, STAGED = "paused", "awaiting_approval", "staged"
ROLLING_BACK, ROLLED_BACK, CANCELLED = "rolling_back", "rolled_back", "cancelled"
SOAKING, SKIPPED = "soaking", "skipped"
UNDER_WAY = (RUNNING, PAUSED, AWAITING_APPROVAL, STAGED)
UNDECIDED = (QUEUED, PENDING, SOAKING)
BACK = "back"  # beside the protocol's phases: the assignment that this rollout replaced
WINDOW_WAIT_S = 7 * 86400


class Run(Value):
    state: str = RUNNING
    since: float
    wave: int = 0  # the last that is open
    last_wave: int = 0
    activated: bool = True
    reason: str = ""
    doubted: tuple[str, ...] | None = None  # set while it is paused as inconclusive
    wakes: bool = False  # it is paused only for want of an online device
    over_budget: bool = False

    def become(self, state: str, now: float, reason: str = "", **changes: Any) -> "Run":
        fresh = {"state": state, "since": now, "reason": reason, "doubted": None, "wakes": False}
        return self.model_copy(update=fresh | changes)


class Member(Value):
    device: str
    wave: int = 0
    state: str = QUEUED
    phase: str | None = None  # how far its assignment lets it go; None while this rollout has none there
    platform: str = ""
    since: float = 0  # its deadline runs from here
    offline_since: float | None = None
    serving_since: float | None = None
    downloaded: bool = False
    built: bool = False
    switching: bool = False
    unchanged: bool = False  # it has served this version before, and needs no trial
    excused: bool = False  # an operator has resumed in spite of it
    failure: Failure | None = None

    def but(self, **changes: Any) -> "Member":
        return self.model_copy(update=changes)

    @property
    def open(self) -> bool:
        return self.state in UNDECIDED or self.phase == BACK

    @property
    def parked(self) -> bool:
        """It has done all that it may, and waits for the rollout."""
        return self.state == PENDING and {DOWNLOAD: self.downloaded, BUILD: self.built}.get(self.phase or "", False)

    def absent(self, policy: Policy, now: float) -> bool:
        return self.offline_since is not None and now - self.offline_since >= policy.offline_grace_s

    def overdue(self, policy: Policy, now: float) -> bool:
        waits = WINDOW_WAIT_S if policy.window and self.built else 0
        extra = policy.soak_in(self.wave) if self.state == SOAKING else waits
        started = self.open and self.state != QUEUED and not self.parked
        return started and (self.offline_since or now) - self.since > policy.deadline_s + extra

    def awaited(self, policy: Policy, now: float) -> bool:
        return self.open and not (self.excused or self.absent(policy, now) or self.overdue(policy, now))


class Seen(NamedTuple):
    online: bool = False
    usable: bool = True  # its runtime works
    platform: str = ""
    status: ModelStatus | None = None  # only if reported under the document with the member's phase
    owned: bool = False  # the assignment is this rollout's
    outranked: bool = False  # it is a later rollout's
    pinned: bool = False
    engaged: bool = False  # an earlier rollout must first give it a good version
    restored: bool = False  # under that document, it serves what it is assigned

    @property
    def able(self) -> bool:
        return self.online and self.usable


class Turn(NamedTuple):
    run: Run
    members: list[Member]
