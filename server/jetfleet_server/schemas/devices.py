"""Requests and answers about devices and enrolment tokens."""

from datetime import datetime
from typing import Annotated, Any

from pydantic import Field, StringConstraints

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.jobs import JobStatus
from jetfleet_protocol.names import Name
from jetfleet_protocol.status import CacheStatus, Failure, Finding, ModelStatus, Platform
from jetfleet_protocol.textfiles import Settings
from jetfleet_server.schemas.common import Selectors
from jetfleet_server.schemas.results import RecordView
from jetfleet_server.schemas.settings import SettingView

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


class GrantView(Value):
    """An enrolment token that can still be used."""

    id: str
    labels: dict[str, str]
    uses_left: int
    replaces: str | None
    expires_at: datetime


class LabelChange(Settings):
    labels: dict[Name, LabelValue | None] = Field(max_length=MAX_LABELS)  # None removes one


class LabelsRequest(LabelChange):
    select: Selectors = Field(min_length=1)


class RevocationRequest(Settings):
    devices: tuple[Name, ...] = Field(min_length=1, max_length=10_000)


class ChangeView(Value):
    """How long one thing held on a device, and who caused it."""

    kind: str  # model, platform, agent, setting, label or enrolment
    subject: str
    value: str  # empty where it was removed
    start: datetime
    end: datetime | None  # None while it holds
    rollout: int | None = None
    who: str = ""
    how: str = ""
    note: str = ""

    @property
    def what(self) -> str:
        if self.kind == "model":
            return f"{self.subject}:{self.value}" if self.value else f"no {self.subject}"
        if self.kind == "label":
            return f"label {self.subject}={self.value}" if self.value else f"no label {self.subject}"
        if self.kind == "setting":
            return f"{self.subject}: {self.value or 'not set'}"
        return f"agent {self.value}" if self.kind == "agent" else self.value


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
    zone: str | None = None  # of its own clock


class DeviceDetail(DeviceView):
    enrolled_at: datetime
    cache: CacheStatus | None
    assigned: dict[str, int]
    pins: list[str]  # model names, or * for all
    records_dropped: int
    events: list[RecordView]
    settings: list[SettingView] = Field(default_factory=list)  # those in force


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
