"""`jetfleet server run`: putting the server's parts together."""

import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from sqlalchemy.exc import OperationalError

from jetfleet_protocol import topics
from jetfleet_protocol.enrolment import Endpoint
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.link import mutual_tls
from jetfleet_protocol.program import notify_systemd
from jetfleet_protocol.scheduling import Scheduler
from jetfleet_protocol.storage import exclusive, write_atomically
from jetfleet_server.api.app import create_app
from jetfleet_server.config import Config, load_config
from jetfleet_server.controller import Controller
from jetfleet_server.fleet.push import Pushes
from jetfleet_server.fleet.trust import follow_settings
from jetfleet_server.guesses import Guesses
from jetfleet_server.health.watch import Watch
from jetfleet_server.health.webhooks import Courier, make_notices
from jetfleet_server.housekeeping import tidy
from jetfleet_server.mqtt.bouncer import Bouncer
from jetfleet_server.mqtt.broker import Broker
from jetfleet_server.mqtt.chunks import Chunks
from jetfleet_server.mqtt.documents import Dispatcher
from jetfleet_server.mqtt.gateway import Gateway
from jetfleet_server.mqtt.ingest import Ingest
from jetfleet_server.mqtt.questions import Questions
from jetfleet_server.services import Services
from jetfleet_server.store.authority import Authority
from jetfleet_server.store.database import Database
from jetfleet_server.store.files import Files
from jetfleet_server.store.home import Home

log = logging.getLogger(__name__)

START_TIMEOUT_S = 20
HOUSEKEEPING_INTERVAL_S = 30


def run_server(home: Home, stop: threading.Event) -> None:
    config = load_config(home)
    home.create()
    with ExitStack() as stack:
        stack.enter_context(exclusive(home.run / "server.lock", "server"))
        https = stack.enter_context(_listen(config.bind, config.https_port, "https_port"))
        _listen(config.bind, config.mqtt_port, "mqtt_port").close()
        database = stack.enter_context(closing(Database(home.database)))
        authority, files = Authority(home), Files(home)
        listener, client = _issue_certificates(home, config, authority)
        with database.write() as session:
            follow_settings(session, authority, config)
        endpoint = Endpoint(host=config.own_address, port=config.mqtt_port)
        broker = Broker(home, config, listener, "".join(authority.by_fingerprint.values()))
        bouncer = Bouncer(home, endpoint, database, authority, broker)
        bouncer.update()
        stack.enter_context(broker)

        gateway = Gateway(endpoint, mutual_tls(home.ca, *client), config.device_upload_kb_s * 1000)
        gateway.on_flood = bouncer.mute
        controller = Controller(database, Dispatcher(gateway, authority, config))
        ingest = stack.enter_context(closing(Ingest(database, authority, gateway, on_status=controller.wake)))
        Chunks(config, database, files, gateway)
        questions = Questions(gateway, authority)
        _await_broker(config, broker)
        stack.enter_context(gateway)
        if not gateway.connected.wait(START_TIMEOUT_S):
            raise JetfleetError(
                f"Mosquitto refuses the server: {broker.last_words}", "It needs Mosquitto 2.0 or later."
            )

        def keep_house() -> None:
            ingest.drop_silent(config.telemetry_interval_s)
            files.drop_stale_uploads()
            tidy(database, config.keep_days)

        def announce() -> None:
            with database.write() as session:
                make_notices(session, config.notice_wait_s, config.dashboard)

        watch = Watch(database)
        scheduler = Scheduler()
        scheduler.every(HOUSEKEEPING_INTERVAL_S, _in_spite_of_the_disk(keep_house))
        for job in (watch.round_if_due, announce, Courier(database).deliver_due, bouncer.unmute_due):
            scheduler.every(1, _in_spite_of_the_disk(job))
        scheduler.start()
        stack.callback(scheduler.shutdown)

        pushes = Pushes(config, database, files)
        services = Services(
            config, database, authority, files, pushes, bouncer, gateway, questions, controller, watch, Guesses()
        )
        app = create_app(services)
        _serve(stack, app, https, listener)
        if config.http_port:
            _serve(stack, app, stack.enter_context(_listen("127.0.0.1", config.http_port, "http_port")), None)
        log.info("Ready at %s, with MQTT on port %d", config.url, config.mqtt_port)
        notify_systemd("READY=1")
        controller.run(stop)


def _issue_certificates(
    home: Home, config: Config, authority: Authority
) -> tuple[tuple[Path, Path], tuple[Path, Path]]:
    """For the listeners, and for the server as the broker's client."""
    write_atomically(home.ca, authority.certificate.encode())
    for name in config.readers:
        if not ((path := home.readers / f"{name}.crt").exists() and authority.issued_last(path.read_text())):
            authority.issue_files(home.readers / name, topics.reader(name))
    names = dict.fromkeys([*(endpoint.host for endpoint in config.endpoints), config.own_address, "localhost"])
    listener = authority.issue_files(home.run / "listener", "jetfleet server", names)
    return listener, authority.issue_files(home.run / "client", topics.SERVER_IDENTITY)


def _in_spite_of_the_disk(job: Callable[[], None]) -> Callable[[], None]:
    """Ingest and the controller say so once; these would, every second."""

    def run() -> None:
        with suppress(OSError, OperationalError):
            job()

    return run


def _listen(address: str, port: int, setting: str) -> socket.socket:
    try:
        return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except OSError as error:
        raise JetfleetError(
            f"Cannot listen on {address} port {port}: {error.strerror}.",
            f"Stop what uses the port, or change `bind` or `{setting}` in server.toml.",
        ) from None


def _await_broker(config: Config, broker: Broker) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while time.monotonic() < deadline:
        try:
            socket.create_connection((config.own_address, config.mqtt_port), 1).close()
            return
        except OSError:
            time.sleep(0.02)
    raise JetfleetError(f"Mosquitto does not start: {broker.last_words}", "It needs Mosquitto 2.0 or later.")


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
