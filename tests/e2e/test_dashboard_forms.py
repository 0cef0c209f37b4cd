"""Working from the dashboard alone, in real Chromium."""

import csv
import re
from urllib.request import urlopen

import cv2
import pytest
from PIL import Image
from playwright.sync_api import expect

from jetfleet_protocol.program import installed_version
from tests.support import models, testsets
from tests.support.browser import PHONE, browser_page, button, command_of, fill, look, press
from tests.support.detectors import EVERY_FAMILY
from tests.support.fleet import wait_for
from tests.support.frames import LABELS, scene, spotter
from tests.support.operations import Helper, wheel
from tests.support.quality import application, camera, first_version, next_version, roll_out_in_shadow


@pytest.fixture
def page(fleet):
    with browser_page(base_url=fleet.operator["url"], timezone_id="Asia/Tokyo") as page:
        page.goto(fleet.cli("dashboard").stdout.strip())
        yield page


def test_from_an_empty_fleet_to_boxes_results_and_captures(own_site, page, tmp_path):
    fleet, name = own_site.fleet, own_site.name
    look(page, "empty")
    page.get_by_role("link", name="Add your first device").click()
    fill(page, Labels=f"site=osaka, test={name}")
    assert command_of(page, "Make a token") == ["token", "create", "--label", "site=osaka", "--label", f"test={name}"]
    button(page, "Make a token").dblclick()
    token, device = page.locator("#made pre").inner_text().split()[-1], own_site.new_device(capture=True)
    assert len(fleet.get("enrolment-tokens")) == 1
    device.cli("enroll", token, "--id", device.id)
    device.start()
    expect(page.locator("#arrivals")).to_contain_text("online")
    look(page, "enrol")

    cv2.imwrite(str(picture := tmp_path / "scene.png"), scene())
    (labels := tmp_path / "labels.txt").write_text("\n".join(LABELS))
    page.get_by_role("link", name="push a model").click()
    fill(page, ONNX_file=picture, Name=name)
    button(page, "Push").click()
    expect(page.get_by_role("alert")).to_contain_text(re.compile(r"^scene\.png "))
    page.get_by_text("Task and preprocessing").click()
    fill(page, ONNX_file=spotter(tmp_path), Samples=picture, Labels=labels, Task="yolov8", Note="the first")
    fill(page, Test_set=testsets.yolo(tmp_path / "set", 3))
    button(page, "Push").click()
    expect(page.get_by_role("progressbar")).to_be_visible()
    expect(page.locator("#outcome")).to_contain_text("mAP50 100.0%")
    look(page, "push")

    page.get_by_role("link", name="Roll it out").click()
    fill(page, Devices="site=osak")
    button(page, "Preview").click()
    expect(page.get_by_role("alert")).to_contain_text("No device matches")
    fill(page, Devices="site=osaka", Note="it's the first")
    button(page, "Preview").click()
    expect(page.locator("#preview")).to_contain_text(device.id)
    look(page, "start")
    same = command_of(page, "Start")
    button(page, "Start").click()
    expect(page.locator("h1")).to_contain_text("succeeded")
    assert "Rollout 1 of" in (said := fleet.cli(*same).stdout)
    assert "was already started" in said

    page.goto(f"/devices/{device.id}")
    fill(page, Picture=picture)
    button(page, "Try it").click()
    expect(page.locator("#answer")).to_contain_text(f"{name}:1 on {device.id} answered")
    assert page.locator("#answer img").evaluate("async image => (await image.decode(), image.naturalWidth)") > 100
    look(page, "device")
    page.get_by_text("Captures", exact=True).last.click()
    fill(page, Scores_up_to="1")
    press(page, "Capture frames", "set on 1 device")

    next_version(own_site, "--overlap", 0.5, "--note", "less NMS")
    with application(camera(device, name)):
        roll_out_in_shadow(own_site, name)
        wait_for(lambda: fleet.get("captures"))
    page.goto(f"/rollouts/{fleet.get('rollouts')[-1]['id']}")
    for reading in ("100.0% agreement on", "mAP50-95 100.0% at worst"):
        expect(page.locator("#progress")).to_contain_text(reading)
    look(page, "rollout")
    next_version(own_site, "--color", "bgr")
    page.goto(f"/start/models?model={name}:3")
    button(page, "Preview").click()
    expect(page.get_by_role("alert").first).to_contain_text("--max-accuracy-drop")
    expect(button(page, "Start")).to_have_count(0)
    page.goto(f"/models/{name}/3")
    expect(page.locator("#accuracy tr", has_text="mAP50-95 of").first).to_contain_text("-100.0")
    look(page, "version")
    page.goto(f"/models/{name}")
    fill(page, Threshold=f"{LABELS[0]}=0,1")
    button(page, "Set the threshold").click()
    expect(page.get_by_role("alert").first).to_contain_text("decimal point")
    page.goto(f"/models/{name}")
    fill(page, Threshold=f"0.5, {LABELS[0]}=0.4", Devices="site=osaka")
    press(page, "Set the threshold", "change on 1 device")
    look(page, "model")

    page.get_by_role("main").get_by_role("link", name="Results").click()
    fill(page, Model=f"{name}:1", Label=LABELS[0], Least_score="0.3", Since="yesterday")
    expected = fleet.json(*command_of(page, "Filter"))
    button(page, "Filter").click()
    expect(page.locator("#results tbody tr")).to_have_count(1)
    expect(page.locator("#results time")).to_contain_text("GMT+9")
    look(page, "results")
    with page.expect_download() as download:
        page.get_by_role("link", name="Export CSV").click()
    rows = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
    assert {int(row["id"]) for row in rows} == {result["id"] for result in expected}

    page.goto("/captures")
    assert page.locator(".gallery img").first.evaluate("async image => (await image.decode(), image.naturalWidth)")
    look(page, "captures")
    newest = fleet.get("captures")[-1]["id"]
    button(page, "Delete").first.click()
    press(page, "Yes, delete it", "deleted")
    assert newest not in [capture["id"] for capture in fleet.get("captures")]


def test_changing_a_selection_of_devices(own_site, page, tmp_path):
    fleet, name = own_site.fleet, own_site.name
    with Helper(own_site.enrolled_device({"site": "osaka"}), greet="print('hello')") as helper:
        first, second = helper.device.start(), own_site.device(labels={"site": "berlin"})
        first_version(own_site, tmp_path)

        def open_form(title, path=f"/selection?select=test={name}"):
            page.goto(path)
            page.locator("summary", has_text=title).click()

        page.goto("/?by=site&show=online")
        expect(page.locator("tr", has_text="osaka")).not_to_contain_text("Change them")
        page.goto("/?by=site")
        look(page, "sites")
        page.locator("tr", has_text="osaka").get_by_role("link", name="Change them").click()
        page.get_by_role("link", name="Run greet").click()
        button(page, "Preview").click()
        button(page, "Start").dblclick()
        expect(page.locator("h1")).to_contain_text("succeeded")
        expect(page.locator("#targets")).to_contain_text("Exit status 0")
        assert (helper.runs, len(fleet.get("rollouts"))) == (1, 2)
        fleet.cli("agent", "push", wheel(tmp_path, installed_version()))
        page.goto("/start/upgrade?select=site=osaka")
        button(page, "Preview").click()
        button(page, "Start").click()
        expect(page.locator("h1")).to_contain_text(re.compile(r"of agent .* succeeded"))

    page.goto("/")
    for device in (first, second):
        page.get_by_label(f"Select {device.id}").check()
    look(page, "overview")
    button(page, "Change those ticked").click()
    page.locator("summary", has_text="Labels").click()
    fill(page, Labels_to_set_or_remove="rack=A 7, site-")
    look(page, "selection")
    press(page, "Set labels", "Labelled 2 devices")
    assert second.view()["labels"] == {"rack": "A 7", "test": name}

    for title, values, action in (
        ("Jobs", {"Name": "door", "Source_in_agent.toml": "a", "Every": "1h"}, "Add the job"),
        ("Single results", {"Share_to_send": "10%"}, "Send results"),
        ("Thresholds", {"Threshold": "0.7"}, "Set the threshold"),
    ):
        open_form(title)
        fill(page, **values)
        same = command_of(page, action)
        press(page, action, "on 2 devices")
        before = [(each["title"], each["value"]) for each in first.view()["settings"]]
        fleet.cli(*same)
        assert [(each["title"], each["value"]) for each in first.view()["settings"]] == before
    page.goto(f"/devices/{first.id}")
    look(page, "settings")
    for title, first_click, second_click in (
        ("Job door", "Turn off", "Yes, turn it off"),
        ("Threshold", "Clear", "Yes, clear it"),
    ):
        page.locator("#settings tr", has_text=title).get_by_role("button", name=first_click).click()
        button(page, second_click).click()
        expect(page.locator("#settings")).not_to_contain_text(title)
    assert [len(device.view()["settings"]) for device in (first, second)] == [1, 2]
    expect(page.locator("#history")).to_contain_text("job door: not set")

    for action, pins in (("Pin", ["*"]), ("Unpin", [])):
        open_form("Pins")
        press(page, action, "inned 2 devices")
        assert second.view()["pins"] == pins
    open_form("Rebuild engines", f"/devices/{second.id}")
    button(page, "Rebuild").click()
    expect(page.locator("h1")).to_contain_text(re.compile(r"rebuild 1 succeeded"))

    page.goto(f"/selection?select=test={name}")
    third = own_site.enrolled_device()
    button(page, "Revoke").click()
    button(page, "Yes, revoke 2 devices").click()
    expect(page.get_by_role("alert")).to_contain_text("nothing was revoked")
    page.reload()
    button(page, "Revoke").click()
    press(page, "Yes, revoke 3 devices", "Revoked 3 devices")
    page.goto(f"/devices/{third.id}")
    expect(page.locator("h1")).to_contain_text("revoked")
    expect(page.get_by_role("main").get_by_role("button")).to_have_count(0)
    page.goto(f"/devices/{third.id}/logs")
    expect(page.get_by_role("alert")).to_contain_text("is revoked, so the server cannot ask it")
    assert all(entry["summary"] for entry in fleet.get("audit", limit=1000))


def test_an_approval_is_for_the_wave_that_was_shown_and_a_confirmation_is_in_view(own_site, page, tmp_path):
    own_site.crowd({}, {}, {})
    fleet = own_site.fleet
    rollout = own_site.assign(own_site.push(models.scaler(tmp_path)), waves=["1", "2"], soak_s=0, approve=True)
    own_site.reach(rollout, "awaiting_approval")
    page.route(f"**/rollouts/{rollout}", lambda r: r.abort() if r.request.resource_type == "fetch" else r.continue_())
    page.goto(f"/rollouts/{rollout}")
    fleet.cli("rollout", "approve", rollout)
    own_site.reach(rollout, "awaiting_approval")
    press(page, "Approve wave 2", "Wave 2 was already open")
    assert fleet.get(f"rollouts/{rollout}")["wave"] == 2

    page.set_viewport_size(PHONE)
    button(page, "Roll back").click()
    expect(page.locator(":popover-open")).to_be_in_viewport(ratio=1)
    look(page, "confirm")
    fleet.cli("rollout", "rollback", rollout)
    press(page, "Yes, roll back", "already been done")


@pytest.mark.parametrize(("task", "marked"), [("yolo-seg", (120, 150)), ("yolo-pose", (100, 60))])
def test_a_tried_picture_shows_masks_and_keypoints(own_site, page, task, marked, tmp_path):
    device = own_site.device()
    own_site.deploy(models.answering(tmp_path, EVERY_FAMILY[task]), "--task", task)
    Image.new("RGB", (640, 320)).save(picture := tmp_path / "black.png")
    page.goto(f"/devices/{device.id}")
    fill(page, Picture=picture)
    button(page, "Try it").click()
    with urlopen(page.locator("#answer img").get_attribute("src")) as data, Image.open(data) as drawn:
        inside_the_box = drawn.getpixel((200, 150))
        assert (max(drawn.getpixel(marked)) > 60, max(inside_the_box) < 20) == (True, True)
    look(page, task)
