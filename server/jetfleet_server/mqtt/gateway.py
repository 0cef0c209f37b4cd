"""The server's MQTT link. What arrives is held to its sender's allowance, and handed on by its kind."""

import logging
import random
import secrets
import ssl
import threading
import time
from collections import Counter
from collections.abc import Callable

from jetfleet_protocol import topics
from jetfleet_protocol.encoding import Message, encode
from jetfleet_protocol.link import Link
from jetfleet_server.config import Config
from jetfleet_server.mqtt.traffic import Traffic
from jetfleet_server.rules.allowances import Allowance

log = logging.getLogger(__name__)

BACKED_UP_BYTES = 4 << 20

# Takes device, kind and payload on the link's thread, so must be quick. False if it has no use or no room for them.
Route = Callable[[str, str, bytes], bool]


class Gateway:
    def __init__(self, config: Config, tls: ssl.SSLContext, shards: tuple[int, ...]) -> None:
        self.connected = threading.Event()
        self.routes: dict[str, Route] = {}
        self.on_change: Callable[[], None] = lambda: None
        self.on_flood: Callable[[str], None] = lambda device: None
        self.received: Counter[str] = Counter()
        self.shed, self.shards, self.traffic = 0, shards, Traffic()
        self._allowances: dict[str, Allowance] = {}
        self._stored_bytes_per_s = config.device_upload_kb_s * 1000
        self._link = Link(
            f"{topics.SERVER_IDENTITY}-{secrets.token_hex(4)}",
            random.sample(config.own_endpoints, len(config.own_endpoints)),
            tls,
            _subscriptions(shards),
            self._on_message,
            self._on_change,
            longest_delay_s=0.5,
        )

    def __enter__(self) -> "Gateway":
        self._link.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._link.__exit__()

    @property
    def is_backed_up(self) -> bool:
        return self._link.queued_bytes > BACKED_UP_BYTES

    def serve(self, shards: tuple[int, ...]) -> None:
        if shards != self.shards:
            self.shards = shards
            self._link.resubscribe(_subscriptions(shards))

    def send(self, device: str, message: Message, attachment: bytes = b"") -> bool:
        return self.send_encoded(device, message.kind, encode(message, attachment), bulk=bool(attachment))

    def send_encoded(self, device: str, kind: str, payload: bytes, bulk: bool = False) -> bool:
        if sent := self._link.publish(topics.down(device, kind), payload, bulk):
            self.traffic.count(device, down=len(payload))
        return sent

    def broadcast(self, message: Message) -> None:
        self._link.publish(topics.everyone(message.kind), encode(message))

    def _on_message(self, topic: str, payload: bytes) -> None:
        device, kind, now = topics.device_of(topic), topics.kind_of(topic), time.monotonic()
        if not (allowance := self._allowances.get(device)):
            allowance = self._allowances[device] = Allowance(self._stored_bytes_per_s, now)
        self.traffic.count(device, up=len(payload))
        route = self.routes.get(kind)
        if route and allowance.admits(kind, len(payload), now) and route(device, kind, payload):
            self.received[kind] += 1
        else:
            self.shed += 1
            allowance.refuse(len(payload), now)
        if allowance.floods(now):
            del self._allowances[device]
            self.on_flood(device)

    def _on_change(self, connected: bool) -> None:
        self.on_change()
        if connected:
            self.connected.set()
        else:
            self.connected.clear()


def _subscriptions(shards: tuple[int, ...]) -> list[str]:
    return [topics.up("+")] if len(shards) == topics.SHARDS else [topics.up("+", shard=shard) for shard in shards]
