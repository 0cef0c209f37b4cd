"""paho's traps, against the real broker."""

import os
import resource
import signal
import socket

import psutil
import pytest

from jetfleet_protocol import topics
from jetfleet_protocol.link import MAX_QUEUED_BYTES, mutual_tls, reconnect_delay
from tests.support.fleet import wait_for
from tests.support.mqtt import Peer, authority, connected

TOPIC = f"{topics.ROOT}/test"


@pytest.fixture
def echo(fleet, tmp_path):
    """Makes links that hear themselves. They take the server's identity, so its process is paused meanwhile."""
    tls = mutual_tls(fleet.home / "ca.crt", *authority(fleet).issue_files(tmp_path / "peer", topics.SERVER_IDENTITY))
    fleet.process.send_signal(signal.SIGSTOP)
    yield lambda **options: Peer(fleet.mqtt_port, tls, [TOPIC], **options)
    fleet.process.send_signal(signal.SIGCONT)


def test_a_callback_that_raises_and_over_1024_open_files_do_not_stop_the_link(echo):
    heard = []

    def on_message(_topic, payload):
        heard.append(payload)
        raise RuntimeError("a bug in a handler")

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
    files = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
    try:
        with connected(echo(on_message=on_message)) as link:
            for payload in (b"one", bytes(3 << 20), b"three"):
                assert link.publish(TOPIC, payload)
            wait_for(lambda: len(heard) == 3)
    finally:
        for descriptor in files:
            os.close(descriptor)
    assert heard == [b"one", bytes(3 << 20), b"three"]


def test_the_queue_is_bounded_against_a_stalled_broker_and_urgent_messages_pass_bulk(echo, fleet):
    link, block = echo(), bytes(1 << 20)
    assert not link.publish(TOPIC, b"offline"), "nothing is queued while offline"
    with connected(link):
        fleet.broker().suspend()
        try:
            accepted = sum(link.publish(TOPIC, block, bulk=True) for _ in range(200))
            assert link.publish(TOPIC, b"urgent")
        finally:
            fleet.broker().resume()
        assert accepted * len(block) < 2 * MAX_QUEUED_BYTES
        heard = [link.inbox.get(timeout=60)[1] for _ in range(accepted + 1)]
    assert heard.index(b"urgent") < accepted - 5


def test_it_sets_nodelay_and_comes_back_in_a_new_session(echo, fleet):
    with connected(echo()) as link:
        first = link.session
        (ours,) = [c for c in psutil.Process().net_connections() if c.raddr and c.raddr.port == fleet.mqtt_port]
        with socket.fromfd(ours.fd, socket.AF_INET, socket.SOCK_STREAM) as connection:
            assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
            connection.shutdown(socket.SHUT_RDWR)
        wait_for(lambda: link.session not in (None, first), "a new connection")
        link.publish(TOPIC, b"again")
        assert link.inbox.get(timeout=60) == (TOPIC, b"again")


def test_reconnection_is_jittered_and_capped():
    delays = [reconnect_delay(10_000, 60) for _ in range(100)]
    assert 30 <= min(delays) < max(delays) <= 60
