"""Simulated devices that speak the real protocol, each on its own connection with its own certificate.

They enrol, verify signatures, pull and hash files, and repeat what is not acknowledged. They build nothing.
"""

import hashlib
import heapq
import itertools
import random
import resource
import secrets
import selectors
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import httpx
from paho.mqtt.client import Client, MQTTv5
from paho.mqtt.enums import CallbackAPIVersion

from jetfleet_agent.remote.enrol import signing_request
from jetfleet_agent.remote.repeater import Repeater
from jetfleet_protocol import topics
from jetfleet_protocol.encoding import Message, decode, encode
from jetfleet_protocol.enrolment import KEEPALIVE_S, EnrolmentResponse, EnrolmentToken
from jetfleet_protocol.link import mutual_tls, reconnect_delay
from jetfleet_protocol.manifest import File
from jetfleet_protocol.messages import (
    BUILD,
    DOWNLOAD,
    MAX_RECORDS,
    Ack,
    Assignment,
    Chunk,
    Desired,
    Hello,
    Offline,
    Record,
    Records,
    Report,
    Status,
)
from jetfleet_protocol.signing import verify
from jetfleet_protocol.status import Failure, Health, ModelStatus, Platform, Update
from jetfleet_protocol.transfer import Pull

ORIN = Platform(fingerprint="orin", usable=True, backend="tensorrt", version="10.3.0", module="Simulated Orin NX")
IDLE_S = 10


class Simulated:
    def __init__(self, name: str, token: str, http: httpx.Client, folder: Path, ca: Path) -> None:
        key, certificate = folder / f"{name}.key", folder / f"{name}.crt"
        secret = EnrolmentToken.from_text(token).secret
        answer = http.post(
            "enrolments", json={"secret": secret, "device": name, "signing_request": signing_request(key)}
        )
        granted = EnrolmentResponse.model_validate_json(answer.raise_for_status().content)
        certificate.write_text(granted.certificate)
        self.name, self.identity, self.tls = name, granted.identity, mutual_tls(ca, certificate, key)
        self.report = Report(agent_version="simulated", capabilities=("phases", "thresholds"), platform=ORIN)
        self.sample: Callable[[float], dict[str, Any]] = lambda at: {"cpu_percent": 10, "disk_free_mb": 20_000}
        self.failure: Failure | None = None  # of every new version
        self.unplugged = False
        self.client: Client | None = None
        self.session: str | None = None
        self.failures = self.recorded = self.acknowledged = self.documents = 0
        self._desired: Desired | None = None
        self._held: set[str] = set()
        self._pull: tuple[File, Pull, Any] | None = None
        self._stream, self._outbox, self._serial = secrets.token_hex(8), deque[Record](), 0
        self._status, self._records = Repeater(), Repeater()
        self._sample_at = time.monotonic() + random.uniform(0, 5)
        self._spread = random.random()  # devices are not started all at once

    def record(self, kind: str, body: dict[str, Any], at: float | None = None) -> None:
        self.recorded += 1
        self._outbox.append(Record.model_construct(sequence=self.recorded, kind=kind, at=at or time.time(), body=body))
        if len(self._outbox) == 1:
            self._records.soon()

    def change(self, **changes: Any) -> None:
        if (report := self.report.model_copy(update=changes)) != self.report:
            self.report = report
            self._announce()

    def plug_in(self) -> None:
        self.unplugged, self.failures = False, 0

    def connect(self) -> None:
        session, endpoint = secrets.token_hex(8), random.choice(self.identity.endpoints)

        def on_subscribe(*_: object) -> None:
            self.session, self.failures = session, 0
            self._announce()

        client = Client(
            CallbackAPIVersion.VERSION2, topics.identity(self.name), protocol=MQTTv5, reconnect_on_failure=False
        )
        client.tls_set_context(self.tls)
        client.will_set(topics.up(self.name, Offline.kind), encode(Offline(session=session)))
        client.on_connect = lambda c, *_: c.subscribe([(topics.down(self.name), 0), (topics.everyone(), 0)])
        client.on_socket_open = lambda _c, _d, opened: opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.on_subscribe = on_subscribe
        client.on_message = lambda _c, _d, message: self._receive(topics.kind_of(message.topic), message.payload)
        client.connect(endpoint.host, endpoint.port, KEEPALIVE_S)
        self.client = client

    def act(self) -> float:
        """Send what is due, and return when there is next something to do."""
        now = time.monotonic()
        if now >= self._sample_at:
            self._sample_at = now + self._spread * (self._desired.telemetry_interval_s if self._desired else 5)
            self._spread = 1 if self._desired else self._spread
            self.record("telemetry", self.sample(time.time()))
        if not self.session:
            return now + 1
        if self._status.take():
            self._send(Status(session=self.session, serial=self._serial, report=self.report))
        if self._records.take():
            if batch := tuple(itertools.islice(self._outbox, MAX_RECORDS // 2)):
                self._send(Records.model_construct(stream=self._stream, sent_at=time.time(), records=batch))
            else:
                self._records.answered()
        for fetch in self._pull[1].due(now) if self._pull else ():
            self._send(fetch)
        return min(self._status.due, self._records.due, self._sample_at, now + (1 if self._pull else IDLE_S))

    def _send(self, message: Message) -> None:
        if self.client:
            self.client.publish(topics.up(self.name, message.kind), encode(message))

    def _announce(self, delay_s: float = 0) -> None:
        self._serial += 1
        self._status.restart(delay_s)
        self._records.restart(delay_s)

    def _receive(self, kind: str, payload: bytes) -> None:
        if kind == Hello.kind:
            if (hello := decode(Hello, payload)[0]).shards is None or topics.shard_of(self.name) in hello.shards:
                self._announce(random.uniform(0, hello.spread_s))
        elif kind == Ack.kind:
            ack, _ = decode(Ack, payload)
            if ack.status == self._serial:
                self._status.answered()
            if ack.sequence and ack.sequence > self.acknowledged:
                self.acknowledged = ack.sequence
                while self._outbox and self._outbox[0].sequence <= ack.sequence:
                    self._outbox.popleft()
                self._records.answered()
                self._records.soon()
        elif kind == Desired.kind:
            self._desired, _ = verify(self.identity.trusted_keys, Desired, payload)
            self.documents += 1
            self._follow(self._desired)
        elif kind == Chunk.kind and self._pull and self._desired:
            (file, pull, digest), (chunk, data) = self._pull, decode(Chunk, payload)
            if chunk.sha256 == file.sha256 and not chunk.refusal:
                digest.update(pull.accept(chunk.offset, data, time.monotonic()))
            if pull.done:
                self._held |= {digest.hexdigest()}
                self._follow(self._desired)

    def _follow(self, desired: Desired) -> None:
        needed = (file for a in desired.models for file in (*a.manifest.original.files, *a.manifest.companions))
        file = next((file for file in needed if file.sha256 not in self._held), None)
        if not (self._pull and self._pull[0] == file):
            self._pull = file and (file, Pull(file, 0, time.monotonic()), hashlib.sha256())
        self.change(position=desired.position, models={a.manifest.name: self._model(a) for a in desired.models})

    def _model(self, assignment: Assignment) -> ModelStatus:
        manifest, old = assignment.manifest, self.report.models.get(assignment.manifest.name)
        old = old if old and old.engine else None
        if old and old.digest == manifest.digest:
            return old.model_copy(update={"update": None})
        waiting = {DOWNLOAD: "downloaded", BUILD: "staged"}.get(assignment.phase)
        if state := "downloading" if self._pull else "failed" if self.failure else waiting:
            update = Update(version=manifest.version, state=state, failure=self.failure if state == "failed" else None)
            status = old or ModelStatus(version=manifest.version, digest=manifest.digest, state=state)
            return status.model_copy(update={"update": update})
        return ModelStatus(
            version=manifest.version,
            digest=manifest.digest,
            state="serving",
            precision=manifest.recipe.precision,
            verdict="verified",
            engine=manifest.digest,
            built_at=datetime.now(timezone.utc),
            fingerprint=self.report.platform and self.report.platform.fingerprint,
            health=Health(requests=0, errors=0, crashes=0, best_ms=1),
        )


class Swarm:
    """One thread drives them all. Others reach a device through `call`."""

    def __init__(self, devices: Sequence[Simulated]) -> None:
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 17), hard))
        self.devices = devices
        self._selector, self._stopping = selectors.DefaultSelector(), threading.Event()
        self._calls: deque[tuple[int, Callable[[Simulated], None]]] = deque()
        self._sockets: dict[int, ssl.SSLSocket] = {}
        self._due = [0.0] * len(devices)
        self._timers = [(0.0, index) for index in range(len(devices))]
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> "Swarm":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()
        for index in list(self._sockets):
            self._drop(index)
        self._selector.close()

    @property
    def calm(self) -> bool:
        return not self._calls

    def call(self, index: int, action: Callable[[Simulated], None]) -> None:
        self._calls.append((index, action))

    def _run(self) -> None:
        while not self._stopping.is_set():
            for key, _ in self._selector.select(0 if self._timers and self._timers[0][0] <= time.monotonic() else 0.01):
                self._step(key.data)
            while self._calls:
                index, action = self._calls.popleft()
                action(self.devices[index])
                self._step(index)
            for _ in range(50):
                if self._timers and self._timers[0][0] <= time.monotonic():
                    due, index = heapq.heappop(self._timers)
                    if due == self._due[index]:
                        self._due[index] = float("inf")
                        self._step(index)

    def _step(self, index: int) -> None:
        device = self.devices[index]
        try:
            if device.unplugged:
                raise ConnectionError
            if device.client is None:
                device.connect()
            client = device.client
            if not (client and isinstance(connection := client.socket(), ssl.SSLSocket)):
                raise ConnectionError
            if index not in self._sockets:
                self._selector.register(connection, selectors.EVENT_READ, index)
                self._sockets[index] = connection
            client.loop_read()
            while client.socket() and connection.pending():
                client.loop_read()
            due = device.act()
            if client.loop_write() or client.loop_misc() or client.socket() is None:
                raise ConnectionError
            due = time.monotonic() + 0.01 if client.want_write() else due
        except OSError:
            self._drop(index)
            device.failures += 1
            self._due[index], due = float("inf"), time.monotonic() + reconnect_delay(device.failures, 60)
        if due < self._due[index]:
            self._due[index] = due
            heapq.heappush(self._timers, (due, index))

    def _drop(self, index: int) -> None:
        if connection := self._sockets.pop(index, None):
            self._selector.unregister(connection)
            connection.close()
        self.devices[index].client = self.devices[index].session = None
