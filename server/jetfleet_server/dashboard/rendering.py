"""Templates and their filters. Everything is escaped, and the policy below would stop a script that was not."""

import re
from datetime import datetime, timezone
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from fastapi import Request, Response
from fastapi.responses import HTMLResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape
from rich.filesize import decimal

from jetfleet_protocol.program import installed_version
from jetfleet_protocol.quality import figures_text, gated
from jetfleet_protocol.wording import counted, lasting, rounded, since, some
from jetfleet_server.devices import descriptions as devices
from jetfleet_server.models import descriptions as models
from jetfleet_server.results import descriptions as results
from jetfleet_server.rollouts import descriptions as rollouts
from jetfleet_server.schemas.rollouts import wave_title

HEADERS = {
    "content-security-policy": (
        "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; form-action 'self'; base-uri 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}
FROM_SCRIPT = "jetfleet-script"  # the header on the requests of our own script
NOTICE = "jetfleet-notice"  # the cookie that carries a sentence to the next page
TONES = {
    "good": ("online", "serving", "succeeded", "verified", "yes", "active", "cleared"),
    "busy": ("running", "pending", "soaking", "rolling_back", "downloading", "building", "checking", "activating"),
    "warning": ("warning", "paused", "awaiting_approval", "staged", "rebuilding", "blocked", "retrying", "maybe"),
    "error": ("error", "failed", "failing", "rolled_back", "crashing", "no", "revoked"),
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
    "figures": lambda figures: figures_text(gated(figures)),
    "lasting": lasting,
    "rounded": rounded,
    "size": decimal,
    "some": some,
    "tone": lambda state: next((tone for tone, states in TONES.items() if state in states), "plain"),
    "words": lambda state: str(state).replace("_", " "),
}
templates.globals |= {
    "describe": {"device": devices, "model": models, "result": results, "rollout": rollouts},
    "release": installed_version(),
    "wave_title": wave_title,
}


def page(request: Request, name: str, status: int = 200, /, **values: Any) -> HTMLResponse:
    notice = "" if FROM_SCRIPT in request.headers else unquote(request.cookies.get(NOTICE, ""))
    here = f"{request.url.path}?{request.url.query}".rstrip("?")
    common = {"request": request, "visitor": getattr(request.state, "visitor", None), "notice": notice, "here": here}
    response = HTMLResponse(templates.get_template(f"{name}.html").render(common | values), status, HEADERS)
    if notice:
        response.delete_cookie(NOTICE)
    return response


def done(request: Request, then: str, notice: str = "") -> Response:
    """Send the browser on to one of our own pages. The script goes there itself, so it is not redirected."""
    location = then if re.fullmatch(r"/(?![/\\])[!-~]*", then) else "/"
    response = Response(status_code=204 if FROM_SCRIPT in request.headers else 303, headers={"location": location})
    if notice:
        response.set_cookie(NOTICE, quote(notice[:400], errors="replace"), 30, httponly=True, samesite="lax")
    return response
