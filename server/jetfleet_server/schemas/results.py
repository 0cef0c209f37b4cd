"""Requests and answers about results and jobs."""

from datetime import datetime

from pydantic import Field, field_validator

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.jobs import Job, JobStatus, Reporting
from jetfleet_protocol.names import Name
from jetfleet_server.schemas.common import Period, Selectors
from jetfleet_server.schemas.settings import Selection

NEXT_AFTER_HEADER = "Jetfleet-Next-After"


class RecordView(Value):
    """A result or an event. The device's own fields stand beside these."""

    model_config = Value.model_config | {"extra": "allow"}

    id: int
    device: str
    stream: str
    sequence: int
    time: datetime


class RecordFilter(Period):
    device: str | None = None
    select: Selectors = ()  # by the devices' present labels
    model: Name | None = None
    version: int | None = Field(default=None, ge=1, lt=1 << 31)
    job: Name | None = None
    type: Name | None = None
    label: str | None = None
    min_score: float | None = Field(default=None, ge=0, le=1)
    after: int | None = Field(
        default=None, ge=0, lt=1 << 62, description="The cursor: a result's id, or the last Jetfleet-Next-After."
    )
    before: int | None = Field(default=None, ge=0, lt=1 << 62, description="A result's id, for paging backwards.")
    limit: int = Field(default=100, ge=1, le=10_000)


class JobRequest(Selection):
    job: Job

    @field_validator("job")
    @classmethod
    def _standard_cron(cls, job: Job) -> Job:
        from jetfleet_protocol.cron import require_standard  # APScheduler would slow every command's start

        if job.cron is not None:
            require_standard(job.cron)
        return job


class ReportingRequest(Selection):
    reporting: Reporting


class JobView(Value):
    job: Job | None  # None where it is the applications' results that are sent
    reporting: Reporting
    select: str
    devices: dict[str, JobStatus | None]
    off: list[str] = Field(default_factory=list)  # selectors for which it was turned off later
