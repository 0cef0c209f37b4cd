"""The tables of agent.db."""

from sqlalchemy import Index
from sqlalchemy.orm import registry
from sqlmodel import Field, SQLModel


class Table(SQLModel, registry=registry()):
    """A registry apart from the server's, for processes that import both."""


class EngineRow(Table, table=True):
    build: str = Field(primary_key=True)
    record: str
    used: int  # a counter, because the clock cannot be trusted to order anything


class FileRow(Table, table=True):
    sha256: str = Field(primary_key=True)
    size: int
    used: int


class AttemptRow(Table, table=True):
    work: str = Field(primary_key=True)
    conditions: str
    boot: str
    attempts: int = 0
    discards: int = 0
    running: bool = False
    kind: str | None = None
    cause: str = ""
    lasting: bool = False


class OutboxRow(Table, table=True):
    __table_args__ = (Index("outbox_order", "stream", "sequence"),)

    id: int | None = Field(default=None, primary_key=True)
    stream: str
    sequence: int
    kind: str
    at: float
    boot: str
    uptime: float
    certain: bool = False  # `at` is by the server's clock
    body: str


class ProgressRow(Table, table=True):
    """A file that a job has done, or how far it is in a video."""

    job: str = Field(primary_key=True)
    name: bytes = Field(primary_key=True)
    stamp: str
    checksum: int | None = None
    frames: int = 0
    finished: bool = True
    identity: int = Field(index=True)  # stays the same when the file moves to another subfolder
    misses: int = 0  # sweeps in a row that did not find the file
