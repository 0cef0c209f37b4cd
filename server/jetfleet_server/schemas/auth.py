"""Requests and answers about operators and the audit log."""

from datetime import datetime
from typing import Literal

from pydantic import Field, model_validator

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.names import Name
from jetfleet_protocol.textfiles import Settings
from jetfleet_server.schemas.common import Period

Role = Literal["viewer", "operator", "admin"]
ROLES = ("viewer", "operator", "admin")  # each may do what those before it may


LONGEST_S = 10 * 366 * 86400


class OperatorRequest(Settings):
    name: Name
    role: Role = "operator"
    expires_in_s: float | None = Field(default=None, gt=0, le=LONGEST_S)
    models: tuple[Name, ...] = Field(default=(), max_length=100)  # the only ones that it may change

    @model_validator(mode="after")
    def _only_operators_are_limited(self) -> "OperatorRequest":
        if self.models and self.role != "operator":
            raise ValueError("only the role operator can be limited to models")
        return self


class RenewalRequest(Settings):
    expires_in_s: float | None = Field(default=None, gt=0, le=LONGEST_S)  # by default, as long as the last one had
    overlap_s: float = Field(default=86400, ge=0, le=LONGEST_S)  # for which the old token goes on working


class AuditFilter(Period):
    who: Name | None = None
    device: Name | None = None
    model: Name | None = None
    limit: int = Field(default=100, ge=1, le=100_000)


class OperatorView(Value):
    name: str
    role: str
    models: list[str] = Field(default_factory=list)
    token: str | None = None  # only when it is made
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None


class AuditView(Value):
    id: int
    time: datetime
    who: str
    address: str
    summary: str = ""
    action: str  # the request that asked for it
    detail: str
    status: int | None  # HTTP's; None if the server stopped before it had answered
