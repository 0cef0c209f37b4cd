"""Settings by site, limited tokens and answers for scripts, on devices that are enrolled and never connect."""

import json
from pathlib import Path

import pytest

from tests.support import models
from tests.support.fleet import InProcessFleet, wait_for
from tests.support.frames import LABELS, spotter

pytestmark = pytest.mark.xdist_group("sites")
SITES = ("berlin", "berlin", "osaka", "osaka", "paris", None)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    with InProcessFleet(folder) as fleet, fleet.site(folder) as site:
        for name in SITES:
            site.enrolled_device({"site": name} if name else {})
        (labels := folder / "labels.txt").write_text("\n".join(LABELS))
        site.push(spotter(folder), "--task", "yolov8", "--labels", labels, "--note", "commit 1a2b", name="d")
        site.push(models.scaler(folder), name="raw")
        yield site


def values(site, title):
    return [{s["title"]: s["value"] for s in device.view()["settings"]}.get(title) for device in site.devices]


def test_selectors_stand_side_by_side_and_the_newest_wins(site):
    def report(*flags):
        site.fleet.cli("model", "report", "d", *flags)
        return values(site, "single results of d")

    report("--sample", "10%", "--select", "site=berlin")
    assert report("--sample", "20%", "--select", "site=osaka") == ["10%", "10%", "20%", "20%", None, None]
    assert report("--sample", "5%") == ["5%"] * 6
    assert report("--sample", "30%", "--select", "site=osaka") == ["5%", "5%", "30%", "30%", "5%", "5%"]
    assert report("--off", "--select", "site=berlin") == [None, None, "30%", "30%", "5%", "5%"]
    assert "but not site=berlin" in site.fleet.cli("job", "list").stdout
    assert (report("--off"), site.fleet.get("duties")) == ([None] * 6, [])

    for name, source in (("berlin", "a"), ("osaka", "b")):
        site.fleet.cli(
            "job", "add", "door", "--model", "d", "--source", source, "--every", "1h", "--select", f"site={name}"
        )
        site.fleet.cli("model", "capture", "d", "--per-day", len(name), "--select", f"site={name}")
    assert [text and text[5] for text in values(site, "job door")] == ["a", "a", "b", "b", None, None]
    assert [len(view["devices"]) for view in site.fleet.get("capturing")] == [2, 2]
    site.fleet.cli("job", "remove", "door", "--select", "site=osaka")
    assert [(view["select"], view["off"]) for view in site.fleet.get("duties")] == [("site=berlin", [])]


def test_clearing_a_threshold_uncovers_the_one_below(site):
    def set_to(*flags, status=0):
        return site.fleet.cli("model", "set", "d", *flags, status=status)

    set_to("--threshold", ".6", "--select", "site=osaka")
    assert "wins over what was set for site=osaka" in set_to("--threshold", "0.3").stderr
    assert values(site, "threshold of d") == ["0.3"] * 6
    set_to("--threshold", "0.3", "--clear")
    assert values(site, "threshold of d") == [None, None, "0.6", "0.6", None, None]
    assert "Give the --select that it was set with: site=osaka" in set_to("--clear", status=1).stderr
    site.fleet.cli("device", "label", "--select", "site=paris", "site=osaka", "was=paris")
    wait_for(lambda: "setting" in [c["kind"] for c in site.fleet.json("device", "history", site.devices[4].id)[-1:]])
    assert [view["devices"] for view in json.loads(set_to("--json").stdout)] == [3]
    site.fleet.cli("device", "label", "--select", "was=paris", "site=paris", "was-")
    set_to("--clear", "--select", "site=osaka")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("model set d --threshold 1.5", "from 0 to 1"),
        ("model set d --threshold 0,6", "from 0 to 1"),
        ("model set d --threshold nan", "from 0 to 1"),
        ("model set d --threshold 0.5 --threshold 0.6", "given twice"),
        (f"model set d --threshold 0.5 --threshold {LABELS[0].upper()}=0.5", f"Did you mean {LABELS[0]}?"),
        ("model set d --threshold 0.5 --select site=osak", "No device matches"),
        ("model set raw --threshold 0.5", "has no task"),
        ("job remove none", "There is no job"),
        ("rollout start d --window 02:00-04:00|Berlin", "write it as Europe/Berlin"),
        ("rollout start d --window 02:00-04:00|EST", "is no time zone"),
        ("rollout start d --waves-by shop", "No selected device has a label shop"),
        ("rollout start d --waves-by site --wave-order osak", "No selected device has site=osak"),
        ("rollout start d --waves-by site --waves 1,100%", "either --waves or --waves-by"),
        ("device label --select site=osaka timezone=Osaka", "is no time zone"),
        ("device revoke --select site=osaka", "Add --yes"),
        ("results --since 2026-12-23 --until 2026-12-22", "since is later than until"),
        ("operator create x --role admin --model d", "only the role operator"),
    ],
)
def test_bad_input_is_refused_with_its_cause_and_changes_nothing(site, line, cause):
    def state():
        return [site.fleet.get(path) for path in ("devices", "thresholds/d", "rollouts", "operators")]

    before = state()
    assert cause in site.fleet.cli(*(word.replace("|", " ") for word in line.split()), status=1).stderr
    assert state() == before


def test_waves_by_site_follow_the_order_that_is_given(site):
    flags = ("--waves-by", "site", "--wave-order", "osaka", "--window", "02:00-04:00 europe/berlin", "--dry-run")
    plan = site.fleet.json("rollout", "start", "d", *flags)
    waves = [each["wave"] for each in plan["devices"]]
    assert (waves[:2], sorted(waves[2:4]), waves[4:]) == ([3, 3], [1, 2], [4, 5])
    assert plan["wave_names"] == ["", "osaka", "berlin", "paris", ""]
    assert [(each["group"], each["zone"]) for each in plan["windows"]] == [
        (s, "Europe/Berlin") for s in ("", "berlin", "osaka", "paris")
    ]


def test_a_limited_token_changes_only_its_models_and_is_renewed_with_no_gap(site, monkeypatch):
    fleet, device = site.fleet, site.devices[0].id
    other = fleet.json("rollout", "start", "raw")["id"]
    fleet.cli("job", "add", "theirs", "--model", "raw", "--source", "a", "--every", "1h")
    first = fleet.json("operator", "create", "ci", "--model", "d", "--expires", "90d")["token"]
    second = fleet.json("operator", "renew", "ci")
    assert (second["models"], bool(second["expires_at"])) == (["d"], True)

    def as_token(token, line, status=0):
        settings = Path(fleet.env["JETFLEET_CONFIG"])
        (own := settings.with_name("own.toml")).write_text(settings.read_text().replace(fleet.operator["token"], token))
        with monkeypatch.context() as patch:
            patch.setitem(fleet.env, "JETFLEET_CONFIG", str(own))
            return fleet.cli(*line.split(), status=status)

    for token in (first, second["token"]):
        for line in ("model push --from d:1 --overlap 0.3", "rollout start d --dry-run", "model list", "model prune d"):
            as_token(token, line)
    for line in (
        *("model undeploy raw", "rollout start d raw", f"rollout cancel {other}", "model prune", "rebuild"),
        *("model push --from raw:1 --name d", "job remove theirs", "job add theirs --model d --source a --every 1h"),
        *(f"device pin {device}", f"device label {device} a=b", f"device revoke {device}", f"device logs {device}"),
        *("token create", "alerts silence offline", "device run reboot", "captures delete --all"),
    ):
        assert "ci's token is limited to d" in as_token(first, line, 1).stderr, line
    third = fleet.json("operator", "renew", "ci", "--overlap", 0)["token"]
    assert json.loads(as_token(first, "model list --json", 1).stdout)["error"]["code"] == "denied"
    fleet.cli("operator", "revoke", "ci")
    assert "revoked" in as_token(third, "model list", 1).stderr


@pytest.mark.parametrize(
    ("line", "status", "code"),
    [
        ("rollout start d --select site=none", 1, "refused"),
        ("rollout start none", 1, "not_found"),
        ("rollout start d --timeout 1s", 2, "usage"),
        ("rollout start d:1 --note why --wait --timeout 0.2s", 1, "timeout"),
    ],
)
def test_with_json_a_failure_is_json_too(site, line, status, code):
    answer = json.loads(site.fleet.cli(*line.split(), "--json", status=status).stdout)
    assert (answer["error"]["code"], "state" in answer) == (code, code == "timeout")
    if code == "timeout":
        assert "why" in site.fleet.cli("rollout", "list").stdout
        assert "commit 1a2b" in site.fleet.cli("model", "list").stdout


def test_a_limited_token_cannot_move_its_models_partner(site, tmp_path):
    fleet = site.fleet
    for name in ("left", "right"):
        site.push(models.scaler(tmp_path), name=name)
    fleet.post("rollouts", model="left", together=["right"])
    headers = {"Authorization": f"Bearer {fleet.post('operators', name='left-ci', models=['left'])['token']}"}
    requests = {
        "rollouts": {"model": "left", "supersede": True},
        "models/left/undeploy": {},
        f"devices/{site.devices[0].id}/pins": {"model": "left:1"},
    }
    answers = {path: fleet.http.post(path, json=body, headers=headers).status_code for path, body in requests.items()}
    assert answers == dict.fromkeys(requests, 403)


def test_a_label_that_brings_too_many_jobs_leaves_the_oldest_running(site):
    fleet, device = site.fleet, site.enrolled_device()
    for name, selector in [("zdoor", f"id={device.id}"), *((f"j{n:02}", "busy=yes") for n in range(16))]:
        job = {"name": name, "model": "d", "source": "s", "every_s": 5}
        fleet.post("jobs", job=job, select=[selector], allow_empty=True)
    fleet.cli("device", "label", device.id, "busy=yes")
    cut = [each["name"] for each in device.view()["settings"] if "older jobs" in each["problem"]]
    assert ("j15" in cut, "zdoor" in cut) == (True, False)


def test_a_selector_that_is_not_unicode_is_refused(site):
    body = rb'{"model": "d", "select": ["a=\ud800"], "allow_empty": true}'
    answer = site.fleet.http.post("rollouts", content=body, headers={"Content-Type": "application/json"})
    assert answer.status_code == 422
