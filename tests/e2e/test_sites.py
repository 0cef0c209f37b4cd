"""A fleet that is run by site, with real agents."""

import json
import subprocess
import sys
from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import cv2
import httpx
import pytest

from jetfleet_client import Client
from tests.support import models
from tests.support.fleet import run, wait_for
from tests.support.frames import LABELS, scene
from tests.support.quality import application, camera, first_version, next_version, roll_out_in_shadow
from tests.support.receiver import receiver


def found(device, name, **options):
    with Client(device.state, reconnect_for=30) as client:
        return sorted(client.predict(name, scene(), **options).labels)


def in_force(device):
    return {each["title"]: (each["value"], each["select"]) for each in device.view()["settings"]}


def test_a_sites_threshold_is_obeyed_everywhere_and_outlives_versions_outages_and_boards(own_site, tmp_path):
    site, fleet, name = own_site, own_site.fleet, own_site.name
    osaka, berlin = site.crowd({"labels": {"site": "osaka"}}, {"labels": {"site": "berlin"}})
    first_version(site, tmp_path)
    every, picture = found(osaka, name), tmp_path / "scene.png"
    assert len(every) > 1

    def set_for_osaka(*flags):
        return fleet.cli("model", "set", name, "--select", "site=osaka", *flags).stdout

    position = berlin.local()["position"]
    assert "change on 1 device" in set_for_osaka("--threshold", 1)
    wait_for(lambda: found(osaka, name) == [])
    set_for_osaka("--threshold", f"{every[0]}=0.1")
    wait_for(lambda: found(osaka, name) == every[:1])
    assert (found(osaka, name, threshold=0.25), found(berlin, name)) == (every, every)
    assert (berlin.local()["position"], osaka.log.count("was built")) == (position, 1)
    over_http = httpx.post(f"{osaka.view()['local_url']}/v2/models/{name}/predict", content=picture.read_bytes())
    asked = [fleet.json("infer", osaka.id, name, picture, *more) for more in ((), ("--output", tmp_path / "o.npz"))]
    assert [[p["label"] for p in answer["predictions"]] for answer in (over_http.json(), *asked)] == [every[:1]] * 3
    assert f"for {every[0]}: 0.1 (for site=osaka, by admin" in fleet.cli("device", "show", osaka.id).stdout

    (labels := tmp_path / "other.txt").write_text("\n".join(label.replace(every[0], "other") for label in LABELS))
    next_version(site, "--labels", labels)
    assert f"lacks a class that has a threshold: {every[0]} (for site=osaka" in site.roll_out(name, status=1).stderr
    next_version(site, "--overlap", 0.5)
    with application(camera(osaka, name), camera(berlin, name)):
        rollout = json.loads(roll_out_in_shadow(site, name, "--json").stdout)["id"]
    assert found(osaka, name) == every[:1]
    fleet.cli("rollout", "rollback", rollout, "--wait")
    assert found(osaka, name) == every[:1]

    fleet.stop()
    osaka.stop()
    osaka.launch()
    assert found(osaka, name) == every[:1]
    osaka.stop()
    fleet.start()

    fleet.cli(
        "job", "add", "door", "--model", name, "--source", "inbox", "--cron", "0 0 1 1 *", "--select", "site=osaka"
    )
    board = site.new_device()
    board.cli("enroll", fleet.post("enrolment-tokens", replaces=osaka.id)["token"])
    board.id = osaka.id
    board.start()
    wait_for(lambda: board.model(name).get("state") == "serving")
    assert found(board, name) == every[:1]
    (alert,) = wait_for(lambda: [each for each in fleet.get("alerts") if each["kind"] == "source_missing"])
    assert (alert["device"], alert["message"]) == (osaka.id, "The job door needs the source inbox.")

    board.stop()
    (inbox := tmp_path / "inbox").mkdir()
    cv2.imwrite(str(inbox / "a.png"), scene())
    board.configure(sources={"inbox": inbox})
    board.start()
    fleet.cli("job", "add", "door", "--model", name, "--source", "inbox", "--every", "1s", "--select", "site=osaka")
    (result,) = wait_for(
        lambda: fleet.json("results", "--job", "door", "--type", "inference", "--select", "site=osaka")
    )
    assert [p["label"] for p in result["predictions"]] == every[:1]
    assert fleet.json("results", "--job", "door", "--select", "site=berlin") == []

    set_for_osaka("--clear")
    wait_for(lambda: found(board, name) == every)


def test_a_site_is_prepared_before_its_first_device(site, tmp_path):
    fleet, name, where = site.fleet, site.name, ("--select", f"shop={site.name}")
    site.device()
    first_version(site, tmp_path)
    for command in (("model", "set", name, "--threshold", 1), ("model", "report", name), ("rollout", "start", name)):
        assert "No device matches" in fleet.cli(*command, *where, status=1).stderr
        fleet.cli(*command, *where, "--allow-empty")
    assert "has no device yet" in fleet.cli("rollout", "start", name, *where, "--allow-empty", "--wait").stdout
    late = site.device(labels={"shop": name, "test": "elsewhere"})
    wait_for(lambda: late.model(name).get("state") == "serving")
    assert (found(late, name), sum(name in title for title in in_force(late))) == ([], 2)


def test_a_window_is_read_in_the_zone_of_the_label_or_its_own(site, tmp_path):
    there = datetime.now(ZoneInfo("Asia/Tokyo"))
    window = f"{there - timedelta(hours=1):%H:%M}-{there + timedelta(hours=1):%H:%M}"
    tokyo, plain = (site.enrolled_device(labels=labels) for labels in ({"timezone": "asia/tokyo"}, {}))
    plain.variables["TZ"] = "UTC"
    tokyo.start(), plain.start()
    reference = site.push(models.scaler(tmp_path))
    plan = site.fleet.cli("rollout", "start", reference, *site.select, "--window", window, "--dry-run").stdout
    assert ("Asia/Tokyo, by the label" in plan, "UTC, by the device's clock" in plan) == (True, True), plan
    assert plan.count("it is open now") == 1
    rollout = site.assign(reference, window=window)
    wait_for(lambda: site.serving() == [1, None] and plain.update(site.name).get("state") == "staged")
    site.fleet.cli("rollout", "cancel", rollout)
    site.roll_out(reference, "--window", f"{window} Asia/Tokyo")


def test_the_history_says_which_version_ran_when_and_who_changed_it(site, tmp_path):
    fleet, name, device = site.fleet, site.name, site.device(labels={"site": "osaka"})
    site.roll_out(site.push(models.scaler(tmp_path, 2)), "--note", "abc123\nFirst model")
    between = datetime.now(timezone.utc)
    second = json.loads(site.roll_out(site.push(models.scaler(tmp_path, 3)), "--json").stdout)["id"]
    fleet.cli("rollout", "rollback", second, "--wait")
    fleet.cli("model", "report", name, *site.select)
    fleet.cli("model", "undeploy", name, "--wait")
    fleet.cli("device", "revoke", *site.select, "--yes")

    changes = fleet.json("device", "history", device.id)
    versions = [(each["value"], each["how"], each["who"]) for each in changes if each["kind"] == "model"]
    assert versions == [
        ("1", f"rollout {second - 1}", "admin"),
        ("2", f"rollout {second}", "admin"),
        ("1", f"rollout {second} was undone", "admin"),
        ("", "undeployed", "admin"),
    ]
    assert {each["kind"] for each in changes} == {"model", "agent", "platform", "setting", "label", "enrolment"}
    then = fleet.cli("device", "history", device.id, "--since", between, "--until", between).stdout
    assert (f"{name}:1" in then, f"{name}:2" in then, "abc123 First model" in then) == (True, False, True)
    summaries = [entry["summary"] for entry in fleet.json("audit", "--device", device.id, "--model", name)]
    assert summaries[:3] == [
        f"Start a rollout of {name}:1 on test={name}: abc123 First model",
        f"Start a rollout of {name}:2 on test={name}",
        f"Roll back rollout {second}",
    ]
    assert fleet.json("audit", "--model", name, "--until", "yesterday") == []


def test_the_history_names_whoever_took_a_device_from_a_rollout(site, tmp_path):
    device = site.device()
    site.roll_out(first := site.push(models.scaler(tmp_path, 2)))
    site.assign(site.push(models.scaler(tmp_path, 3)), soak_s=600)
    wait_for(lambda: (device.model(site.name)["version"], device.model(site.name)["state"]) == (2, "serving"))
    site.assign(site.push(models.scaler(tmp_path, 4)), supersede=True, stage=True)
    wait_for(lambda: device.model(site.name)["version"] == 1, first)
    versions = [each for each in site.fleet.json("device", "history", device.id) if each["kind"] == "model"]
    assert (versions[-1]["value"], versions[-1]["who"], "gates" in versions[-1]["how"]) == ("1", "admin", False)


def test_following_results_outlasts_a_restart_and_a_cursor_resumes(own_site, tmp_path):
    fleet, device, samples = own_site.fleet, own_site.device(), models.npz(tmp_path, **models.X)
    own_site.deploy(models.scaler(tmp_path))
    command = [sys.executable, "-m", "jetfleet_server", "results", "--type", "inference", "--follow", "--json"]
    with subprocess.Popen(
        command, env=fleet.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as follower:
        try:
            fleet.cli("infer", device.id, own_site.name, samples)
            first = json.loads(follower.stdout.readline())
            fleet.stop()
            assert "still trying" in follower.stderr.readline()
            fleet.start()
            wait_for(lambda: device.view()["online"])
            fleet.cli("infer", device.id, own_site.name, samples)
            second = json.loads(follower.stdout.readline())
        finally:
            follower.kill()
    assert fleet.json("results", "--type", "inference", "--after", first["id"]) == [second]


def test_a_webhook_hears_only_of_its_devices_and_its_severity(own_site):
    fleet = own_site.fleet
    fleet.stop()
    fleet.configure(notice_wait_s=0)
    fleet.start()
    osaka, _ = own_site.crowd({"labels": {"site": "osaka"}}, {"labels": {"site": "berlin"}})
    with receiver() as (url, everything), receiver() as (own_url, own):
        fleet.cli("webhook", "add", "all", url)
        fleet.cli("webhook", "add", "osaka", own_url, "--select", "site=osaka", "--severity", "error")
        fleet.cli("alerts", "set", "disk_low", "--threshold", 1e11)
        wait_for(lambda: everything)
        fleet.cli("alerts", "set", "offline", "--after", 0)
        for device in reversed(own_site.devices):
            device.stop()
        wait_for(lambda: own)
    assert [(data["kind"], data["devices"]) for data in (body["data"] for *_, body in own)] == [("offline", [osaka.id])]


@pytest.mark.parametrize("adopt", [True, False])
def test_settings_come_back_from_a_backup_or_from_the_devices(own_site, tmp_path, adopt):
    fleet, name, device = own_site.fleet, own_site.name, own_site.device(labels={"site": "osaka"})
    first_version(own_site, tmp_path)
    fleet.cli("model", "set", name, "--threshold", 0.1, "--select", "site=osaka")
    wait_for(lambda: b"0.1" in (device.state / "desired.signed").read_bytes())
    run("jetfleet_server", "server", "backup", tmp_path / "backup.tar", "--dir", fleet.home)
    fleet.cli("model", "set", name, "--threshold", 1, "--select", "site=osaka")
    wait_for(lambda: found(device, name) == [])
    fleet.stop()
    fleet.home.rename(tmp_path / "lost")
    run("jetfleet_server", "server", "restore", tmp_path / "backup.tar", "--dir", fleet.home)
    fleet.log_in()
    fleet.start()
    wait_for(lambda: f"has the threshold of {name}" in fleet.cli("recovery", "show").stdout)
    fleet.cli("recovery", *(["adopt"] if adopt else ["override", "--yes"]))
    assert in_force(device)[f"threshold of {name}"][0] == ("1.0" if adopt else "0.1")
    wait_for(lambda: device.local()["position"][0] == 2 and bool(found(device, name)) != adopt)
    assert any(each["kind"] == "setting" for each in fleet.json("device", "history", device.id))
