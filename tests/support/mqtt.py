"""Speaking to the test's own broker with a certificate that its server issued."""

import queue
from contextlib import contextmanager

from jetfleet_protocol import topics
from jetfleet_protocol.enrolment import Endpoint
from jetfleet_protocol.link import Link, mutual_tls
from jetfleet_protocol.textfiles import read_settings
from jetfleet_server.core.config import Config
from jetfleet_server.core.home import Home
from jetfleet_server.mqtt.broker import Broker
from jetfleet_server.store.authority import Authority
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
    listener = issuer.issue_files(home.run / "listener", "test", ["127.0.0.1", "localhost"])
    tls = mutual_tls(home.ca, *issuer.issue_files(home.run / "client", topics.SERVER_IDENTITY))
    broker = Broker(home, read_settings(home.config, Config), listener, issuer.certificate)
    broker.bar(issuer.revocation_list([]), [])
    with (
        broker,
        connected(Peer(fleet.mqtt_port, tls, [topics.up("+")])) as peer,
    ):
        yield peer
