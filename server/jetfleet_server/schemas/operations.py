"""Requests and answers about actions and the agent's releases."""

from datetime import datetime

from pydantic import Field

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.manifest import File
from jetfleet_protocol.names import Name
from jetfleet_protocol.textfiles import Settings
from jetfleet_server.schemas.rollouts import StartRequest

MAX_RELEASE_BYTES = 2 << 30


class ReleaseRequest(Settings):
    file: File


class ReleaseView(Value):
    version: str
    kind: str  # wheel or bundle
    size: int
    sha256: str
    created_at: datetime
    devices: int  # that run this version


class OperationRequest(StartRequest):
    skip_unable: bool = False  # leave out the devices that do not allow it, and do not refuse


class ActionRequest(OperationRequest):
    name: Name


class UpgradeRequest(OperationRequest):
    version: str = Field(max_length=64)
    allow_downgrade: bool = False
