"""Telemetry, alerts, webhooks and metrics, from real agents through the real broker."""

import shutil
import subprocess
from datetime import datetime, timezone

import httpx
from prometheus_client.parser import text_string_to_metric_families
from standardwebhooks import Webhook

from benchmarks.swarm import Simulated, Swarm
from tests.support import boards, models
from tests.support.fleet import Fleet, wait_for
from tests.support.models import X
from tests.support.needs import skip_for_want_of
from tests.support.receiver import receiver


def kinds(site):
    return [(alert["kind"], alert["silenced"]) for alert in site.fleet.json("alerts", *site.select)]


def test_a_hot_board_alerts_by_its_own_threshold_is_silenced_and_shows_in_prometheus(site, tmp_path):
    fleet, root = site.fleet, boards.orin(tmp_path / "root")
    device = site.device(host_root=root, labels={"rack.row": 'a"b\\c'})
    site.deploy(models.scaler(tmp_path))
    wait_for(
        lambda: device.infer(site.name, X) and device.view()["telemetry"]["models"].get(site.name, {}).get("p50_ms")
    )
    assert "GPU 42%, hottest 61 °C" in fleet.cli("device", "show", device.id).stdout
    assert kinds(site) == []
    fleet.cli("alerts", "set", "hot", "--threshold", "60", *site.select)
    assert kinds(site) == [("hot", False)]
    assert "60 °C" in fleet.cli("alerts", "set", "hot", "--after", "0", *site.select).stdout
    assert "It is at 61 °C; the limit is 60." in fleet.cli("status").stdout
    silence = fleet.json("alerts", "silence", "hot", "--for", "1h", *site.select)
    assert kinds(site) == [("hot", True)]
    assert "It is at 61" not in fleet.cli("status").stdout
    fleet.cli("alerts", "unsilence", silence["id"])

    url = f"{fleet.operator['url']}/metrics"
    assert fleet.http.get(url, headers={"Authorization": ""}).status_code == 401
    text = fleet.http.get(url).raise_for_status().text
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    own = {s.name.removeprefix("jetfleet_"): s for s in samples if s.labels.get("device") == device.id}
    assert [own[name].value for name in ("device_gpu_ratio", "device_power_watts", "model_version")] == [0.425, 16, 1]
    assert own["model_requests_total"].value > 0
    assert own["device_info"].labels["label_rack_row"] == 'a"b\\c'
    assert (own["alert_firing"].labels["kind"], own["alert_firing"].labels["silenced"]) == ("hot", "false")

    fleet.cli("alerts", "reset", "hot", *site.select)
    assert kinds(site) == []
    for arguments, complaint in [
        (("set", "hott", "--off"), "Did you mean hot?"),
        (("set", "offline", "--threshold", "3"), "has no threshold"),
        (("set", "hot", "--off", "--select", "sight=x"), "No device matches"),
        (("reset", "hot"), "has no rule for every device"),
    ]:
        assert complaint in fleet.cli("alerts", *arguments, status=1).stderr
    if not shutil.which("promtool"):
        skip_for_want_of("promtool, from Prometheus")
    checked = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stderr


def test_a_failure_that_was_rolled_back_alerts_until_a_later_rollout(site, tmp_path):
    site.device()
    site.deploy(models.scaler(tmp_path))
    samples, wrong = models.npz(tmp_path, **X), models.npz(tmp_path, y=X["x"] * 100)
    site.deploy(models.scaler(tmp_path, 3), "--samples", samples, "--expected", wrong, status=1)
    wait_for(lambda: not site.devices[0].update(site.name) and kinds(site) == [("update_failed", False)])
    site.deploy(models.scaler(tmp_path, 4))
    wait_for(lambda: kinds(site) == [])


def test_samples_taken_offline_arrive_at_their_own_times(fleet, tmp_path):
    with fleet.site(tmp_path) as site:
        device = site.device()
        fleet.stop()
        went = datetime.now(timezone.utc)
        wait_for(lambda: device.unsent() >= 4)
        came = datetime.now(timezone.utc)
        fleet.start()

        def meanwhile():
            points = fleet.get(f"devices/{device.id}/history", hours=0.02)["series"]["disk_free_mb"]
            return [p for p in points if went < datetime.fromisoformat(p["time"].replace("Z", "+00:00")) < came]

        wait_for(lambda: len(meanwhile()) >= 2)


def test_a_site_going_dark_is_one_signed_notice_that_outlives_a_refusal_and_a_restart(tmp_path):
    fleet = Fleet(tmp_path)
    fleet.configure(notice_wait_s=3, telemetry_interval_s=60)
    with fleet, receiver(refusals=2) as (url, received):
        secret = fleet.cli("webhook", "add", "ops", url).stdout.strip()
        assert "it answered 503" in fleet.cli("webhook", "test", "ops", status=1).stderr
        tokens = {
            site: fleet.post("enrolment-tokens", labels={"site": site}, uses=40)["token"] for site in ("lagos", "oslo")
        }
        devices = [
            Simulated(f"{s}-{n}", t, fleet.http, tmp_path, fleet.home / "ca.crt")
            for s, t in tokens.items()
            for n in range(20)
        ]
        with Swarm(devices) as swarm:
            wait_for(lambda: fleet.get("status")["online"] == 40)
            fleet.cli("alerts", "set", "offline", "--after", "1s", "--select", "site=lagos")
            for number in range(20):
                swarm.call(number, lambda device: setattr(device, "unplugged", True))
            wait_for(lambda: len(received) == 2)
            fleet.kill()
            fleet.start()
            wait_for(lambda: fleet.json("webhook", "list")[0]["delivered_at"])
            for number in range(20):
                swarm.call(number, lambda device: device.plug_in())
            wait_for(lambda: sum(n["data"]["count"] for _, _, n in received[1:] if n["type"] == "alerts.cleared") == 20)
        fired = [(headers, body, notice) for headers, body, notice in received if notice["type"] == "alerts.fired"]
        assert len({headers["webhook-id"] for headers, _, _ in fired}) == 1 < len(fired)
        headers, body, _ = fired[-1]
        assert "20 of the 20 with site=lagos" in Webhook(secret).verify(body, headers)["text"]
        shown = fleet.cli("webhook", "list", "--json").stdout + fleet.cli("audit", "--json").stdout + fleet.log
        assert "T0KEN" not in shown
        assert secret not in shown
    assert httpx.URL(url).host in shown
