"""Revocation, roles, floods and malformed, on the test's own server."""

import json
import signal
import stat
import time

import pytest

from jetfleet_protocol import topics
from jetfleet_protocol.encoding import encode
from jetfleet_protocol.enrolment import EnrolmentToken
from jetfleet_protocol.messages import Fetch, Report, Status
from tests.support import models
from tests.support.fleet import run, wait_for
from tests.support.mqtt import Peer, as_device, device_tls

STATUS = encode(Status(session="s", serial=1, report=Report(agent_version="mine", capabilities=())))


def test_revoking_ends_the_live_connection_and_no_other_and_is_for_good(own_site):
    site, fleet = own_site, own_site.fleet
    stolen, other = site.crowd({}, {})
    site.deploy(models.scaler(site.folder))
    rollout = site.assign(site.push(models.scaler(site.folder, 3)), stage=True)
    site.reach(rollout, "staged")
    started = time.monotonic()
    fleet.cli("device", "revoke", stolen.id)
    wait_for(lambda: "Disconnected" in stolen.log)
    print(f"FIGURE revoking took {time.monotonic() - started:.1f} s")
    assert "revoked" in stolen.cli("doctor", status=1).stdout
    assert [device["id"] for device in fleet.json("device", "list")] == [other.id]
    fleet.cli("rollout", "activate", rollout, "--wait")
    assert "Disconnected" not in other.log
    again = site.new_device()
    assert "was revoked" in again.cli("enroll", site.token(), "--id", stolen.id, status=1).stderr
    fleet.stop()
    fleet.start()
    with Peer(fleet.mqtt_port, device_tls(stolen), ["#"]) as peer:
        wait_for(lambda: peer.last_error)
        assert peer.session is None
    assert stolen.log.count("Connected") == 1


def test_a_reload_without_its_rules_does_not_leave_the_broker_open(own_site):
    fleet, victim, intruder = own_site.fleet, own_site.enrolled_device(), own_site.enrolled_device()
    broker = fleet.broker()
    (fleet.home / "run/topics.acl").unlink()
    broker.send_signal(signal.SIGHUP)
    wait_for(lambda: fleet.broker() not in (None, broker), "the broker to be replaced")
    with as_device(intruder) as peer:
        peer.publish(topics.up(victim.id, "status"), STATUS)
        wait_for(lambda: peer.publish(topics.up(intruder.id, "status"), STATUS) and intruder.view()["online"])
    assert victim.view()["agent_version"] is None


@pytest.mark.parametrize(
    ("kind", "payload"),
    [
        ("status", STATUS),
        ("records", b"[" * 100_000),
        ("fetch", encode(Fetch(sha256="0" * 64, offset=0, length=1))),
        ("x", b""),
    ],
    ids=["statuses", "rubbish", "fetches", "unknown"],
)
def test_a_flood_is_muted_and_named_while_the_others_roll_out(own_site, kind, payload):
    site, fleet = own_site, own_site.fleet
    honest, flooder = site.device(), site.enrolled_device(labels={"test": "another"})
    reference = site.push(models.scaler(site.folder))
    with as_device(flooder) as peer:

        def flood():
            for _ in range(2000):
                peer.publish(topics.up(flooder.id, kind), payload)

        rollout = site.assign(reference)
        wait_for(lambda: flood() or fleet.get(f"rollouts/{rollout}")["state"] == "succeeded")
        alerts = wait_for(lambda: flood() or fleet.get("alerts"))
    assert [(alert["kind"], alert["device"]) for alert in alerts] == [("flooding", flooder.id)]
    assert "Disconnected" not in honest.log
    assert len(fleet.log.splitlines()) < 30


def test_well_formed_nonsense_breaks_no_listing(own_site):
    fleet, device = own_site.fleet, own_site.enrolled_device()
    model = {"version": 1, "digest": "d", "state": "serving", "engine": "e"}
    reports = [
        {"models": {"m": model | {"health": {"requests": 10**400, "errors": 1, "crashes": 0, "best_ms": 1}}}},
        {"models": {"m": model | {"health": {"requests": 1, "errors": 1, "crashes": 0, "best_ms": float("nan")}}}},
        {"models": {"m": model | {"built_at": "0001-01-01T00:00:00+23:00"}}},
        {"platform": {"fingerprint": "f", "usable": True, "backend": "tensorrt", "version": "9" * 5000 + ".1"}},
        {"models": {"../m": model}},
        {"agent_version": "fine", "models": {"m": model}},
    ]
    deep = json.loads("[" * 190 + "]" * 190)
    bodies = [
        {"predictions": [{"label": "a", "score": float("nan")}]},
        {"deep": deep},
        {"predictions": "x", "model": "\0"},
    ]
    records = [{"sequence": n + 1, "kind": "result", "at": 0, "body": body} for n, body in enumerate(bodies)]
    with as_device(device) as peer:
        for report in reports:
            status = {"session": "s", "serial": 1, "report": {"agent_version": "odd", "capabilities": []} | report}
            peer.publish(topics.up(device.id, "status"), json.dumps(status).encode())
        peer.publish(
            topics.up(device.id, "records"), json.dumps({"stream": "s", "sent_at": 0, "records": records}).encode()
        )
        wait_for(lambda: len(fleet.get("results")) + device.view()["records_dropped"] == 3)
    assert device.view()["agent_version"] == "fine"
    for command in ("status", "platforms", "device list", "results", "results --min-score 0.5", "results --format csv"):
        fleet.cli(*command.split())


def test_roles_expiry_revocation_and_the_audit_log(own_site):
    fleet = own_site.fleet
    tokens = {
        role: fleet.cli("operator", "create", f"a-{role}", "--role", role).stdout.strip()
        for role in ("viewer", "operator")
    }
    tokens["expired"] = fleet.post("operators", name="brief", role="admin", expires_in_s=0.001)["token"]

    def answers(method, path, **body):
        headers = ({"Authorization": f"Bearer {token}"} for token in tokens.values())
        return [fleet.http.request(method, path, json=body or None, headers=each).status_code for each in headers]

    assert answers("GET", "devices") == [200, 200, 401]
    assert answers("POST", "enrolment-tokens", uses=7) == [403, 200, 401]
    assert answers("POST", "operators", name="more", role="admin") == answers("GET", "audit") == [403, 403, 401]
    assert "last admin" in fleet.cli("operator", "revoke", "admin", status=1).stderr
    fleet.cli("operator", "revoke", "a-operator")
    assert answers("GET", "devices") == [200, 401, 401]
    entries = [
        (e["who"], e["detail"], e["status"]) for e in fleet.json("audit") if e["action"].endswith("enrolment-tokens")
    ]
    assert entries == [("a-viewer", '{"uses": 7}', 403), ("a-operator", '{"uses": 7}', 200)]

    paths = fleet.http.get(f"{fleet.operator['url']}/openapi.json").json()["paths"]
    changes = [
        (m.upper(), p.replace("{", "").replace("}", "")) for p, methods in paths.items() for m in methods if m != "get"
    ]
    open_to_viewers = [
        path
        for method, path in changes
        if fleet.http.request(
            method, fleet.operator["url"] + path, headers={"Authorization": f"Bearer {tokens['viewer']}"}
        ).status_code
        != 403
    ]
    assert sorted(open_to_viewers) == [
        f"/api/v1/{name}" for name in ("clones", "enrolments", "sign-in-links", "timing-caches")
    ]
    logged = {entry["action"] for entry in fleet.json("audit", "--who", "a-viewer", "--limit", 1000)}
    assert logged == {f"{method} {path}" for method, path in changes if path not in open_to_viewers}

    run("jetfleet_server", "server", "admin", "--dir", fleet.home)
    assert "was revoked" in fleet.http.get("devices").text
    assert "a-viewer" in fleet.cli("operator", "list").stdout


def test_enrolment_tokens_end_on_command_and_guessing_is_slowed(own_site):
    fleet, device = own_site.fleet, own_site.new_device()
    token = fleet.json("token", "create", "--uses", 5)
    assert [grant["id"] for grant in fleet.json("token", "list")] == [token["id"]]
    fleet.cli("token", "revoke", token["id"])
    assert "expired" in device.cli("enroll", token["token"], status=1).stderr
    assert fleet.json("token", "list") == []
    guess = {"secret": "guess", "device": "d", "signing_request": ""}
    statuses = [fleet.http.post("enrolments", json=guess).status_code for _ in range(30)]
    assert (statuses[:20], statuses.count(429) > 5) == ([401] * 20, True)


def test_secrets_are_private_and_never_logged(own_site):
    site, fleet = own_site, own_site.fleet
    token, device = site.token(), site.new_device()
    device.cli("enroll", token, "--id", device.id)
    device.start()
    site.deploy(models.scaler(site.folder))
    keys = [*fleet.home.rglob("*.key"), *device.state.rglob("*.key")]
    for path in (*keys, fleet.home / "operator.toml", fleet.home / "server.db"):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600, path
    secrets = [
        EnrolmentToken.from_text(token).secret,
        fleet.operator["token"],
        fleet.post("sign-in-links")["url"].split("/")[-1],
    ]
    written = (
        fleet.log + device.log + fleet.cli("audit", "--json").stdout + fleet.cli("device", "logs", device.id).stdout
    )
    written += "".join(path.read_text(errors="replace") for path in fleet.home.glob("server.db*"))
    assert [
        secret for secret in (*secrets, *(key.read_text().splitlines()[1] for key in keys)) if secret in written
    ] == []
