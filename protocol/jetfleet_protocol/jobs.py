"""A model run on a schedule by the device itself."""

import math
from datetime import datetime, timezone
from typing import Annotated, Any

from pydantic import Field, model_validator

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import Manifest
from jetfleet_protocol.names import Name

MAX_JOBS = 16  # on one device
MAX_RAW_VALUES = 8192  # in one result; as JSON they stay under a record's 256 KiB


class Reporting(Value):
    """Which single results of a model are sent."""

    model: Name
    sample: float = Field(default=1, ge=0, le=1)
    min_score: float | None = Field(default=None, ge=0, le=1)


class Job(Reporting):
    name: Name
    source: Name  # one of those in the device's own configuration
    every_s: float | None = Field(default=None, ge=0.01, le=366 * 86400)
    cron: str | None = Field(default=None, max_length=200)

    @model_validator(mode="after")
    def _one_schedule(self) -> "Job":
        if (self.every_s is None) == (self.cron is None):
            raise ValueError("give either --every or --cron")
        if self.cron is not None and not trigger_for(self).get_next_fire_time(None, datetime.now(timezone.utc)):
            raise ValueError("that cron line names a day that never comes")
        return self


class Capturing(Value):
    """Which frames of a model are kept for the next training run."""

    model: Name
    min_score: float = Field(default=0, ge=0, le=1)
    max_score: float = Field(default=0.6, ge=0, le=1)
    per_day: int = Field(default=100, ge=1, le=10_000)

    @model_validator(mode="after")
    def _a_band(self) -> "Capturing":
        if self.min_score > self.max_score:
            raise ValueError(f"--min-score is above --max-score, which is {self.max_score:g}")
        return self


Score = Annotated[float, Field(ge=0, le=1)]


class Thresholds(Value):
    """The thresholds of one model on one device. They take the place of any version's own."""

    model: Name
    threshold: Score | None = None
    by_class: dict[str, Score] = Field(default_factory=dict)  # by label, since a class's number can change


class JobStatus(Value):
    state: str  # waiting, running, failing or finished
    problem: str | None = None
    backlog: int = Field(default=0, ge=0, lt=1 << 62)  # about how many files wait
    missing_source: Name | None = None

    def __str__(self) -> str:
        text = f"{self.state}, about {self.backlog:,} files to go" if self.backlog else self.state
        return f"{text}: {self.problem}" if self.problem else text


def require_storable(manifest: Manifest, values: int | None = None) -> None:
    """Refuse raw outputs that a result cannot hold. Without a count, dynamic dimensions are taken to be 1."""
    if values is None:
        values = sum(math.prod(map(abs, spec.shape or ())) for spec in manifest.outputs)
    if manifest.task.kind == "raw" and values > MAX_RAW_VALUES:
        raise JetfleetError(
            f"{manifest.reference} answers with {values:,} raw values, and a job's result holds {MAX_RAW_VALUES:,}.",
            "Push it with a --task that decodes them, export it with smaller outputs, or use the client.",
        )


def trigger_for(job: Job) -> Any:
    """Make the scheduler's trigger for a job. A cron line is read in the device's time zone."""
    from apscheduler.triggers.interval import IntervalTrigger

    from jetfleet_protocol.cron import Cron

    return IntervalTrigger(seconds=job.every_s, timezone=timezone.utc) if job.every_s else Cron(job.cron or "")
