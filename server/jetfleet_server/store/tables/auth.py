"""The tables of operators, their browser sessions and the audit log."""

import getpass
from datetime import datetime

from sqlalchemy import JSON
from sqlmodel import Field

from jetfleet_server.store.tables.base import RISING_IDS, Table, Utc, now


class OperatorToken(Table, table=True):
    digest: str = Field(primary_key=True)
    name: str
    role: str
    models: list[str] = Field(default_factory=list, sa_type=JSON)  # the only ones that it may change; empty for all
    created_at: datetime = Field(default_factory=now, sa_type=Utc)
    expires_at: datetime | None = Field(default=None, sa_type=Utc)
    revoked_at: datetime | None = Field(default=None, sa_type=Utc)


class BrowserSession(Table, table=True):
    """A browser that is signed in, or a link that signs one in."""

    __tablename__ = "visit"

    digest: str = Field(primary_key=True)
    token: str = Field(foreign_key="operatortoken.digest")
    is_link: bool
    expires_at: datetime = Field(sa_type=Utc)


class AuditEntry(Table, table=True):
    __table_args__ = RISING_IDS

    id: int = Field(default=None, primary_key=True)
    time: datetime = Field(default_factory=now, sa_type=Utc, index=True)
    who: str
    address: str
    action: str
    detail: str
    status: int | None = None
    summary: str = ""
    subjects: str = ""  # as in " device:a model:m ", so that one LIKE finds a name

    @classmethod
    def on_the_server(cls, action: str) -> "AuditEntry":
        return cls(who=getpass.getuser(), address="", action=action, summary=action, detail="", status=200)
