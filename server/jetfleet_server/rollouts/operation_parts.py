"""The parts of rollouts that move no model version: actions, upgrades and rebuilds."""

from sqlmodel import Session, select

from jetfleet_protocol.operations import DONE, HELPER, Operation, OperationStatus
from jetfleet_protocol.status import FAILED
from jetfleet_server.devices.storage import status_since
from jetfleet_server.rollouts.assignments import EVERY_MODEL
from jetfleet_server.rollouts.parts import Part
from jetfleet_server.rollouts.rules.operations import WAITING, engine_outcome, has_begun, of_operation, of_rebuild
from jetfleet_server.rollouts.rules.together import Seen
from jetfleet_server.schemas.rollout_state import (
    BACK,
    CANCELLED,
    PENDING,
    QUEUED,
    SKIPPED,
    SUCCEEDED,
    SUPERSEDED,
    EngineOutcome,
    Member,
    Observation,
)
from jetfleet_server.store.changes import Ids
from jetfleet_server.store.tables.devices import Device
from jetfleet_server.store.tables.models import ModelVersion
from jetfleet_server.store.tables.rollouts import Assignment, Pin, Rollout, Target


def pinned_devices(session: Session) -> set[str]:
    return set(session.exec(select(Pin.device_id).where(Pin.model == EVERY_MODEL)))


def reported(device: Device, operation: Operation) -> OperationStatus | None:
    return report.operations.get(operation.id) if (report := device.report()) else None


class OperationPart(Part):
    """An action or an upgrade. It is in a device's document while the device's member is open and has a phase."""

    def __init__(self, session: Session, rollout: Rollout, only: Ids, operation: Operation) -> None:
        super().__init__(session, rollout, only)
        self._operation, self.digest, self._pinned = operation, operation.id, pinned_devices(session)

    def seen(self, name: str, in_full: bool) -> Seen:
        target, device = self.rows[name]
        if not in_full:
            return Seen(self.digest, Observation(online=device.reachable))
        member, fresh, status = target.member(), device.holds(target.generation), reported(device, self._operation)
        seen = Observation(
            online=device.reachable and not device.lacks({HELPER}),
            # A JetPack upgrade changes it, and the old platform would then be given one canary after another.
            platform=member.platform if member.phase else device.fingerprint or "",
            status=of_operation(self.digest, status) if fresh else None,
            owned=True,
            pinned=name in self._pinned and not has_begun(status),
            restored=fresh and (status is None or status.final),
        )
        return Seen(self.digest, seen)

    def apply(self, old: Member, new: Member) -> Member:
        target, device = self.rows[new.device]
        if not new.open and (status := reported(device, self._operation)) and status.final:
            new = new.but(result=status)
            if new.state in (CANCELLED, SKIPPED):  # it had begun when the word to stop came
                new = new.but(SUCCEEDED if status.state == DONE else FAILED, failure=status.failure)
        if (old.phase, old.open) != (new.phase, new.open) and (old.phase or new.phase):
            device.generation += 1
            target.generation = device.generation
        return new


class RebuildPart(Part):
    """A forced rebuild. A device builds afresh when the rebuild number in its assignment rises."""

    def __init__(self, session: Session, rollout: Rollout, only: Ids, operation: Operation) -> None:
        super().__init__(session, rollout, only)
        self.digest, self._number = operation.id, rollout.rebuild or 0

    def seen(self, name: str, in_full: bool) -> Seen:
        target, device = self.rows[name]
        seen = Observation(online=device.reachable, platform=device.fingerprint or "", owned=True, restored=True)
        if in_full and (member := target.member()).phase not in (None, BACK):
            engines = self.engines(target, device, member)
            pending = [status_since(device, m, target.generation) for m, e in engines.items() if e.state == PENDING]
            only_waits = all(status and status.update and status.update.state in WAITING for status in pending)
            owned = any(engine.state != SUPERSEDED for engine in engines.values())
            seen = seen._replace(status=of_rebuild(self.digest, engines, only_waits), owned=owned)
        return Seen(self.digest, seen)

    def apply(self, old: Member, new: Member) -> Member:
        target, device = self.rows[new.device]
        if old.phase is None and new.phase is not None:
            for row in filter(None, (self._session.get(Assignment, (device.id, model)) for model in new.engines)):
                row.rebuild = max(row.rebuild, self._number)
            device.generation += 1
            target.generation = device.generation
            return new.but(engines=dict.fromkeys(new.engines, EngineOutcome(state=PENDING)))
        return new.but(engines=self.engines(target, device, new))

    def engines(self, target: Target, device: Device, member: Member) -> dict[str, EngineOutcome]:
        """Bring the outcome of each of a device's engines up to date."""

        def now(model: str, stored: EngineOutcome) -> EngineOutcome:
            if stored.state == PENDING:
                row = self._session.get(Assignment, (device.id, model))
                if row is None or row.rebuild < self._number:
                    return EngineOutcome(state=SUPERSEDED)
                digest = self._session.get_one(ModelVersion, row.version_id).digest
                stored = engine_outcome(status_since(device, model, target.generation), digest, self._number)
            return (
                EngineOutcome(state=member.state) if stored.state in (QUEUED, PENDING) and not member.open else stored
            )

        return {model: now(model, stored) for model, stored in member.engines.items()}
