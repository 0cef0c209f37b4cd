"""Routes about model versions and their files."""

import asyncio
import threading
from typing import Annotated

from fastapi import APIRouter, Header, Request
from fastapi.concurrency import run_in_threadpool

from jetfleet_protocol.names import Sha256
from jetfleet_server.api.context import BINARY_BODY, ApiAction, Server
from jetfleet_server.devices.storage import all_reports, offline_ids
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
async def push_model(body: PushRequest, request: Request, server: Server, action: ApiAction) -> PushView:
    """Make a version from uploaded files, and say whether each platform will parse it.

    Pushes run one at a time, eight may wait, and any more get 429. One whose client disconnects is cancelled.
    """
    gone = threading.Event()

    async def watch_client() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        gone.set()

    watching = asyncio.create_task(watch_client())
    try:
        return await run_in_threadpool(service.push_model, action, server.pushes, body, gone)
    finally:
        watching.cancel()


@router.get("/models")
def list_models(server: Server, name: str | None = None) -> list[VersionView]:
    """List every version, or those of the model called `name`."""
    with server.database.read() as session:
        return views.version_views(session, name)


@router.get("/models/{reference}")
def show_model(reference: str, server: Server) -> VersionView:
    """Show a version. `reference` is NAME:VERSION, or NAME for its latest version."""
    with server.database.read() as session:
        return views.version_view(find_version(session, reference), all_reports(session), offline_ids(session))


@router.get("/models/{reference}/check")
def check_model(reference: str, server: Server) -> CheckView:
    """Say whether each platform in the fleet will parse this version."""
    with server.database.read() as session:
        return views.check_view(find_version(session, reference), all_reports(session))
