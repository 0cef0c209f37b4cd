import threading
import time
from types import SimpleNamespace

from jetfleet_protocol import topics
from jetfleet_server.core.home import Home
from jetfleet_server.devices import disconnects
from jetfleet_server.mqtt.broker import Broker
from tests.support.fleet import wait_for


def test_a_device_that_floods_while_the_rules_are_being_updated_stays_muted(fleet, tmp_path, monkeypatch):
    home = Home(tmp_path / "server")
    broker = Broker(home, fleet.server.config, (home.ca, home.ca), "")
    subject = disconnects.Disconnects(home, (), fleet.database, fleet.authority, broker)
    flood = threading.Thread(target=subject.mute, args=("b",))

    def has_fault(name):
        return fleet.on(name, lambda _, device: "flooding" in device.faults)

    def clock():
        """Let the MQTT thread in while the update goes through those that are muted."""
        if flood.ident is None:
            flood.start()
            flood.join(0.2)  # with the lock, it cannot end until the update has
        return time.monotonic()

    subject.mute("a")
    wait_for(lambda: has_fault("a"))
    monkeypatch.setattr(disconnects, "time", SimpleNamespace(monotonic=clock))
    subject.update()
    wait_for(lambda: has_fault("b"))
    rules = (home.run / "topics.acl").read_text()
    assert [f"user {topics.identity(name)}\ntopic deny #" in rules for name in "abc"] == [True, True, False]
