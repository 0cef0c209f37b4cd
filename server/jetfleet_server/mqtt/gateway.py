"""The server's MQTT link. It holds each message to its sender's rate limit, and routes it by its kind."""

import logging
import random
import secrets
import ssl
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable

from jetfleet_protocol import topics
from jetfleet_protocol.encoding import Message, encode
from jetfleet_protocol.link import Link
from jetfleet_server.core.config import Config
from jetfleet_server.mqtt.rules.rate_limits import RateLimit


class Traffic:
    def __init__(self) -> None:
        self._bytes: dict[str, tuple[int, int]] = {}
        self._lock = threading.Lock()

    def count(self, device: str, up: int = 0, down: int = 0) -> None:
        with self._lock:
            before_up, before_down = self._bytes.get(device, (0, 0))
            self._bytes[device] = before_up + up, before_down + down

    def take(self, devices: Iterable[str] | None = None) -> dict[str, tuple[int, int]]:
        with self._lock:
            return {name: self._bytes.pop(name, (0, 0)) for name in list(self._bytes if devices is None else devices)}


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
        self._rate_limits: dict[str, RateLimit] = {}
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
        if not (rate_limit := self._rate_limits.get(device)):
            rate_limit = self._rate_limits[device] = RateLimit(self._stored_bytes_per_s, now)
        self.traffic.count(device, up=len(payload))
        route = self.routes.get(kind)
        if route and rate_limit.admits(kind, len(payload), now) and route(device, kind, payload):
            self.received[kind] += 1
        else:
            self.shed += 1
            rate_limit.refuse(len(payload), now)
        if rate_limit.floods(now):
            del self._rate_limits[device]
            self.on_flood(device)

    def _on_change(self, connected: bool) -> None:
        self.on_change()
        if connected:
            self.connected.set()
        else:
            self.connected.clear()


def _subscriptions(shards: tuple[int, ...]) -> list[str]:
    return [topics.up("+")] if len(shards) == topics.SHARDS else [topics.up("+", shard=shard) for shard in shards]
