"""The tables of devices, enrolment tokens and revocations."""

from collections.abc import Set
from datetime import datetime
from typing import Any

from sqlalchemy import JSON, Index
from sqlmodel import Field, col

from jetfleet_protocol.messages import Position, Report
from jetfleet_protocol.topics import shard_of
from jetfleet_server.schemas.vitals import Vitals
from jetfleet_server.store.tables.base import RISING_IDS, Table, Utc, now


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
    # Those in force when they were last worked out, by their title. None where that has never been done.
    settings: dict[str, str] | None = Field(default_factory=dict, sa_type=JSON(none_as_null=True))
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

    def lacks(self, capabilities: Set[str]) -> Set[str]:
        """Return those of the capabilities that its agent lacks. Before its first report, none is known to be."""
        report = self.report() if capabilities else None
        return capabilities - set(report.capabilities) if report else set()

    def vitals(self) -> Vitals:
        return Vitals.model_validate_json(self.vitals_json)


ENROLLED = col(Device.revoked_at).is_(None)
ONLINE = col(Device.session).is_not(None)
REACHABLE = ONLINE & col(Device.ahead_epoch).is_(None)


class Change(Table, table=True):
    """One fact of a device's history. It holds until the next of the same kind and subject."""

    __table_args__ = (Index("changes_of_device", "device_id", "kind", "subject", "at"), RISING_IDS)

    id: int = Field(default=None, primary_key=True)
    device_id: str = Field(foreign_key="device.id")
    at: datetime = Field(default_factory=now, sa_type=Utc, index=True)
    kind: str
    subject: str = ""
    value: str = ""  # empty for none
    rollout_id: int | None = None
    who: str = ""


class Revocation(Table, table=True):
    """Something that is never admitted again, as KIND:NAME. Rows are only ever added."""

    entry: str = Field(primary_key=True)
