"""Write what a rollout has decided into devices' assignments, and read how the devices are doing with them."""

import time
from collections.abc import Iterable, Sequence
from functools import cache

from sqlalchemy import ColumnElement
from sqlmodel import Session, col, select

from jetfleet_protocol.capabilities import TOGETHER, ZONES, needs_of
from jetfleet_protocol.messages import SERVE
from jetfleet_protocol.status import FAILED, SERVING, ModelStatus
from jetfleet_protocol.window import ZONE_LABEL
from jetfleet_server.devices.history import record
from jetfleet_server.devices.rules.history import ASSIGNED, RESTORED
from jetfleet_server.devices.rules.selectors import parse
from jetfleet_server.devices.storage import facts
from jetfleet_server.rollouts.rules.members import withdrawn
from jetfleet_server.rollouts.rules.standing import Standing
from jetfleet_server.schemas.rollout_state import (
    BACK,
    CANCELLED,
    PENDING,
    QUEUED,
    ROLLED_BACK,
    ROLLING_BACK,
    SKIPPED,
    SUCCEEDED,
    UNDER_WAY,
    Member,
    MemberState,
    Observation,
)
from jetfleet_server.store.tables.devices import Device
from jetfleet_server.store.tables.models import ModelVersion
from jetfleet_server.store.tables.rollouts import Assignment, Pin, Rollout, Target

EVERY_MODEL = ""


class Assignments:
    """The assignments of one model, for the length of one transaction."""

    def __init__(self, session: Session, model: str, *only: ColumnElement[bool]) -> None:
        """`only` limits the assignments that are read."""
        self._session, self._model = session, model
        rows = select(Assignment).where(Assignment.model == model, *only)
        self.rows = {row.device_id: row for row in session.exec(rows)}
        pins = session.exec(select(Pin).where(col(Pin.model).in_([model, EVERY_MODEL])))
        self.pins = {pin.device_id: pin for pin in sorted(pins, key=lambda pin: pin.model)}
        self._rollout = cache(lambda number: session.get_one(Rollout, number))
        self._number = cache(lambda number: session.get_one(ModelVersion, number).version)
        self._partners = cache(self._partners_in)
        self._digest = cache(lambda number: session.get_one(ModelVersion, number).digest)

    def claim(self, device: Device) -> int:
        """Return the id of the rollout that keeps older rollouts off this device, or 0."""
        if not (row := self.rows.get(device.id)):
            return 0
        owner, pin = self._rollout(row.rollout_id), self.pins.get(device.id)
        holds = bool(pin) if owner.is_pin else standing_of(owner).keeps(facts(device))
        state = self._target(owner.id, device.id).state
        unproven = (state == SKIPPED and owner.state == CANCELLED) or (state == FAILED and not self.has_engine(device))
        return owner.id if holds and not (unproven or self._is_undone(owner.id)) else 0

    def status(self, device: Device) -> ModelStatus | None:
        return report.models.get(self._model) if (report := device.report()) else None

    def has_engine(self, device: Device) -> bool:
        return bool((status := self.status(device)) and status.engine)

    def last_good(self, target: Target) -> Target:
        """Find the target with the version to roll back to, skipping rollouts that were themselves rolled back."""
        visited = {target.rollout_id}
        while (earlier := target.previous_rollout_id) and self._is_undone(earlier):
            candidate = self._target(earlier, target.device_id)
            if candidate.previous_rollout_id in visited:
                break
            visited.add(earlier)
            target = candidate
        return target

    def seen(
        self, device: Device, rollout_id: int | None = None, generation: int = 0, in_full: bool = True
    ) -> Observation:
        row, pin = self.rows.get(device.id), self.pins.get(device.id)
        brief = Observation(
            online=device.reachable,
            owned=row is not None and row.rollout_id == rollout_id,
            pinned=pin is not None and (rollout_id is None or pin.rollout_id != rollout_id),
        )
        if not in_full:
            return brief
        fresh = device.holds(generation)
        status = self.status(device) if fresh and (generation or pin) else None  # else it is still in the queue
        serves = row and status and status.state == SERVING and status.digest == self._digest(row.version_id)
        return brief._replace(
            usable=device.usable,
            has_model=self._model in device.serving,
            platform=device.fingerprint or "",
            status=status,
            outranked=bool(row and rollout_id and row.rollout_id > rollout_id and self.claim(device)),
            restored=fresh and bool(serves or not (row or status)),
        )

    def apply(self, rollout: Rollout, target: Target, device: Device, old: Member, new: Member) -> Member:
        phase = new.phase
        if phase is None or phase == old.phase:
            return new
        row = self.rows.get(device.id)
        if phase == BACK:
            if row and row.rollout_id == rollout.id:
                self._restore(target, device)
        else:
            if old.phase is None and not old.unchanged:
                self._remember_last_good(row, target, device)
                new = new.but(unchanged=target.previous_version_id == rollout.version_id)
            assert rollout.version_id
            if old.phase is None:
                self._record(device, ASSIGNED, rollout.version_id, rollout.id)
            self._set(device, rollout.version_id, rollout.id, phase, rollout.policy().window)
            row = self.rows[device.id]
            row.scores, row.together = new.scores, self._partners(rollout.id)
        target.generation = device.generation
        return new

    def withdraw_undone(self, device: Device) -> None:
        """Take a rolled-back version off a device that the rollback could not reach.

        It was pinned then, or a later rollout had taken it and has not yet replaced the version.
        """
        if not (row := self.rows.get(device.id)):
            return
        undone = target = self._target(row.rollout_id, device.id)
        member, earlier = target.member(), target.previous_rollout_id
        unproven = member.state == SKIPPED and self._rollout(row.rollout_id).state == CANCELLED
        if not (unproven or self._is_undone(row.rollout_id)):
            waits = member.state in (PENDING, FAILED) and target.previous_version_id != row.version_id
            if not (waits and earlier and self._is_undone(earlier)):
                return
            afresh = {"phase": None, "downloaded": False, "built": False, "switching": False}
            target.store(member.but(QUEUED if member.state == PENDING else FAILED, **afresh))
            undone = self._target(earlier, device.id)
        self._restore(undone, device)
        state: MemberState = CANCELLED if unproven else ROLLING_BACK
        undone.store(withdrawn(undone.member().but(phase=SERVE, offline_since=None), state, time.time()))
        undone.generation = device.generation

    def remove(self, devices: Iterable[Device]) -> None:
        for device in devices:
            self._session.delete(self.rows.pop(device.id))
            self._session.flush()  # another rollout may assign it again in this transaction
            device.generation += 1

    def _remember_last_good(self, row: Assignment | None, target: Target, device: Device) -> None:
        """Note what a rollback would restore: the assigned version if it has worked on this device, or else the one
        before it.
        """
        target.previous_version_id = target.previous_rollout_id = None
        if row:
            earlier = self._target(row.rollout_id, device.id)
            status = self.status(device)
            works = status is not None and status.engine and status.digest == self._digest(row.version_id)
            target.previous_version_id, target.previous_rollout_id = (
                (row.version_id, row.rollout_id)
                if works or earlier.state == SUCCEEDED
                else (earlier.previous_version_id, earlier.previous_rollout_id)
            )

    def _restore(self, target: Target, device: Device) -> None:
        good = self.last_good(target)
        if good.previous_version_id and self._session.get_one(ModelVersion, good.previous_version_id).pruned:
            good = target  # a doubtful model is better than none
        if good.previous_version_id and good.previous_rollout_id:
            self._set(device, good.previous_version_id, good.previous_rollout_id, SERVE, None, rollback=True)
            self.rows[device.id].together = self._partners(target.rollout_id)
        else:
            self.remove([device])
        self._record(device, RESTORED, good.previous_rollout_id and good.previous_version_id, target.rollout_id)
        device.unsettled = True

    def _record(self, device: Device, kind: str, version_id: int | None, rollout_id: int) -> None:
        version = self._number(version_id) if version_id else ""
        record(self._session, device.id, kind, self._model, version, rollout=rollout_id)

    def _partners_in(self, rollout_id: int) -> list[str]:
        rollouts = parts_of(self._session, self._rollout(rollout_id))
        return [self._session.get_one(ModelVersion, r.version_id).name for r in rollouts if r.id != rollout_id]

    def _target(self, rollout_id: int, device_id: str) -> Target:
        return self._session.get_one(Target, (rollout_id, device_id))

    def _is_undone(self, rollout_id: int) -> bool:
        return self._rollout(rollout_id).state in (ROLLING_BACK, ROLLED_BACK)

    def _set(
        self, device: Device, version_id: int, rollout_id: int, phase: str, window: str | None, rollback: bool = False
    ) -> None:
        if not (row := self.rows.get(device.id)):
            row = self.rows[device.id] = Assignment(
                device_id=device.id, model=self._model, version_id=version_id, rollout_id=rollout_id
            )
            self._session.add(row)
        if row.version_id != version_id:
            row.version_id, row.rebuild = version_id, 0
        row.rollout_id, row.phase, row.window, row.rollback, row.scores = rollout_id, phase, window, rollback, False
        device.generation += 1


def parts_of(session: Session, rollout: Rollout) -> Sequence[Rollout]:
    """List the rollout's row for each of its models, the leader first."""
    if rollout.leader_id is None:
        return [rollout]
    return session.exec(select(Rollout).where(Rollout.leader_id == rollout.leader_id).order_by(col(Rollout.id))).all()


def partners_of(session: Session, model: str, only_under_way: bool) -> set[str]:
    """Name the models of the unfinished joint rollouts of this model. Withdrawing a device from one moves them all."""
    joint = select(Rollout.leader_id).join(ModelVersion).where(ModelVersion.name == model)
    if only_under_way:
        joint = joint.where(col(Rollout.state).in_(UNDER_WAY))
    else:
        joint = joint.where(col(Rollout.id).in_(select(Target.rollout_id).where(Target.open)))
    return set(session.exec(select(ModelVersion.name).join(Rollout).where(col(Rollout.leader_id).in_(joint))))


class Needs:
    """What an agent must be able to do to take part in a rollout."""

    def __init__(self, rollout: Rollout, *versions: ModelVersion) -> None:
        policy = rollout.policy()
        more = {TOGETHER: rollout.leader_id, ZONES: policy.zone}
        self._always = {name for name, needed in more.items() if needed}
        self._always.update(*(needs_of(version.manifest()) for version in versions))
        self._has_window = bool(policy.window)

    def unmet_by(self, device: Device) -> bool:
        is_zoned = self._has_window and ZONE_LABEL in device.labels
        return bool(device.lacks(self._always | {ZONES} if is_zoned else self._always))


def standing_of(rollout: Rollout) -> Standing:
    return Standing(rollout.id, parse(rollout.selector), rollout.state == SUCCEEDED)
