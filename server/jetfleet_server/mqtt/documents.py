"""Signing each device's desired state, and sending it until the device reports that it holds it."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import tuple_
from sqlmodel import Session, col, select, update

from jetfleet_protocol import messages
from jetfleet_protocol.errors import BadMessage
from jetfleet_protocol.messages import Desired, Position
from jetfleet_protocol.signing import sign
from jetfleet_server.config import Config
from jetfleet_server.fleet.duties import all_duties, duties_of
from jetfleet_server.fleet.trust import trust_for
from jetfleet_server.mqtt.gateway import Gateway
from jetfleet_server.store.authority import Authority
from jetfleet_server.store.tables import REACHABLE, Assignment, Device, Fleet, ModelVersion, Rollout

log = logging.getLogger(__name__)

AT_ONCE = 200
FIRST_PATIENCE_S = 4.0
LONGEST_PATIENCE_S = 300.0
TOLD = {"rebuild", "phase", "window", "rollback"}


class Sent(NamedTuple):
    what: tuple[str | None, int]  # the connection and the generation
    at: float
    patience_s: float


class Dispatcher:
    def __init__(self, gateway: Gateway, authority: Authority, config: Config) -> None:
        self._gateway, self._authority, self._config = gateway, authority, config
        self._sent: dict[str, Sent] = {}

    def clear_for_sending(self, session: Session) -> None:
        """Committed before a document leaves, so that a database from before then can be told by it."""
        due = update(Device).where(REACHABLE, col(Device.told_generation) != Device.generation)
        session.exec(due.values(told_generation=Device.generation))

    def send_due(self, session: Session) -> None:
        now = time.monotonic()
        lacks_it = tuple_(col(Device.held_epoch), col(Device.held_generation)) < tuple_(
            col(Device.epoch), col(Device.generation)
        )
        behind = select(Device.id, Device.session, Device.generation).where(
            REACHABLE, lacks_it, Device.told_generation == Device.generation
        )
        due = []
        for name, connection, generation in session.exec(behind).all():
            what, last, patience_s = (connection, generation), self._sent.get(name), FIRST_PATIENCE_S
            if last and last.what == what:
                if now - last.at < last.patience_s:
                    continue
                patience_s = min(LONGEST_PATIENCE_S, 2 * last.patience_s)
            self._sent[name] = Sent(what, now, patience_s)
            due.append(name)
        for start in range(0, len(due), AT_ONCE):
            for device, desired in self._documents(session, due[start : start + AT_ONCE]):
                try:
                    signed = sign(self._authority.key_for(device.trusted_keys), desired)
                    self._gateway.send_encoded(device.id, Desired.kind, signed)
                except BadMessage as error:
                    log.error("Cannot tell %s what to run: %s", device.id, error)

    def _documents(self, session: Session, names: list[str]) -> Iterator[tuple[Device, Desired]]:
        interval_s, duties = session.get_one(Fleet, 1).telemetry_interval_s, all_duties(session)
        manifest = cache(lambda number: session.get_one(ModelVersion, number).manifest())
        gates = cache(lambda number: session.get_one(Rollout, number).policy().gates)
        assigned = defaultdict(list)
        rows = select(Assignment).where(col(Assignment.device_id).in_(names)).order_by(col(Assignment.model))
        for row in session.exec(rows):
            told: dict[str, Any] = row.model_dump(include=TOLD) | {"gates": gates(row.rollout_id)}
            assigned[row.device_id].append(
                messages.Assignment(manifest=manifest(row.version_id), rollout=row.rollout_id, **told)
            )
        for device in session.exec(select(Device).where(col(Device.id).in_(names))).all():
            jobs, reporting = duties_of(device, duties)
            yield (
                device,
                Desired(
                    device=device.id,
                    position=Position(device.epoch, device.generation),
                    models=tuple(assigned[device.id]),
                    jobs=jobs,
                    reporting=reporting,
                    trust=trust_for(device, self._authority, self._config),
                    telemetry_interval_s=interval_s,
                ),
            )
