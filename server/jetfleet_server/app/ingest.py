"""Storing what devices report, many messages to a commit, and acknowledging only afterwards."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from sqlalchemy import bindparam
from sqlalchemy.exc import OperationalError
from sqlmodel import Session, col, func, select, update

from jetfleet_protocol.encoding import Message, decode
from jetfleet_protocol.errors import BadMessage
from jetfleet_protocol.messages import Ack, Captures, Desired, Held, Hello, Offline, Records, Revocations, Status
from jetfleet_protocol.names import NAME_PATTERN
from jetfleet_protocol.program import Rarely, printable
from jetfleet_protocol.signing import public_key_text, verify
from jetfleet_protocol.topics import SHARDS
from jetfleet_server.devices.revocation import merge_revocations
from jetfleet_server.devices.statuses import store_status
from jetfleet_server.mqtt.gateway import Gateway
from jetfleet_server.mqtt.inbox import Arrival, Inbox
from jetfleet_server.results.writer import RecordWriter
from jetfleet_server.store.authority import Authority
from jetfleet_server.store.changes import EVERY_DEVICE, Detail, note_changed
from jetfleet_server.store.database import Database
from jetfleet_server.store.tables.base import now
from jetfleet_server.store.tables.devices import ONLINE, Device

log = logging.getLogger(__name__)

STATUSES_PER_SECOND = 200
LEAST_SILENCE_S = 180
LINK_CHANGED = "link changed"  # queued among the messages, so that it keeps its place in their order

BATCHES: dict[str, type[Records]] = {schema.kind: schema for schema in (Records, Captures)}
Answers = list[tuple[str, Message]]


class Ingest:
    def __init__(
        self, database: Database, authority: Authority, gateway: Gateway, on_status: Callable[[], None]
    ) -> None:
        self._database, self._gateway, self._on_status = database, gateway, on_status
        self._own_keys = [public_key_text(key) for key in authority.signing_keys]
        self._inbox, self._rarely = Inbox(self._handle), Rarely()
        self._owes_hello = False
        self.on_revoked: Callable[[list[str]], None] = lambda devices: None
        kinds = (Status.kind, *BATCHES, Offline.kind, Held.kind, Revocations.kind)
        gateway.routes |= dict.fromkeys(kinds, self._inbox.put)
        gateway.on_change = self.ask_everyone

    def close(self) -> None:
        self._inbox.close()

    def ask_everyone(self) -> None:
        self._inbox.put("", LINK_CHANGED, b"")

    def store_traffic(self) -> None:
        """Add the counted bytes to the rows of devices that have sent no records since they were counted."""
        rows = [{"name": name, "up": up, "down": down} for name, (up, down) in self._gateway.traffic.take().items()]
        more: dict[str, object] = {
            "bytes_up": Device.bytes_up + bindparam("up"),
            "bytes_down": Device.bytes_down + bindparam("down"),
        }
        if rows:
            with self._database.write() as session:
                note_changed(session, (str(row["name"]) for row in rows), Detail.TRAFFIC)
                session.connection().execute(
                    update(Device).where(col(Device.id) == bindparam("name")).values(more), rows
                )

    def drop_silent(self, telemetry_interval_s: float) -> None:
        """Mark long-silent devices as offline, since a last will can be lost like any other message."""
        cutoff = now() - timedelta(seconds=max(LEAST_SILENCE_S, 3 * telemetry_interval_s))
        with self._database.write() as session:
            silent = ONLINE & (col(Device.last_seen) < cutoff)
            note_changed(session, session.exec(select(Device.id).where(silent)))
            session.exec(update(Device).where(silent).values(session=None))

    def make_up_for_outage(self) -> None:
        """Ask every device for its status again, if the database could not be written earlier."""
        if self._owes_hello:
            self.ask_everyone()

    def _handle(self, arrivals: list[Arrival]) -> None:
        for arrival in (arrival for arrival in arrivals if arrival.kind == Revocations.kind):
            self._commit([arrival], self._store_revocations)
        if others := [arrival for arrival in arrivals if arrival.kind not in (*BATCHES, Revocations.kind)]:
            self._commit(others, self._store)
        if batches := [arrival for arrival in arrivals if arrival.kind in BATCHES]:
            self._commit(batches, self._store_records)

    def _commit(self, arrivals: list[Arrival], store: Callable[[list[Arrival]], Answers]) -> None:
        try:
            answers = store(arrivals)
        except OperationalError as error:
            self._owes_hello = True  # wills are not repeated, and devices are backing off
            if self._rarely("database"):
                log.error("The database cannot be written, so devices keep what they have to report: %s", error.orig)
            return
        except Exception:
            if len(arrivals) > 1:  # one message must not cost the others theirs
                for arrival in arrivals:
                    self._commit([arrival], store)
            elif self._rarely(arrivals[0].device):
                log.exception("Cannot store a message from %s", arrivals[0].device)
            return
        for recipient, answer in answers:
            if recipient:
                self._gateway.send(recipient, answer)
            else:
                self._owes_hello = False
                self._gateway.broadcast(answer)
        if any(arrival.kind == Status.kind for arrival in arrivals):
            self._on_status()

    def _store(self, arrivals: list[Arrival]) -> Answers:
        answers: Answers = []
        with self._database.write() as session:
            senders = select(Device).where(col(Device.id).in_({arrival.device for arrival in arrivals}))
            devices = {device.id: device for device in session.exec(senders)}
            for name, kind, payload in arrivals:
                if not name:
                    answers.append(("", _forget_connections(session, self._gateway.shards)))
                    continue
                with self._unless_malformed(name):
                    if name not in devices and kind == Status.kind and re.fullmatch(NAME_PATTERN, name):
                        decode(Status, payload)
                        # Our CA vouches for it, so it enrolled after the backup that this database is from.
                        session.add(devices.setdefault(name, Device(id=name, labels={}, certificate="", ahead_epoch=0)))
                        session.flush()
                    if name in devices and not devices[name].revoked_at:
                        answers += [(name, answer) for answer in self._apply(session, devices[name], kind, payload)]
        return answers

    def _store_records(self, arrivals: list[Arrival]) -> Answers:
        batches, answers = [], Answers()
        for name, kind, payload in arrivals:
            with self._unless_malformed(name):
                batches.append((name, decode(BATCHES[kind], payload)[0]))
        with self._database.write(only_records=True) as session:
            writer, moment = RecordWriter(session, {name for name, _ in batches}), now()
            for name, batch in batches:
                if device := writer.devices.get(name):
                    last, owes = writer.take(name, batch), device.owes_document
                    answers.append(
                        (name, Ack(server_time=moment, stream=batch.stream, sequence=last, show_document=owes))
                    )
                    answers += [] if device.session else [(name, Hello())]
            writer.store(self._gateway.traffic.take(writer.devices))
        return answers

    def _store_revocations(self, arrivals: list[Arrival]) -> Answers:
        """Apply a list of revocations.

        Any device may hand it back, since only this server's keys can have signed it.
        """
        for name, _, payload in arrivals:
            with self._unless_malformed(name):
                entries = set(verify(self._own_keys, Revocations, payload)[1].decode().split())
                with self._database.write() as session:
                    ended = merge_revocations(session, entries, name)
                if ended is not None:
                    log.warning("%s has handed back revocations that the database lacked, and they hold again", name)
                    self.on_revoked(ended)
        return []

    @contextmanager
    def _unless_malformed(self, name: str) -> Iterator[None]:
        try:
            yield
        except BadMessage as error:
            if self._rarely(name):
                log.warning("From %s: %s", name, " ".join(printable(str(error)).split())[:300])

    def _apply(self, session: Session, device: Device, kind: str, payload: bytes) -> list[Message]:
        if kind == Offline.kind:
            # The will of a connection that was replaced can arrive after its successor's status.
            if decode(Offline, payload)[0].session == device.session:
                device.session = None
            return []
        if kind == Held.kind:
            document, _ = verify(self._own_keys, Desired, decode(Held, payload)[1])
            if device.ahead and document.device == device.id:
                device.ahead_json = document.model_dump_json()
            return []
        status, _ = decode(Status, payload)
        if not store_status(session, device, status):
            return [Ack(server_time=now(), stand_back=status.run)]
        return [Ack(server_time=now(), status=status.serial, show_document=device.owes_document)]


def _forget_connections(session: Session, shards: tuple[int, ...]) -> Hello:
    """Mark devices as offline until they report again, since their last wills were missed while the link was down."""
    ours = col(Device.shard).in_(shards)
    note_changed(session, [EVERY_DEVICE])
    session.exec(update(Device).where(ours).values(session=None))
    devices = session.exec(select(func.count()).where(ours)).one()
    return Hello(spread_s=min(600, devices / STATUSES_PER_SECOND), shards=shards if len(shards) < SHARDS else None)
