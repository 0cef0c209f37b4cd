"""Signing each device's desired state, and sending it until the device reports that it holds it."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, NamedTuple

from sqlalchemy import tuple_
from sqlmodel import Session, col, select, update

from jetfleet_protocol import messages
from jetfleet_protocol.capabilities import needs_of
from jetfleet_protocol.errors import BadMessage
from jetfleet_protocol.messages import Desired, Position
from jetfleet_protocol.operations import MAX_OPERATIONS, Operation
from jetfleet_protocol.signing import sign
from jetfleet_server.core.config import Config
from jetfleet_server.devices.trust import trust_for
from jetfleet_server.models.scores import models_with_sets
from jetfleet_server.mqtt.gateway import Gateway
from jetfleet_server.results.rules.settings import for_document
from jetfleet_server.results.settings import StoredSettings
from jetfleet_server.rollouts.accuracy import scoring_for
from jetfleet_server.rollouts.sites import window_for
from jetfleet_server.schemas.rollout_state import BACK
from jetfleet_server.store.authority import Authority
from jetfleet_server.store.changes import Ids, among, united
from jetfleet_server.store.tables.base import Fleet
from jetfleet_server.store.tables.devices import REACHABLE, Device
from jetfleet_server.store.tables.models import ModelVersion
from jetfleet_server.store.tables.rollouts import Assignment, Rollout, Target

log = logging.getLogger(__name__)

AT_ONCE = 200
FIRST_PATIENCE_S = 4.0
LONGEST_PATIENCE_S = 300.0
TOLD = {"rebuild", "phase", "rollback", "together"}


class Sent(NamedTuple):
    what: tuple[str | None, int]  # the connection and the generation
    at: float
    patience_s: float


class DesiredStateSender:
    def __init__(self, gateway: Gateway, authority: Authority, config: Config) -> None:
        self._gateway, self._authority, self._config = gateway, authority, config
        self._sent: dict[str, Sent] = {}
        self._behind: Ids = None  # the devices that may lack their document

    def clear_for_sending(self, session: Session, changed: Ids) -> None:
        """Record which documents are about to be sent.

        It is committed first, so that an older database can be recognised by it.
        """
        due = update(Device).where(REACHABLE, col(Device.told_generation) != Device.generation)
        self._behind = united(self._behind, changed)
        due = due.where(among(Device.id, changed)).execution_options(synchronize_session=False)
        if changed is None or changed:
            session.exec(due.values(told_generation=Device.generation))

    def send_due(self, session: Session) -> None:
        now = time.monotonic()
        lacks_it = tuple_(col(Device.held_epoch), col(Device.held_generation)) < tuple_(
            col(Device.epoch), col(Device.generation)
        )
        behind = select(Device.id, Device.session, Device.generation).where(
            REACHABLE, lacks_it, Device.told_generation == Device.generation
        )
        due, rows = [], session.exec(behind.where(among(Device.id, self._behind))).all()
        self._behind = {row[0] for row in rows}
        for name, connection, generation in rows:
            what, last, patience_s = (connection, generation), self._sent.get(name), FIRST_PATIENCE_S
            if last and last.what == what:
                if now - last.at < last.patience_s:
                    continue
                patience_s = min(LONGEST_PATIENCE_S, 2 * last.patience_s)
            self._sent[name] = Sent(what, now, patience_s)
            due.append(name)
        for start in range(0, len(due), AT_ONCE):
            for device, desired in self.documents(session, due[start : start + AT_ONCE]):
                try:
                    signed = sign(self._authority.key_for(device.trusted_keys), desired)
                    self._gateway.send_encoded(device.id, Desired.kind, signed)
                except BadMessage as error:
                    log.error("Cannot tell %s what to run: %s", device.id, error)

    def documents(self, session: Session, names: list[str]) -> Iterator[tuple[Device, Desired]]:
        interval_s, settings = session.get_one(Fleet, 1).telemetry_interval_s, StoredSettings(session)
        devices = {device.id: device for device in session.exec(select(Device).where(col(Device.id).in_(names)))}
        manifest = cache(lambda number: session.get_one(ModelVersion, number).manifest())
        policy = cache(lambda number: session.get_one(Rollout, number).policy())
        scoring, scored = cache(partial(scoring_for, session)), models_with_sets(session)
        needs = cache(lambda number: tuple(sorted(needs_of(manifest(number)))))
        assigned = defaultdict(list)
        rows = select(Assignment).where(col(Assignment.device_id).in_(names)).order_by(col(Assignment.model))
        for row in session.exec(rows):
            told: dict[str, Any] = row.model_dump(include=TOLD) | {"gates": policy(row.rollout_id).gates}
            told |= window_for(devices[row.device_id], row.window)
            quality = policy(row.rollout_id).quality
            if row.phase == messages.SHADOW:
                told["shadowing"] = quality.shadowing
            if row.scores and row.model in scored:
                replaced = session.get_one(Target, (row.rollout_id, row.device_id)).previous_version_id
                told["scoring"] = scoring(row.version_id, replaced, quality.max_accuracy_drop)
            told |= {"manifest": manifest(row.version_id), "needs": needs(row.version_id), "rollout": row.rollout_id}
            assigned[row.device_id].append(messages.Assignment(**told))
        operations = _operations(session, devices)
        for device in devices.values():
            yield (
                device,
                Desired(
                    device=device.id,
                    position=Position(device.epoch, device.generation),
                    # An agent that was downgraded would ignore a setting, and so answer wrongly.
                    models=tuple(each for each in assigned[device.id] if not device.lacks(set(each.needs))),
                    **for_document(settings.on(device)),
                    operations=tuple(operations[device.id][:MAX_OPERATIONS]),
                    trust=trust_for(device, self._authority, self._config),
                    telemetry_interval_s=interval_s,
                ),
            )


def _operations(session: Session, devices: dict[str, Device]) -> dict[str, list[Operation]]:
    """List each device's actions and upgrades, the oldest first."""
    found = defaultdict(list)
    of_operations = col(Rollout.operation_json).is_not(None) & col(Rollout.rebuild).is_(None)
    query = select(Target, Rollout).join(Rollout, col(Rollout.id) == Target.rollout_id).where(of_operations)
    for target, rollout in session.exec(query.where(col(Target.device_id).in_(devices)).order_by(col(Rollout.id))):
        if target.open and (phase := target.member().phase) not in (None, BACK) and (operation := rollout.operation()):
            policy = rollout.policy()
            told = {"phase": phase, "gates": policy.gates, **window_for(devices[target.device_id], policy.window)}
            found[target.device_id].append(operation.model_copy(update=told))
    return found
