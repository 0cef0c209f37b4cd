"""Requests and answers about model versions."""

from datetime import datetime
from typing import Annotated

from pydantic import Field, StringConstraints

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.manifest import File, Manifest
from jetfleet_protocol.names import Name
from jetfleet_protocol.status import ModelStatus
from jetfleet_protocol.textfiles import Settings
from jetfleet_server.modelfiles.version_settings import VersionSettings

MAX_FILE_BYTES = 64 << 30
MAX_MODEL_FILES = 2000
MAX_SAMPLES = 512
NOT_UPLOADED = "has not been uploaded."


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
    devices: dict[str, ModelStatus]  # those that served it when they last reported
    offline: list[str] = Field(default_factory=list)  # those of them that are offline now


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
