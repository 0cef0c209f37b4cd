"""Requests and answers about operators and the audit log."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.names import Name
from jetfleet_protocol.textfiles import Settings

Role = Literal["viewer", "operator", "admin"]
ROLES = ("viewer", "operator", "admin")  # each may do what those before it may


class OperatorRequest(Settings):
    name: Name
    role: Role = "operator"
    expires_in_s: float | None = Field(default=None, gt=0, le=10 * 366 * 86400)


class OperatorView(Value):
    name: str
    role: str
    token: str | None = None  # only when it is made
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None


class AuditView(Value):
    id: int
    time: datetime
    who: str
    address: str
    action: str
    detail: str
    status: int | None  # HTTP's; None if the server stopped before it had answered
