"""Recover after a restore, when devices hold documents that the server has forgotten.

The operator says which is right.
"""

import time
from collections.abc import Sequence

from sqlmodel import Session, col, delete, func, select

from jetfleet_protocol import messages
from jetfleet_protocol.manifest import Manifest
from jetfleet_protocol.messages import SERVE, Desired
from jetfleet_server.auth.storage import void_operator_tokens
from jetfleet_server.devices.rules.selectors import matches, parse
from jetfleet_server.devices.storage import all_devices, facts, select_devices
from jetfleet_server.intake.operator_table import Survey
from jetfleet_server.models.storage import add_version, list_versions
from jetfleet_server.results.settings import StoredSettings
from jetfleet_server.rollouts.late_joiners import standing_rollouts
from jetfleet_server.rollouts.runner import resume_after_restart
from jetfleet_server.rollouts.storage import StoredRollout
from jetfleet_server.schemas.admin import AheadDevice, RecoveryView
from jetfleet_server.schemas.rollout_policy import Policy
from jetfleet_server.schemas.rollout_state import PAUSED, SUCCEEDED, SUPERSEDED, UNDER_WAY, Member, Run
from jetfleet_server.store.tables.auth import BrowserSession
from jetfleet_server.store.tables.base import Fleet
from jetfleet_server.store.tables.devices import Device, EnrolmentGrant
from jetfleet_server.store.tables.models import ModelVersion
from jetfleet_server.store.tables.rollouts import LEADS, Assignment, Note, Removal, Rollout, Target

ADOPTED = "Adopted after a restore, so the server lacks its files. Push it again as before to bring them back."


def hold(session: Session) -> None:
    """Hold a restored server, and void every token, since the backup does not know which were revoked or used later."""
    session.get_one(Fleet, 1).held = True
    void_operator_tokens(session)
    for table in (EnrolmentGrant, BrowserSession):
        session.exec(delete(table))
    for device in all_devices(session):
        device.session = None
    for rollout in session.exec(select(Rollout).where(col(Rollout.state).in_(UNDER_WAY), LEADS)).all():
        stored = StoredRollout(session, rollout)
        paused = stored.turn.run.become(PAUSED, time.time(), "The server was restored from a backup.")
        stored.save(stored.turn._replace(run=paused))


def recovery_view(session: Session) -> RecoveryView:
    devices, settings = all_devices(session), StoredSettings(session)
    return RecoveryView(
        held=session.get_one(Fleet, 1).held,
        ahead=[AheadDevice(device=d.id, differences=_differences(session, d, settings)) for d in devices if d.ahead],
        in_step=sum(device.reachable for device in devices),
        unheard=[device.id for device in devices if not device.online and not device.ahead],
    )


def resolve(session: Session, selectors: Sequence[str], adopt: bool, who: str) -> list[str]:
    """Adopt or override the selected devices, and return them.

    Any other that is ahead, now or later, stays as it is.
    """
    chosen = select_devices(session, selectors) if selectors else all_devices(session)
    devices = [device for device in chosen if device.ahead and (device.ahead_json or not adopt)]
    adoption = _Adoption(session, who)
    documents = {device.id: Desired.model_validate_json(device.ahead_json) for device in chosen if device.ahead_json}
    # Even when they are overridden, their version numbers are not given to other content.
    for manifest in sorted((a.manifest for held in documents.values() for a in held.models), key=lambda m: m.version):
        adoption.version(manifest)
    if adopt:
        StoredSettings(session).adopt(((device, documents[device.id]) for device in devices), who)
    for device in devices:
        if adopt:
            adoption.take(device, documents[device.id])
        device.epoch = max(device.epoch, device.ahead_epoch or 0) + 1
        device.ahead_epoch, device.ahead_json, device.unsettled = None, None, True
        device.generation += 1

    if (fleet := session.get_one(Fleet, 1)).held:
        fleet.held = False
        resume_after_restart(session)
    return [device.id for device in devices]


def _differences(session: Session, device: Device, settings: StoredSettings) -> list[str]:
    query = select(ModelVersion).join(Assignment, col(Assignment.version_id) == ModelVersion.id)
    ours = {version.name: version for version in session.exec(query.where(Assignment.device_id == device.id))}
    theirs = report.models if (report := device.report()) else {}
    lines = [] if device.certificate else ["enrolled after the backup"]
    for name in sorted({*ours, *theirs}):
        if name not in ours or name not in theirs or ours[name].digest != theirs[name].digest:
            has, would = (f"{name}:{side[name].version}" if name in side else f"no {name}" for side in (theirs, ours))
            lines.append(f"has {has}; the server would give it {would}")
    if device.ahead_json is None:
        return [*lines, "has not shown a document that this server's keys verify"]
    document = Desired.model_validate_json(device.ahead_json)
    for key, spec in settings.differing(device, document).items():
        what = "the " * (not key.title.startswith(("single", "captures"))) + key.title
        lines.append(f"has {what}, unlike what the server would give it" if spec else f"lacks {what}")
    return lines


class _Adoption:
    """Takes over what devices serve.

    Each version gets a finished rollout, which keeps older rollouts off its devices.
    """

    def __init__(self, session: Session, who: str) -> None:
        self._session, self._who = session, who
        self._rollouts: dict[int, Rollout] = {}
        self._latest_rollout = session.exec(select(func.max(Rollout.id))).one() or 0
        self._standing = [
            (name, parse(r.selector)) for name, found in standing_rollouts(session).items() for r in found
        ]

    def version(self, manifest: Manifest) -> ModelVersion:
        if known := self._by_digest(manifest.name, manifest.digest):
            return known
        return add_version(self._session, manifest, Survey(graphs={}, runs_on_cpu=True), [ADOPTED], adopted=True)

    def take(self, device: Device, document: Desired) -> None:
        session, report = self._session, device.report()
        ours = {row.model: row for row in session.exec(select(Assignment).where(Assignment.device_id == device.id))}
        theirs = {assignment.manifest.name: assignment for assignment in document.models}
        for old in session.exec(select(Target).where(Target.device_id == device.id, Target.open)):
            old.store(old.member().but(state=SUPERSEDED, phase=None))
        known = facts(device)
        offered = {name for name, terms in self._standing if matches(terms, known)}
        for name in (offered | ours.keys()) - theirs.keys():
            session.add(Removal(model=name, selector=f"id={device.id}", after=self._latest_rollout))
            if name in ours:
                session.delete(ours[name])
        for name, told in theirs.items():
            status = report.models.get(name) if report else None
            # An update that was under way has lost its gates, so what serves is kept if the server knows that version.
            serving = self._by_digest(name, status.digest) if status and status.engine else None
            if serving and (row := ours.get(name)) and row.version_id == serving.id and self._has_succeeded(row):
                row.rebuild = told.rebuild * (serving.digest == told.manifest.digest)
            else:
                self._assign(device, serving or self.version(told.manifest), told, bool(serving))

    def _has_succeeded(self, row: Assignment) -> bool:
        return self._session.get_one(Target, (row.rollout_id, row.device_id)).state == SUCCEEDED

    def _assign(self, device: Device, version: ModelVersion, told: messages.Assignment, serves: bool) -> None:
        rollout, same = self._rollout(version, told), version.digest == told.manifest.digest
        target = Target.of(rollout.id, Member(device=device.id, state=SUCCEEDED, phase=SERVE, unchanged=True))
        target.generation, target.previous_version_id, target.previous_rollout_id = (
            device.generation + 1,
            version.id,
            rollout.id,
        )
        self._session.add(target)
        self._session.flush()
        self._session.merge(
            Assignment(
                device_id=device.id,
                model=version.name,
                version_id=version.id,
                rollout_id=rollout.id,
                phase=SERVE if serves else told.phase,
                window=None if serves or not told.window else f"{told.window} {told.zone or ''}".strip(),
                rebuild=told.rebuild * same,
            )
        )

    def _rollout(self, version: ModelVersion, told: messages.Assignment) -> Rollout:
        if version.id not in self._rollouts:
            rollout = self._rollouts[version.id] = Rollout(
                version_id=version.id,
                selector="",
                policy_json=Policy(**(told.gates.model_dump() if told.gates else {})).model_dump_json(),
                run_json=Run(state=SUCCEEDED, since=time.time(), reason="Adopted after a restore.").model_dump_json(),
                state=SUCCEEDED,
                standing=False,
            )
            self._session.add(rollout)
            self._session.flush()
            self._session.add(Note(rollout_id=rollout.id, who=self._who, text="Adopted from the devices' documents."))
        return self._rollouts[version.id]

    def _by_digest(self, name: str, digest: str) -> ModelVersion | None:
        return next((version for version in list_versions(self._session, name) if version.digest == digest), None)
