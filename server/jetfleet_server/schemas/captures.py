"""Requests and answers about captured frames."""

from datetime import datetime
from typing import Annotated

from pydantic import Field

from jetfleet_protocol.captures import Captured
from jetfleet_protocol.encoding import Value
from jetfleet_protocol.jobs import Capturing
from jetfleet_protocol.names import Name
from jetfleet_protocol.textfiles import Settings
from jetfleet_server.schemas.settings import Selection

MAX_PAGE = 1000


class CapturingRequest(Selection):
    capturing: Capturing


class CapturingView(Value):
    capturing: Capturing
    select: str
    devices: list[str]
    unwilling: list[str]  # those of them that have not reported `capture = true`


class CaptureFilter(Value):
    model: Name | None = None
    device: Name | None = None
    after: int = Field(default=0, ge=0, lt=1 << 62)  # an id
    limit: int = Field(default=100, ge=1, le=MAX_PAGE)


class CaptureDeletion(Settings):
    """Whatever matches all that is given. With nothing, that is every capture."""

    ids: tuple[Annotated[int, Field(ge=0, lt=1 << 62)], ...] = Field(default=(), max_length=MAX_PAGE)
    model: Name | None = None
    device: Name | None = None


class CaptureView(Captured):
    id: int
    device: str
    time: datetime
    size: int
