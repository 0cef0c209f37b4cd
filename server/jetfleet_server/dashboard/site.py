"""The dashboard's place in the application."""

from pathlib import Path
from urllib.parse import urlencode

from fastapi import Depends, FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles

from jetfleet_server.dashboard import (
    alert_pages,
    device_forms,
    device_pages,
    model_pages,
    push_pages,
    result_pages,
    rollout_pages,
    sign_in,
)
from jetfleet_server.dashboard.rendering import done, page

PAGES = (device_pages, device_forms, model_pages, push_pages, rollout_pages, result_pages, alert_pages)


def add_to(app: FastAPI) -> None:
    app.include_router(sign_in.router, include_in_schema=False)
    for pages in PAGES:
        app.include_router(pages.router, include_in_schema=False, dependencies=[Depends(sign_in.signed_in)])
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))


def refusal(request: Request, status: int, cause: str, remedy: str) -> Response:
    if status == 401:
        here = f"{request.url.path}?{request.url.query}".rstrip("?") if request.method == "GET" else "/"
        return done(request, "/sign-in" + f"?{urlencode({'then': here})}" * (here != "/"))
    if "openapi" in remedy:
        cause, remedy = "There is no such page.", ""
    return page(request, "refusal", status, cause=cause, remedy=remedy)
