"""Add a device that is new, or whose labels or platform have changed, to the standing rollouts that select it."""

import re
import time
from collections import defaultdict

from sqlmodel import Session, col, select

from jetfleet_protocol.status import FAILED
from jetfleet_server.devices.rules.selectors import matches, parse
from jetfleet_server.devices.storage import facts
from jetfleet_server.models.storage import model_names
from jetfleet_server.results.settings import StoredSettings
from jetfleet_server.rollouts.assignments import Assignments, Needs, standing_of
from jetfleet_server.rollouts.rules import waves
from jetfleet_server.rollouts.rules.standing import rollouts_for
from jetfleet_server.schemas.rollout_state import PENDING, QUEUED, SKIPPED, SUCCEEDED, SUPERSEDED
from jetfleet_server.store.tables.devices import ENROLLED, Device
from jetfleet_server.store.tables.models import ModelVersion
from jetfleet_server.store.tables.rollouts import Assignment, Removal, Rollout, Target

ONE_DEVICE = re.compile(r"id=[\w.-]+")


def standing_rollouts(session: Session) -> dict[str, list[Rollout]]:
    found = defaultdict(list)
    for rollout, name in session.exec(select(Rollout, ModelVersion.name).join(ModelVersion).where(Rollout.standing)):
        found[name].append(rollout)
    return found


def settle_devices(session: Session) -> None:
    if not (devices := session.exec(select(Device).where(Device.unsettled, ENROLLED)).all()):
        return
    standing = standing_rollouts(session)
    for name in model_names(session):
        model = _Model(session, name, standing[name])
        for device in devices:
            model.reopen_if_reverted(device)
            model.settle(device)
    settings = StoredSettings(session)
    for device in devices:
        device.unsettled = False
        settings.refresh(device)


class _Model:
    def __init__(self, session: Session, name: str, rollouts: list[Rollout]) -> None:
        self._session, self._assignments = (
            session,
            Assignments(session, name, col(Assignment.device_id).in_(select(Device.id).where(Device.unsettled))),
        )
        self._rollouts = [(rollout, standing_of(rollout)) for rollout in rollouts]
        self._needs = {r.id: Needs(r, session.get_one(ModelVersion, r.version_id)) for r in rollouts}
        removals = session.exec(select(Removal).where(Removal.model == name).order_by(col(Removal.after)))
        self._removed = {removal.selector: removal.after for removal in removals}
        # A restore can leave one for each device, and those are looked up.
        self._removals = [
            (parse(selector), after) for selector, after in self._removed.items() if not ONE_DEVICE.fullmatch(selector)
        ]

    def reopen_if_reverted(self, device: Device) -> None:
        """Reopen a device that has gone back by itself.

        Its probation outlasts a soak, so a success can still become a failure.
        """
        row, status = self._assignments.rows.get(device.id), self._assignments.status(device)
        if row and status and status.reverted:
            target = self._session.get_one(Target, (row.rollout_id, device.id))
            if target.state == SUCCEEDED:
                target.store(target.member().but(state=PENDING, since=time.time()))

    def settle(self, device: Device) -> None:
        if device.id in self._assignments.pins:
            return
        self._assignments.withdraw_undone(device)
        known, claim = facts(device), self._assignments.claim(device)
        targets = {rollout.id: self._session.get(Target, (rollout.id, device.id)) for rollout, _ in self._rollouts}
        untried = [rule for _, rule in self._rollouts if getattr(targets[rule.id], "state", None) != FAILED]
        # Until its agent is upgraded, it gets the newest version that it can honour.
        untried = [rule._replace(finished=False) if self._needs[rule.id].unmet_by(device) else rule for rule in untried]
        by_id = self._removed.get(f"id={device.id}", 0)
        undeployed = max([by_id, *(after for terms, after in self._removals if matches(terms, known))])
        wanted = rollouts_for(known, untried, max(claim, undeployed))
        if undeployed and claim <= undeployed and not wanted and device.id in self._assignments.rows:
            self._assignments.remove([device])
        for rollout, rule in self._rollouts:
            target = targets[rollout.id]
            if rollout.id in wanted:
                self._join(rollout, device, target, newest=rollout.id == wanted[0])
            elif target and target.state == QUEUED and (rollout.id <= undeployed or not rule.keeps(known)):
                target.store(target.member().but(state=SKIPPED))

    def _join(self, rollout: Rollout, device: Device, target: Target | None, newest: bool) -> None:
        """Add a device to a rollout.

        If a later rollout took it from this one, it stays out for as long as that one selects it.
        """
        seen = self._assignments.seen(device, rollout.id)
        returns = (SUCCEEDED, SKIPPED, SUPERSEDED) if newest else (SUCCEEDED, SKIPPED)
        if target is None or (target.state in returns and not seen.owned):
            policy = rollout.policy()
            wave = waves.late_wave(rollout.run(), facts(device).get(policy.waves_by or ""))
            member = waves.newcomer(device.id, wave, seen, time.time(), policy)
            proven = target is not None and target.state == SUCCEEDED
            self._session.add(target := target or Target.of(rollout.id, member))
            target.store(member.but(unchanged=proven))
