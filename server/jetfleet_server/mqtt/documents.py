"""Signing each device's desired state, and sending it until the device reports that it holds it."""

import logging
import time
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy import tuple_
from sqlmodel import Session, col, select, update

from jetfleet_protocol import messages
from jetfleet_protocol.errors import BadMessage
from jetfleet_protocol.messages import Desired, Position
from jetfleet_protocol.signing import sign
from jetfleet_server.fleet.duties import duties_of
from jetfleet_server.mqtt.gateway import Gateway
from jetfleet_server.store.tables import Assignment, Device, Fleet, ModelVersion

log = logging.getLogger(__name__)

FIRST_PATIENCE_S = 2.0
LONGEST_PATIENCE_S = 300.0
TOLD = {"rebuild", "phase", "window", "rollback"}


class Sent(NamedTuple):
    what: tuple[str | None, int]  # the connection and the generation
    at: float
    patience_s: float


class Dispatcher:
    def __init__(self, gateway: Gateway, key: Ed25519PrivateKey) -> None:
        self._gateway, self._key = gateway, key
        self._sent: dict[str, Sent] = {}

    def send_due(self, session: Session) -> None:
        fleet, now = session.get_one(Fleet, 1), time.monotonic()
        held = tuple_(col(Device.held_epoch), col(Device.held_generation))
        behind = select(Device).where(
            col(Device.session).is_not(None), held < tuple_(fleet.epoch, col(Device.generation))
        )
        for device in session.exec(behind).all():
            what, last, patience_s = (device.session, device.generation), self._sent.get(device.id), FIRST_PATIENCE_S
            if last and last.what == what:
                if now - last.at < last.patience_s:
                    continue
                patience_s = min(LONGEST_PATIENCE_S, 2 * last.patience_s)
            self._sent[device.id] = Sent(what, now, patience_s)
            try:
                self._gateway.send_signed(device.id, Desired.kind, sign(self._key, desired_state(session, device)))
            except BadMessage as error:
                log.error("Cannot tell %s what to run: %s", device.id, error)


def desired_state(session: Session, device: Device) -> Desired:
    fleet = session.get_one(Fleet, 1)
    assigned = (
        select(Assignment, ModelVersion)
        .join(ModelVersion, col(Assignment.version_id) == ModelVersion.id)
        .where(Assignment.device_id == device.id)
        .order_by(col(Assignment.model))
    )
    jobs, reporting = duties_of(session, device)
    return Desired(
        jobs=jobs,
        reporting=reporting,
        device=device.id,
        position=Position(fleet.epoch, device.generation),
        models=tuple(
            messages.Assignment(
                manifest=version.manifest(), rollout=assignment.rollout_id, **assignment.model_dump(include=TOLD)
            )
            for assignment, version in session.exec(assigned)
        ),
        telemetry_interval_s=fleet.telemetry_interval_s,
    )


def set_telemetry_interval(session: Session, seconds: float) -> None:
    fleet = session.get_one(Fleet, 1)
    if fleet.telemetry_interval_s != seconds:
        fleet.telemetry_interval_s = seconds
        session.exec(update(Device).values(generation=Device.generation + 1))
