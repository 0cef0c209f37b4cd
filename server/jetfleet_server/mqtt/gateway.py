"""The server's MQTT link: what arrives is sorted by kind, and never handled on the link's own thread."""

import logging
import queue
import ssl
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from jetfleet_protocol import topics
from jetfleet_protocol.encoding import Message, encode
from jetfleet_protocol.enrolment import Endpoint
from jetfleet_protocol.link import Link

log = logging.getLogger(__name__)

MAX_WAITING_BYTES = 64 << 20
ENTRY_BYTES = 300
MAX_BATCH = 200

Arrival = tuple[str, str, bytes]  # device, kind and payload
LINK_CHANGED = "link changed"  # queued among the messages, so that it keeps its place in their order


class Worker:
    """A thread behind a bounded queue. What does not fit is dropped, and its sender repeats it."""

    def __init__(self, handle: Callable[[list[Arrival]], None]) -> None:
        self._handle = handle
        self._queue: queue.SimpleQueue[Arrival | None] = queue.SimpleQueue()
        self._put_bytes = self._taken_bytes = 0  # each is written by one thread only
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def put(self, arrival: Arrival) -> bool:
        if fits := arrival[1] == LINK_CHANGED or self._put_bytes - self._taken_bytes < MAX_WAITING_BYTES:
            self._put_bytes += len(arrival[2]) + ENTRY_BYTES
            self._queue.put(arrival)
        return fits

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _work(self) -> None:
        while True:
            waiting = [self._queue.get()]
            with suppress(queue.Empty):
                while len(waiting) < MAX_BATCH:
                    waiting.append(self._queue.get_nowait())
            batch = [arrival for arrival in waiting if arrival]
            self._taken_bytes += sum(len(arrival[2]) + ENTRY_BYTES for arrival in batch)
            try:
                self._handle(batch)
            except Exception:
                log.exception("Cannot handle messages from devices")
            if None in waiting:
                return


class Gateway:
    def __init__(self, endpoint: Endpoint, tls: ssl.SSLContext) -> None:
        self.connected = threading.Event()
        self.received: Counter[str] = Counter()
        self.shed = 0
        self._routes: dict[str, Worker] = {}
        self._link = Link(
            topics.SERVER_IDENTITY,
            [endpoint],
            tls,
            [topics.up("+")],
            self._on_message,
            self._on_change,
            longest_delay_s=0.5,
        )

    def __enter__(self) -> "Gateway":
        self._link.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._link.__exit__()
        for worker in set(self._routes.values()):
            worker.close()

    def route(self, kinds: list[str], handle: Callable[[list[Arrival]], None]) -> None:
        self._routes |= dict.fromkeys(kinds, Worker(handle))

    def send(self, device: str, message: Message, attachment: bytes = b"") -> bool:
        return self._link.publish(topics.down(device, message.kind), encode(message, attachment), bulk=bool(attachment))

    def send_signed(self, device: str, kind: str, payload: bytes) -> bool:
        return self._link.publish(topics.down(device, kind), payload)

    def broadcast(self, message: Message) -> None:
        self._link.publish(topics.everyone(message.kind), encode(message))

    def _on_message(self, topic: str, payload: bytes) -> None:
        kind = topics.kind_of(topic)
        if kind != LINK_CHANGED and kind in self._routes:
            self.received[kind] += 1
            self.shed += not self._routes[kind].put((topics.device_of(topic), kind, payload))

    def _on_change(self, connected: bool) -> None:
        self._routes[LINK_CHANGED].put(("", LINK_CHANGED, b""))
        if connected:
            self.connected.set()
        else:
            self.connected.clear()
