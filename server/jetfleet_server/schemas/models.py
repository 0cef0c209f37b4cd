"""Requests and answers about model versions."""

from datetime import datetime
from typing import Annotated

from pydantic import Field, StringConstraints, model_validator

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.manifest import File, Manifest
from jetfleet_protocol.names import Name
from jetfleet_protocol.status import ModelStatus
from jetfleet_protocol.textfiles import Settings
from jetfleet_server.modelfiles.metadata import Metadata
from jetfleet_server.modelfiles.version_settings import VersionSettings
from jetfleet_server.schemas.accuracy import AccuracyView, SetUpload
from jetfleet_server.schemas.common import Note

MAX_FILE_BYTES = 64 << 30
MAX_MODEL_FILES = 2000
MAX_SAMPLES = 512
NOT_UPLOADED = "has not been uploaded."


class PushRequest(Settings):
    name: Name
    note: Note = ""
    base: str | None = Field(default=None, max_length=200)  # NAME:VERSION, which gives whatever is not given here
    files: tuple[File, ...] = Field(default=(), max_length=MAX_MODEL_FILES)
    samples: tuple[File, ...] = Field(default=(), max_length=MAX_SAMPLES)
    expected: tuple[File, ...] = Field(default=(), max_length=MAX_SAMPLES)
    labels: tuple[Annotated[str, StringConstraints(max_length=1000)], ...] = Field(default=(), max_length=100_000)
    labels_from_one: bool = False
    calibration_cache: File | None = None
    test_set: SetUpload | None = None  # becomes the model's, in place of any other
    settings: VersionSettings = VersionSettings()
    metadata: Metadata | None = None  # from the files beside the model

    @model_validator(mode="after")
    def _has_a_model(self) -> "PushRequest":
        if not (self.files or self.base):
            raise ValueError("give the model's files, or a base version")
        return self

    @property
    def uploads(self) -> tuple[File, ...]:
        return (
            *self.files,
            *self.samples,
            *self.expected,
            *filter(None, [self.calibration_cache, self.test_set.file if self.test_set else None]),
        )


class VersionView(Value):
    name: str
    version: int
    digest: str
    precision: str
    size: int
    created_at: datetime
    note: str = ""
    warnings: list[str]
    manifest: Manifest
    devices: dict[str, ModelStatus]  # those that served it when they last reported
    offline: list[str] = Field(default_factory=list)  # those of them that are offline now
    accuracy: AccuracyView | None = None  # on the model's present test set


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
    sources: dict[str, list[str]] = Field(default_factory=dict)  # the settings that were not given, by their origin
    check: CheckView
