"""The running server's parts, as the API's routes see them."""

from dataclasses import dataclass

from jetfleet_server.config import Config
from jetfleet_server.controller import Controller
from jetfleet_server.fleet.push import Pushes
from jetfleet_server.guesses import Guesses
from jetfleet_server.health.watch import Watch
from jetfleet_server.mqtt.bouncer import Bouncer
from jetfleet_server.mqtt.gateway import Gateway
from jetfleet_server.mqtt.questions import Questions
from jetfleet_server.store.authority import Authority
from jetfleet_server.store.database import Database
from jetfleet_server.store.files import Files


@dataclass(frozen=True)
class Services:
    config: Config
    database: Database
    authority: Authority
    files: Files
    pushes: Pushes
    bouncer: Bouncer
    gateway: Gateway
    questions: Questions
    controller: Controller
    watch: Watch
    guesses: Guesses
