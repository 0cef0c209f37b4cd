"""Load a rollout's rows into the values that its rules take, and store the values that they return."""

from sqlmodel import Session, col, select

from jetfleet_protocol.status import FAILED
from jetfleet_protocol.wording import some
from jetfleet_server.core.errors import NotFound
from jetfleet_server.rollouts.assignments import parts_of
from jetfleet_server.rollouts.operation_parts import OperationPart, RebuildPart
from jetfleet_server.rollouts.parts import ModelPart, Part
from jetfleet_server.rollouts.rules.operations import REBUILD
from jetfleet_server.rollouts.rules.together import Seen, as_one, deciding
from jetfleet_server.schemas.rollout_state import (
    CANCELLED,
    ROLLING_BACK,
    SUCCEEDED,
    SUPERSEDED,
    UNDER_WAY,
    Member,
    Observation,
    Run,
    Turn,
)
from jetfleet_server.schemas.rollouts import wave_title
from jetfleet_server.store.changes import Ids
from jetfleet_server.store.tables.base import now
from jetfleet_server.store.tables.devices import Device
from jetfleet_server.store.tables.rollouts import Assignment, Note, Rollout, Target

SERVER = "jetfleet"


class StoredRollout:
    """A rollout with all of its models. Each device is one member, and what is decided for it holds for each model."""

    def __init__(self, session: Session, rollout: Rollout, only: Ids = None) -> None:
        """With `only`, it holds at least those devices. The rules need all of a rollout's members."""
        self._session, self.parts = session, [_part(session, each, only) for each in parts_of(session, rollout)]
        self.models = [part for part in self.parts if isinstance(part, ModelPart)]
        self.rollout, self.digest, self.policy = self.parts[0].rollout, self.parts[0].digest, rollout.policy()
        self.rows = self.parts[0].rows
        if len(self.parts) > 1:
            names = sorted({name for part in self.parts for name in part.rows})
            self.rows = {
                name: max((p.rows[name] for p in self.parts_on(name)), key=lambda row: row[0].open) for name in names
            }
        self.turn = Turn(self.rollout.run(), [target.member() for target, _ in self.rows.values()])

    def parts_on(self, device: str) -> list[Part]:
        """Leave out the models that the device never joined for, or that a later rollout has taken there."""
        if len(self.parts) == 1:
            return self.parts
        joined = [part for part in self.parts if device in part.rows]
        return [part for part in joined if part.concerns(device)] or joined

    def seen(self) -> dict[str, Observation]:
        gates, digest = self.policy.gates, self.digest
        return {name: as_one(gates, digest, self._seen(name, target.open)) for name, (target, _) in self.rows.items()}

    def save(self, turn: Turn, who: str = SERVER, did: str = "") -> bool:
        """Store a turn, and return whether anything changed."""
        members, failed = [], []
        for old, new in zip(self.turn.members, turn.members, strict=True):
            if new is not old and new != old:
                device, new = self.rows[new.device][1], self._store(old, new)
                if new.state == FAILED != old.state:
                    failed.append(new)
                    device.unsettled = True  # if it has no model, an older rollout may have one for it
                device.unsettled |= new.state == CANCELLED and old.phase is None  # it may be owed an older version
                # A later rollout or an undeploy took only some of these models, and it is still owed the others.
                device.unsettled |= new.state == SUPERSEDED and len(self.models) > 1 and turn.run.state == SUCCEEDED
            members.append(new)
        self._note_failures(failed)
        if turn.run != self.turn.run:
            self._save_run(turn.run, who, did)
        changed, self.turn = turn != self.turn, Turn(turn.run, members)
        return changed

    def note(self, who: str, text: str) -> None:
        self._session.add(Note(rollout_id=self.rollout.id, who=who, text=text))

    def _seen(self, device: str, in_full: bool) -> list[Seen]:
        return [part.seen(device, in_full) for part in self.parts_on(device)]

    def _store(self, old: Member, new: Member) -> Member:
        parts, name = self.parts_on(new.device), new.device
        if len(parts) > 1 and new.failure and not old.failure:
            worst = parts[deciding(self.policy.gates, self._seen(name, True)) or 0]
            version = next(part.version for part in self.models if part is worst)
            cause = f"{version.name}:{version.version}: {new.failure.cause}"
            new = new.but(failure=new.failure.model_copy(update={"cause": cause}))
        applied = [part.apply(old, new) for part in parts]
        new = min(applied, key=lambda member: member.unchanged)
        for part in parts:
            part.rows[name][0].store(new)
        return new

    def _note_failures(self, failed: list[Member]) -> None:
        kinds = {member.device: member.failure.kind.replace("_", " ") for member in failed if member.failure}
        for kind in dict.fromkeys(kinds.values()):
            self.note(SERVER, f"Failed on {some([device for device in kinds if kinds[device] == kind])}: {kind}.")

    def _save_run(self, run: Run, who: str, did: str) -> None:
        old = self.turn.run
        for part in self.parts:
            self._store_run(part, old, run)
        state = f"{run.state.replace('_', ' ').capitalize()}." if run.state != old.state else ""
        opened = (
            f"Wave {wave_title(run.wave_names, run.wave + 1)} is open."
            if run.wave != old.wave and run.state in UNDER_WAY
            else ""
        )
        parts = [did] if did else [state, run.reason if run.reason != old.reason else ""]
        if text := " ".join(filter(None, [*parts, opened])):
            self.note(who, text)

    def _store_run(self, part: Part, old: Run, run: Run) -> None:
        rollout = part.rollout
        rollout.state, rollout.run_json = run.state, run.model_dump_json()
        # Those that a later rollout has taken may still serve this version.
        if run.state == ROLLING_BACK != old.state and isinstance(part, ModelPart):
            members = select(Target.device_id).where(Target.rollout_id == rollout.id)
            taken = select(Assignment.device_id).where(
                Assignment.model == part.version.name, Assignment.rollout_id > rollout.id
            )
            for device in self._session.exec(select(Device).where(col(Device.id).in_(members.intersect(taken)))):
                device.unsettled = True
        rollout.standing &= run.state in (*UNDER_WAY, SUCCEEDED)
        rollout.finished_at = (
            None if run.state in UNDER_WAY else now() if run.state != old.state else rollout.finished_at
        )


def _part(session: Session, rollout: Rollout, only: Ids) -> Part:
    if operation := rollout.operation():
        return (RebuildPart if operation.kind == REBUILD else OperationPart)(session, rollout, only, operation)
    return ModelPart(session, rollout, only)


def get_rollout(session: Session, rollout_id: int) -> Rollout:
    if rollout := session.get(Rollout, rollout_id):
        return session.get_one(Rollout, rollout.number)
    raise NotFound(f"There is no rollout {rollout_id}.", "`jetfleet rollout list` shows them.")
