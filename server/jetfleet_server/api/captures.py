"""Routes about captured frames."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from jetfleet_protocol.captures import CAPTURE
from jetfleet_protocol.names import Name
from jetfleet_server.api.context import ApiAction, RowId, Server
from jetfleet_server.results import captures, jobs, service
from jetfleet_server.results.rules.settings import Key
from jetfleet_server.schemas.captures import (
    CaptureDeletion,
    CaptureFilter,
    CaptureView,
    CapturingRequest,
    CapturingView,
)

router = APIRouter()


@router.get("/capturing")
def list_capturing(server: Server) -> list[CapturingView]:
    """List the models whose frames are captured."""
    with server.database.read() as session:
        return jobs.list_capturing(session)


@router.post("/capturing")
def put_capturing(request: CapturingRequest, action: ApiAction) -> CapturingView:
    """Have the selected devices capture frames, if their agent.toml allows it. The newest setting wins."""
    return service.put_capturing(action, request.capturing, request)


@router.delete("/capturing/{model}", status_code=204)
def remove_capturing(model: Name, action: ApiAction, select: Annotated[list[str] | None, Query()] = None) -> None:
    """Stop capturing on all devices, or on those that `select` matches. What was captured stays."""
    service.turn_off(action, Key(CAPTURE, model), select or ())


@router.get("/captures")
def list_captures(server: Server, wanted: Annotated[CaptureFilter, Query()]) -> list[CaptureView]:
    """List captures without their pictures, oldest first. For the next page, give the last id as `after`."""
    with server.database.read() as session:
        return captures.list_captures(session, wanted)


@router.get("/captures/{number}/picture", response_class=Response)
def capture_picture(number: RowId, action: ApiAction) -> Response:
    """Fetch a capture's JPEG. This needs the operator role, and is written to the audit log."""
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return Response(service.read_capture(action, number), headers=headers, media_type="image/jpeg")


@router.post("/capture-deletions")
def delete_captures(wanted: CaptureDeletion, action: ApiAction) -> int:
    """Delete the captures that match, and say how many there were."""
    return service.delete_captures(action, wanted)
