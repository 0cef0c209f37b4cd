"""What the demo cannot show: several platforms, a reverse proxy, and webhooks."""

import csv
import re
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from playwright.sync_api import expect

from benchmarks.crowded_dashboard import PLATFORMS
from benchmarks.swarm import Simulated, Swarm
from jetfleet_protocol.status import Finding
from jetfleet_server.dashboard import site as dashboard
from tests.support import models
from tests.support.browser import browser_page, button, fill, look, press
from tests.support.fleet import Fleet, wait_for
from tests.support.ports import reserved_ports
from tests.support.receiver import receiver
from tests.support.services import reverse_proxy

LONG = "a-very-long-name-" * 3 + "x" * 12
FAULT = Finding(code="unwritable", severity="error", cause="The card is read-only.", remedy="Replace it.")


def simulated(fleet, folder, name, **labels):
    token = fleet.post("enrolment-tokens", labels=labels)["token"]
    return Simulated(name, token, fleet.http, folder, fleet.home / "ca.crt")


def signed_in(fleet, role="admin"):
    """Return a client with a browser's cookie, and the key of its forms."""
    client, token = httpx.Client(base_url=fleet.operator["url"], verify=fleet.tls), fleet.operator["token"]
    client.post(
        "/sign-in", data={"token": token if role == "admin" else fleet.post("operators", name=role, role=role)["token"]}
    )
    return client, {"key": re.search(r'name="key" value="(\w+)"', client.get("/").text)[1]}


def test_a_fleet_of_several_platforms_with_unequal_traffic(tmp_path):
    fleet = Fleet(tmp_path)
    fleet.configure(notice_wait_s=0)
    with fleet, browser_page(base_url=fleet.operator["url"]) as page, receiver() as (url, notices):
        fleet.cli("webhook", "add", "ops", url)
        busy, quiet = devices = [simulated(fleet, tmp_path, name, site=LONG * 2) for name in ("busy", LONG)]
        for device, platform, (requests, errors) in zip(devices, PLATFORMS, ((39, 0), (3, 2)), strict=True):
            load = {"engine": "e", "requests": requests, "errors": errors, "per_second": 1, "p50_ms": 7}
            device.sample = lambda _, load=load: {"models": {LONG: load}}
            device.change(platform=platform)
        fleet.cli("alerts", "set", "error_rate", "--off")
        fleet.cli("alerts", "set", "offline", "--after", "6s")
        with Swarm(devices) as swarm:
            fleet.cli("model", "push", models.scaler(tmp_path), "--name", LONG, "--note", LONG * 3)
            fleet.cli("rollout", "start", LONG, "--wait", "--note", LONG * 3)
            page.goto(fleet.cli("dashboard").stdout.strip())
            page.goto(f"/models/{LONG}")
            wait_for(lambda: page.reload() and "4.8% errors: 6 in the latest 126" in page.locator("#use").inner_text())
            expect(page.locator("#use tr", has_text="Xavier")).to_contain_text("66.7%")
            for path in (
                "/",
                "/models",
                f"/models/{LONG}",
                f"/models/{LONG}/1",
                "/rollouts",
                "/rollouts/1",
                f"/devices/{LONG}",
            ):
                page.goto(path)
                look(page, "long" + re.sub(r"\W+", "-", path.replace(LONG, "name")))

            swarm.call(1, lambda device: device.change(findings=(FAULT,)))
            wait_for(lambda: notices)
            for words in (
                "jetpack 5.1",
                "TensorRT 8.5.2, agent simulated",
                "Device fault",
                "card is read-only",
                f"xavier {LONG}:1",
            ):
                page.goto("/")
                fill(page, Search=words)
                page.keyboard.press("Enter")
                expect(page.locator("#rows tbody th")).to_have_text([LONG])

            page.goto("/alerts")
            button(page, "Silence").click()
            assert page.get_by_label("Alert", exact=True).evaluate("choice => choice.validity.valueMissing")
            fill(page, Alert="*")
            button(page, "Silence").click()
            expect(page.get_by_role("alert")).to_contain_text("every alert on every device")
            fill(page, Alert="device_fault")
            press(page, "Silence", "has begun")
            expect(page.locator("#firing")).to_contain_text("1 silenced")
            look(page, "alerts")

            fleet.cli("alerts", "set", "offline", "--off", "--select", f"id={quiet.name}")
            left = time.time()
            for number in range(2):
                swarm.call(number, lambda device: setattr(device, "unplugged", True))
            page.goto("/")
            expect(page.locator("#rows tr", has_text="Device fault").locator(".pill").first).to_have_text("offline")
            wait_for(lambda: notices[-1][2]["data"]["kind"] == "offline")
            swarm.call(0, Simulated.plug_in)
            wait_for(lambda: fleet.get(f"devices/{busy.name}")["online"])
            away_s = time.time() - left
            wait_for(lambda: notices[-1][2]["type"] == "alerts.cleared")
        page.goto("/alerts")
        shown_s = float(re.search(r"Offline for (\d+) s", page.locator("#cleared").inner_text())[1])
        assert shown_s >= 6, "the delay before the alert fired counts too"
        assert shown_s < away_s + 6, "and the one before it cleared does not"


def test_behind_a_reverse_proxy_with_a_second_sign_in_link(tmp_path):
    fleet, (inner, outer) = Fleet(tmp_path), reserved_ports(2)
    fleet.configure(http_port=inner, dashboard_url=f"https://127.0.0.1:{outer}")
    with fleet, reverse_proxy(tmp_path, outer, inner), browser_page(base_url=f"https://127.0.0.1:{outer}") as page:
        page.goto(first := fleet.cli("dashboard").stdout.strip())
        assert [cookie["secure"] for cookie in page.context.cookies()] == [True]
        other = {"Authorization": f"Bearer {fleet.post('operators', name='second')['token']}"}
        page.goto(fleet.http.post("sign-in-links", headers=other).json()["url"])
        expect(page.locator("header")).to_contain_text("second")
        page.goto(first)
        expect(page.locator(".notice")).to_contain_text(
            "has been used, or is over an hour old. You are still signed in as second"
        )
        page.goto("/push")
        fill(page, ONNX_file=models.scaler(tmp_path), Name="m")
        button(page, "Push").click()
        page.get_by_role("link", name="m:1").click()
        expect(page).to_have_url(f"https://127.0.0.1:{outer}/models/m/1")
        assert fleet.get("audit", model="m")[-1]["who"] == "second"


def test_every_form_needs_the_key_and_the_role_and_is_audited(fleet, tmp_path):
    routes = [route for pages in dashboard.PAGES for route in pages.router.routes if "POST" in route.methods]
    values = {"rollout_id": 1, "command": "pause", "silence_id": 1, "number": 1}
    paths = [route.path.format(**values, kind="models" if "start" in route.path else "job") for route in routes]
    (admin, _), (viewer, key) = signed_in(fleet), signed_in(fleet, "viewer")
    with fleet.site(tmp_path) as site:
        site.enrolled_device()
        for path in paths:
            files = {"picture": ("a.png", b"")} if path in ("/push", "/try") else None
            assert "out of date" in admin.post(path, data=key, files=files).text, path
            assert "another site" in viewer.post(path, data=key, headers={"sec-fetch-site": "cross-site"}).text, path
            assert (
                "needs the role operator" in viewer.post(path, data=key | {"select": site.select[1]}, files=files).text
            ), path
    assert [entry["action"] for entry in fleet.get("audit", who="viewer")] == [f"POST {path}" for path in paths]
    assert viewer.get("/captures/1.jpg").status_code == 403
    admin.close(), viewer.close()


@pytest.mark.parametrize("name", ["../x.onnx", "/x.onnx", "a/../../x.onnx"])
def test_an_uploads_name_cannot_leave_its_folder(shared_fleet, name):
    admin, key = signed_in(shared_fleet)
    assert "cannot be the name of a file" in admin.post("/push", data=key, files={"model": (name, b"x")}).text
    admin.close()


def test_without_scripts_a_double_click_counts_once_and_results_page_and_export(fleet, tmp_path):
    (admin, key), device = signed_in(fleet), simulated(fleet, tmp_path, "gate")
    with ThreadPoolExecutor() as pool:
        answers = pool.map(lambda _: admin.post("/silences", data=key | {"kind": "hot", "for": "2h"}), range(2))
        assert ([answer.status_code for answer in answers], len(fleet.get("silences"))) == ([303, 303], 1)
    for number in range(1030):
        device.record("result", {"type": "inference", "predictions": [{"label": f"=n{number}", "score": 1}]})
    with Swarm([device]):
        wait_for(lambda: fleet.get("results", label="=n1029"))
    newest = admin.get("/results").text
    older = admin.get(re.search(r'href="([^"]+)">Older', newest)[1]).text
    assert list(map(int, re.findall(r"=n(\d+)", newest + older))) == list(range(1029, 929, -1))
    rows = csv.DictReader(admin.get("/results.csv").content.decode("utf-8-sig").splitlines())
    assert [row["label"] for row in rows] == [f"'=n{number}" for number in range(1030)]
    assert "could be 2026-01-02 or 2026-02-01" in admin.get("/results.csv?since=01/02/2026").text
    admin.close()
