"""Enrolment, topic rules and signatures, against the test's own server and broker."""

import base64
import json
import shutil
import socket
import ssl
import stat

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from jetfleet_protocol import topics
from jetfleet_protocol.encoding import decode, encode
from jetfleet_protocol.enrolment import EnrolmentToken
from jetfleet_protocol.link import mutual_tls
from jetfleet_protocol.messages import Ack, Chunk, Desired, Fetch, Record, Records, Report, Request, Status
from jetfleet_protocol.signing import sign
from tests.support import models
from tests.support.fleet import run, wait_for
from tests.support.models import X
from tests.support.mqtt import Peer, as_device, authority, connected, device_tls, in_the_servers_place


def status(version):
    return encode(Status(session="s", serial=1, report=Report(agent_version=version, capabilities=())))


def test_a_device_can_neither_read_nor_write_anothers_topics(site):
    victim, intruder = site.enrolled_device(), site.enrolled_device()
    everything = ("#", topics.down(victim.id), topics.up(victim.id), topics.down(intruder.id))
    with as_device(victim) as own, as_device(intruder, *everything, client_id=victim.id) as spy:
        session = own.session
        own.publish(topics.up(victim.id, "status"), status("genuine"))
        own.until(topics.down(victim.id, "desired"))
        spy.publish(topics.up(victim.id, "status"), status("forged"))
        spy.publish(topics.down(victim.id, "forged"), b"x")
        spy.publish(topics.everyone("forged"), b"x")
        # The broker keeps order, so once this is answered all of the above has had its chance.
        spy.publish(topics.up(intruder.id, "status"), status("intruder"))
        overheard = [topic for topic, _ in spy.until(topics.down(intruder.id, "ack"))]
        assert [topic for topic in overheard if topic != topics.down(intruder.id, "desired")] == overheard[-1:]
        assert victim.view()["agent_version"] == "genuine"
        own.publish(topics.up(victim.id, "fetch"), encode(Fetch(sha256="0" * 64, offset=0, length=1)))
        assert not [topic for topic, _ in own.until(topics.down(victim.id, "chunk")) if topic.endswith("forged")]
        assert own.session == session, "claiming its client id must not evict it"


def reader_tls(fleet, name):
    return mutual_tls(fleet.home / "ca.crt", *(fleet.home / f"readers/{name}.{end}" for end in ("crt", "key")))


def test_a_reader_sees_records_and_nothing_else(fleet, tmp_path):
    fleet.stop()
    fleet.configure(readers=["grafana.eu"])
    fleet.start()
    tls = reader_tls(fleet, "grafana.eu")
    with fleet.site(tmp_path) as site, connected(Peer(fleet.mqtt_port, tls, ["#"])) as reader:
        device = site.enrolled_device()
        with as_device(device) as own:
            reader.publish(topics.up(device.id, "status"), status("forged"))
            own.publish(topics.up(device.id, "status"), status("genuine"))
            own.until(topics.down(device.id, "desired"))
            marker = Record(sequence=5, kind="dropped", at=0, body={})
            own.publish(topics.up(device.id, "records"), encode(Records(stream="s", sent_at=0, records=(marker,))))
            assert len(reader.until(topics.up(device.id, "records"))) == 1
        assert wait_for(lambda: device.view()["records_dropped"]) == 5
        assert device.view()["agent_version"] == "genuine"


def test_a_reader_that_is_taken_off_the_list_is_revoked_and_gets_a_new_key_if_it_returns(fleet):
    def restart_with(*readers):
        fleet.stop()
        fleet.configure(readers=readers)
        fleet.start()
        return {name: reader_tls(fleet, name) for name in readers}

    first = restart_with("grafana.eu", "archive")
    folder = fleet.home / "readers"
    shutil.copy(fleet.home / "ca.crt", folder)
    restart_with("archive")
    assert sorted(path.name for path in folder.iterdir()) == ["archive.crt", "archive.key", "ca.crt"]
    again = restart_with("grafana.eu", "archive")
    with Peer(fleet.mqtt_port, first["grafana.eu"], ["#"]) as revoked:
        wait_for(lambda: revoked.last_error, "a refusal")
        assert revoked.session is None
    for tls in (again["grafana.eu"], first["archive"]):
        with connected(Peer(fleet.mqtt_port, tls, ["#"])) as reader:
            assert reader.last_error is None


def test_a_device_fetches_only_what_is_assigned_to_it(site, tmp_path):
    device, model = site.enrolled_device(), models.scaler(tmp_path)
    reference = site.push(model)
    sha256 = site.fleet.get(f"models/{reference}")["manifest"]["original"]["files"][0]["sha256"]
    with as_device(device) as peer:

        def fetch():
            peer.publish(topics.up(device.id, "fetch"), encode(Fetch(sha256=sha256, offset=3, length=20)))
            chunk, data = decode(Chunk, peer.until(topics.down(device.id, "chunk"))[-1][1])
            return chunk.refusal, data

        assert fetch() == ("it is not assigned.", b"")
        site.assign(reference)
        assert fetch() == ("it is not assigned.", b""), "its turn has not come"
        peer.publish(topics.up(device.id, "status"), status("online"))
        wait_for(lambda: device.view()["assigned"])
        assert fetch() == (None, model.read_bytes()[3:23])


def test_records_are_stored_once_and_gaps_are_counted_whatever_else_is_sent(site):
    device = site.enrolled_device()
    with as_device(device) as peer:
        for kind in ("status", "records", "offline", "fetch", "reply", "link changed"):
            peer.publish(topics.up(device.id, kind), b"[" * 5000)
        for sequences in ([1, 2], [1, 2, 3], [7]):
            records = tuple(Record(sequence=n, kind="result", at=40, body={"n": n, "device": "x"}) for n in sequences)
            peer.publish(topics.up(device.id, "records"), encode(Records(stream="a", sent_at=100, records=records)))
            assert decode(Ack, peer.until(topics.down(device.id, "ack"))[-1][1])[0].sequence == sequences[-1]
    stored = site.fleet.get("results", device=device.id)
    assert [(result["n"], result["device"]) for result in stored] == [(n, device.id) for n in (1, 2, 3, 7)]
    assert stored[0]["time"] > "2026", "a clock at 1970 gives only the age"
    assert device.view()["records_dropped"] == 3


def test_forged_replayed_and_misaddressed_documents_are_refused(fleet, tmp_path):
    with fleet.site(tmp_path) as site:
        device = site.device()
        empty_and_old = (device.state / "desired.signed").read_bytes()
        site.deploy(models.scaler(tmp_path))
        fleet.stop()
        key, remove_all = authority(fleet).signing_key, Desired(device=device.id, position=(1, 99), models=())
        stale_request = Request(device=device.id, session="earlier", id="1", action="logs", expires_in_s=60)
        with in_the_servers_place(fleet) as peer:
            peer.until(topics.up(device.id, "status"))
            for kind, payload, complaint in [
                ("desired", sign(Ed25519PrivateKey.generate(), remove_all), "not signed by a trusted key"),
                ("desired", empty_and_old, "is older than"),
                ("desired", sign(key, remove_all.model_copy(update={"device": "another"})), "signed for another"),
                ("request", sign(key, stale_request), "request was replayed"),
            ]:
                peer.publish(topics.down(device.id, kind), payload)
                wait_for(lambda complaint=complaint: complaint in device.log, complaint)
                assert device.infer(site.name, X).version == 1
            peer.publish(topics.down(device.id, "desired"), sign(key, remove_all))
            wait_for(lambda: device.local()["models"] == {}, "the genuine document to take effect")


def test_enrolment_refusals_name_their_remedy(site):
    fleet, first, second = site.fleet, site.new_device(), site.new_device()
    created = fleet.cli("token", "create", "--label", "site=berlin", "--expires", "1h30m").stdout
    assert created.count("\n") == 1
    first.cli("enroll", "-", "--id", first.id, stdin=f"  {created[:40]}\r\n{created[40:]}")
    assert first.view()["labels"] == {"site": "berlin"}
    key = first.state / "identity/device.key"
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    secrets = (key.read_text().splitlines()[1], EnrolmentToken.from_text(created).secret, fleet.operator["token"])
    assert not any(secret.encode() in path.read_bytes() for path in fleet.home.glob("server.db*") for secret in secrets)

    genuine = EnrolmentToken.from_text(site.token())
    for token, device_id, complaint in [
        (created, second.id, "used up"),
        (site.token(expires_in_s=0.001), second.id, "expired"),
        (created[:-12], second.id, "not a whole enrolment token"),
        (genuine.model_copy(update={"ca_fingerprint": "0" * 64}).to_text(), second.id, "its CA differs"),
        (genuine.model_copy(update={"secret": "guess"}).to_text(), second.id, "does not know"),
        (genuine.to_text(), "../up", "cannot be a device id"),
        (genuine.to_text(), first.id, f"--replace {first.id}"),
    ]:
        assert complaint in second.cli("enroll", token, "--id", device_id, status=1).stderr
    assert "No device is enrolled" in second.cli("run", status=1).stderr
    assert "already enrolled" in first.cli("enroll", genuine.to_text(), status=1).stderr
    second.cli("enroll", genuine.to_text(), "--id", second.id)  # the refusals spent nothing


def test_a_reflashed_module_keeps_its_id_labels_and_models_and_its_old_certificate_dies(site, tmp_path):
    serial = tmp_path / "root/sys/firmware/devicetree/base/serial-number"
    serial.parent.mkdir(parents=True)
    serial.write_text("1423921034567\0")
    before = site.enrolled_device(labels={"site": "osaka"}, host_root=tmp_path / "root")
    site.assign(site.push(models.scaler(tmp_path)))
    after = site.new_device(host_root=tmp_path / "root")
    elsewhere = site.enrolled_device(labels={"site": site.name})
    for token in (site.token(labels={"site": "lab"}), site.token(replaces=f"site={site.name}")):
        for chosen in ((), ("--id", before.id)):
            assert f"--replace {before.id}" in after.cli("enroll", token, *chosen, status=1).stderr
    made = site.fleet.json("token", "create", "--replace", site.select[1], "--label", "site=depot")
    assert made["uses"] == len([before, elsewhere])
    assert f"Enrolled as {before.id}" in after.cli("enroll", made["token"]).stdout
    after.id = before.id
    after.start()
    wait_for(lambda: after.model(site.name).get("state") == "serving")
    assert after.view()["labels"]["site"] == "osaka"
    with Peer(site.fleet.mqtt_port, device_tls(before), ["#"]) as old:
        wait_for(lambda: old.last_error, "the old certificate to be refused")
        assert old.session is None
    assert "revoked" in before.cli("doctor", status=1).stdout


def test_the_broker_resumes_no_tls_session_since_that_would_skip_its_revocation_list(site):
    tls = device_tls(site.enrolled_device())

    def connect(session=None):
        plain = socket.create_connection(("127.0.0.1", site.fleet.mqtt_port))
        with plain, tls.wrap_socket(plain, server_hostname="127.0.0.1", session=session) as connection:
            connection.sendall(b"\x10\x0d\x00\x04MQTT\x04\x02\x00\x3c\x00\x01a")
            assert connection.recv(4) == b"\x20\x02\x00\x00"
            return connection.session, connection.session_reused

    assert not connect(connect()[0])[1]
    tls.minimum_version = tls.maximum_version = ssl.TLSVersion.TLSv1_2
    with pytest.raises(ssl.SSLError):
        connect()


def test_a_replaced_device_loses_its_live_connection(fleet, tmp_path):
    with fleet.site(tmp_path) as site:
        old, new = site.device(), site.new_device()
        assert f"Enrolled as {old.id}" in new.cli("enroll", site.token(replaces=old.id)).stdout
        wait_for(lambda: "Disconnected" in old.log, "the old board to be cut off")
        new.id = old.id
        new.start()
        assert old.log.count("Connected") == 1


def test_the_broker_takes_only_certificates_issued_to_clients(shared_fleet):
    run_folder = shared_fleet.home / "run"
    listeners = mutual_tls(shared_fleet.home / "ca.crt", run_folder / "listener.crt", run_folder / "listener.key")
    with Peer(shared_fleet.mqtt_port, listeners, ["#"]) as peer:
        wait_for(lambda: peer.last_error, "a refusal")
        assert peer.session is None


def test_every_route_but_enrolment_needs_an_operator(shared_fleet):
    document = shared_fleet.http.get(f"{shared_fleet.operator['url']}/openapi.json").json()
    unguarded = []
    for path, methods in document["paths"].items():
        url = shared_fleet.operator["url"] + path.replace("{", "").replace("}", "")
        for method in methods:
            wrong = {"Authorization": "Bearer wrong", "Jetfleet-Signature": "00"}
            if shared_fleet.http.request(method, url, headers=wrong, params={"device": "d"}).status_code != 401:
                unguarded.append(path)
    assert sorted(unguarded) == ["/api/v1/ca", "/api/v1/enrolments"]
    assert (
        shared_fleet.http.post("enrolments", content=json.dumps(base64.b64encode(bytes(20_000)).decode())).status_code
        == 413
    )


def test_login_writes_a_private_file_only_when_it_works(shared_fleet, tmp_path):
    path, operator = tmp_path / "me.toml", shared_fleet.operator

    def jetfleet(*arguments, **options):
        return run("jetfleet_server", *arguments, env={"JETFLEET_CONFIG": str(path)}, **options)

    assert "jetfleet login" in jetfleet("device", "list", status=1).stderr
    login = ("login", operator["url"], "--fingerprint", authority(shared_fleet).fingerprint, "--token")
    assert "does not know this operator token" in jetfleet(*login, "wrong", status=1).stderr
    assert not path.exists()
    jetfleet(*login, operator["token"])
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert isinstance(json.loads(jetfleet("rollout", "list", "--json").stdout), list)
