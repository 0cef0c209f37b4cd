"""Routes for requests that an enrolled device signs with its key."""

import hashlib
import time
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Request, Response
from fastapi.concurrency import run_in_threadpool

from jetfleet_protocol.enrolment import CLONES_PATH, SIGNATURE_HEADER, TIMINGS_PATH, signed_request
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.names import Name, Sha256
from jetfleet_server.api.audit import address_of
from jetfleet_server.api.context import Server
from jetfleet_server.fleet import access, timings
from jetfleet_server.store.tables import Device
from jetfleet_server.store.transfer_tables import TimingCache

router = APIRouter()


def _signer(
    request: Request, server: Server, device: Name, signature: Annotated[str, Header(alias=SIGNATURE_HEADER)]
) -> Device:
    with server.guesses.counted(address_of(request), time.monotonic()), server.database.read() as session:
        signed = signed_request(request.method, request.url.path, request.url.query)
        return access.signer_of(session, device, signed, signature)


Signer = Annotated[Device, Depends(_signer)]


@router.post(CLONES_PATH, status_code=204)
def report_clone(signer: Signer, serial: Name, server: Server) -> None:
    """A device says that its state folder was copied from another board."""
    with server.database.write() as session:
        access.note_clone(session, signer.id, serial)


@router.get(TIMINGS_PATH, response_class=Response)
def timing_cache(signer: Signer, model: Name, fingerprint: Name, server: Server, known: str = "") -> Response:
    """The ETag is its digest, or empty if there is none. It is left out if `known` is that digest, or *."""
    with server.database.read() as session:
        timings.require_assigned(session, signer, model)
        digest = timings.shared_digest(session, fingerprint, model)
        wanted = digest and known not in (digest, "*")
        content = session.get_one(TimingCache, (fingerprint, model)).content if wanted else b""
    server.gateway.traffic.count(signer.id, down=len(content))
    return Response(content, headers={"ETag": f'"{digest}"'}, media_type="application/zstd")


@router.post(TIMINGS_PATH, status_code=204)
async def share_timing_cache(
    signer: Signer, model: Name, fingerprint: Name, sha256: Sha256, request: Request, server: Server, replaces: str = ""
) -> None:
    """A device offers its timing cache to the others of its platform."""
    content = await request.body()
    server.gateway.traffic.count(signer.id, up=len(content))
    if hashlib.sha256(content).hexdigest() != sha256:
        raise JetfleetError("The timing cache does not match its digest.", "Send it again.")
    cache = TimingCache(fingerprint=fingerprint, model=model, device_id=signer.id, sha256=sha256, content=content)

    def store() -> None:
        with server.database.write() as session:
            timings.share(session, signer, cache, replaces)

    await run_in_threadpool(store)
