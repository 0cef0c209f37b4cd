"""Load a rollout's rows into the values that its rules take, and store the values that they return."""

import time

from sqlalchemy.orm import load_only
from sqlmodel import Session, col, select

from jetfleet_protocol.capabilities import needs_of
from jetfleet_protocol.status import FAILED
from jetfleet_server.core.errors import NotFound
from jetfleet_server.core.wording import some
from jetfleet_server.rollouts.assignments import Assignments
from jetfleet_server.schemas.rollout_state import (
    BACK,
    CANCELLED,
    ROLLING_BACK,
    SUCCEEDED,
    UNDER_WAY,
    Member,
    Observation,
    Run,
    Turn,
)
from jetfleet_server.store.changes import Ids, among
from jetfleet_server.store.tables.base import now
from jetfleet_server.store.tables.devices import Device
from jetfleet_server.store.tables.models import ModelVersion
from jetfleet_server.store.tables.rollouts import Assignment, Note, Rollout, Target

SERVER = "jetfleet"
USED_OF_DEVICE = (
    *("session", "epoch", "generation", "ahead_epoch", "held_epoch", "held_generation"),
    *("report_json", "fingerprint", "usable", "unsettled", "labels", "platform_facts", "serving"),
)


class StoredRollout:
    def __init__(self, session: Session, rollout: Rollout, only: Ids = None) -> None:
        """With `only`, it holds at least those devices. The rules need all of a rollout's members."""
        self._only = only
        self._session, self.rollout, self.policy = session, rollout, rollout.policy()
        self.version = session.get_one(ModelVersion, rollout.version_id)
        self.assignments = Assignments(session, self.version.name, among(Assignment.device_id, only))
        query = select(Target, Device).join(Device).where(Target.rollout_id == rollout.id).order_by(col(Device.id))
        query = query.where(among(Target.device_id, only)).options(
            load_only(*(getattr(Device, name) for name in USED_OF_DEVICE))
        )
        self.rows = {device.id: (target, device) for target, device in session.exec(query)}
        self.turn = Turn(rollout.run(), [target.member() for target, _ in self.rows.values()])

    def seen(self) -> dict[str, Observation]:
        engaged, needs, found = self._engaged(), needs_of(self.version.manifest()), {}
        for name, (target, device) in self.rows.items():
            seen = self.assignments.seen(device, self.rollout.id, target.generation, target.open)
            # A device whose agent cannot honour the version waits as an offline one does, until it is upgraded.
            outdated = target.open and seen.online and device.lacks(needs)
            found[name] = seen._replace(engaged=name in engaged, online=seen.online and not outdated)
        return found

    def save(self, turn: Turn, who: str = SERVER, did: str = "") -> bool:
        """Store a turn, and return whether anything changed."""
        members, failed = [], []
        for old, new in zip(self.turn.members, turn.members, strict=True):
            if new is not old and new != old:
                target, device = self.rows[new.device]
                new = self.assignments.apply(self.rollout, target, device, old, new)
                target.store(new)
                if new.state == FAILED != old.state:
                    failed.append(new)
                    device.unsettled = True  # if it has no model, an older rollout may have one for it
                device.unsettled |= new.state == CANCELLED and old.phase is None  # it may be owed an older version
            members.append(new)
        self._note_failures(failed)
        if turn.run != self.turn.run:
            self._save_run(turn.run, who, did)
        changed, self.turn = turn != self.turn, Turn(turn.run, members)
        return changed

    def note(self, who: str, text: str) -> None:
        self._session.add(Note(rollout_id=self.rollout.id, who=who, text=text))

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

    def _note_failures(self, failed: list[Member]) -> None:
        kinds = {member.device: member.failure.kind.replace("_", " ") for member in failed if member.failure}
        for kind in dict.fromkeys(kinds.values()):
            self.note(SERVER, f"Failed on {some([device for device in kinds if kinds[device] == kind])}: {kind}.")

    def _save_run(self, run: Run, who: str, did: str) -> None:
        old, rollout = self.turn.run, self.rollout
        rollout.state, rollout.run_json = run.state, run.model_dump_json()
        if run.state == ROLLING_BACK != old.state:  # those that a later rollout has taken may still serve this version
            members = select(Target.device_id).where(Target.rollout_id == rollout.id)
            taken = select(Assignment.device_id).where(
                Assignment.model == self.version.name, Assignment.rollout_id > rollout.id
            )
            for device in self._session.exec(select(Device).where(col(Device.id).in_(members.intersect(taken)))):
                device.unsettled = True
        rollout.standing &= run.state in (*UNDER_WAY, SUCCEEDED)
        rollout.finished_at = (
            None if run.state in UNDER_WAY else now() if run.state != old.state else rollout.finished_at
        )
        state = f"{run.state.replace('_', ' ').capitalize()}." if run.state != old.state else ""
        opened = f"Wave {run.wave + 1} is open." if run.wave != old.wave and run.state in UNDER_WAY else ""
        parts = [did] if did else [state, run.reason if run.reason != old.reason else ""]
        if text := " ".join(filter(None, [*parts, opened])):
            self.note(who, text)


def get_rollout(session: Session, rollout_id: int) -> Rollout:
    if rollout := session.get(Rollout, rollout_id):
        return rollout
    raise NotFound(f"There is no rollout {rollout_id}.", "`jetfleet rollout list` shows them.")
