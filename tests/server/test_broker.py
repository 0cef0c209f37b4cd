from contextlib import suppress

import psutil

from jetfleet_server.config import Config
from jetfleet_server.initialise import initialise
from jetfleet_server.mqtt.broker import Broker
from jetfleet_server.store.authority import Authority
from jetfleet_server.store.home import Home
from tests.support.fleet import wait_for
from tests.support.ports import reserved_ports


def mosquittos():
    with suppress(psutil.NoSuchProcess):
        return [child for child in psutil.Process().children() if child.name() == "mosquitto"]
    return []


def test_a_broker_that_has_swollen_is_started_again(tmp_path, caplog):
    home, config = Home(tmp_path / "server"), Config(hosts=["a"], bind="127.0.0.1", mqtt_port=reserved_ports(1)[0])
    initialise(home, config)
    authority = Authority(home)
    broker = Broker(home, config, authority.issue_files(home.run / "listener", "a", ["a"]), authority.all_certificates)
    broker.bar(authority.revocation_list([]), [])
    with broker:
        first = wait_for(mosquittos)
        broker.restart_if_swollen()
        assert "does not read" not in caplog.text
        broker.most_bytes = 1
        broker.restart_if_swollen()
        wait_for(lambda: "ended with status -9" in caplog.text)
        wait_for(lambda: mosquittos() not in ([], first))
