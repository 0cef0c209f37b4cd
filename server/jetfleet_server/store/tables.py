"""The server's tables. A change here needs a migration; a test compares the two."""

import getpass
from datetime import datetime, timezone
from typing import Any

from sqlalchemy import JSON, DateTime, Dialect, Double, Index, TypeDecorator
from sqlalchemy.orm import registry
from sqlmodel import Field, SQLModel, col

from jetfleet_protocol.manifest import Manifest
from jetfleet_protocol.messages import SERVE, Position, Report
from jetfleet_protocol.topics import shard_of
from jetfleet_server.rules.alerts.vitals import Vitals
from jetfleet_server.rules.operators import Survey
from jetfleet_server.rules.rollout.policy import Policy
from jetfleet_server.rules.rollout.state import Member, Run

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
    """Seconds since 1970, and it takes those too: formatting dates would be a third of what a record costs."""

    impl = Double
    cache_ok = True

    def process_bind_param(self, value: datetime | float | None, dialect: Dialect) -> float | None:
        return value.timestamp() if isinstance(value, datetime) else value

    def process_result_value(self, value: float | None, dialect: Dialect) -> datetime | None:
        return None if value is None else datetime.fromtimestamp(value, timezone.utc)


class Table(SQLModel, registry=registry()):
    """A registry apart from the agent's, for processes that import both."""


class Fleet(Table, table=True):
    """One row."""

    id: int = Field(default=1, primary_key=True)
    telemetry_interval_s: float
    settings_digest: str = ""  # of what every document says
    held: bool = False  # restored from a backup, and waiting for the operator
    last_turn: float = 0  # of any rollout, roughly; it tells how long the server was down


class OperatorToken(Table, table=True):
    digest: str = Field(primary_key=True)
    name: str
    role: str
    created_at: datetime = Field(default_factory=now, sa_type=Utc)
    expires_at: datetime | None = Field(default=None, sa_type=Utc)
    revoked_at: datetime | None = Field(default=None, sa_type=Utc)


class Visit(Table, table=True):
    """A browser that is signed in, or a link that signs one in."""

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

    @classmethod
    def on_the_server(cls, action: str) -> "AuditEntry":
        return cls(who=getpass.getuser(), address="", action=action, detail="", status=200)


class EnrolmentGrant(Table, table=True):
    digest: str = Field(primary_key=True)
    labels: dict[str, str] = Field(sa_type=JSON)
    uses_left: int
    replaces: str | None = None
    expires_at: datetime = Field(sa_type=Utc)

    @property
    def id(self) -> str:
        return self.digest[:12]


def _shard(insertion: Any) -> int:
    return shard_of(insertion.get_current_parameters()["id"])


class Device(Table, table=True):
    # Lets a count or a ranking of the fleet pass over the rows, which are wide.
    __table_args__ = (Index("presence_of_devices", "id", "session", "revoked_at"),)

    id: str = Field(primary_key=True)
    shard: int = Field(default=None, sa_column_kwargs={"default": _shard})
    labels: dict[str, str] = Field(sa_type=JSON)
    serial: str | None = Field(default=None, index=True)
    certificate: str  # empty if it enrolled after the backup that this database is from
    earlier_certificates: str = ""  # by older authorities
    trusted_keys: list[str] = Field(default_factory=list, sa_type=JSON)
    revoked_at: datetime | None = Field(default=None, sa_type=Utc)
    enrolled_at: datetime = Field(default_factory=now, sa_type=Utc)
    epoch: int = 1
    generation: int = 1  # of its desired state
    told_generation: int = 0  # the last that may have been sent. Only a restored server meets a later one.
    ahead_epoch: int | None = None  # set from then until the operator decides; it is sent nothing meanwhile
    ahead_json: str | None = None  # the document that it holds
    runs: list[list[Any]] = Field(default_factory=list, sa_type=JSON)
    faults: dict[str, list[Any]] = Field(default_factory=dict, sa_type=JSON)  # that the server saw: text and time
    session: str | None = None  # its connection; None while offline
    last_seen: datetime | None = Field(default=None, sa_type=Utc)
    held_epoch: int = 0
    held_generation: int = 0
    report_json: str | None = None
    revocations: str | None = None  # these five repeat the report, so that a pass over the fleet need not parse it
    fingerprint: str | None = None
    usable: bool = True
    serving: dict[str, int] = Field(default_factory=dict, sa_type=JSON)
    platform_facts: dict[str, str] = Field(default_factory=dict, sa_type=JSON)
    unsettled: bool = Field(default=True, index=True)  # standing rollouts may now select it
    telemetry: dict[str, Any] = Field(default_factory=dict, sa_type=JSON)
    vitals_json: str = "{}"
    records_dropped: int = 0
    dropped_at: datetime | None = Field(default=None, sa_type=Utc)
    bytes_up: int = 0
    bytes_down: int = 0

    @property
    def online(self) -> bool:
        return self.session is not None

    @property
    def ahead(self) -> bool:
        return self.ahead_epoch is not None

    @property
    def reachable(self) -> bool:
        return self.online and not self.ahead

    @property
    def owes_document(self) -> bool:
        return self.ahead and self.ahead_json is None

    def note_fault(self, code: str, text: str) -> None:
        self.faults = self.faults | {code: [text, now().timestamp()]}

    def holds(self, generation: int) -> bool:
        return self.held >= Position(self.epoch, generation)

    @property
    def held(self) -> Position:
        return Position(self.held_epoch, self.held_generation)

    def report(self) -> Report | None:
        return Report.model_validate_json(self.report_json) if self.report_json else None

    def vitals(self) -> Vitals:
        return Vitals.model_validate_json(self.vitals_json)


ENROLLED = col(Device.revoked_at).is_(None)
ONLINE = col(Device.session).is_not(None)
REACHABLE = ONLINE & col(Device.ahead_epoch).is_(None)


class Revocation(Table, table=True):
    """Something that is never admitted again, as KIND:NAME. Rows are only ever added."""

    entry: str = Field(primary_key=True)


class ModelVersion(Table, table=True):
    __table_args__ = (Index("one_of_each_version", "name", "version", unique=True), RISING_IDS)

    id: int = Field(default=None, primary_key=True)
    name: str
    version: int
    digest: str
    manifest_json: str
    survey_json: str
    warnings: list[str] = Field(sa_type=JSON)
    pruned: bool = False
    has_files: bool = True  # False for one adopted from devices, until it is pushed again
    created_at: datetime = Field(default_factory=now, sa_type=Utc)

    def manifest(self) -> Manifest:
        return Manifest.model_validate_json(self.manifest_json)

    def survey(self) -> Survey:
        return Survey.model_validate_json(self.survey_json)


class ModelFile(Table, table=True):
    sha256: str = Field(primary_key=True)
    version_id: int = Field(primary_key=True, foreign_key="modelversion.id")


class Rollout(Table, table=True):
    __table_args__ = RISING_IDS

    id: int = Field(default=None, primary_key=True)
    version_id: int = Field(foreign_key="modelversion.id")
    selector: str
    policy_json: str
    run_json: str
    state: str = Field(index=True)
    standing: bool = Field(index=True)  # devices that match later join it
    is_pin: bool = False
    created_at: datetime = Field(default_factory=now, sa_type=Utc)
    finished_at: datetime | None = Field(default=None, sa_type=Utc)

    def policy(self) -> Policy:
        return Policy.model_validate_json(self.policy_json)

    def run(self) -> Run:
        return Run.model_validate_json(self.run_json)


class Target(Table, table=True):
    rollout_id: int = Field(primary_key=True, foreign_key="rollout.id")
    device_id: str = Field(primary_key=True, foreign_key="device.id", index=True)
    member_json: str = ""
    state: str = ""  # these two repeat it, for queries
    open: bool = Field(default=True, index=True)
    generation: int = 0  # reports from before this document say nothing about the rollout
    previous_version_id: int | None = None  # the last good assignment, to which a rollback returns
    previous_rollout_id: int | None = None

    @classmethod
    def of(cls, rollout_id: int, member: Member) -> "Target":
        target = cls(rollout_id=rollout_id, device_id=member.device)
        target.store(member)
        return target

    def member(self) -> Member:
        return Member.model_validate_json(self.member_json)

    def store(self, member: Member) -> None:
        self.member_json, self.state, self.open = member.model_dump_json(), member.state, member.open


class Note(Table, table=True):
    """One line of a rollout's timeline."""

    __table_args__ = RISING_IDS

    id: int = Field(default=None, primary_key=True)
    rollout_id: int = Field(foreign_key="rollout.id", index=True)
    at: datetime = Field(default_factory=now, sa_type=Utc)
    who: str
    text: str


class Assignment(Table, table=True):
    device_id: str = Field(primary_key=True, foreign_key="device.id")
    model: str = Field(primary_key=True, index=True)
    version_id: int = Field(foreign_key="modelversion.id")
    rollout_id: int = Field(foreign_key="rollout.id", index=True)  # its owner, whose target says what it replaced
    phase: str = SERVE
    window: str | None = None
    rollback: bool = False
    rebuild: int = 0


class Pin(Table, table=True):
    device_id: str = Field(primary_key=True, foreign_key="device.id")
    model: str = Field(primary_key=True)  # empty for all
    rollout_id: int | None = Field(default=None, foreign_key="rollout.id")  # the one that may still touch it


class Removal(Table, table=True):
    """Rollouts up to `after` no longer stand for these devices."""

    id: int = Field(default=None, primary_key=True)
    model: str
    selector: str
    after: int


class Duty(Table, table=True):
    """A job, or a model's single results."""

    kind: str = Field(primary_key=True)
    name: str = Field(primary_key=True)
    selector: str
    spec_json: str
    # By device: what it kept after a restore in place of the above. None is nothing.
    adopted: dict[str, str | None] = Field(default_factory=dict, sa_type=JSON)


class Rebuild(Table, table=True):
    __table_args__ = RISING_IDS

    id: int = Field(default=None, primary_key=True)
    at_once: int
    created_at: datetime = Field(default_factory=now, sa_type=Utc)


class RebuildTarget(Table, table=True):
    rebuild_id: int = Field(primary_key=True, foreign_key="rebuild.id")
    device_id: str = Field(primary_key=True, foreign_key="device.id")
    model: str = Field(primary_key=True)
    state: str = Field(index=True)
    generation: int = 0
    failure: dict[str, Any] | None = Field(default=None, sa_type=JSON)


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
