"""Making enrolment tokens, and the two routes that need no operator."""

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse

from jetfleet_protocol.enrolment import (
    CA_PATH,
    ENROL_PATH,
    Endpoint,
    EnrolmentRequest,
    EnrolmentResponse,
    EnrolmentToken,
    Identity,
)
from jetfleet_protocol.signing import public_key_text
from jetfleet_server.api.context import Server
from jetfleet_server.fleet import access
from jetfleet_server.schemas import TokenRequest, TokenView
from jetfleet_server.services import revocation_list

public, tokens = APIRouter(), APIRouter()


@tokens.post("/enrolment-tokens")
def create_token(request: TokenRequest, server: Server) -> TokenView:
    with server.database.write() as session:
        secret, grant = access.create_grant(session, request)
    token = EnrolmentToken(url=server.config.url, ca_fingerprint=server.authority.fingerprint, secret=secret)
    return TokenView(token=token.to_text(), uses=grant.uses_left, expires_at=grant.expires_at)


@public.get(CA_PATH, response_class=PlainTextResponse)
def certificate_authority(server: Server) -> str:
    return server.authority.certificate


@public.post(ENROL_PATH)
def enrol(request: EnrolmentRequest, server: Server) -> EnrolmentResponse:
    with server.database.write() as session:
        device, replaced = access.enrol(session, server.authority, request)
        if replaced:
            server.broker.revoke(revocation_list(session, server.authority), connected=replaced == "online")
    identity = Identity(
        device=device.id,
        trusted_keys=(public_key_text(server.authority.signing_key),),
        endpoints=tuple(Endpoint(host=host, port=server.config.mqtt_port) for host in server.config.hosts),
    )
    server.controller.wake()
    return EnrolmentResponse(identity=identity, certificate=device.certificate)
