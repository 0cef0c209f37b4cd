"""Requests and answers about alerts, webhooks and telemetry history."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.names import Name
from jetfleet_protocol.textfiles import Settings
from jetfleet_server.schemas.common import Selectors
from jetfleet_server.schemas.rollout_policy import YEAR_S
from jetfleet_server.schemas.rollouts import RolloutView
from jetfleet_server.schemas.settings import Selection


class AlertView(Value):
    id: int
    device: str
    kind: str
    subject: str
    title: str
    severity: str
    message: str
    remedy: str
    fired_at: datetime
    cleared_at: datetime | None = None
    began_at: datetime | None = None  # these two are its condition's, without the delays
    ended_at: datetime | None = None
    silenced: bool = False


class AlertGroup(Value):
    """The alerts of one kind."""

    kind: str
    title: str
    severity: str
    count: int  # of devices
    devices: list[str]  # the first 100
    where: str  # a label that they have in common
    example: str  # the first device's message
    remedy: str
    since: datetime


class RuleRequest(Settings):
    select: Selectors = ()
    threshold: float | None = Field(default=None, lt=1e12)
    after_s: float | None = Field(default=None, ge=0, le=YEAR_S)
    off: bool = False


class RuleView(Value):
    kind: str
    select: str | None  # None for the default, and empty for every device
    threshold: float | None
    unit: str
    after_s: float | None
    off: bool = False


class SilenceRequest(Settings):
    kind: str | None = None
    select: Selectors = ()
    for_s: float = Field(gt=0, le=YEAR_S)
    reason: str = Field(default="", max_length=500)


class SilenceView(Value):
    id: int
    kind: str | None
    select: str
    until: datetime
    who: str
    reason: str


class WebhookRequest(Selection):
    name: Name
    severity: Literal["warning", "error"] = "warning"  # the least that it is told of
    url: str = Field(max_length=2000)


class WebhookView(Value):
    name: str
    host: str  # the rest of the address is often a secret
    select: str = ""
    severity: str = "warning"
    secret: str | None = None  # only when it is made
    waiting: int = 0
    last_error: str | None = None
    delivered_at: datetime | None = None


class Point(Value):
    time: datetime
    mean: float
    low: float
    high: float
    weight: int = 1  # the samples in it; for an error rate, the requests


class History(Value):
    start: datetime
    end: datetime
    step_s: float  # points that are much further apart have a gap between them
    hourly_before: datetime
    series: dict[str, list[Point]]


class FleetStatus(Value):
    held: bool  # after a restore
    devices: int
    online: int
    troubled: int  # devices with an alert that is not silenced
    silenced: int
    alerts: list[AlertGroup]
    serving: dict[str, dict[int, int]]  # devices by model and version, as last reported
    serving_offline: dict[str, dict[int, int]] = Field(default_factory=dict)  # how many of those are offline now
    rollouts: list[RolloutView]  # those under way
