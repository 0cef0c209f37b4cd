"""Frames that are kept for training, and what summaries say about a camera."""

import io
import json

import numpy as np
from PIL import Image
from pycocotools.coco import COCO

from jetfleet_client import Client
from tests.support import testsets
from tests.support.fleet import Fleet, run, wait_for
from tests.support.frames import nv12, scene
from tests.support.quality import application, camera, first_version


def test_frames_are_captured_within_the_budget_also_offline_and_only_operators_see_them(fleet, tmp_path):
    with fleet.site(tmp_path) as site:
        (willing, other), name = site.crowd({"capture": True}, {}), site.name
        first_version(site, tmp_path, "--test-set", testsets.yolo(tmp_path / "set"))
        said = fleet.cli("model", "capture", name, "--min-score", 0.8, "--max-score", 0.85, "--per-day", 24).stdout
        assert f"Not on {other.id}, until agent.toml there has capture = true" in said
        assert "above --max-score" in fleet.cli("model", "capture", name, "--min-score", 0.7, status=1).stderr
        client = Client(willing.state)
        noise = np.random.default_rng(0).integers(0, 40, (960, 1920, 1), np.uint8)
        noisy = np.where(scene(6).any(axis=2, keepdims=True), scene(6), noise)
        with application(lambda: client.predict(name, nv12(noisy), "nv12")):
            (first,) = wait_for(lambda: fleet.json("captures", "list"))
        assert [(p["label"], p["box"]) for p in first["predictions"]][1] == ("blue", [1200, 480, 1440, 720])
        fleet.stop()

        def spent():
            return len(json.loads((willing.state / "captured.json").read_text()))

        with application(camera(willing, name), camera(other, name)):
            wait_for(lambda: spent() == 3 and sum(".captures" in stream for stream, _ in willing.outbox() or ()) >= 2)
            willing.kill()
            fleet.start()
            willing.start()
            wait_for(
                lambda: len(fleet.json("captures", "list")) == 3 and len(fleet.get("results", device=willing.id)) > 8
            )
        assert (spent(), {each["device"] for each in fleet.json("captures", "list")}) == (3, {willing.id})
        assert (willing.view()["records_dropped"], "jpeg" in json.dumps(fleet.get("results"))) == (0, False)

    viewer = {"Authorization": "Bearer " + fleet.post("operators", name="guest", role="viewer")["token"]}
    assert len(fleet.http.get("captures", headers=viewer).json()) == 3
    path = f"captures/{first['id']}/picture"
    assert fleet.http.get(path, headers=viewer).status_code == 403
    picture = Image.open(io.BytesIO(jpeg := fleet.http.get(path).content))
    readers = {each["who"]: each["status"] for each in fleet.get("audit") if each["action"].endswith(path)}
    assert (readers["guest"], sorted(readers.values()), picture.width < 1920) == (403, [200, 403], True)

    fleet.cli("captures", "export", tmp_path / "coco")
    blue = (exported := COCO(tmp_path / "coco/annotations.json")).imgToAnns[first["id"]][1]
    x, y, width, height = blue["bbox"]
    assert (exported.cats[blue["category_id"]]["name"], blue["labelled_by"]) == ("blue", f"{name}:1")
    assert picture.getpixel((x + width / 2, y + height / 2))[2] > 190
    assert "not an empty folder" in fleet.cli("captures", "export", tmp_path / "coco", status=1).stderr
    fleet.cli("captures", "export", tmp_path / "yolo", "--format", "yolo")
    assert "model's own predictions" in (tmp_path / "yolo/data.yaml").read_text()

    run("jetfleet_server", "server", "backup", tmp_path / "backup.tar", "--dir", fleet.home)
    run("jetfleet_server", "server", "restore", tmp_path / "backup.tar", "--dir", tmp_path / "restored")
    for form in ("coco", "yolo"):
        assert "mAP50 100.0%" in fleet.cli("model", "score", name, "--test-set", tmp_path / form).stdout
    assert fleet.cli("captures", "delete", first["id"]).stdout == "Deleted 1 capture.\n"
    fleet.stop()
    fleet.configure(captures_limit_mb=1e-4)
    fleet.start()
    wait_for(lambda: not fleet.json("captures", "list"), "the limit to be kept")

    with Fleet(tmp_path, tmp_path / "restored") as restored:
        assert restored.http.get(path).content == jpeg
        restored.cli("recovery", "adopt")
        assert "on 12 pictures" in restored.cli("model", "push", "--from", f"{name}:1", "--threshold", 0.3).stdout


def test_summaries_tell_scores_and_a_black_camera_and_a_frozen_one_raises_an_alert(site, tmp_path):
    device, fleet, name = site.device(results_flush_s=0.2), site.fleet, site.name
    first_version(site, tmp_path)
    fleet.cli("alerts", "set", "camera_frozen", "--after", "1s", *site.select)
    client = Client(device.state)

    def summary(key):
        return next((each for each in fleet.get("results", device=device.id) if each.get(key)), None)

    def alerts():
        return [
            alert["kind"]
            for alert in fleet.json("alerts")
            if alert["device"] == device.id and "camera" in alert["kind"]
        ]

    with application(lambda: client.predict(name, scene() // 16)):
        assert "frozen" not in wait_for(lambda: summary("black"))
    lit = np.where(scene().any(axis=2, keepdims=True), scene(), 60)
    with application(lambda: client.predict(name, lit)):
        assert wait_for(lambda: summary("frozen"))["mean_score"] == round((250 + 210) / 510, 3)
        assert wait_for(alerts) == ["camera_frozen"]
    with application(camera(device, name)):
        wait_for(lambda: not alerts())
