"""`jetfleet server run`: putting the server's parts together."""

import gc
import logging
import socket
import threading
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import uvicorn
from fastapi import FastAPI

from jetfleet_protocol import topics
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.link import mutual_tls
from jetfleet_protocol.program import claim_systemd_socket, notify_systemd
from jetfleet_protocol.storage import exclusive, write_atomically
from jetfleet_server.api.context import Services
from jetfleet_server.app.controller import Controller
from jetfleet_server.app.ingest import Ingest
from jetfleet_server.app.scheduled import start_scheduler
from jetfleet_server.app.web import create_app
from jetfleet_server.auth.attempt_limits import AttemptLimiter
from jetfleet_server.core.config import Config, load_config
from jetfleet_server.core.cpu_affinity import keep_to_one_core
from jetfleet_server.core.home import Home
from jetfleet_server.devices.disconnects import Disconnects
from jetfleet_server.devices.requests import DeviceRequests
from jetfleet_server.devices.revocation_list import RevocationSender
from jetfleet_server.devices.trust import follow_settings
from jetfleet_server.health.monitor import AlertMonitor
from jetfleet_server.models.push import PushQueue
from jetfleet_server.mqtt.broker import Broker, remedy_for
from jetfleet_server.mqtt.gateway import Gateway
from jetfleet_server.results.readers import follow_readers
from jetfleet_server.results.writer import advance_ids
from jetfleet_server.rollouts.desired_state import DesiredStateSender
from jetfleet_server.store.authority import Authority
from jetfleet_server.store.opening import open_database, open_files
from jetfleet_server.store.replicas import Replica
from jetfleet_server.transfer.chunks import Chunks
from jetfleet_server.transfer.offers import Offers

log = logging.getLogger(__name__)

START_TIMEOUT_S = 20


def run_server(home: Home, stop: threading.Event) -> None:
    claim_systemd_socket()
    config = load_config(home)
    if config.database and home.database.exists():
        raise JetfleetError(f"The fleet is still in {home.database}.", "Run `jetfleet server move`.")
    home.create()
    if not config.database:
        keep_to_one_core()
    with ExitStack() as stack:
        stack.enter_context(exclusive(home.lock, "server"))
        https = stack.enter_context(_listen(config.bind, config.https_port, "https_port"))
        database = stack.enter_context(closing(open_database(home, config)))
        replica = stack.enter_context(closing(Replica(database, config.may_have_replicas)))
        authority, files = Authority(home), open_files(home, config)
        listener, client = _issue_certificates(home, config, authority)
        with database.write() as session:
            follow_settings(session, authority, config)
            advance_ids(session)
        follow_readers(home.readers, config.readers, authority, database)
        broker = None if config.brokers else Broker(home, config, listener, authority.all_certificates)
        disconnects = Disconnects(home, config.own_endpoints, database, authority, broker)
        disconnects.update()

        gateway = Gateway(config, mutual_tls(home.ca, *client), replica.shards)
        gateway.on_flood = disconnects.mute
        sender, revocations = (
            DesiredStateSender(gateway, authority, config),
            RevocationSender(gateway, authority, database.changes.follow()),
        )
        controller = Controller(database, sender, revocations, replica, gateway.connected)
        ingest = stack.enter_context(closing(Ingest(database, authority, gateway, on_status=controller.wake)))
        ingest.on_revoked = disconnects.apply_revocations
        stack.enter_context(closing(Offers(database, files, gateway)))
        chunks, requests = Chunks(config, database, files, gateway), DeviceRequests(gateway, authority)
        if broker:
            _start_broker(stack, home, config, broker, gateway)
        else:
            stack.enter_context(gateway)  # it may not get in until we answer the broker's requests

        services = Services(
            config=config,
            database=database,
            authority=authority,
            files=files,
            wake_controller=controller.wake,
            gateway=gateway,
            disconnects=disconnects,
            revocations=revocations,
            requests=requests,
            monitor=AlertMonitor(database, replica),
            attempt_limiter=AttemptLimiter(),
            pushes=PushQueue(database),
        )
        stack.callback(start_scheduler(services, replica, ingest, chunks, broker).shutdown)
        app = create_app(services)
        _serve(stack, app, https, listener)
        if config.http_port:
            _serve(stack, app, stack.enter_context(_listen("127.0.0.1", config.http_port, "http_port")), None)
        # A pass over a large fleet allocates very many objects, so the garbage collector is run less often.
        gc.freeze()
        gc.set_threshold(50_000, 10, 10)
        log.info("Ready at %s, with MQTT at %s", config.url, config.endpoints[0])
        notify_systemd("READY=1")
        controller.run(stop)


def _issue_certificates(
    home: Home, config: Config, authority: Authority
) -> tuple[tuple[Path, Path], tuple[Path, Path]]:
    """Issue certificates for the listeners, and for the server as the broker's client."""
    write_atomically(home.ca, authority.certificate.encode())
    names = dict.fromkeys(
        [
            *config.hosts,
            *(e.host for e in config.endpoints),
            urlsplit(config.url).hostname or "",
            config.own_address,
            "localhost",
        ]
    )
    listener = authority.issue_files(home.run / "listener", "jetfleet server", names)
    return listener, authority.issue_files(home.run / "client", topics.SERVER_IDENTITY)


def _listen(address: str, port: int, setting: str) -> socket.socket:
    try:
        return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except OSError as error:
        raise JetfleetError(
            f"Cannot listen on {address} port {port}: {error.strerror}.",
            f"Stop what uses the port, or change `bind` or `{setting}` in server.toml.",
        ) from None


def _start_broker(stack: ExitStack, home: Home, config: Config, broker: Broker, gateway: Gateway) -> None:
    _listen(config.bind, config.mqtt_port, "mqtt_port").close()
    stack.enter_context(broker)
    deadline = time.monotonic() + START_TIMEOUT_S
    while time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((config.own_address, config.mqtt_port), 1):
            break
        time.sleep(0.02)
    stack.enter_context(gateway)
    if not gateway.connected.wait(max(1, deadline - time.monotonic())):
        complaint = broker.last_log_line
        raise JetfleetError(f"Mosquitto does not work: {complaint}", remedy_for(complaint, home.root))


def _serve(stack: ExitStack, app: FastAPI, listening: socket.socket, listener: tuple[Path, Path] | None) -> None:
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted sockets inherit it
    settings = uvicorn.Config(
        app,
        ssl_certfile=str(listener[0]) if listener else None,
        ssl_keyfile=str(listener[1]) if listener else None,
        proxy_headers=listener is None,
        log_config=None,
        log_level="warning",
        lifespan="off",
        timeout_graceful_shutdown=2,
    )
    server = uvicorn.Server(settings)
    thread = threading.Thread(target=server.run, args=([listening],), name="https", daemon=True)
    thread.start()
    stack.callback(thread.join, 5)
    stack.callback(setattr, server, "should_exit", True)
