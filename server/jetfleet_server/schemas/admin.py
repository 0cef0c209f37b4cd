"""Requests and answers about recovery after a restore."""

from pydantic import Field

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.textfiles import Settings
from jetfleet_server.schemas.common import Selectors


class RecoveryRequest(Settings):
    select: Selectors = ()


class AheadDevice(Value):
    device: str
    differences: list[str]


class RecoveryView(Value):
    held: bool
    ahead: list[AheadDevice]
    in_step: int
    unheard: list[str]
    settled: list[str] = Field(default_factory=list)  # by this request
