"""Requests and answers about results and jobs."""

from datetime import datetime

from pydantic import AwareDatetime, Field, field_validator

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.jobs import Job, JobStatus, Reporting
from jetfleet_protocol.names import Name
from jetfleet_protocol.textfiles import Settings

NEXT_AFTER_HEADER = "Jetfleet-Next-After"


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

    @field_validator("job")
    @classmethod
    def _standard_cron(cls, job: Job) -> Job:
        from jetfleet_protocol.cron import require_standard  # APScheduler would slow every command's start

        if job.cron is not None:
            require_standard(job.cron)
        return job


class ReportingRequest(Settings):
    reporting: Reporting
    select: tuple[str, ...] = Field(default=(), max_length=64)


class JobView(Value):
    job: Job | None  # None where it is the applications' results that are sent
    reporting: Reporting
    select: str
    devices: dict[str, JobStatus | None]
