"""Real Chromium, and what every page must satisfy in it."""

import os
import re
import shlex
import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from tests.support.needs import skip_for_want_of

PHONE, DESK = {"width": 360, "height": 700}, {"width": 1280, "height": 800}
expect.set_options(timeout=60_000)


@contextmanager
def browser_page(**options):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        skip_for_want_of("Chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page, errors = browser.new_page(ignore_https_errors=True, viewport=DESK, **options), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        yield page
        assert errors == []


def look(page, name):
    """Check that the page fits a desk, and a phone in the dark theme. JETFLEET_TEST_SHOTS is a folder for pictures."""
    for size, theme in ((PHONE, "dark"), (DESK, "light")):
        page.set_viewport_size(size)
        page.emulate_media(color_scheme=theme)
        if folder := os.environ.get("JETFLEET_TEST_SHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{theme}.png"), full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"], name


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def fill(page, **values):
    """Keywords are the labels of visible fields, with underscores for spaces."""
    for label, value in values.items():
        control = page.get_by_label(label.replace("_", " "), exact=True).locator("visible=true")
        kind = control.evaluate("control => control.type")
        {"file": control.set_input_files, "select-one": control.select_option}.get(kind, control.fill)(value)


def command_of(page, name):
    """The words of the command that is shown beside a button, after `jetfleet`."""
    return shlex.split(page.locator("form", has=button(page, name)).locator(".cli").inner_text())[1:]


def press(page, name, notice):
    button(page, name).click()
    expect(page.locator(".notice")).to_contain_text(re.compile(notice))
