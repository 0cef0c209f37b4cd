"""What a rollout moves: how each device is doing with it, and how a decision reaches the device."""

import time
from abc import ABC, abstractmethod
from functools import cached_property

from sqlalchemy.orm import load_only
from sqlmodel import Session, col, select

from jetfleet_server.rollouts.assignments import Assignments, Needs
from jetfleet_server.rollouts.rules.together import Seen
from jetfleet_server.schemas.rollout_state import (
    BACK,
    SUCCEEDED,
    Member,
)
from jetfleet_server.store.changes import Ids, among
from jetfleet_server.store.tables.devices import Device
from jetfleet_server.store.tables.models import ModelVersion
from jetfleet_server.store.tables.rollouts import Assignment, Rollout, Target

USED_OF_DEVICE = (
    *("session", "epoch", "generation", "ahead_epoch", "held_epoch", "held_generation"),
    *("report_json", "fingerprint", "usable", "unsettled", "labels", "platform_facts", "serving"),
)


class Part(ABC):
    digest: str  # by which the rules know that a device has it

    def __init__(self, session: Session, rollout: Rollout, only: Ids) -> None:
        self._session, self._only, self.rollout = session, only, rollout
        query = select(Target, Device).join(Device).where(Target.rollout_id == rollout.id).order_by(col(Device.id))
        query = query.where(among(Target.device_id, only)).options(
            load_only(*(getattr(Device, name) for name in USED_OF_DEVICE))
        )
        self.rows = {device.id: (target, device) for target, device in session.exec(query)}

    def concerns(self, name: str) -> bool:
        return True

    @abstractmethod
    def seen(self, name: str, in_full: bool) -> Seen: ...

    @abstractmethod
    def apply(self, old: Member, new: Member) -> Member:
        """Pass a decision on to the device's document, and return the member to store."""


class ModelPart(Part):
    """One model of a rollout."""

    def __init__(self, session: Session, rollout: Rollout, only: Ids) -> None:
        super().__init__(session, rollout, only)
        self.version = session.get_one(ModelVersion, rollout.version_id)
        self.digest = self.version.digest
        self.assignments = Assignments(session, self.version.name, among(Assignment.device_id, only))

    def apply(self, old: Member, new: Member) -> Member:
        return self.assignments.apply(self.rollout, *self.rows[new.device], old, new)

    def concerns(self, name: str) -> bool:
        """Say whether the device's outcome is open, or this rollout's version is still what it is assigned."""
        row = self.assignments.rows.get(name)
        return self.rows[name][0].open or (row is not None and row.rollout_id == self.rollout.id)

    def seen(self, name: str, in_full: bool) -> Seen:
        target, device = self.rows[name]
        seen = self.assignments.seen(device, self.rollout.id, target.generation, in_full)
        # A device whose agent cannot honour the version waits as an offline one does, until it is upgraded.
        outdated = in_full and seen.online and self._needs.unmet_by(device)
        return Seen(
            self.version.digest, seen._replace(engaged=name in self._engaged, online=seen.online and not outdated)
        )

    @cached_property
    def _needs(self) -> Needs:
        return Needs(self.rollout, self.version)

    @cached_property
    def _engaged(self) -> set[str]:
        """Find devices that an earlier rollout is still giving a good version.

        This one must wait, to have one to roll back to.
        """
        query = (
            select(Target, Rollout)
            .join(Rollout, col(Rollout.id) == Target.rollout_id)
            .join(ModelVersion)
            .where(col(Target.open).is_not(False) if self._only is not None else col(Target.open))  # picks the index
            .where(ModelVersion.name == self.version.name, Rollout.id < self.rollout.id)
        )
        query, engaged = query.where(among(Target.device_id, self._only)), set()
        for target, earlier in self._session.exec(query):
            if target.device_id in self.rows and (member := target.member()).awaited(earlier.policy(), time.time()):
                leaving = member.phase == BACK and (member.switching or member.serving_since is not None)
                arriving = member.phase != BACK and earlier.state == SUCCEEDED
                if leaving or (arriving and not self.assignments.has_engine(self.rows[member.device][1])):
                    engaged.add(member.device)
        return engaged
