"""Signing a browser in and out, and proving that a form came from our own page."""

import hmac
from contextlib import suppress
from typing import Annotated, NamedTuple
from urllib.parse import urlsplit

from fastapi import APIRouter, Depends, Form, Request, Response

from jetfleet_server.api.context import Server
from jetfleet_server.auth import service
from jetfleet_server.auth.storage import (
    SESSION_LASTS,
    digest_of_secret,
    operator_in_browser,
)
from jetfleet_server.core.errors import Denied, Forbidden
from jetfleet_server.dashboard.rendering import done, page
from jetfleet_server.store.tables.auth import OperatorToken

router = APIRouter()


class Visitor(NamedTuple):
    token: OperatorToken
    form_key: str  # another site cannot read it, so cannot put it in a form

    @property
    def may_change(self) -> bool:
        return self.token.role != "viewer"


def _cookie(request: Request, server: Server) -> str:
    """Cookies ignore ports, and one machine may run two servers. Plain HTTP cannot replace a cookie of HTTPS."""
    return f"jetfleet-{urlsplit(server.config.url).port or 443}" + "-plain" * (request.url.scheme != "https")


def signed_in(request: Request, server: Server) -> Visitor:
    secret = request.cookies.get(_cookie(request, server), "")
    with server.database.read() as session:
        visitor = Visitor(operator_in_browser(session, secret), digest_of_secret(f"form {secret}"))
    request.state.visitor = visitor
    return visitor


SignedIn = Annotated[Visitor, Depends(signed_in)]


def require_own_page(request: Request) -> None:
    if request.headers.get("sec-fetch-site", "same-origin") not in ("same-origin", "none"):
        raise Forbidden("This form was sent by another site.", "Use the dashboard's own page.")


def require_key(visitor: Visitor, key: str) -> None:
    if not hmac.compare_digest(key.encode(errors="replace"), visitor.form_key.encode()):
        raise Forbidden(
            "This form is out of date, or was not made by the dashboard.", "Reload the page, and try again."
        )


@router.get("/sign-in")
def sign_in_page(request: Request, then: str = "/") -> Response:
    return page(request, "sign_in", then=then, problem=None)


@router.post("/sign-in")
def sign_in(
    request: Request, server: Server, token: Annotated[str, Form()] = "", then: Annotated[str, Form()] = "/"
) -> Response:
    require_own_page(request)
    try:
        secret = service.sign_in_with_token(server.database, token.strip().strip("\"'"))
    except Denied as error:
        return page(request, "sign_in", 401, then=then, problem=error.cause)
    return _admitted(request, server, secret, then)


@router.get("/sign-in/{link}")
def follow_link(request: Request, server: Server, link: str) -> Response:
    try:
        secret = service.sign_in_with_link(server.database, link)
    except Denied as error:
        with suppress(Denied):
            name = signed_in(request, server).token.name
            return done(request, "/", f"{error.cause} You are still signed in as {name}.")
        return page(request, "sign_in", 401, then="/", problem=error.cause)
    return _admitted(request, server, secret, "/")


@router.post("/sign-out")
def sign_out(request: Request, server: Server, visitor: SignedIn, key: Annotated[str, Form()] = "") -> Response:
    require_own_page(request)
    require_key(visitor, key)
    service.sign_out(server.database, request.cookies[_cookie(request, server)])
    response = done(request, "/sign-in")
    response.delete_cookie(_cookie(request, server))
    return response


def _admitted(request: Request, server: Server, secret: str, then: str) -> Response:
    if earlier := request.cookies.get(_cookie(request, server)):
        service.sign_out(server.database, earlier)
    response = done(request, then)
    lasts_s, secure = int(SESSION_LASTS.total_seconds()), request.url.scheme == "https"
    response.set_cookie(_cookie(request, server), secret, max_age=lasts_s, secure=secure, httponly=True, samesite="lax")
    return response
