"""The dashboard in real Chromium."""

import re

import httpx
import pytest
from playwright.sync_api import expect

from benchmarks.swarm import ORIN, Simulated, Swarm
from jetfleet_protocol.status import Finding
from tests.support import boards, models
from tests.support.browser import browser_page
from tests.support.fleet import wait_for

MARKUP = '<img src=x onerror="window.ran=1">'
PAGES = ("/", "/alerts", "/rollouts", "/models", "/results")


@pytest.fixture
def page():
    with browser_page() as opened:
        yield opened


def test_an_operator_signs_in_watches_a_rollout_rolls_it_back_and_sees_an_alert_come_and_go(fleet, page, tmp_path):
    base, fetched = fleet.operator["url"], []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(f"{base}/models")
    for token in ("wrong", fleet.operator["token"]):
        page.get_by_label("Operator token").fill(token)
        page.keyboard.press("Enter")
        expect(page.get_by_text("does not know" if token == "wrong" else "No models yet")).to_be_visible()
    for path in PAGES:
        page.goto(base + path)
        expect(page.locator(".empty pre")).to_contain_text("jetfleet ")

    with fleet.site(tmp_path) as site:
        root = boards.orin(tmp_path / "root")
        first, _ = site.crowd({"host_root": root}, {})
        site.deploy(models.scaler(tmp_path))
        rollout = site.assign(
            site.push(models.scaler(tmp_path, 3)), waves=["1"], soak_s=0, approve=True, max_slowdown=1e6
        )
        page.goto(f"{base}/rollouts/{rollout}")
        expect(page.locator("h1")).to_contain_text("awaiting approval")
        for button, state in (("Pause", "paused"), ("Resume", "awaiting approval"), ("Approve", "succeeded")):
            page.get_by_role("button", name=button).press("Enter")
            expect(page.locator("h1")).to_contain_text(state)
        assert site.serving() == [2, 2]
        page.get_by_role("button", name="Roll back", exact=True).press("Enter")
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_contain_text("rolled back")
        assert site.serving() == [1, 1]

        page.goto(base)
        page.get_by_role("link", name=first.id).focus()
        for millidegrees, headline in ((97000, "1 of 2 needs attention"), (50000, "Nothing needs attention")):
            boards.write(root, {"sys/class/thermal/thermal_zone0/temp": millidegrees})
            expect(page.locator("h1")).to_have_text(headline)
        page.keyboard.press("Enter")  # the focus has outlived the updates
        expect(page.get_by_role("img", name=re.compile("Hottest zone: .* to 97"))).to_be_visible()
        expect(page.locator("#facts")).to_contain_text(f"{site.name}:2")
        page.get_by_role("link", name="Build log").click()
        expect(page.locator("pre").first).to_contain_text(f"Checking {site.name}:2")
    assert [url for url in fetched if not url.startswith(base)] == []
    page.get_by_role("button", name="Sign out").click()
    page.goto(base)
    expect(page.locator("h1")).to_have_text("Sign in")


def test_what_devices_and_people_write_stays_text_and_fits_a_phone(site, page, tmp_path):
    fleet, base, text = site.fleet, site.fleet.operator["url"], MARKUP + "x" * 80
    device = Simulated(site.name, site.token(labels={"note": text}), fleet.http, tmp_path, fleet.home / "ca.crt")
    finding = Finding(code="unwritable", severity="error", cause=f"`{text}`", remedy=text)
    device.change(platform=ORIN.model_copy(update={"module": text, "fingerprint": site.name}), findings=(finding,))
    device.record("event", {"message": text})
    for body in ({"model": text, "predictions": [{"label": text, "score": 1}]}, {"predictions": 7}, {"outputs": [1]}):
        device.record("result", body)
    device.record("telemetry", {"cpu_percent": text})
    with Swarm([device]):
        rollout = site.assign(site.push(models.scaler(tmp_path)))
        site.reach(rollout, "succeeded")
        wait_for(lambda: fleet.json("alerts", *site.select))
        page.set_viewport_size({"width": 360, "height": 700})
        page.goto(fleet.cli("dashboard").stdout.strip())
        page.goto(f"{base}/alerts")
        page.get_by_label("Devices").fill(site.select[1])
        page.get_by_label("Alert", exact=False).first.select_option("hot")
        page.get_by_label("Reason").fill(text)
        page.get_by_role("button", name="Silence").click()
        expect(page.locator("#silences")).to_contain_text(text)
        for path in (
            f"/?q={site.select[1]}",
            f"/devices/{site.name}",
            "/alerts",
            f"/models/{site.name}",
            f"/results?device={site.name}",
            f"/devices/{MARKUP}",
        ):
            page.goto(base + path)
            assert MARKUP in page.locator("main").inner_text(), path
            assert page.evaluate("[window.ran, document.querySelectorAll('main img').length]") == [None, 0]
            assert page.evaluate("document.documentElement.scrollWidth") <= 360, path


def test_forms_need_the_pages_own_key_and_a_role_and_links_work_once(site, tmp_path):
    fleet, base = site.fleet, site.fleet.operator["url"]
    site.enrolled_device()
    rollout = site.assign(site.push(models.scaler(tmp_path)))
    link, pause = fleet.cli("dashboard").stdout.strip(), f"/rollouts/{rollout}/pause"

    def key_of(browser):
        return {"key": re.search(r'name="key" value="(\w+)"', browser.get("/").text)[1]}

    with (
        httpx.Client(base_url=base, verify=fleet.tls) as admin,
        httpx.Client(base_url=base, verify=fleet.tls) as viewer,
    ):
        assert re.search("HttpOnly.*SameSite=lax; Secure", admin.get(link).headers["set-cookie"])
        assert viewer.get(link).status_code == 401
        token = fleet.post("operators", name=site.name, role="viewer")["token"]
        assert viewer.post("/sign-in", data={"token": token, "then": "//elsewhere.example"}).headers["location"] == "/"
        assert "Pause" not in viewer.get(f"/rollouts/{rollout}").text
        refused = [
            admin.post(pause),
            admin.post(pause, data=key_of(viewer)),
            admin.post(pause, data=key_of(admin), headers={"sec-fetch-site": "same-site"}),
            viewer.post(pause, data=key_of(viewer)),
        ]
        assert [response.status_code for response in refused] == [403] * 4
        assert admin.post(f"/api/v1{pause}").status_code == 401, "a cookie is no bearer token"
        assert "operator" not in fleet.get(f"rollouts/{rollout}")["reason"]
        assert admin.post(pause, data=key_of(admin)).status_code == 303
        assert fleet.get(f"rollouts/{rollout}")["reason"] == "An operator asked for it."
        fleet.cli("operator", "revoke", site.name)
        assert viewer.get("/").headers["location"] == "/sign-in"
