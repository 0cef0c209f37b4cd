"""The MQTT connection that both sides use.

paho's own thread dies on a callback's exception, fails past 1,024 open files and queues without
limit. So this link drives paho from a thread and a selector of its own, behind a bounded queue.
Everything is QoS 0: the broker can lose a QoS 1 message too, so each side repeats what matters.
"""

import logging
import random
import secrets
import selectors
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from paho.mqtt.client import Client, MQTTMessage, MQTTv5
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from jetfleet_protocol.enrolment import KEEPALIVE_S, Endpoint
from jetfleet_protocol.topics import identity

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 20
STABLE_AFTER_S = 10
MAX_QUEUED_BYTES = 32 << 20
QUEUE_ENTRY_BYTES = 200


def mutual_tls(ca: Path, certificate: Path, key: Path) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=ca)
    context.load_cert_chain(certificate, key)
    return context


def reconnect_delay(failures: int, longest_s: float) -> float:
    """Return a growing delay with jitter, so that a fleet does not reconnect all at once."""
    return min(longest_s, 0.25 * 2.0 ** min(failures, 16)) * random.uniform(0.5, 1.0)


class Link:
    """A connection that reconnects until it is closed. Callbacks run on its thread and must be quick."""

    def __init__(
        self,
        client_id: str,
        endpoints: Sequence[Endpoint],
        tls: ssl.SSLContext,
        subscriptions: Sequence[str],
        on_message: Callable[[str, bytes], None],
        on_change: Callable[[bool], None],
        will: Callable[[str], tuple[str, bytes]] | None = None,
        longest_delay_s: float = 60,
        keepalive_s: int = KEEPALIVE_S,
    ) -> None:
        self.session: str | None = None  # new for each connection; None while offline
        self.last_error: str | None = None
        self.endpoint: Endpoint | None = None  # the last that worked
        self._client_id, self._endpoints, self._tls, self._keepalive_s = client_id, endpoints, tls, keepalive_s
        self._away_until = 0.0
        self._subscriptions, self._will, self._longest_delay_s = subscriptions, will, longest_delay_s
        self._on_message, self._on_change = on_message, on_change
        self._urgent: deque[tuple[str, bytes]] = deque()
        self._bulk: deque[tuple[str, bytes]] = deque()
        self.queued_bytes = 0
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._thread = threading.Thread(target=self._stay_connected, name="mqtt", daemon=True)

    def __enter__(self) -> "Link":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._wake()
        self._thread.join(2)  # it may be stuck in a connect, which cannot be interrupted
        self._wake_reader.close()
        self._wake_writer.close()

    def publish(self, topic: str, payload: bytes, bulk: bool = False) -> bool:
        """Queue a message, unless offline or full. Bulk goes last and may fill only half of the queue."""
        size = len(payload) + QUEUE_ENTRY_BYTES
        with self._lock:
            if self.session is None or self.queued_bytes + size > MAX_QUEUED_BYTES // (2 if bulk else 1):
                return False
            (self._bulk if bulk else self._urgent).append((topic, payload))
            self.queued_bytes += size
        self._wake()
        return True

    def reroute(self, endpoints: Sequence[Endpoint], tls: ssl.SSLContext) -> None:
        """Use other addresses and certificates from the next connection on."""
        self._endpoints, self._tls = endpoints, tls

    def resubscribe(self, subscriptions: Sequence[str]) -> None:
        """Change the subscriptions, which takes a new connection."""
        self._subscriptions = subscriptions
        self._wake()

    def stay_away(self, seconds: float) -> None:
        self._away_until = time.monotonic() + seconds
        self._wake()

    @property
    def away(self) -> bool:
        return time.monotonic() < self._away_until

    def _wake(self) -> None:
        with suppress(OSError):
            self._wake_writer.send(b".")

    def _stay_connected(self) -> None:
        failures = 0
        while not self._closing.is_set():
            endpoints = sorted(self._endpoints, key=lambda endpoint: endpoint != self.endpoint)
            endpoint = endpoints[failures % len(endpoints)]
            started = time.monotonic()
            try:
                self._converse(endpoint)
            except Exception as error:  # whatever paho or TLS raises, the link must come back
                problem = f"{endpoint}: {error}"
                if problem != self.last_error and not self._closing.is_set():
                    log.warning("No connection to the broker at %s", problem)
                self.last_error = problem
            was_stable = self.session is not None and time.monotonic() - started > STABLE_AFTER_S
            self._set_session(None)
            failures = 0 if was_stable else failures + 1
            self._closing.wait(
                max(reconnect_delay(failures, self._longest_delay_s), self._away_until - time.monotonic())
            )

    def _set_session(self, session: str | None) -> None:
        if session == self.session:
            return
        with self._lock:
            self.session = session
            self._urgent.clear()
            self._bulk.clear()
            self.queued_bytes = 0
        if session:
            self.last_error = None
        self._call(self._on_change, session is not None)

    def _converse(self, endpoint: Endpoint) -> None:
        subscriptions = self._subscriptions
        client = self._new_client(secrets.token_hex(8), endpoint, subscriptions)
        client.connect(endpoint.host, endpoint.port, self._keepalive_s, clean_start=True)
        connection = client.socket()
        if not isinstance(connection, ssl.SSLSocket):
            raise ConnectionError("the broker closed the connection; it may not accept this certificate")
        # No DISCONNECT is sent, so the broker publishes the will on a clean stop too.
        with connection, selectors.DefaultSelector() as selector:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            selector.register(self._wake_reader, selectors.EVENT_READ)
            selector.register(connection, selectors.EVENT_READ)
            deadline = time.monotonic() + CONNECT_TIMEOUT_S
            while not (self._closing.is_set() or self.away) and subscriptions is self._subscriptions:
                self._hand_over(client)
                if client.loop_misc() or client.socket() is None:
                    raise ConnectionError("the connection was lost" if self.session else "the broker refused us")
                if self.session is None and time.monotonic() > deadline:
                    raise TimeoutError("the broker did not answer")
                selector.modify(connection, selectors.EVENT_READ | (selectors.EVENT_WRITE * client.want_write()))
                # TLS may hold bytes that the selector cannot see.
                for key, _ in selector.select(0 if connection.pending() else 1):
                    if key.fileobj is self._wake_reader:
                        self._wake_reader.recv(65536)
                client.loop_read()
                client.loop_write()

    def _hand_over(self, client: Client) -> None:
        """Give paho a message only when it has written the last one."""
        while not client.want_write():
            with self._lock:
                queue = self._urgent or self._bulk
                if not queue:
                    return
                topic, payload = queue.popleft()
                self.queued_bytes -= len(payload) + QUEUE_ENTRY_BYTES
            client.publish(topic, payload)

    def _new_client(self, session: str, endpoint: Endpoint, subscriptions: Sequence[str]) -> Client:
        def on_connect(client: Client, _data: Any, _flags: Any, reason: ReasonCode, _properties: Any) -> None:
            if not reason.is_failure:
                self.endpoint = endpoint
                client.subscribe([(topic, 0) for topic in subscriptions])

        def on_message(_client: Client, _data: Any, message: MQTTMessage) -> None:
            self._call(self._on_message, message.topic, message.payload)

        def on_subscribe(client: Client, _data: Any, _id: int, reasons: list[ReasonCode], _properties: Any) -> None:
            if any(reason.is_failure for reason in reasons):
                raise ConnectionError("the broker refused a subscription")
            self._set_session(session)

        client = Client(
            CallbackAPIVersion.VERSION2, identity(self._client_id), protocol=MQTTv5, reconnect_on_failure=False
        )
        client.tls_set_context(self._tls)
        client.connect_timeout = CONNECT_TIMEOUT_S
        client.on_connect = on_connect
        client.on_subscribe = on_subscribe
        client.on_message = on_message
        if self._will:
            client.will_set(*self._will(session))
        return client

    @staticmethod
    def _call(callback: Callable[..., None], *arguments: object) -> None:
        try:
            callback(*arguments)
        except Exception:
            log.exception("An MQTT callback failed")
