"""Routes that devices call. They need no operator: a device shows an enrolment token, or signs with its key."""

import hashlib
import time
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse

from jetfleet_protocol.enrolment import (
    CA_PATH,
    CLONES_PATH,
    ENROL_PATH,
    SIGNATURE_HEADER,
    TIMINGS_PATH,
    EnrolmentRequest,
    EnrolmentResponse,
    signed_request,
)
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.names import Name, Sha256
from jetfleet_server.api.context import Server, address_of
from jetfleet_server.devices import enrolment
from jetfleet_server.store.tables.devices import Device
from jetfleet_server.store.tables.transfer import TimingCache
from jetfleet_server.transfer import timing_caches

router = APIRouter()


def _signer(
    request: Request, server: Server, device: Name, signature: Annotated[str, Header(alias=SIGNATURE_HEADER)]
) -> Device:
    with server.attempt_limiter.counted(address_of(request), time.monotonic()), server.database.read() as session:
        signed = signed_request(request.method, request.url.path, request.url.query)
        return enrolment.signer_of(session, device, signed, signature)


Signer = Annotated[Device, Depends(_signer)]


@router.get(CA_PATH, response_class=PlainTextResponse)
def certificate_authority(server: Server, fingerprint: str = "") -> str:
    """Return the newest CA, unless an older one that is still in use is asked for."""
    return server.authority.by_fingerprint.get(fingerprint, server.authority.certificate)


@router.post(ENROL_PATH)
def enrol(body: EnrolmentRequest, request: Request, server: Server) -> EnrolmentResponse:
    """Trade an enrolment token's secret and a signing request for a device's certificate."""
    with server.attempt_limiter.counted(address_of(request), time.monotonic()):
        enrolment.require_known_token(server.database, body.secret)
    return enrolment.enrol_device(server, server.disconnects, body, address_of(request))


@router.post(CLONES_PATH, status_code=204)
def report_clone(signer: Signer, serial: Name, server: Server) -> None:
    """Report that a device's state folder was copied from another board."""
    enrolment.note_clone(server.database, signer.id, serial)


@router.get(TIMINGS_PATH, response_class=Response)
def timing_cache(signer: Signer, model: Name, fingerprint: Name, server: Server, known: str = "") -> Response:
    """Fetch a platform's timing cache. The ETag is its digest, or empty if there is none.

    The content is left out if `known` is that digest, or *.
    """
    with server.database.read() as session:
        timing_caches.require_assigned(session, signer, model)
        digest = timing_caches.shared_digest(session, fingerprint, model)
        wanted = digest and known not in (digest, "*")
        content = session.get_one(TimingCache, (fingerprint, model)).content if wanted else b""
    server.gateway.traffic.count(signer.id, down=len(content))
    return Response(content, headers={"ETag": f'"{digest}"'}, media_type="application/zstd")


@router.post(TIMINGS_PATH, status_code=204)
async def share_timing_cache(
    signer: Signer, model: Name, fingerprint: Name, sha256: Sha256, request: Request, server: Server, replaces: str = ""
) -> None:
    """Offer a device's timing cache to the others of its platform."""
    content = await request.body()
    server.gateway.traffic.count(signer.id, up=len(content))
    if hashlib.sha256(content).hexdigest() != sha256:
        raise JetfleetError("The timing cache does not match its digest.", "Send it again.")
    cache = TimingCache(fingerprint=fingerprint, model=model, device_id=signer.id, sha256=sha256, content=content)
    await run_in_threadpool(timing_caches.share, server.database, signer, cache, replaces)
