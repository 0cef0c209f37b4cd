"""Enrolment tokens, and the routes that need no operator."""

import time
from typing import Annotated

from fastapi import APIRouter, Path, Request
from fastapi.responses import PlainTextResponse

from jetfleet_protocol.enrolment import (
    CA_PATH,
    ENROL_PATH,
    EnrolmentRequest,
    EnrolmentResponse,
    EnrolmentToken,
    Identity,
)
from jetfleet_protocol.signing import public_key_text
from jetfleet_server.access_schemas import GrantView
from jetfleet_server.api.audit import address_of
from jetfleet_server.api.context import Server
from jetfleet_server.fleet import access
from jetfleet_server.fleet.recovery import require_not_held
from jetfleet_server.schemas import TokenRequest, TokenView
from jetfleet_server.store.tables import AuditEntry

public, tokens = APIRouter(), APIRouter()


@tokens.post("/enrolment-tokens")
def create_token(request: TokenRequest, server: Server) -> TokenView:
    """For `jetfleet-agent enroll`. Only this answer holds the token."""
    with server.database.write() as session:
        secret, grant = access.create_grant(session, request)
    token = EnrolmentToken(url=server.config.url, ca_fingerprint=server.authority.fingerprint, secret=secret)
    return TokenView(token=token.to_text(), id=grant.id, uses=grant.uses_left, expires_at=grant.expires_at)


@tokens.get("/enrolment-tokens")
def list_tokens(server: Server) -> list[GrantView]:
    """Those that can still be used."""
    with server.database.read() as session:
        return access.list_grants(session)


@tokens.delete("/enrolment-tokens/{token_id}", status_code=204)
def revoke_token(token_id: Annotated[str, Path(max_length=64)], server: Server) -> None:
    """Devices that have used it stay."""
    with server.database.write() as session:
        access.revoke_grant(session, token_id)


@public.get(CA_PATH, response_class=PlainTextResponse)
def certificate_authority(server: Server, fingerprint: str = "") -> str:
    """The newest, unless an older one that is still in use is asked for."""
    return server.authority.by_fingerprint.get(fingerprint, server.authority.certificate)


@public.post(ENROL_PATH)
def enrol(body: EnrolmentRequest, request: Request, server: Server) -> EnrolmentResponse:
    """A device trades an enrolment token's secret and a signing request for its certificate."""
    with server.guesses.counted(address_of(request), time.monotonic()), server.database.read() as session:
        require_not_held(session)
        access.find_grant(session, body.secret)
    with server.database.write() as session:
        device, replaced = access.enrol(session, server.authority, body)
        detail = (
            f"with token {access.find_grant(session, body.secret).id}" + ", in place of its earlier self" * replaced
        )
        session.add(
            AuditEntry(
                who=device.id, address=address_of(request), action=f"POST {ENROL_PATH}", detail=detail, status=200
            )
        )
    if replaced:
        server.bouncer.update()
        server.bouncer.evict(device.id)  # it may be connected even though it looks offline
    identity = Identity(
        device=device.id,
        trusted_keys=(public_key_text(server.authority.key_for(device.trusted_keys)),),
        endpoints=server.config.endpoints_for(device.id),
        urls=server.config.urls,
    )
    server.controller.wake()
    return EnrolmentResponse(identity=identity, certificate=device.certificate, authority=server.authority.certificate)
