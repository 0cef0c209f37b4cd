"""The tables of jobs, and of the records that devices send."""

from datetime import datetime
from typing import Any

from sqlalchemy import JSON, Index
from sqlmodel import Field

from jetfleet_server.store.tables.base import RISING_IDS, Epoch, Table, Utc, now


class Setting(Table, table=True):
    """A job, a threshold, or a request for single results or captures, for the devices that match now or later."""

    __table_args__ = RISING_IDS

    id: int = Field(default=None, primary_key=True)  # where several match a device, the highest wins
    kind: str
    name: str  # of the job, or else of the model
    label: str = ""  # the class of a threshold; empty for all
    selector: str
    spec_json: str | None  # None turns it off
    # By device: what it has in place of the above, whether it matches or not. A restore makes these.
    adopted: dict[str, str | None] = Field(default_factory=dict, sa_type=JSON)
    who: str = ""
    created_at: datetime = Field(default_factory=now, sa_type=Utc)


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
