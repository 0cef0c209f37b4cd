"""The tables of jobs, and of the records that devices send."""

from datetime import datetime
from typing import Any

from sqlalchemy import JSON, Index
from sqlmodel import Field

from jetfleet_server.store.tables.base import RISING_IDS, Epoch, Table, Utc, now


class JobRow(Table, table=True):
    """A job, or the setting that makes devices send a model's single results."""

    __tablename__ = "duty"

    kind: str = Field(primary_key=True)
    name: str = Field(primary_key=True)
    selector: str
    spec_json: str
    # By device: what it has in place of the above, after a restore or being turned off alone. None is nothing.
    adopted: dict[str, str | None] = Field(default_factory=dict, sa_type=JSON)


class Stream(Table, table=True):
    """How far one of a device's streams of records is stored."""

    device_id: str = Field(primary_key=True, foreign_key="device.id")
    id: str = Field(primary_key=True)
    sequence: int = 0
    heard_at: datetime = Field(default_factory=now, sa_type=Utc)


class StoredRecord(Table, table=True):
    __table_args__ = (
        Index("records_of_device", "device_id", "kind", "id"),
        Index("records_by_age", "kind", "received_at"),
        RISING_IDS,
    )

    id: int = Field(default=None, primary_key=True)
    device_id: str = Field(foreign_key="device.id")
    kind: str = Field(index=True)
    model: str | None = None
    stream: str
    sequence: int
    at: datetime = Field(sa_type=Epoch)
    received_at: datetime = Field(sa_type=Epoch)
    body: dict[str, Any] = Field(sa_type=JSON)


class Capture(Table, table=True):
    __table_args__ = (Index("captures_by_size", "device_id", "size"), RISING_IDS)

    id: int = Field(default=None, primary_key=True)
    device_id: str = Field(foreign_key="device.id")
    model: str = Field(index=True)
    at: datetime = Field(sa_type=Epoch)
    received_at: datetime = Field(sa_type=Epoch, index=True)
    size: int
    captured_json: str
    jpeg: bytes  # last, so that reading the rest never passes over it


class Baseline(Table, table=True):
    """What one model has seen on one device, hour by hour, for the alerts on drift."""

    device_id: str = Field(primary_key=True, foreign_key="device.id")
    model: str = Field(primary_key=True)
    changed_at: datetime = Field(sa_type=Epoch, index=True)
    hours_json: str
