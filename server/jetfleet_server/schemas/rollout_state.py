"""The stored state of a rollout and of each device in it. Times are seconds on the server's clock."""

from typing import Any, Final, Literal, NamedTuple, get_args

from pydantic import Field
from typing_extensions import assert_never

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.messages import BUILD, DOWNLOAD, SHADOW
from jetfleet_protocol.operations import OperationStatus
from jetfleet_protocol.quality import ShadowReport
from jetfleet_protocol.status import Failure, ModelStatus
from jetfleet_server.schemas.rollout_policy import Policy

Ending = Literal["succeeded", "failed", "cancelled", "superseded", "rolling_back", "rolled_back"]
RunState = Literal["running", "paused", "awaiting_approval", "staged", Ending]
MemberState = Literal["queued", "pending", "soaking", "skipped", Ending]
Command = Literal["pause", "resume", "approve", "activate", "cancel", "rollback"]

RUNNING: Final = "running"
PAUSED: Final = "paused"
AWAITING_APPROVAL: Final = "awaiting_approval"
STAGED: Final = "staged"
QUEUED: Final = "queued"
PENDING: Final = "pending"
SOAKING: Final = "soaking"
SKIPPED: Final = "skipped"
SUCCEEDED: Final = "succeeded"
CANCELLED: Final = "cancelled"
SUPERSEDED: Final = "superseded"
ROLLING_BACK: Final = "rolling_back"
ROLLED_BACK: Final = "rolled_back"


def _is_undecided(state: RunState | MemberState) -> bool:
    match state:
        case "running" | "paused" | "awaiting_approval" | "staged" | "queued" | "pending" | "soaking":
            return True
        case "skipped" | "succeeded" | "failed" | "cancelled" | "superseded" | "rolling_back" | "rolled_back":
            return False
        case _:
            assert_never(state)


UNDER_WAY: tuple[RunState, ...] = tuple(filter(_is_undecided, get_args(RunState)))
UNDECIDED: tuple[MemberState, ...] = tuple(filter(_is_undecided, get_args(MemberState)))
BACK = "back"  # beside the protocol's phases: the assignment that this rollout replaced
WINDOW_WAIT_S = 7 * 86400


class Run(Value):
    state: RunState = RUNNING
    since: float
    wave: int = 0  # the last that is open
    last_wave: int = 0
    wave_names: tuple[
        str, ...
    ] = ()  # with waves by a label: its value for each, and empty for the canaries and the rest
    activated: bool = True
    shadowed: bool = True  # False until the first wave's shadows have passed, and no device switches meanwhile
    reason: str = ""
    doubted: tuple[str, ...] | None = None  # set while it is paused as inconclusive
    wakes: bool = False  # it is paused only for want of an online device
    over_budget: bool = False
    reversible: bool = True  # an action, an upgrade or a rebuild is not, so it stops where a version would roll back

    def become(self, state: RunState, now: float, reason: str = "", **changes: Any) -> "Run":
        fresh = {"state": state, "since": now, "reason": reason, "doubted": None, "wakes": False}
        return self.model_copy(update=fresh | changes)


class EngineOutcome(Value):
    state: MemberState = QUEUED
    failure: Failure | None = None


class Member(Value):
    device: str
    wave: int = 0
    state: MemberState = QUEUED
    phase: str | None = None  # how far its assignment lets it go; None while this rollout has none there
    platform: str = ""
    since: float = 0  # its deadline runs from here
    offline_since: float | None = None
    serving_since: float | None = None
    downloaded: bool = False
    built: bool = False
    switching: bool = False
    replaces: bool = False  # it had a version of the model when it started
    scores: bool = False  # it is told to score its engine on the test set before it switches
    scored: bool = False  # it serves an engine that it has scored
    shadows: bool = False  # it has been told to shadow, and so may not switch without a verdict
    shadow: ShadowReport | None = None  # once that has a verdict
    unchanged: bool = False  # it has served this version before, and needs no trial
    excused: bool = False  # an operator has resumed in spite of it
    failure: Failure | None = None
    result: OperationStatus | None = None  # of an action or an upgrade, once it has ended
    engines: dict[str, EngineOutcome] = Field(default_factory=dict)  # of a rebuild, by model

    def but(self, state: MemberState | None = None, **changes: Any) -> "Member":
        return self.model_copy(update=changes | {"state": state or self.state})

    @property
    def open(self) -> bool:
        return self.state in UNDECIDED or self.phase == BACK

    @property
    def parked(self) -> bool:
        """Whether the device has done all that it is allowed to, and waits for the rollout."""
        done = {DOWNLOAD: self.downloaded, BUILD: self.built, SHADOW: self.shadow is not None}
        return self.state == PENDING and done.get(self.phase or "", False)

    def absent(self, policy: Policy, now: float) -> bool:
        return self.offline_since is not None and now - self.offline_since >= policy.offline_grace_s

    def deadline(self, policy: Policy) -> float:
        waits = WINDOW_WAIT_S if policy.window and self.built else 0
        if self.phase == SHADOW:
            return self.since + policy.deadline_s + policy.quality.shadow_s
        return self.since + policy.deadline_s + (policy.soak_in(self.wave) if self.state == SOAKING else waits)

    def overdue(self, policy: Policy, now: float) -> bool:
        started = self.open and self.state != QUEUED and not self.parked
        return started and (self.offline_since or now) > self.deadline(policy)

    def awaited(self, policy: Policy, now: float) -> bool:
        return self.open and not (self.excused or self.absent(policy, now) or self.overdue(policy, now))


class Observation(NamedTuple):
    online: bool = False
    has_model: bool = False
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
