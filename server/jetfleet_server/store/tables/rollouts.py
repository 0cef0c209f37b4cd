"""The tables of rollouts, assignments, pins and the agent's releases."""

from datetime import datetime

from sqlalchemy import JSON
from sqlmodel import Field, col

from jetfleet_protocol.manifest import File
from jetfleet_protocol.messages import SERVE
from jetfleet_protocol.operations import Operation
from jetfleet_server.schemas.rollout_policy import Policy
from jetfleet_server.schemas.rollout_state import Member, Run
from jetfleet_server.store.tables.base import RISING_IDS, Table, Utc, now


class Rollout(Table, table=True):
    __table_args__ = RISING_IDS

    id: int = Field(default=None, primary_key=True)
    version_id: int | None = Field(default=None, foreign_key="modelversion.id")
    operation_json: str | None = None  # in place of a version: an action, an upgrade or a rebuild
    file_sha256: str | None = Field(default=None, index=True)  # of an upgrade, which its devices may fetch
    rebuild: int | None = Field(default=None, index=True)  # an engine built under a lower number is built again
    selector: str
    note: str = ""
    policy_json: str
    run_json: str
    state: str = Field(index=True)
    standing: bool = Field(index=True)  # devices that match later join it
    is_pin: bool = False
    # Several models roll out as one row each, so that each model's history stands alone. All name the first as their
    # leader, which has the notes and takes the turns.
    leader_id: int | None = Field(default=None, index=True)
    created_at: datetime = Field(default_factory=now, sa_type=Utc)
    finished_at: datetime | None = Field(default=None, sa_type=Utc)

    @property
    def number(self) -> int:
        """The id by which operators know it."""
        return self.leader_id or self.id

    def operation(self) -> Operation | None:
        return Operation.model_validate_json(self.operation_json) if self.operation_json else None

    def policy(self) -> Policy:
        return Policy.model_validate_json(self.policy_json)

    def run(self) -> Run:
        return Run.model_validate_json(self.run_json)


LEADS = col(Rollout.leader_id).is_(None) | (col(Rollout.leader_id) == Rollout.id)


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
    scores: bool = False  # the device scores its engine on the test set first
    together: list[str] = Field(default_factory=list, sa_type=JSON)  # the other models of the rollout that last set it
    rebuild: int = 0


class Pin(Table, table=True):
    device_id: str = Field(primary_key=True, foreign_key="device.id")
    model: str = Field(primary_key=True)  # empty for all
    rollout_id: int | None = Field(default=None, foreign_key="rollout.id")  # the one that may still touch it


class Removal(Table, table=True):
    """An undeploy. Rollouts with an id up to `after` no longer apply to the selected devices."""

    id: int = Field(default=None, primary_key=True)
    model: str
    selector: str
    after: int


class AgentRelease(Table, table=True):
    """A wheel or a bundle. Of several with one version, the latest counts."""

    __table_args__ = RISING_IDS

    id: int = Field(default=None, primary_key=True)
    version: str
    name: str
    sha256: str
    size: int
    created_at: datetime = Field(default_factory=now, sa_type=Utc)

    def file(self) -> File:
        return File(name=self.name, sha256=self.sha256, size=self.size)
