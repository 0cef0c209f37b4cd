"""The tables of what only saves bytes and time, and can be made again."""

from datetime import datetime

from sqlmodel import Field

from jetfleet_server.store.tables.base import Table, Utc, now


class Patch(Table, table=True):
    target: str = Field(primary_key=True)
    source: str = Field(primary_key=True)  # empty for a first copy
    sha256: str | None = Field(index=True)  # None where it would save too little
    size: int
    created_at: datetime = Field(default_factory=now, sa_type=Utc)


class TimingCache(Table, table=True):
    fingerprint: str = Field(primary_key=True)
    model: str = Field(primary_key=True)
    device_id: str = Field(foreign_key="device.id", index=True)
    sha256: str
    content: bytes  # compressed
