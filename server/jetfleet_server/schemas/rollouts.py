"""Requests and answers about rollouts, pins, rebuilds, undeploying and pruning."""

from datetime import datetime
from typing import Any

from pydantic import Field, field_serializer

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.names import Name
from jetfleet_protocol.operations import OperationStatus
from jetfleet_protocol.quality import ShadowReport
from jetfleet_protocol.status import Failure, ModelStatus
from jetfleet_protocol.textfiles import Settings
from jetfleet_server.schemas.common import Note, Selectors
from jetfleet_server.schemas.rollout_policy import Policy, Quality

MAX_TOGETHER = 8


class PruneRequest(Settings):
    model: Name | None = None
    keep: int = Field(default=3, ge=1)
    dry_run: bool = False


class PruneView(Value):
    versions: list[str]
    bytes: int


class UndeployRequest(Settings):
    select: Selectors = ()
    dry_run: bool = False


class UndeployView(Value):
    model: str
    devices: list[str]
    pinned: list[str]  # these keep it


class Holder(Value):
    """A device that is not seen without a model."""

    device: str
    why: str
    expected_to_go: bool


class PinRequest(Settings):
    model: str = ""  # all, NAME as it is now, or NAME:VERSION
    allow_interface_change: bool = False
    allow_weak_check: bool = False
    max_error_rate: float | None = Field(default=None, ge=0, le=1)
    max_slowdown: float | None = Field(default=None, ge=1)
    max_accuracy_drop: float | None = Field(default=None, ge=0, le=1)


class PinView(Value):
    rollout: int | None


class StartRequest(Settings):
    """What the start of any rollout takes."""

    select: Selectors = ()
    policy: Policy = Policy()
    note: Note = ""

    @field_serializer("policy")
    def _whole(self, policy: Policy) -> Any:
        return policy.in_full()


class RolloutRequest(StartRequest):
    model: str
    together: tuple[str, ...] = Field(default=(), max_length=MAX_TOGETHER - 1)  # more versions, which switch with it
    allow_empty: bool = False  # prepare it for devices that do not exist yet
    require_verified: bool = False
    supersede: bool = False
    allow_interface_change: bool = False
    allow_weak_check: bool = False
    force: bool = False


class PlannedWindow(Value):
    """When the window next opens for some devices."""

    group: str  # their value of the label that makes the waves, or else of `site`
    zone: str | None  # None where a device has not said
    zone_from: str  # the window, the label or the device's clock
    opens_at: datetime | None
    devices: list[str]


class PlannedDevice(Value):
    device: str
    wave: int | None  # None for one that is left out
    online: bool
    platform: str | None
    bytes: int


class Refusal(Value):
    cause: str
    remedy: str


class PlanView(Value):
    kind: str = "models"
    model: str
    together: list[str] = Field(default_factory=list)
    verdict: str
    policy: Policy
    canary_soak_s: float = 0
    quality: Quality = Quality()
    accuracy: str = ""  # the version's figures on the model's test set
    wave_names: tuple[str, ...] = ()
    windows: list[PlannedWindow] = Field(default_factory=list)
    joins: int | None = None  # the rollout that the request repeats
    devices: list[PlannedDevice]
    refusals: list[Refusal]


class RebuildRequest(Settings):
    model: Name | None = None
    select: Selectors = ()
    at_once: int = Field(default=5, ge=1, le=100_000)


class TargetView(Value):
    device: str
    model: str
    state: str
    online: bool
    platform: str | None
    status: ModelStatus | None
    failure: Failure | None
    wave: int = 1
    shadow: ShadowReport | None = None
    result: OperationStatus | None = None  # of an action or an upgrade
    waiting_for: str = ""  # empty once nothing more is expected of it
    shortfall: str = ""  # why it is not seen in the state that its rollout names
    left_out: str = ""  # why its rollout leaves it alone


class ProgressView(Value):
    """What a rollout and a rebuild have in common."""

    id: int
    state: str
    created_at: datetime
    counts: dict[str, int]
    devices: list[TargetView]  # empty in a listing
    reason: str = ""

    @property
    def title(self) -> str:
        return f"Rebuild {self.id}"

    @property
    def stage(self) -> str:
        return self.state.replace("_", " ")


class NoteView(Value):
    time: datetime
    who: str
    text: str


class RolloutView(ProgressView):
    kind: str = "models"  # or action, upgrade or rebuild, which have a subject in place of a model and a version
    subject: str = ""
    model: str
    version: int
    together: list[str] = Field(default_factory=list)  # the other versions that it moves
    verdict: str
    select: str
    policy: Policy
    canary_soak_s: float = 0
    quality: Quality = Quality()
    accuracy: str = ""
    note: str = ""
    waves_by: str | None = None
    wave_names: tuple[str, ...] = ()
    wave: int
    waves: int
    standing: bool
    commands: list[str]  # those that apply now
    finished_at: datetime | None
    timeline: list[NoteView]
    joined: bool = False  # in the answer to a start that repeats an earlier one

    @property
    def title(self) -> str:
        return f"Rollout {self.id} of {self.versions}"

    @property
    def versions(self) -> str:
        return self.subject or " and ".join([f"{self.model}:{self.version}", *self.together])

    @property
    def stage(self) -> str:
        return (
            f"{super().stage}, wave {wave_title(self.wave_names, self.wave)} of {self.waves}"
            if self.waves > 1
            else super().stage
        )


def wave_title(names: tuple[str, ...], wave: int) -> str:
    """`wave` counts from 1."""
    return f"{wave} ({names[wave - 1]})" if wave <= len(names) and names[wave - 1] else str(wave)
