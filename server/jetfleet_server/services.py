"""The running server's parts, as the API's routes see them."""

from dataclasses import dataclass

from sqlmodel import Session, select

from jetfleet_server.config import Config
from jetfleet_server.controller import Controller
from jetfleet_server.fleet.push import Pushes
from jetfleet_server.health.watch import Watch
from jetfleet_server.mqtt.broker import Broker
from jetfleet_server.mqtt.gateway import Gateway
from jetfleet_server.mqtt.questions import Questions
from jetfleet_server.store.authority import Authority
from jetfleet_server.store.database import Database
from jetfleet_server.store.files import Files
from jetfleet_server.store.tables import RevokedCertificate


@dataclass(frozen=True)
class Services:
    config: Config
    database: Database
    authority: Authority
    files: Files
    pushes: Pushes
    broker: Broker
    gateway: Gateway
    questions: Questions
    controller: Controller
    watch: Watch


def revocation_list(session: Session, authority: Authority) -> bytes:
    return authority.revocation_list(session.exec(select(RevokedCertificate.certificate)))
