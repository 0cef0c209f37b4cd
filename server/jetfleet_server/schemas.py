"""The bodies of the HTTPS API. `--json` prints these."""

from datetime import datetime
from typing import Annotated, Any

from pydantic import AwareDatetime, Field, StringConstraints

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.jobs import Job, JobStatus, Reporting
from jetfleet_protocol.manifest import File, Manifest
from jetfleet_protocol.names import Name
from jetfleet_protocol.status import CacheStatus, Failure, Finding, ModelStatus, Platform
from jetfleet_protocol.textfiles import Settings
from jetfleet_server.rules.rollout.policy import Policy
from jetfleet_server.version_settings import VersionSettings

MAX_FILE_BYTES = 64 << 30
MAX_MODEL_FILES = 2000
MAX_SAMPLES = 512
MAX_LABELS = 64

LabelValue = Annotated[str, StringConstraints(min_length=1, max_length=128)]


class TokenRequest(Settings):
    labels: dict[Name, LabelValue] = Field(default_factory=dict, max_length=MAX_LABELS)
    uses: int | None = Field(default=None, ge=1, le=1_000_000)  # one, or one for each device that it replaces
    expires_in_s: float = Field(default=7 * 86400, gt=0, le=10 * 366 * 86400)
    replaces: str | None = Field(default=None, min_length=1, max_length=20_000)  # a device's id, or a selector


class TokenView(Value):
    token: str
    id: str
    uses: int
    expires_at: datetime


class LabelChange(Settings):
    labels: dict[Name, LabelValue | None] = Field(max_length=MAX_LABELS)  # None removes one


class RecordView(Value):
    """A result or an event. The device's own fields stand beside these."""

    model_config = Value.model_config | {"extra": "allow"}

    id: int
    device: str
    stream: str
    sequence: int
    time: datetime


class RecordFilter(Value):
    device: str | None = None
    model: Name | None = None
    job: Name | None = None
    type: Name | None = None
    label: str | None = None
    min_score: float | None = Field(default=None, ge=0, le=1)
    since: AwareDatetime | None = None
    after: int | None = Field(default=None, ge=0, lt=1 << 62)  # an id; without it, the latest are given
    limit: int = Field(default=100, ge=1, le=10_000)


class JobRequest(Settings):
    job: Job
    select: tuple[str, ...] = Field(default=(), max_length=64)


class ReportingRequest(Settings):
    reporting: Reporting
    select: tuple[str, ...] = Field(default=(), max_length=64)


class DutyView(Value):
    job: Job | None  # None where it is the applications' results that are sent
    reporting: Reporting
    select: str
    devices: dict[str, JobStatus | None]


class DeviceView(Value):
    id: str
    online: bool
    last_seen: datetime | None
    labels: dict[str, str]
    platform: Platform | None = None
    telemetry: dict[str, Any]
    bytes_up: int = 0  # of payload, since it enrolled
    bytes_down: int = 0
    local_url: str | None = None
    models: dict[str, ModelStatus] = Field(default_factory=dict)
    jobs: dict[str, JobStatus] = Field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    needs_reboot: bool = False
    agent_version: str | None = None


class DeviceDetail(DeviceView):
    enrolled_at: datetime
    cache: CacheStatus | None
    assigned: dict[str, int]
    pins: list[str]  # model names, or * for all
    records_dropped: int
    events: list[RecordView]


class PlatformModel(Value):
    """How one version fares on the devices of one platform."""

    name: str
    version: int
    devices: int
    builds: bool | None  # None until a device has got that far
    passes: bool | None
    precision: str | None
    latency_ms: float | None
    failure: Failure | None


class PlatformView(Value):
    platform: Platform
    devices: list[str]
    models: list[PlatformModel]


class PushRequest(Settings):
    name: Name
    files: tuple[File, ...] = Field(min_length=1, max_length=MAX_MODEL_FILES)
    samples: tuple[File, ...] = Field(default=(), max_length=MAX_SAMPLES)
    expected: tuple[File, ...] = Field(default=(), max_length=MAX_SAMPLES)
    labels: tuple[Annotated[str, StringConstraints(max_length=1000)], ...] = Field(default=(), max_length=100_000)
    calibration_cache: File | None = None
    settings: VersionSettings = VersionSettings()

    @property
    def uploads(self) -> tuple[File, ...]:
        return (*self.files, *self.samples, *self.expected, *filter(None, [self.calibration_cache]))


class VersionView(Value):
    name: str
    version: int
    digest: str
    precision: str
    size: int
    created_at: datetime
    warnings: list[str]
    manifest: Manifest
    devices: dict[str, ModelStatus]  # those that serve it


class Obstacle(Value):
    operator: str
    node: str
    cause: str
    remedy: str
    certain: bool


class Forecast(Value):
    """Whether one platform will parse a version."""

    platform: str
    devices: list[str]
    parses: str  # yes, maybe or no
    graph: str  # the one that it would build
    obstacles: list[Obstacle]
    notes: list[str]


class CheckView(Value):
    model: str
    fleet: list[Forecast]
    jetpacks: list[Forecast]


class PushView(VersionView):
    created: bool
    check: CheckView


class PruneRequest(Settings):
    model: Name | None = None
    keep: int = Field(default=3, ge=1)
    dry_run: bool = False


class PruneView(Value):
    versions: list[str]
    bytes: int


class UndeployRequest(Settings):
    select: tuple[str, ...] = Field(default=(), max_length=64)
    dry_run: bool = False


class UndeployView(Value):
    model: str
    devices: list[str]
    pinned: list[str]  # these keep it


class PinRequest(Settings):
    model: str = ""  # all, NAME as it is now, or NAME:VERSION
    allow_interface_change: bool = False
    allow_weak_check: bool = False
    max_error_rate: float | None = Field(default=None, ge=0, le=1)
    max_slowdown: float | None = Field(default=None, ge=1)


class PinView(Value):
    rollout: int | None


class RolloutRequest(Settings):
    model: str
    select: tuple[str, ...] = Field(default=(), max_length=64)
    policy: Policy = Policy()
    require_verified: bool = False
    supersede: bool = False
    allow_interface_change: bool = False
    allow_weak_check: bool = False
    force: bool = False


class PlannedDevice(Value):
    device: str
    wave: int | None  # None for one that is pinned
    online: bool
    platform: str | None
    bytes: int


class Refusal(Value):
    cause: str
    remedy: str


class PlanView(Value):
    model: str
    verdict: str
    policy: Policy
    devices: list[PlannedDevice]
    refusals: list[Refusal]


class RebuildRequest(Settings):
    model: Name | None = None
    select: tuple[str, ...] = Field(default=(), max_length=64)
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
    waiting_for: str = ""  # empty once nothing more is expected of it


class Campaign(Value):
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


class RolloutView(Campaign):
    model: str
    version: int
    verdict: str
    select: str
    policy: Policy
    wave: int
    waves: int
    standing: bool
    commands: list[str]  # those that apply now
    finished_at: datetime | None
    timeline: list[NoteView]

    @property
    def title(self) -> str:
        return f"Rollout {self.id} of {self.model}:{self.version}"

    @property
    def stage(self) -> str:
        return f"{super().stage}, wave {self.wave} of {self.waves}" if self.waves > 1 else super().stage
