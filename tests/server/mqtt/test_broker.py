from contextlib import suppress

import psutil

from jetfleet_server.app.initialise import initialise
from jetfleet_server.core.config import Config
from jetfleet_server.core.home import Home
from jetfleet_server.mqtt.broker import Broker
from jetfleet_server.store.authority import Authority
from tests.support.fleet import wait_for
from tests.support.ports import reserved_ports


def mosquittos():
    with suppress(psutil.NoSuchProcess):
        return [child for child in psutil.Process().children() if child.name() == "mosquitto"]
    return []


def test_a_broker_that_has_grown_too_large_is_started_again(tmp_path, caplog):
    home, config = Home(tmp_path / "server"), Config(hosts=["a"], bind="127.0.0.1", mqtt_port=reserved_ports(1)[0])
    initialise(home, config)
    authority = Authority(home)
    broker = Broker(home, config, authority.issue_files(home.run / "listener", "a", ["a"]), authority.all_certificates)
    broker.bar(authority.revocation_list([]), [])
    with broker:
        first = wait_for(mosquittos)
        broker.restart_if_too_large()
        assert "does not read" not in caplog.text
        broker.most_bytes = 1
        broker.restart_if_too_large()
        wait_for(lambda: "ended with status -9" in caplog.text)
        wait_for(lambda: mosquittos() not in ([], first))
