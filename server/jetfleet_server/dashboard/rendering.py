"""Templates and their filters. Everything is escaped, and the policy below would stop a script that was not."""

import re
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape
from rich.filesize import decimal

from jetfleet_protocol.program import installed_version
from jetfleet_server.core.wording import counted, lasting, since, some
from jetfleet_server.devices import descriptions as devices
from jetfleet_server.models import descriptions as models
from jetfleet_server.results import descriptions as results
from jetfleet_server.rollouts import descriptions as rollouts

HEADERS = {
    "content-security-policy": "default-src 'self'; frame-ancestors 'none'; form-action 'self'; base-uri 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}
TONES = {
    "good": ("online", "serving", "succeeded", "verified", "yes", "active", "cleared"),
    "busy": ("running", "pending", "soaking", "rolling_back", "downloading", "building", "checking", "activating"),
    "warning": ("warning", "paused", "awaiting_approval", "staged", "rebuilding", "blocked", "retrying", "maybe"),
    "error": ("error", "failed", "rolled_back", "crashing", "no", "revoked"),
}


def _moment(moment: datetime | None, form: str) -> Markup:
    """Render a time. The page's script rewrites it in the reader's time zone."""
    if moment is None:
        return Markup("never")
    exact = f"{moment:%Y-%m-%d %H:%M:%S} UTC"
    text = since(moment, datetime.now(timezone.utc)) if form == "ago" else exact
    return Markup('<time class="{}" datetime="{}" title="{}">{}</time>').format(form, moment.isoformat(), exact, text)


def _with_code(text: str) -> Markup:
    """Escape text, and set the commands that a remedy has in backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


templates = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.filters |= {
    "ago": lambda moment: _moment(moment, "ago"),
    "clock": lambda moment: _moment(moment, "clock"),
    "code": _with_code,
    "counted": counted,
    "lasting": lasting,
    "size": decimal,
    "some": some,
    "tone": lambda state: next((tone for tone, states in TONES.items() if state in states), "plain"),
    "words": lambda state: str(state).replace("_", " "),
}
templates.globals |= {
    "describe": {"device": devices, "model": models, "result": results, "rollout": rollouts},
    "release": installed_version(),
}


def page(request: Request, name: str, status: int = 200, /, **values: Any) -> HTMLResponse:
    common = {"request": request, "visitor": getattr(request.state, "visitor", None)}
    return HTMLResponse(templates.get_template(f"{name}.html").render(common | values), status, HEADERS)
