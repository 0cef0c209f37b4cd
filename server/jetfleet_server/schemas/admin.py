"""Requests and answers about recovery after a restore."""

from pydantic import Field

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.textfiles import Settings


class RecoveryRequest(Settings):
    select: tuple[str, ...] = Field(default=(), max_length=64)


class AheadDevice(Value):
    device: str
    differences: list[str]


class RecoveryView(Value):
    held: bool
    ahead: list[AheadDevice]
    in_step: int
    unheard: list[str]
    settled: list[str] = Field(default_factory=list)  # by this request
