"""What all tables share, and the one row about the whole fleet."""

from datetime import datetime, timezone

from sqlalchemy import DateTime, Dialect, Double, TypeDecorator
from sqlalchemy.orm import registry
from sqlmodel import Field, SQLModel

# Without it SQLite reuses the id of a deleted last row.
RISING_IDS = {"sqlite_autoincrement": True}


def now() -> datetime:
    return datetime.now(timezone.utc)


class Utc(TypeDecorator[datetime]):
    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(timezone.utc).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=timezone.utc)


class Epoch(TypeDecorator[datetime]):
    """A time stored as seconds since 1970.

    It also takes plain seconds, as making dates would be a third of a record's cost.
    """

    impl = Double
    cache_ok = True

    def process_bind_param(self, value: datetime | float | None, dialect: Dialect) -> float | None:
        return value.timestamp() if isinstance(value, datetime) else value

    def process_result_value(self, value: float | None, dialect: Dialect) -> datetime | None:
        return None if value is None else datetime.fromtimestamp(value, timezone.utc)


class Table(SQLModel, registry=registry()):
    """A registry apart from the agent's, for processes that import both."""


class Fleet(Table, table=True):
    """The one row of settings and state for the whole fleet."""

    id: int = Field(default=1, primary_key=True)
    telemetry_interval_s: float
    settings_digest: str = ""  # of what every document says
    held: bool = False  # restored from a backup, and waiting for the operator
    last_turn: float = 0  # of any rollout, roughly; it tells how long the server was down
