"""Storing what devices report, many messages to a commit, and acknowledging only afterwards."""

import logging
from collections.abc import Callable
from datetime import timedelta

from sqlmodel import Session, col, func, select, update

from jetfleet_protocol.encoding import Message, decode
from jetfleet_protocol.errors import BadMessage
from jetfleet_protocol.messages import Ack, Hello, Offline, Records, Status
from jetfleet_server.fleet.records import store_records
from jetfleet_server.mqtt.gateway import LINK_CHANGED, Arrival, Gateway
from jetfleet_server.store.database import Database
from jetfleet_server.store.tables import Device, now

log = logging.getLogger(__name__)

STATUSES_PER_SECOND = 200
LEAST_SILENCE_S = 180


class Ingest:
    def __init__(self, database: Database, gateway: Gateway, on_status: Callable[[], None]) -> None:
        self._database, self._gateway, self._on_status = database, gateway, on_status
        gateway.route([Status.kind, Records.kind, Offline.kind, LINK_CHANGED], self._handle)

    def drop_silent(self, telemetry_interval_s: float) -> None:
        """A will can be lost like any other message."""
        cutoff = now() - timedelta(seconds=max(LEAST_SILENCE_S, 3 * telemetry_interval_s))
        with self._database.write() as session:
            silent = col(Device.session).is_not(None) & (col(Device.last_seen) < cutoff)
            session.exec(update(Device).where(silent).values(session=None))

    def _handle(self, arrivals: list[Arrival]) -> None:
        answers: list[tuple[str | None, Message]] = []
        with self._database.write() as session:
            for device_id, kind, payload in arrivals:
                if kind == LINK_CHANGED:
                    answers.append((None, _forget_connections(session)))
                elif device := session.get(Device, device_id):
                    try:
                        answers += [(device_id, answer) for answer in _apply(session, device, kind, payload)]
                    except BadMessage as error:
                        log.warning("From %s: %s", device_id, error)
        for recipient, answer in answers:
            if recipient:
                self._gateway.send(recipient, answer)
            else:
                self._gateway.broadcast(answer)
        if any(kind == Status.kind for _, kind, _ in arrivals):
            self._on_status()


def _forget_connections(session: Session) -> Hello:
    """Wills were missed while the link was down, so nobody is online until they say so again."""
    session.exec(update(Device).values(session=None))
    devices = session.exec(select(func.count()).select_from(Device)).one()
    return Hello(spread_s=min(600, devices / STATUSES_PER_SECOND))


def _apply(session: Session, device: Device, kind: str, payload: bytes) -> list[Message]:
    if kind == Offline.kind:
        # The will of a connection that was replaced can arrive after its successor's status.
        if decode(Offline, payload)[0].session == device.session:
            device.session = None
        return []
    device.last_seen = now()
    if kind == Status.kind:
        status, _ = decode(Status, payload)
        device.session, device.report_json = status.session, status.report.model_dump_json()
        device.held_epoch, device.held_generation = status.report.position or (0, 0)
        if (platform := status.report.platform) and platform.fingerprint != device.fingerprint:
            device.fingerprint, device.unsettled = platform.fingerprint, True
        device.unsettled |= any(model.reverted for model in status.report.models.values())
        return [Ack(server_time=now(), status=status.serial)]
    batch, _ = decode(Records, payload)
    ack = Ack(server_time=now(), stream=batch.stream, sequence=store_records(session, device, batch))
    return [ack] if device.online else [ack, Hello()]
