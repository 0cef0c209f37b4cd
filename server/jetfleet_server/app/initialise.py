"""`jetfleet server init`: keys, database, settings and the first operator."""

from contextlib import closing, suppress

import tomli_w

from jetfleet_protocol.enrolment import Endpoint
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.storage import write_atomically
from jetfleet_server.auth.storage import add_operator, end_operator
from jetfleet_server.core.config import Config
from jetfleet_server.core.errors import NotFound
from jetfleet_server.core.home import Home
from jetfleet_server.core.operator_config import OperatorConfig
from jetfleet_server.schemas.auth import OperatorRequest
from jetfleet_server.store.authority import Authority, add_authority, add_signing_key
from jetfleet_server.store.database import Database
from jetfleet_server.store.opening import open_database
from jetfleet_server.store.tables.auth import AuditEntry
from jetfleet_server.store.tables.base import Fleet


def initialise(home: Home, config: Config) -> None:
    if home.config.exists():
        raise JetfleetError(
            f"{home.root} already holds a server.", "Start it with `jetfleet server run`, or use another --dir."
        )
    if home.files.exists() and any(home.files.iterdir()):
        raise JetfleetError(f"{home.root} holds a server's files but no server.toml.", "Restore that file from a copy.")
    home.create()
    if not home.ca.exists():  # a fleet's CA is never replaced by accident
        add_authority(home)
        add_signing_key(home)
        write_atomically(home.ca, Authority(home).certificate.encode())
    with closing(Database(home.database)) as database, database.write() as session:
        if session.get(Fleet, 1) is None:
            session.add(Fleet(telemetry_interval_s=config.telemetry_interval_s))
    renew_admin(home, config)
    # Last, so that an init that was cut short can be run again.
    write_atomically(home.config, tomli_w.dumps(config.model_dump(mode="json", exclude_defaults=True)).encode(), 0o600)


def renew_admin(home: Home, config: Config) -> None:
    """Replace the token called admin. This needs no token, since whoever can read the server's folder has its keys."""
    with closing(open_database(home, config)) as database, database.write() as session:
        with suppress(NotFound):
            end_operator(session, "admin", even_the_last=True)
        token = add_operator(session, OperatorRequest(name="admin", role="admin")).token or ""
        session.add(AuditEntry.on_the_server("A new token for admin, made on the server"))
    url = f"https://{Endpoint(host=config.own_address, port=config.https_port)}"
    OperatorConfig(url=url, ca=home.ca, token=token).save(home.operator)
