"""Speaking to the test's own broker with a certificate that its server issued, and a link that can be held up."""

import queue
import socket
import threading
from contextlib import contextmanager, suppress

from jetfleet_protocol import topics
from jetfleet_protocol.enrolment import Endpoint, Identity
from jetfleet_protocol.link import Link, mutual_tls
from jetfleet_protocol.textfiles import read_settings
from jetfleet_server.config import Config
from jetfleet_server.mqtt.broker import Broker
from jetfleet_server.store.authority import Authority
from jetfleet_server.store.home import Home
from tests.support.fleet import wait_for


class Peer(Link):
    def __init__(self, port, tls, subscriptions, client_id="peer", **options):
        self.inbox = queue.Queue()
        options.setdefault("on_message", lambda *message: self.inbox.put(message))
        endpoints = [Endpoint(host="127.0.0.1", port=port)]
        super().__init__(
            client_id, endpoints, tls, subscriptions, on_change=lambda _: None, longest_delay_s=0.2, **options
        )

    def until(self, topic):
        """Everything that arrives, up to the first message on this topic."""
        received = [self.inbox.get(timeout=60)]
        while received[-1][0] != topic:
            received.append(self.inbox.get(timeout=60))
        return received


@contextmanager
def connected(peer):
    with peer:
        wait_for(lambda: peer.session, "the broker to accept the connection")
        yield peer


def device_tls(device):
    return mutual_tls(*(device.state / "identity" / name for name in ("ca.crt", "device.crt", "device.key")))


def as_device(device, *subscriptions, **options):
    return connected(
        Peer(device.fleet.mqtt_port, device_tls(device), subscriptions or [topics.down(device.id)], **options)
    )


def authority(fleet):
    return Authority(Home(fleet.home))


@contextmanager
def in_the_servers_place(fleet):
    """The server's broker rights without its process, as someone who took over the broker would have."""
    home, issuer = Home(fleet.home), authority(fleet)
    listener = issuer.issue_files(home.run / "listener", "test", ["127.0.0.1"])
    tls = mutual_tls(home.ca, *issuer.issue_files(home.run / "client", topics.SERVER_IDENTITY))
    with (
        Broker(home, read_settings(home.config, Config), listener, issuer.revocation_list([])),
        connected(Peer(fleet.mqtt_port, tls, [topics.up("+")])) as peer,
    ):
        yield peer


class Valve:
    """A TCP proxy on loopback that lets only so many bytes through towards the device."""

    def __init__(self, port, allowance=float("inf")):
        self.allowance, self.passed = allowance, 0
        self._target, self._closed, self._sockets = port, threading.Event(), []
        self._listener = socket.create_server(("127.0.0.1", 0))

    def __enter__(self):
        self._acceptor = threading.Thread(target=self._accept)
        self._acceptor.start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        with self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)
            self._acceptor.join()
        self.cut()

    def route(self, device):
        path = device.state / "identity/identity.json"
        endpoints = (Endpoint(host="127.0.0.1", port=self._listener.getsockname()[1]),)
        identity = Identity.model_validate_json(path.read_text())
        path.write_text(identity.model_copy(update={"endpoints": endpoints}).model_dump_json())

    def cut(self):
        sockets, self._sockets = self._sockets, []
        for end in sockets:
            with suppress(OSError), end:
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.socket()
                self._sockets += [near, far]
                far.connect(("127.0.0.1", self._target))
                for arguments in ((near, far, False), (far, near, True)):
                    threading.Thread(target=self._pump, args=arguments, daemon=True).start()

    def _pump(self, source, sink, metered):
        with suppress(OSError):
            while data := source.recv(65536):
                while metered and self.passed > self.allowance and sink.fileno() >= 0:
                    self._closed.wait(0.02)
                sink.sendall(data)
                self.passed += len(data) * metered
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
