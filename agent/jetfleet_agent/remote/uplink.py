"""The device's end of the MQTT link. It repeats its status and its records until the server acknowledges them."""

import logging
import random
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from sqlalchemy.exc import OperationalError

from jetfleet_agent.config import Config
from jetfleet_agent.remote.inbox import Inbox
from jetfleet_agent.remote.repeater import LONGEST_PATIENCE_S, NEVER, Repeater
from jetfleet_agent.state.credentials import Credentials
from jetfleet_agent.state.documents import Documents
from jetfleet_agent.state.outbox import Outbox
from jetfleet_agent.state.revocations import RevocationList
from jetfleet_protocol import topics
from jetfleet_protocol.encoding import Message, decode, digest_of, encode
from jetfleet_protocol.enrolment import Endpoint, Trust
from jetfleet_protocol.errors import BadMessage
from jetfleet_protocol.link import Link
from jetfleet_protocol.messages import SHORT, Ack, Held, Hello, Offline, Report, Revocations, Status
from jetfleet_protocol.program import Rarely

log = logging.getLogger(__name__)

STAND_BACK_S = 3600
ENTRY_BYTES = 300


class Uplink:
    def __init__(
        self,
        credentials: Credentials,
        config: Config,
        documents: Documents,
        revocations: RevocationList,
        outbox: Outbox,
    ) -> None:
        identity = credentials.identity()
        self.handlers: dict[str, Callable[[bytes], None]] = {Hello.kind: self._on_hello}
        self.handlers[Revocations.kind], self.revocations = self._on_revocations, revocations
        self.clock_error_s: float | None = None
        self.trust: str | None = None
        self.trusted_keys = identity.trusted_keys
        self._device, self._outbox, self._run = identity.device, outbox, secrets.token_hex(8)
        self._credentials, self._broker, self._documents = credentials, config.broker, documents
        self._followed: tuple[Trust, Endpoint | None] | None = None
        self._report: Report | None = None
        self._serial = 0
        self._status, self._records = Repeater(), Repeater()
        self._rarely = Rarely()
        self._changed = threading.Condition()
        self._closing = False
        self._stack, self._inbox = ExitStack(), Inbox()
        self._link = Link(
            identity.device,
            credentials.endpoints(config.broker),
            credentials.tls(),
            [topics.down(identity.device), topics.everyone()],
            self.receive,
            lambda connected: self._inbox.put(partial(self._on_change, connected)),
            will=lambda session: (topics.up(identity.device, Offline.kind), encode(Offline(session=session))),
            keepalive_s=config.keepalive_s,
        )
        outbox.on_append = self._on_append

    def __enter__(self) -> "Uplink":
        self._stack.enter_context(self._inbox)
        self._stack.enter_context(self._link)
        sender = threading.Thread(target=self._keep_sending, name="uplink", daemon=True)
        sender.start()
        self._stack.callback(sender.join)
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._stack.close()

    @property
    def session(self) -> str | None:
        return self._link.session

    @property
    def last_error(self) -> str | None:
        return self._link.last_error

    @property
    def stays_away(self) -> bool:
        return self._link.away

    def follow_trust(self) -> None:
        """Put the document's keys, CA and addresses in place. Each start does it again, in case it was cut off."""
        trust = self._documents.current and self._documents.current.trust
        working = None if self._broker else self._link.endpoint
        if not trust or (trust, working) == self._followed:
            return
        try:
            self._credentials.follow(trust, working)
        except OSError:
            return
        except BadMessage as error:
            self._refuse(error)
        else:
            self._link.reroute(self._credentials.endpoints(self._broker), self._credentials.tls())
            self.trust, self.trusted_keys = digest_of(trust)[:SHORT], trust.trusted_keys
        self._followed = trust, working

    def send(self, message: Message, attachment: bytes = b"", shard: int | None = None) -> None:
        self._link.publish(topics.up(self._device, message.kind, shard), encode(message, attachment))

    def receive(self, topic: str, payload: bytes) -> None:
        """Queue a message. This runs on the link's thread, which must never wait for the disk."""
        self._inbox.put(partial(self._on_message, topic, payload, time.monotonic()), len(payload) + ENTRY_BYTES)

    def announce(self, report: Report) -> None:
        with self._changed:
            if report != self._report:
                self._report = report
                self._repeat_status()

    def _repeat_status(self, delay_s: float = 0) -> None:
        self._serial += 1
        self._status.restart(delay_s)
        self._changed.notify()

    def _keep_sending(self) -> None:
        with self._changed:
            while not self._closing:
                try:
                    self._send_due()
                except OperationalError:
                    self._records.soon()
                except Exception:
                    log.exception("Cannot send to the server")
                due = min(self._status.due, self._records.due) if self.session else NEVER
                self._changed.wait(min(due - time.monotonic(), LONGEST_PATIENCE_S))

    def _send_due(self) -> None:
        if (session := self.session) is None:
            return
        if self._status.take() and self._report:
            self.send(Status(session=session, run=self._run, serial=self._serial, report=self._report))
        if self._records.take():
            if batch := self._outbox.oldest():
                self.send(batch)
            else:
                self._records.answered()

    def _on_append(self) -> None:
        with self._changed:
            if self._records.due == NEVER:  # otherwise a batch is in flight, and its answer sends the next
                self._records.soon()
                self._changed.notify()

    def _on_change(self, connected: bool) -> None:
        log.info("Connected to the broker" if connected else "Disconnected from the broker")
        with self._changed:
            self._records.restart()
            self._repeat_status()

    def _on_message(self, topic: str, payload: bytes, arrived_at: float) -> None:
        try:
            if (kind := topics.kind_of(topic)) == Ack.kind:
                self._on_ack(payload, time.monotonic() - arrived_at)
            elif handler := self.handlers.get(kind):
                handler(payload)
        except BadMessage as error:
            self._refuse(error)
        except OperationalError:  # the database is now in memory, and the message will come again
            pass

    def _refuse(self, error: BadMessage) -> None:
        if self._rarely(error.cause):  # or a flood of bad messages would push results out of the outbox
            self._outbox.event("refused", f"Refused: {error}")

    def _on_hello(self, payload: bytes) -> None:
        hello, _ = decode(Hello, payload)
        if hello.shards is not None and topics.shard_of(self._device) not in hello.shards:
            return
        delay_s = random.uniform(0, hello.spread_s)
        with self._changed:
            self._records.restart(delay_s)
            self._repeat_status(delay_s)

    def _on_revocations(self, payload: bytes) -> None:
        if fuller := self.revocations.accept(payload):
            self._link.publish(topics.up(self._device, Revocations.kind), fuller)

    def _on_ack(self, payload: bytes, waited_s: float) -> None:
        ack, _ = decode(Ack, payload)
        if ack.stand_back == self._run:
            log.error("Another device uses this identity. This one stays away for an hour; enrol it again.")
            self._link.stay_away(STAND_BACK_S)
        if ack.show_document:
            self.send(Held(), self._documents.signed)
        server_time = ack.server_time.timestamp() + waited_s
        self.clock_error_s = time.time() - server_time
        self._outbox.set_time(server_time)
        # A repeated batch is acknowledged twice, and only the first may set the next one off.
        news = ack.stream and ack.sequence and self._outbox.acknowledge(ack.stream, ack.sequence)
        with self._changed:
            if ack.status == self._serial:
                self._status.answered()
            if news:
                self._records.answered()
                self._records.soon()
                self._changed.notify()
