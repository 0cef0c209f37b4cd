"""Routes about model versions and their files."""

from typing import Annotated

from fastapi import APIRouter, Header, Request

from jetfleet_protocol.names import Sha256
from jetfleet_server.api.context import BINARY_BODY, ApiAction, Server
from jetfleet_server.devices.storage import all_reports
from jetfleet_server.models import service, views
from jetfleet_server.models.storage import find_version
from jetfleet_server.schemas.models import CheckView, PushRequest, PushView, VersionView

router = APIRouter()


@router.post("/files/missing")
def missing_files(digests: list[Sha256], action: ApiAction) -> list[str]:
    """Say which of these SHA-256 digests must be uploaded before a push can name them."""
    return service.missing_files(action, digests)


@router.put("/files/{sha256}", status_code=204, openapi_extra=BINARY_BODY)
async def upload_file(
    sha256: Sha256, content_length: Annotated[int, Header(include_in_schema=False)], request: Request, action: ApiAction
) -> None:
    """Upload a file. The body is its content, and must match the digest."""
    await service.upload_file(action, sha256, content_length, request.stream())


@router.post("/models")
def push_model(request: PushRequest, action: ApiAction) -> PushView:
    """Make a version from uploaded files, and say whether each platform will parse it."""
    return service.push_model(action, request)


@router.get("/models")
def list_models(server: Server, name: str | None = None) -> list[VersionView]:
    """List every version, or those of the model called `name`."""
    with server.database.read() as session:
        return views.version_views(session, name)


@router.get("/models/{reference}")
def show_model(reference: str, server: Server) -> VersionView:
    """Show a version. `reference` is NAME:VERSION, or NAME for its latest version."""
    with server.database.read() as session:
        return views.version_view(find_version(session, reference), all_reports(session))


@router.get("/models/{reference}/check")
def check_model(reference: str, server: Server) -> CheckView:
    """Say whether each platform in the fleet will parse this version."""
    with server.database.read() as session:
        return views.check_view(find_version(session, reference), all_reports(session))
