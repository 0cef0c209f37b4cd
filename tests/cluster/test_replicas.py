"""Two replicas behind HAProxy, on PostgreSQL, SeaweedFS and two RabbitMQ nodes."""

import shutil
from contextlib import ExitStack

import pytest

from benchmarks.swarm import Simulated, Swarm
from jetfleet_protocol import topics
from tests.support import models, services
from tests.support.fleet import Fleet, run, wait_for
from tests.support.invariants import Application, ResultCounts, Versions
from tests.support.mqtt import Peer, connected, device_tls
from tests.support.ports import reserved_ports
from tests.support.quality import score_and_capture

SIMULATED = 40


@pytest.fixture
def cluster(postgres, tmp_path, monkeypatch):
    """It begins as the default install, with a device and a model, and moves by the documented steps."""
    for name, value in services.S3_VARIABLES.items():
        monkeypatch.setenv(name, value)
    for name in ("s3", "rabbit", "two"):
        (tmp_path / name).mkdir()
    with ExitStack() as stack:
        fleet, (front, *ports) = stack.enter_context(Fleet(tmp_path)), reserved_ports(3)
        site, brokers = stack.enter_context(fleet.site(tmp_path)), [f"127.0.0.1:{port}" for port in ports]
        veteran, site.versions = site.device(), Versions(site)
        site.roll_out(site.versions.push())
        token = fleet.post("operators", name="broker", role="viewer")["token"]
        fleet.stop()
        fleet.configure(also_at=brokers)
        fleet.start()
        wait_for(lambda: str(ports[1]) in (veteran.state / "identity/identity.json").read_text())
        fleet.stop()

        bucket, public = stack.enter_context(services.seaweed(tmp_path / "s3")), f"localhost:{front}"
        fleet.configure(database=postgres.new_database(), brokers=brokers, also_at=[], public_url=f"https://{public}")
        fleet.configure(**bucket)
        for command in (["move"], ["keys", "for-broker", tmp_path / "rabbit"]):
            run("jetfleet_server", "server", *command, "--dir", fleet.home)
        shutil.rmtree(fleet.home / "files")
        shutil.copytree(fleet.home, tmp_path / "two/server")
        second = Fleet(tmp_path / "two")
        nodes = stack.enter_context(services.rabbits(tmp_path / "rabbit", ports, public, token))
        fleet.start()
        stack.enter_context(second)
        stack.enter_context(services.balancer(tmp_path, front, fleet.https_port, second.https_port))
        fleet.log_in(f"https://{public}")
        wait_for(lambda: "one of 2" in fleet.log and veteran.view()["online"], "the device to follow", 180)
        yield site, second, nodes, ports


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_nothing_is_lost_or_doubled_when_the_leader_dies_in_mid_rollout(cluster, tmp_path):
    site, second, _, ports = cluster
    leader, versions, counts = site.fleet, site.versions, ResultCounts(site.fleet)
    veteran, (newcomer,) = site.devices[0], site.crowd({"capture": True})
    token = site.token(uses=SIMULATED)
    swarm = [Simulated(f"gate.{n}", token, leader.http, tmp_path, leader.home / "ca.crt") for n in range(SIMULATED)]
    wait_for(lambda: site.serving() == [1, 1], "a model from the bucket")
    with Swarm(swarm), Application(veteran, site.name, versions) as application:
        wait_for(lambda: leader.get("rollouts/1")["counts"] == {"succeeded": SIMULATED + 2})
        for replica in (leader, second):
            metrics = replica.http.get(f"https://127.0.0.1:{replica.https_port}/metrics").text
            assert 'jetfleet_messages_received_total{kind="records"}' in metrics
            for device in site.devices:
                assert replica.http.get(
                    f"https://127.0.0.1:{replica.https_port}/api/v1/devices/{device.id}/logs"
                ).is_success
        assert ("leads" in leader.log, "leads" in second.log) == (True, False)

        rollout = site.assign(versions.push(), waves=["10%", "50%", "100%"], soak_s=3, max_slowdown=1000)
        wait_for(lambda: leader.get(f"rollouts/{rollout}")["wave"] == 2)
        leader.kill()
        counts.look(veteran)
        view = site.reach(rollout, "succeeded", "paused", "rolled_back")
        assert (view["state"], view["counts"]) == ("succeeded", {"succeeded": SIMULATED + 2})
        notes = [note["text"] for note in view["timeline"]]
        assert len(notes) == len(set(notes))
        assert (application.version, "leads" in second.log) == (2, True)

        leader.start()
        site.deploy(models.heavy(tmp_path, 1), name="heavy")
        assert "as a patch" in newcomer.log
        counts.check()
        recorded = {device.name: device.recorded for device in swarm}
        wait_for(lambda: all(device.acknowledged >= recorded[device.name] for device in swarm))
        stored = dict(counts.ask("SELECT device_id, count(*) FROM storedrecord GROUP BY 1"))
        assert all(stored[name] >= count for name, count in recorded.items())

    capture = score_and_capture(leader, newcomer, tmp_path)
    leader.cli("model", "set", "squares", "--threshold", 0.6, "--select", f"id={newcomer.id}")
    for replica, threshold in ((leader, 0.3), (second, 0.4)):
        url, body = f"https://127.0.0.1:{replica.https_port}/api/v1", {"name": "squares", "base": "squares:1"}
        assert replica.http.get(f"{url}/captures/{capture['id']}/picture").content.startswith(b"\xff\xd8")
        pushed = replica.http.post(f"{url}/models", json=body | {"settings": {"threshold": threshold}}).json()
        assert pushed["accuracy"]["figures"]["mAP50"] == 1
        (setting,) = replica.http.get(f"{url}/thresholds/squares").json()
        assert setting["select"] == f"id={newcomer.id}"
        assert "threshold" in replica.http.get(f"{url}/devices/{newcomer.id}/changes").text.lower()
    _the_rules_hold(site, ports)


def _the_rules_hold(site, ports):
    fleet, (victim, stolen), intruder = site.fleet, list(site.devices), site.enrolled_device()
    tls, own = device_tls(intruder), [topics.down(intruder.id)]
    for subscriptions, client_id in (([topics.down(victim.id)], intruder.id), (["#"], intruder.id), (own, victim.id)):
        with Peer(ports[0], tls, subscriptions, client_id) as peer:
            wait_for(lambda peer=peer: peer.last_error or peer.session)
            assert peer.session is None
    with connected(Peer(ports[0], tls, own, intruder.id)) as peer:
        session = peer.session
        peer.publish(topics.up(victim.id, "offline"), b"{}")
        wait_for(lambda: peer.session != session, "the broker to put it out")
    connections = stolen.log.count("Connected")
    lost = stolen.log.count("Disconnected")
    fleet.cli("device", "revoke", stolen.id)
    wait_for(
        lambda: stolen.log.count("Disconnected") > lost and "refused us" in stolen.log.rpartition("Disconnected")[2]
    )
    assert stolen.log.count("Connected") == connections
