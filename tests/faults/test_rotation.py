import json

from jetfleet_protocol import topics
from jetfleet_protocol.messages import Desired
from jetfleet_protocol.signing import sign
from tests.support.fleet import run, wait_for
from tests.support.invariants import Application, Versions
from tests.support.mqtt import Peer, authority, device_tls, in_the_servers_place
from tests.support.ports import reserved_ports


def test_key_ca_and_address_change_without_a_visit_even_to_a_device_that_was_away(own_site):
    site, fleet, versions = own_site, own_site.fleet, Versions(own_site)

    def keys(*arguments, **options):
        return run("jetfleet_server", "server", "keys", *arguments, "--dir", fleet.home, **options)

    def behind():
        return json.loads(keys("show", "--json").stdout)["behind"]

    present, away = site.crowd({}, {})
    site.roll_out(versions.push())
    old_key, old_tls, old_token, (new_port,) = (
        authority(fleet).signing_key,
        device_tls(present),
        site.token(),
        reserved_ports(1),
    )
    away.stop()
    with Application(present, site.name, versions):
        for which in ("signing", "ca", "ca"):
            keys("rotate", which)
        fleet.stop()
        fleet.configure(also_at=[f"localhost:{new_port}"])
        fleet.start()
        wait_for(lambda: behind() == [away.id])
        assert f"{away.id} would be cut off" in keys("retire", status=1).stderr
        newcomer = site.new_device()
        newcomer.cli("enroll", old_token, "--id", newcomer.id)
        newcomer.start()
        away.start()
        wait_for(lambda: behind() == [])

        keys("retire")
        fleet.stop()
        away.stop()
        fleet.configure(hosts=["localhost"], mqtt_port=new_port, also_at=[])
        fleet.mqtt_port = new_port
        fleet.log_in()
        fleet.start()
        away.start()
        wait_for(lambda: all(device.view()["online"] for device in site.devices))
        site.roll_out(versions.push())
        assert site.serving() == [2, 2, 2]

        old_tls.load_verify_locations(fleet.home / "ca.crt")
        with Peer(new_port, old_tls, ["#"]) as peer:
            wait_for(lambda: peer.last_error)
            assert peer.session is None
        fleet.stop()
        with in_the_servers_place(fleet) as peer:
            peer.until(topics.up(present.id, "status"))
            peer.publish(
                topics.down(present.id, "desired"),
                sign(old_key, Desired(device=present.id, position=(9, 9), models=())),
            )
            wait_for(lambda: "not signed by a trusted key" in present.log)
