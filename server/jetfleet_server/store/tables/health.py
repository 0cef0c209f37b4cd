"""The tables of history, alerts and webhooks."""

from datetime import datetime

from sqlalchemy import JSON
from sqlmodel import Field

from jetfleet_server.store.tables.base import RISING_IDS, Table, Utc, now


class Hour(Table, table=True):
    device_id: str = Field(primary_key=True, foreign_key="device.id")
    start: datetime = Field(primary_key=True, sa_type=Utc, index=True)
    figures: dict[str, list[float]] = Field(sa_type=JSON)


class Alert(Table, table=True):
    __table_args__ = RISING_IDS

    id: int = Field(default=None, primary_key=True)
    device_id: str = Field(foreign_key="device.id", index=True)
    kind: str
    subject: str
    message: str
    fired_at: datetime = Field(default_factory=now, sa_type=Utc)
    cleared_at: datetime | None = Field(default=None, sa_type=Utc, index=True)
    began_at: datetime | None = Field(default=None, sa_type=Utc)  # these two are its condition's, without the delays
    ended_at: datetime | None = Field(default=None, sa_type=Utc)
    silenced: bool = False
    announced: bool = Field(default=False, index=True)  # webhooks were last told that it fires


class AlertRule(Table, table=True):
    __table_args__ = RISING_IDS

    id: int = Field(default=None, primary_key=True)
    kind: str
    selector: str
    threshold: float | None = None
    after_s: float | None = None
    off: bool = False


class Silence(Table, table=True):
    __table_args__ = RISING_IDS

    id: int = Field(default=None, primary_key=True)
    kind: str | None = None
    selector: str
    until: datetime = Field(sa_type=Utc)
    who: str
    reason: str


class Webhook(Table, table=True):
    name: str = Field(primary_key=True)
    url: str
    secret: str
    selector: str = ""
    severity: str = "warning"  # the least that it is told of
    last_error: str | None = None
    delivered_at: datetime | None = Field(default=None, sa_type=Utc)


class Delivery(Table, table=True):
    """A notice that one webhook has not taken yet."""

    __table_args__ = RISING_IDS

    id: int = Field(default=None, primary_key=True)
    webhook: str = Field(foreign_key="webhook.name", index=True)
    notice: str  # the same on every attempt, so that the receiver can tell a repeat
    body: str
    attempts: int = 0
    created_at: datetime = Field(default_factory=now, sa_type=Utc)
    due_at: datetime = Field(default_factory=now, sa_type=Utc)
