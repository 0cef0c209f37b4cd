"""Signing a browser in and out, and proving that a form came from our own page."""

import hmac
import re
from typing import Annotated, NamedTuple
from urllib.parse import urlsplit

from fastapi import APIRouter, Depends, Form, Request, Response
from fastapi.responses import RedirectResponse

from jetfleet_server.api.context import Server, action_of
from jetfleet_server.auth import service
from jetfleet_server.auth.actions import Action
from jetfleet_server.auth.storage import (
    SESSION_LASTS,
    digest_of_secret,
    operator_in_browser,
)
from jetfleet_server.core.errors import Denied, Forbidden
from jetfleet_server.dashboard.rendering import page
from jetfleet_server.store.tables.auth import OperatorToken

router = APIRouter()


class Visitor(NamedTuple):
    token: OperatorToken
    form_key: str  # another site cannot read it, so cannot put it in a form

    @property
    def may_change(self) -> bool:
        return self.token.role != "viewer"


def _cookie(server: Server) -> str:
    """Name the cookie after the port, since cookies ignore ports and one machine may run two servers."""
    return f"jetfleet-{urlsplit(server.config.url).port or 443}"


def signed_in(request: Request, server: Server) -> Visitor:
    secret = request.cookies.get(_cookie(server), "")
    with server.database.read() as session:
        visitor = Visitor(operator_in_browser(session, secret), digest_of_secret(f"form {secret}"))
    request.state.visitor = visitor
    return visitor


SignedIn = Annotated[Visitor, Depends(signed_in)]


def _require_own_page(request: Request) -> None:
    if request.headers.get("sec-fetch-site", "same-origin") not in ("same-origin", "none"):
        raise Forbidden("This form was sent by another site.", "Use the dashboard's own page.")


def own_form(request: Request, visitor: SignedIn, key: Annotated[str, Form()] = "") -> Visitor:
    _require_own_page(request)
    if not hmac.compare_digest(key.encode(errors="replace"), visitor.form_key.encode()):
        raise Forbidden(
            "This form is out of date, or was not made by the dashboard.", "Reload the page, and try again."
        )
    return visitor


async def _form_action(request: Request, server: Server, visitor: Annotated[Visitor, Depends(own_form)]) -> Action:
    fields = " ".join(f"{name}={value}" for name, value in (await request.form()).items() if name != "key")
    return action_of(request, server, visitor.token, fields)


FormAction = Annotated[Action, Depends(_form_action)]


@router.get("/sign-in")
def sign_in_page(request: Request, then: str = "/") -> Response:
    return page(request, "sign_in", then=then, problem=None)


@router.post("/sign-in")
def sign_in(
    request: Request, server: Server, token: Annotated[str, Form()] = "", then: Annotated[str, Form()] = "/"
) -> Response:
    _require_own_page(request)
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
        try:
            signed_in(request, server)
        except Denied:
            return page(request, "sign_in", 401, then="/", problem=error.cause)
        return RedirectResponse("/", 303)
    return _admitted(request, server, secret, "/")


@router.post("/sign-out", dependencies=[Depends(own_form)])
def sign_out(request: Request, server: Server) -> Response:
    service.sign_out(server.database, request.cookies[_cookie(server)])
    response = RedirectResponse("/sign-in", 303)
    response.delete_cookie(_cookie(server))
    return response


def _admitted(request: Request, server: Server, secret: str, then: str) -> Response:
    response = RedirectResponse(then if re.fullmatch(r"/(?![/\\])[!-~]*", then) else "/", 303)
    lasts_s, secure = int(SESSION_LASTS.total_seconds()), request.url.scheme == "https"
    response.set_cookie(_cookie(server), secret, max_age=lasts_s, secure=secure, httponly=True, samesite="lax")
    return response
